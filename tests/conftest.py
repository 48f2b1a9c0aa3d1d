"""Markers and fixtures that decide where a test runs."""

import gc
import os
from collections import Counter
from importlib.util import find_spec

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores; their children inherit this
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined
INTERPRETING = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_ignore_collect(collection_path, config):
    """The run that only compiles kernels need not import the other files, or JAX with them."""
    if config.option.markexpr.startswith("(compiles)") and collection_path.match("test_*.py"):
        return b"mark.compiles" not in collection_path.read_bytes() or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave a million objects, which each full collection of garbage would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a ``sampled`` test, all cases count as slow but the first that the quick tier can run."""
    seen = set()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and not marks & {"gpu", "hopper", "slow"}:
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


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
    """The CPU, where the references run, and the GPU."""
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


@pytest.fixture
def replays(kernel_device, monkeypatch):
    """Counts the replays of each launch list. A call is recorded the second time that it comes."""
    from lamina.pytorch.runtime import replay
    from tests.support import addresses

    if kernel_device.type == "cpu":
        addresses.replay_on_the_cpu(monkeypatch)
    monkeypatch.setattr(replay, "_thread", replay._Thread())
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)
    counts, run = Counter(), replay.LaunchList.replay

    def counted(self, *arguments):
        counts[id(self)] += 1
        return run(self, *arguments)

    monkeypatch.setattr(replay.LaunchList, "replay", counted)
    return counts


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of a table that does not exist yet, and that this test's GEMMs read."""
    from lamina.pytorch.matmul import routes

    path = tmp_path / "gemm.json"
    monkeypatch.setenv("LAMINA_GEMM_TABLE", str(path))
    routes.forget()
    yield path
    routes.forget()
