"""Markers and fixtures that decide where a test runs."""

import os
from importlib.util import find_spec

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined
INTERPRETING = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not (
        HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("compiles") and (INTERPRETING or not HAS_TRITON):
        pytest.skip("needs Triton with TRITON_INTERPRET=0")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU, where the twins run, and the GPU."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where Triton kernels run: the GPU, and the CPU through Triton's interpreter."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    if not INTERPRETING:
        pytest.skip("needs Triton with TRITON_INTERPRET=1")
    from tests.support import interpreter, pretend

    interpreter.repair(monkeypatch)
    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=2)
    return torch.device("cpu")
