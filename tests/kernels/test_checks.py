"""The checks of ``lamina doctor --check`` pass, and between them they compile every kernel."""

import ast
from pathlib import Path

import pytest
import torch

import lamina
from lamina.pytorch.runtime import launch
from tests.support import pretend

pytest.importorskip("triton")

from lamina.pytorch.checks import all_checks

CHECKS = all_checks()
SHARED_MEMORY = {(8, 0): 163 << 10, (9, 0): 227 << 10}
# tests/attention/test_triton_kernels.py compiles these for sm_86, and interprets a smaller sample.
COMPILED_ELSEWHERE = [f"attention, head size {size}" for size in (128, 256)]
INTERPRETED_ELSEWHERE = ["attention, head size 512"]
HOPPER_WITHOUT_GLUON = "experts", "FP8 attention, centred keys"


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
@pytest.mark.sampled
def test_check_passes(check, kernel_device):
    on_gpu = kernel_device.type == "cuda"
    interpreted = (9, 0) if check.name.startswith(HOPPER_WITHOUT_GLUON) else (8, 9)
    if not check.suits(torch.cuda.get_device_capability() if on_gpu else interpreted):
        pytest.skip("not meant for this device")
    if not on_gpu and check.name in INTERPRETED_ELSEWHERE:
        pytest.skip("too slow in the interpreter")
    assert check.error(kernel_device) <= check.tolerance


def launched_kernels():
    """The names of the jit functions that no other jit function mentions."""
    defined, mentioned = set(), set()
    for path in (Path(lamina.__file__).parent / "kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            decorators = getattr(node, "decorator_list", ())
            if any(".jit" in ast.unparse(decorator) for decorator in decorators):
                defined.add(node.name)
                for inner in ast.walk(node):
                    mentioned.add(getattr(inner, "id", None) or getattr(inner, "attr", None))
    return defined - mentioned


@pytest.mark.compiles
def test_every_kernel_compiles(monkeypatch):
    """Each in the first form that a check launches."""
    binaries, seen = pretend.compile_only(monkeypatch, (9, 0)), set()
    compile_spec = launch._run

    def once(spec, tensors, device):
        if spec.kernel.fn not in seen:
            seen.add(spec.kernel.fn)
            compile_spec(spec, tensors, device)

    monkeypatch.setattr(launch, "_run", once)
    for check in CHECKS:
        if check.suits((9, 0)):
            check.run(torch.device("cpu"))
    assert all(binary.asm["cubin"] for binary in binaries)
    assert launched_kernels() <= {binary.name for binary in binaries}


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("check", "capability"),
    [
        pytest.param(check, (major, 0), id=f"sm_{major}0-{check.name}")
        for major in (9, 8)
        for check in CHECKS
        if check.suits((major, 0)) and (major == 9 or check.name not in COMPILED_ELSEWHERE)
    ],
)
def test_every_check_compiles(check, capability, monkeypatch):
    binaries = pretend.compile_only(monkeypatch, capability)
    check.run(torch.device("cpu"))
    assert binaries and all(binary.asm["cubin"] for binary in binaries)
    assert max(binary.metadata.shared for binary in binaries) <= SHARED_MEMORY[capability]
