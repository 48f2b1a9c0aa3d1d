"""Sequence parallelism's collectives as rings give what one device gives, and gather nothing."""

import re
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType

import lamina.jax as te
from lamina.common import recipe as recipes
from lamina.jax.placement import Placement
from lamina.jax.quantize import CurrentScaleQuantizer, QuantizerFactory, QuantizerSet
from tests.jax.helpers import (
    as_float64,
    assert_matches,
    assert_near,
    both_passes,
    distance,
    noise,
)
from tests.jax.test_sequence_parallel import mlp, mlp_arrays, plain_mlp
from tests.jax.test_sharding import mesh_of

pytestmark = pytest.mark.versions

RESOURCE = te.MeshResource(dp_resource="dp", tpsp_resource="tp")
CURRENT, DELAYED = recipes.Float8CurrentScaling(), recipes.DelayedScaling(amax_history_len=2)
SPLITS = {"column": (None, "wide"), "row": ("wide", None)}


@contextmanager
def rings(mesh=None, resource=RESOURCE, overlap=True):
    with (
        jax.set_mesh(mesh or mesh_of()),
        te.sharding.global_shard_guard(resource),
        nn.logical_axis_rules([("wide", "tp")]),
        te.sharding.sequence_parallel(overlap=overlap),
    ):
        yield


def uneven(seed, *shape, dtype="float32"):
    """Each shard of the sequence has an amax of its own."""
    return (noise(seed, *shape) * np.arange(1, shape[1] + 1)[:, None]).astype(jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("resource", "width"),
    [
        (te.MeshResource(tp_resource="c", tpsp_resource="a", dp_resource="b"), 12),
        (te.MeshResource(tp_resource="a", tpsp_resource="c", cp_resource="b"), 12),
        (te.MeshResource(dp_resource="a", tpsp_resource="b", cp_resource="c"), 12),
        (te.MeshResource(tpsp_resource="b"), 7),
    ],
)
@pytest.mark.sampled
def test_an_mlp_equals_float64(resource, width):
    """Two tensor axes form one ring in either order, and an odd width is not split."""
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (AxisType.Auto,) * 3, devices=jax.devices("cpu"))
    with rings(mesh, resource):
        assert_matches(mlp, plain_mlp, mlp_arrays(width=width))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.sampled
def test_fp8_equals_float64_on_tensors_rounded_whole(split):
    def rounded(x, dtype):
        scale = np.float32(jnp.finfo(dtype).max) / abs(x).max()
        return as_float64((x * scale).astype(dtype)) / scale

    x, kernel, bias, grad = uneven(0, 4, 12, 8), noise(1, 8, 4), noise(2, 4), uneven(3, 4, 12, 4)
    a, b = (rounded(z, jnp.float8_e4m3fn) for z in (x, kernel))
    g = rounded(grad, jnp.float8_e5m2)
    wanted = a @ b + bias, (g @ b.T, np.einsum("bsi,bso->io", a, g), as_float64(grad).sum((0, 1)))
    step = both_passes(lambda *xs: te.dense.dense(*xs, ((2,), (0,)), kernel_axes=SPLITS[split]))
    with te.autocast(True, CURRENT), rings():
        assert_near(step(grad, x, kernel, bias), wanted, 1e-5)
        text = step.lower(grad, x, kernel, bias).as_text()
    sent = re.findall(r"collective_permute.*-> tensor<\d+x\d+x(\w+)>", text)
    assert sorted(sent) == ["f32"] * 3 + ["ui8"] * 3  # operands travel in FP8


