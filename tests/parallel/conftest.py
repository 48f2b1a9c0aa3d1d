"""A test whose first argument is one of the worlds below runs on every rank of it."""

import inspect

import pytest

from tests.parallel.world import World

ON_GPU = pytest.param((2, "cuda"), marks=pytest.mark.gpu, id="2-cuda")
TWO, FOUR = (pytest.param((size, "cpu"), id=f"{size}-cpu") for size in (2, 4))


class Worlds:
    """One world of each size. A failure may leave ranks waiting, so it ends its world."""

    def __init__(self, folders):
        self.folders, self.running = folders, {}

    def run(self, size, *call):
        if size not in self.running:
            self.running[size] = World(size, self.folders.mktemp("world"))
        world = self.running.pop(size)
        failure = "interrupted"
        try:
            failure = world.run(*call)
        finally:
            if failure:
                world.close()
        if failure:
            pytest.fail(failure, pytrace=False)
        self.running[size] = world


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    worlds = Worlds(tmp_path_factory)
    yield worlds
    for world in worlds.running.values():
        world.close()


@pytest.fixture(params=[TWO, FOUR, ON_GPU])
def ranks(request, worlds):
    """Two and four ranks on the CPU, and two on the GPU."""
    return worlds, *request.param


@pytest.fixture
def two(worlds):
    return worlds, 2, "cpu"


@pytest.fixture
def four(worlds):
    return worlds, 4, "cpu"


@pytest.fixture(params=[ON_GPU])
def gpus(request, worlds):
    return worlds, *request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    first, *rest = inspect.signature(pyfuncitem.function).parameters or [None]
    if first not in ("ranks", "two", "four", "gpus"):
        return None
    worlds, size, device = pyfuncitem.funcargs[first]
    arguments = {name: pyfuncitem.funcargs[name] for name in rest}
    worlds.run(size, pyfuncitem.function, device, arguments)
    return True
