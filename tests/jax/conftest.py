"""Where the JAX tests run: the references, the kernels in Triton's interpreter, and a GPU."""

import os
from importlib.util import find_spec

import pytest

from tests.conftest import INTERPRETING

if find_spec("flax") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    import jax

    from lamina.jax import bridge

    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # its older emitters compile in half the time
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)
    jax.config.update("jax_num_cpu_devices", 8)
    PLACE = jax.make_user_context("cpu")  # so that each place has its own traces, and keeps them


@pytest.fixture(autouse=True)
def _platform(request, monkeypatch):
    """Tests run the references on a CPU, unless they are marked or given another place."""
    place = request.getfixturevalue("place") if "place" in request.fixturenames else "cpu"
    if request.node.get_closest_marker("gpu"):
        if bridge.gpu() is None:
            pytest.skip("needs JAX with CUDA")
        with PLACE("gpu"):
            yield
        return
    if place == "interpreter":
        if not INTERPRETING:
            pytest.skip("needs Triton with TRITON_INTERPRET=1")
        from tests.jax.interpreted import interpret

        interpret(monkeypatch)
    else:
        monkeypatch.setattr(bridge, "gpu", lambda: None)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
    with PLACE(place), jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