@pytest.mark.parametrize(
    "made",
    [
        QuantizerFactory.create_set(fp8_recipe=DELAYED),
        QuantizerSet(*[CurrentScaleQuantizer(amax_epsilon=1e-3)] * 3),
    ],
    ids=["delayed", "amax_epsilon"],
)
@pytest.mark.slow
def test_two_steps_with_quantizer_sets_equal_one_device(made):
    step, (_, *parameters) = both_passes(mlp), mlp_arrays()
    grad, x = uneven(6, 4, 8, 3), uneven(7, 4, 8, 5)

    def two_steps():
        first = jax.device_get(step(grad, x, *parameters, (made, made)))
        return first, step(0.7 * grad, x[::-1], *parameters, first[1][-1])

    wanted = two_steps()
    with rings():
        assert_near(two_steps(), wanted, 1e-5)


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.slow
def test_the_kernels_take_a_rings_chunks(place, monkeypatch):
    """The ring has one device, since callbacks amid collectives starve XLA's CPU pool."""
    mesh, arrays = jax.sharding.Mesh(jax.devices("cpu")[:1], "tp"), mlp_arrays(rows=5)
    ring = Placement(mesh, tensor=("tp",), sequence=("tp",), overlap=True)
    with te.autocast(True, CURRENT):
        wanted = both_passes(mlp)(grad := noise(6, 4, 5, 3), *arrays)
        monkeypatch.setattr(Placement, "around", lambda x: ring)
        traced = both_passes(mlp).trace(grad, *arrays)
    assert "buffer_callback" in str(traced.jaxpr) and "dynamic_update_slice" in str(traced.jaxpr)
    assert_near(traced.lower().compile()(grad, *arrays), wanted, 1e-5)


def test_bfloat16_is_about_as_near_to_float64_as_without_rings():
    """The sum of 4 shards is rounded 3 times in place of once, beside its terms' own rounding."""
    x, kernel = noise(0, 2, 16, 32, dtype="bfloat16"), noise(1, 32, 16, dtype="bfloat16")
    dense = jax.jit(lambda *xs: te.dense.dense(*xs, None, ((2,), (0,)), kernel_axes=SPLITS["row"]))
    errors = []
    for overlap in (False, True):
        with rings(overlap=overlap):
            y = dense(x, kernel)
        assert y.dtype == jnp.bfloat16
        errors.append(distance(y, as_float64(x) @ as_float64(kernel)))
    assert errors[1] < 2 * errors[0]


def test_only_a_call_that_asks_gets_rings():
    step, arrays = both_passes(mlp), (noise(6, 4, 8, 3), *mlp_arrays())

    def counts():
        text = step.lower(*arrays).as_text()
        names = "collective_permute", "all_gather", "reduce_scatter", "dot_general"
        return [text.count(f"stablehlo.{name}") for name in names]

    with rings(overlap=None):
        assert counts() == [0, 2, 2, 6]
    with rings():
        assert counts() == [4 * 3, 0, 0, 4 * 4 + 2]
        with te.sharding.sequence_parallel(overlap=False):
            assert counts() == [0, 2, 2, 6]


@pytest.mark.slow
def test_recomputation_and_vmap_keep_the_results():
    policy = te.checkpoint_policies.te_gemms_saveable
    mapped = jax.vmap(jax.checkpoint(mlp, policy=policy), (0, None, None, None, None))
    with rings():
        assert_matches(lambda x, *rest: mapped(x[None], *rest)[0], plain_mlp, mlp_arrays())


@pytest.mark.parametrize(
    ("recipe", "rows", "message"),
    [
        (recipes.Float8BlockScaling(), 8, "does not take block scaling"),
        (recipes.MXFP8BlockScaling(), 8, "does not take .*MXFP8"),
        (recipes.NVFP4BlockScaling(), 8, "does not take .*NVFP4"),
        (recipes.Float8CurrentScaling(backward_override="dequantized"), 8, ".*backward_override"),
        (None, 6, "needs a multiple of 4"),
    ],
)
def test_what_rings_do_not_take_is_named(recipe, rows, message):
    error = NotImplementedError if recipe else ValueError
    raises = pytest.raises(error, match=r"sequence_parallel\(overlap=True\) " + message)
    with te.autocast(recipe is not None, recipe), rings(), raises:
        jax.eval_shape(mlp, *mlp_arrays(rows))


def test_other_ways_to_ask_are_named():
    with pytest.raises(TypeError, match="overlap is 'ring'"), rings(overlap="ring"):
        pass
    with pytest.raises(NotImplementedError, match=r"collective_op_sets.*overlap=True"):
        te.layernorm_mlp.layernorm_mlp(*mlp_arrays(), "layernorm", collective_op_sets=(None, 1))
