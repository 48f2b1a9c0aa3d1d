"""``lamina bench jax`` at a tiny size: its peers compute what Lamina does, and all take turns."""

from functools import partial

import jax
import pytest

pytest.importorskip("rich")

import lamina.jax as te
from lamina.bench import jax as bench
from lamina.bench import jax_experts, layer
from lamina.bench.layer_peers import Workload
from lamina.bench.te_workloads import Experts
from tests.jax.helpers import assert_near, both_passes

pytestmark = pytest.mark.slow
BF16, LLAMA, EXPERTS = {"lamina bf16": None}, Workload(1, 4, 16, 24, 2, 1), Experts(9, 16, 8, 4, 2)


def test_the_block_on_ragged_dot_is_the_same_block():
    arrays = [x.astype("float32") for x in jax_experts.inputs(EXPERTS)]
    ours = both_passes(lambda *arrays: te.moe.moe(*arrays, num_experts_per_tok=2)[0])
    assert_near(both_passes(partial(jax_experts.block, 2))(*arrays), ours(*arrays), 1e-5)


def test_a_form_of_ragged_dot_that_fails_is_reported(monkeypatch):
    broken = partial(jax_experts._by_xla, {"no_such_option": True})
    monkeypatch.setitem(jax_experts.COMPILERS, "ragged_dot", broken)
    (peer, ours), notes = bench.beside_ragged_dot("tiny", EXPERTS, BF16, 1e-3)
    assert "no_such_option" in notes["tiny, ragged_dot"]
    assert "ms in one call" in notes[f"tiny, {peer['contender']}"]
    assert ours["speedup"] == peer["ms"] / ours["ms"]


def test_the_llama_layer_takes_turns_with_one_of_its_size_in_pytorch():
    steps = bench.layer_steps(bench.layer_of(LLAMA), LLAMA, BF16)
    with bench.pytorch_worker(LLAMA) as worker:
        theirs, ours = bench.beside_pytorch(worker, steps, 1e-3)
    assert theirs["contender"] == "lamina bf16, PyTorch"
    assert ours["speedup"] == theirs["ms"] / ours["ms"]
    parameters = layer.Contender("lamina bf16", LLAMA, None, None).layer.parameters()
    count = sum(x.size for x in jax.tree.leaves(steps["lamina bf16"].args[1]))
    assert count == sum(parameter.numel() for parameter in parameters)
