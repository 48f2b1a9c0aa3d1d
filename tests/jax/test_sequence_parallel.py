"""With the sequence split over the tensor axis, layers give what they give on one device."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec

import lamina.jax as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from tests.jax.helpers import assert_matches, assert_near, both_passes, noise, random_variables
from tests.jax.test_sharding import LLAMA, RESOURCE, collectives, mesh_of

GPT = {"use_bias": True, "enable_relative_embedding": False}
ODD = GPT | {"apply_residual_connection_post_layernorm": True, "output_layernorm": True}
ODD |= {"num_gqa_groups": 2, "low_rank_adaptation_scope": "mlp", "hidden_dropout": 0.5}


def mlp(x, gamma, beta, kernels, biases, sets=(None, None)):
    options = {"activation_type": ("relu",), "quantizer_sets": sets}
    return te.layernorm_mlp.layernorm_mlp(x, gamma, beta, kernels, biases, "layernorm", **options)


def plain_mlp(x, gamma, beta, kernels, biases):
    x = x - x.mean(2, keepdim=True)
    x = x * (x.square().mean(2, keepdim=True) + 1e-6).rsqrt() * gamma + beta
    return (x @ kernels[0][:, 0] + biases[0]).relu() @ kernels[1] + biases[1]


def mlp_arrays(rows=8, width=12):
    kernels, biases = (noise(2, 5, 1, width), noise(3, width, 3)), (noise(4, 1, width), noise(5, 3))
    return noise(0, 4, rows, 5), *noise(1, 2, 5), kernels, biases


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.versions)])
@pytest.mark.parametrize(
    ("options", "recipe", "kind"),
    [
        (GPT, DelayedScaling(amax_history_len=2), AxisType.Auto),
        (LLAMA, Float8CurrentScaling(), AxisType.Explicit),
        (ODD, None, AxisType.Auto),
    ],
)
@pytest.mark.slow
def test_a_layer_equals_the_whole_one(options, recipe, kind, overlap):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0} | options
    layer = te.flax.TransformerLayer(32, 32, 8, enable_sequence_parallel=True, **options)
    step = both_passes(lambda v, x: layer.apply(v, x, rngs={"dropout": jax.random.key(0)}))
    (grad, x), mesh = noise(0, 2, 4, 8, 32), mesh_of(kind)
    with te.autocast(recipe is not None, recipe):
        variables = random_variables(layer, x)
        wanted = step(grad, variables, x)
    resource = te.MeshResource(dp_resource="dp", tpsp_resource="tp") if overlap else RESOURCE
    rings = te.sharding.sequence_parallel(overlap=True) if overlap else nullcontext()
    with te.autocast(recipe is not None, recipe, resource), jax.set_mesh(mesh), rings:
        specs = nn.get_partition_spec(jax.eval_shape(layer.init, jax.random.key(0), x))
        shardings = nn.logical_to_mesh_sharding(specs, mesh, te.flax.extend_logical_axis_rules(()))
        grad, x = jax.device_put((grad, x), NamedSharding(mesh, Spec("dp", "tp")))
        arrays = grad, jax.device_put(variables, shardings), x
        compiled = step.lower(*arrays).compile()
    y, (_, x_grad) = found = compiled(*arrays)
    assert_near(found, wanted, 2e-3 if recipe else 1e-5)
    assert {z.addressable_shards[0].data.shape for z in (y, x_grad)} == {(2, 2, 32)}
    exchanges = {"collective-permute"} if overlap else {"all-gather", "reduce-scatter"}
    assert collectives(compiled) >= exchanges
    if recipe:  # only the parameters' gradients and the amax values are all-reduced
        assert collectives(compiled) == exchanges | {"all-reduce"}
        sums = [line for line in compiled.as_text().splitlines() if " all-reduce(" in line]
        assert not any("[16,32]" in line or "[2,8,32]" in line for line in sums)


@pytest.mark.parametrize(("rows", "width"), [(8, 12), (8, 7), (6, 12)])
@pytest.mark.sampled
def test_an_mlp_under_context_parallelism_equals_float64(rows, width):
    """An odd width is not split, and 6 rows are split only for context parallelism."""
    mesh = jax.make_mesh(
        (2, 2, 2), ("dp", "cp", "tp"), (AxisType.Auto,) * 3, devices=jax.devices("cpu")
    )
    guard = te.sharding.global_shard_guard(te.MeshResource("dp", "tp", cp_resource="cp"))
    with jax.set_mesh(mesh), guard, te.sharding.sequence_parallel():
        assert_matches(mlp, plain_mlp, mlp_arrays(rows, width))


def test_one_device_runs_the_same_program():
    def program(enabled):
        layer = te.flax.MultiHeadAttention(4, 2, enable_sequence_parallel=enabled)
        x = np.zeros((2, 4, 8), np.float32)
        return jax.jit(layer.apply).lower(random_variables(layer, x), x).as_text()

    assert program(True) == program(False)
