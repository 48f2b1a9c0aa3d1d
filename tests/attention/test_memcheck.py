"""A sample of the suite under compute-sanitizer, with each tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from lamina.pytorch.attention.backends import availability
from tests.attention import test_faults
from tests.attention.conftest import Target
from tests.attention.scenario import Call
from tests.attention.variants import VARIANTS

SAMPLE = ("causal", "gaps_bottom_right", "padded_interleaved", "odd_heads", "packed_key_bias")


def run_sample(backend):
    target, runs = Target(backend, torch.device("cuda", 0)), 0
    for name in SAMPLE:
        for seed in range(3):
            call = Call(VARIANTS[name].drawn(seed, 300), target.device)
            if call.takes(backend):
                call.run(backend)
                runs += 1
    test_faults.test_hostile_offsets_stay_in_bounds(target, "gaps")
    torch.cuda.synchronize()
    print(f"{runs} scenarios ran")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("backend", ["hopper", "triton", "cudnn"])
def test_no_stray_access(backend):
    if reason := availability(torch.device("cuda", 0))[backend]:
        pytest.skip(reason)
    # PyTorch's own kernels are left out, for speed.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    sanitizer += ["--kernel-name-exclude", "kernel_substring=at6native"]
    script = f"from tests.attention.test_memcheck import run_sample; run_sample({backend!r})"
    settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*sanitizer, sys.executable, "-c", script],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-2000:]
    assert "scenarios ran" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout
