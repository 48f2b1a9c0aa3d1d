"""The checks of ``lamina doctor --check`` pass, and every kernel compiles."""

import ast
from pathlib import Path

import pytest
import torch

import lamina
from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.backends import fp8
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.centring import centred
from lamina.pytorch.runtime import launch
from tests.support import pretend

pytest.importorskip("triton")

from lamina.pytorch.checks import all_checks

CHECKS = all_checks()
SHARED_MEMORY = {(8, 0): 163 << 10, (9, 0): 227 << 10}
# tests/attention/test_triton_kernels.py compiles these for sm_86, and interprets a smaller sample.
COMPILED_ELSEWHERE = [f"attention, head size {size}" for size in (128, 256)]
INTERPRETED_ELSEWHERE = ["attention, head size 512"]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
@pytest.mark.sampled
def test_check_passes(check, kernel_device):
    on_gpu = kernel_device.type == "cuda"
    interpreted = (9, 0) if check.name.startswith("experts") else (8, 9)  # the others are Gluon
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


def launch_what_no_check_does():
    """FP8 attention's backward for a fused cast, and its centred keys."""
    problem = AttentionProblem("bfloat16", 4, 2, 128, 128, 0.1, "bshd", "bshd", -1, 0)
    problem = problem._replace(needs_grad=True)
    inputs = AttentionInputs(*(torch.zeros(2, 150, h, 128).bfloat16() for h in (4, 2, 2)))
    got = fp8.forward(problem, inputs)
    fp8.backward(problem, inputs, got.out, got.lse, got.out, got.records, sums=True)
    centred(problem, inputs, got.lse, got.records)


@pytest.mark.compiles
def test_every_kernel_compiles(monkeypatch):
    """Each in the first form that is launched."""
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
    launch_what_no_check_does()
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
