"""The checks of ``lamina doctor --check`` pass, and between them they compile every kernel."""

import ast
from pathlib import Path

import pytest
import torch

import lamina
from tests.support import pretend

pytest.importorskip("triton")

from lamina.pytorch.checks import all_checks

CHECKS = all_checks()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_check_passes(check, kernel_device):
    on_gpu = kernel_device.type == "cuda"
    interpreted = (9, 0) if check.name.startswith("experts") else (8, 9)  # the others are Gluon
    if not check.suits(torch.cuda.get_device_capability() if on_gpu else interpreted):
        pytest.skip("not meant for this device")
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
@pytest.mark.parametrize("capability", [(9, 0), (8, 0)], ids=["sm_90", "sm_80"])
def test_every_kernel_compiles(capability, monkeypatch):
    binaries = pretend.compile_only(monkeypatch, capability)
    for check in CHECKS:
        if check.suits(capability):
            check.run(torch.device("cpu"))
    assert binaries
    assert all(binary.asm["cubin"] for binary in binaries)
    if capability == (9, 0):
        assert launched_kernels() <= {binary.name for binary in binaries}
