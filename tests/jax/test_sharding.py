"""On 8 simulated devices, a sharded layer equals the unsharded one and gathers nothing."""

import re
from contextlib import nullcontext

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec

import lamina.jax as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from lamina.jax.attention import SequenceDescriptor
from tests.jax.helpers import (
    GPU,
    as_float64,
    assert_near,
    both_passes,
    noise,
    plain_attention,
    random_variables,
)

RESOURCE = te.MeshResource(dp_resource="dp", tp_resource="tp")
OTHER_RULES = (("heads", "tp"),)
GPT = {"use_bias": True, "softmax_type": "learnable", "self_attn_mask_type": "padding_causal"}
LLAMA = {"num_gqa_groups": 4, "mlp_activations": ("silu", "linear"), "layernorm_type": "rmsnorm"}
LLAMA |= {"enable_rotary_pos_emb": True, "enable_relative_embedding": False}


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("dp", "tp"), (kind, kind), devices=jax.devices("cpu"))


def collectives(compiled):
    pattern = r" (all-gather|all-to-all|all-reduce|collective-permute|reduce-scatter)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


@pytest.mark.parametrize(
    ("options", "recipe", "kind", "context"),
    [
        (GPT, None, AxisType.Auto, jax.set_mesh),
        (GPT, DelayedScaling(amax_history_len=2), AxisType.Explicit, jax.set_mesh),
        (LLAMA, Float8CurrentScaling(), AxisType.Auto, nullcontext),
        (LLAMA | {"num_gqa_groups": 2}, None, AxisType.Explicit, jax.set_mesh),
    ],
)
@pytest.mark.slow
def test_a_sharded_layer_equals_the_whole_one(options, recipe, kind, context):
    layer = te.flax.TransformerLayer(
        64, 64, 8, hidden_dropout=0.0, attention_dropout=0.0, **options
    )
    arrays = *noise(0, 2, 4, 8, 64), SequenceDescriptor.from_seqlens(np.array([8, 3, 5, 1]))

    @jax.jit
    def step(variables, grad, x, lengths):
        return both_passes(lambda v, x: layer.apply(v, x, None, lengths))(grad, variables, x)

    with te.autocast(recipe is not None, recipe):
        variables = random_variables(layer, arrays[1])
        wanted = step(variables, *arrays)
    mesh = mesh_of(kind)
    with te.autocast(recipe is not None, recipe, RESOURCE):
        with jax.set_mesh(mesh):
            boxed = jax.eval_shape(layer.init, jax.random.key(0), arrays[1])
        rules = te.flax.extend_logical_axis_rules(OTHER_RULES)
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, rules)
        variables = jax.device_put(variables, shardings)
        arrays = jax.device_put(arrays, NamedSharding(mesh, Spec("dp")))
        with context(mesh):
            compiled = step.lower(variables, *arrays).compile()
    found = compiled(variables, *arrays)
    assert_near(found, wanted, 2e-3 if recipe else 1e-5)
    assert collectives(compiled) == {"all-reduce"}
    assert found[1][0]["params"]["mlp"]["wi_kernel"].addressable_shards[0].data.shape[2] == 16


@pytest.mark.filterwarnings("ignore:.*with mesh:DeprecationWarning")
@pytest.mark.parametrize("groups", [8, 2])
@pytest.mark.slow
@pytest.mark.versions
def test_attention_sends_nothing_between_devices(groups):
    module = te.flax.DotProductAttention(8, 8, groups, qkv_layout="thd_thd_thd")
    lengths = SequenceDescriptor.from_seqlens(np.array([[3, 4], [8, 0], [1, 1], [2, 6]]))
    arrays = [noise(n, 4, 8, heads, 8) for n, heads in enumerate((8, 8, groups, groups))]
    step = both_passes(lambda *qkv: module.apply({}, *qkv, lengths))
    mesh = mesh_of()
    specs = [Spec("dp", None, "tp" if x.shape[2] == 8 else None) for x in arrays]
    sharded = jax.jit(step, in_shardings=[NamedSharding(mesh, spec) for spec in specs])
    with mesh, te.sharding.global_shard_guard(RESOURCE):
        lowered = sharded.lower(*arrays)
    assert "manual_computation" in lowered.as_text()  # so a kernel would see one shard too
    compiled = lowered.compile()
    assert_near(compiled(*arrays), step(*arrays), 1e-5)
    # Devices that share a key head add up its gradient.
    assert collectives(compiled) == (set() if groups == 8 else {"all-reduce"})


def test_each_shard_draws_its_own_dropout():
    module = te.flax.DotProductAttention(8, 4, attention_dropout=0.5, attn_mask_type="no_mask")
    x = np.broadcast_to(noise(0, 1, 8, 1, 8), (2, 8, 4, 8))
    with jax.set_mesh(mesh_of()), te.sharding.global_shard_guard(RESOURCE):
        out = jax.jit(lambda x: module.apply({}, x, x, x, rngs={"dropout": jax.random.key(0)}))(x)
    assert len(np.unique(np.asarray(out).swapaxes(1, 2).reshape(8, -1), axis=0)) == 8


@pytest.mark.parametrize(
    ("place", "recipe", "manual"),
    [
        ("cpu", None, {"dp"}),
        ("interpreter", DelayedScaling(amax_history_len=2), {"dp", "tp"}),
        pytest.param("gpu", None, {"dp", "tp"}, marks=GPU.marks),
        pytest.param("gpu", DelayedScaling(amax_history_len=2), {"dp", "tp"}, marks=GPU.marks),
    ],
)
@pytest.mark.slow
def test_a_layer_runs_inside_the_callers_shard_map(place, recipe, manual):
    # On a GPU this is the gpt layer of test_parity.py, whose kernels are compiled already.
    hidden, rows, dtype = (256, 160, "bfloat16") if place == "gpu" else (32, 6, "float32")
    options = {"use_bias": True, "enable_relative_embedding": False, "scale_attn_logits": True}
    groups = 1 if place == "cpu" else 2  # the shards along "tp" share a key head
    layer = te.flax.TransformerLayer(hidden, 2 * hidden, 2, groups, dtype=dtype, **options)
    if place == "interpreter":  # the next test has attention's kernels
        layer = te.flax.LayerNormMLP(hidden, use_bias=True)
    grad, x = noise(0, 2, 2, rows, hidden, dtype=dtype)
    shape = (2, 2) if place == "cpu" else (1, 1)  # callbacks amid collectives starve XLA's CPU pool
    devices = np.array(jax.devices("gpu" if place == "gpu" else "cpu")[: shape[0] * shape[1]])
    mesh = jax.sharding.Mesh(devices.reshape(shape), ("dp", "tp"))

    def apply(variables, x):
        return jax.tree.leaves(layer.apply(variables, x, deterministic=True))[0]

    specs = {"in_specs": (Spec(), Spec("dp")), "out_specs": Spec("dp"), "axis_names": manual}
    with te.autocast(recipe is not None, recipe):
        variables = random_variables(layer, x, deterministic=True)
        wanted = both_passes(apply)(grad, variables, x)
        with te.sharding.global_shard_guard(RESOURCE):
            step = both_passes(jax.shard_map(apply, mesh=mesh, **specs))
            found = step(grad, variables, x)
            assert place == "cpu" or "buffer_callback" in str(step.trace(grad, variables, x).jaxpr)
    for result in (found, wanted):
        result[1][0].pop("fp8_metas", None)
    assert_near(found, wanted, 0.02 if place == "gpu" else 1e-5)


@pytest.mark.parametrize("place", ["interpreter", GPU])
@pytest.mark.slow
@pytest.mark.versions
def test_lengths_a_bias_and_dropout_work_inside_the_callers_shard_map(place):
    module = te.flax.DotProductAttention(16, 1, attention_dropout=0.2, softmax_type="off_by_one")
    (grad, q), bias = noise(0, 2, 1, 8, 1, 16), noise(1, 1, 1, 8, 8)

    def attend(q, bias):
        lengths = SequenceDescriptor.from_seqlens(np.array([5]))
        return module.apply({}, q, q, q, lengths, bias, rngs={"dropout": jax.random.key(0)})

    mesh = jax.sharding.Mesh(jax.devices("gpu" if place == "gpu" else "cpu")[:1], "dp")
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=(Spec("dp"), Spec()), out_specs=Spec("dp"))
    assert_near(*(both_passes(f)(grad, q, bias) for f in (mapped, attend)), 1e-5)


def test_an_axis_that_the_mesh_lacks_is_named():
    resource = te.MeshResource(tp_resource="model")
    with jax.set_mesh(mesh_of()), te.autocast(mesh_resource=resource):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"tp_resource is 'model'.*\('dp', 'tp'\)"):
            jax.eval_shape(te.flax.LayerNorm().init, jax.random.key(0), noise(0, 2, 4))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_kernels_without_names_stay_where_a_transformer_has_them(kind):
    kernels = {  # each one's shape and spec
        "qkv": ((16, 3, 4, 2), Spec(None, None, "tp")),
        "query": ((16, 4, 2), Spec(None, "tp")),
        "out": ((4, 2, 16), Spec("tp")),
        "gated": ((16, 2, 32), Spec(None, None, "tp")),
        "up": ((16, 32), Spec(None, "tp")),
        "down": ((32, 16), Spec("tp")),
    }

    def block(x, w):
        def dot(x, name, axes=1):
            return te.dense.dense(x, w[name], None, (range(2, 2 + axes), range(axes)))

        x = dot(dot(x, "qkv").sum(2) + dot(x, "query"), "out", 2)
        up = te.layernorm_dense.layernorm_dense(x, w["up"], np.ones(16, "f"), None, None, "rmsnorm")
        return dot(dot(x, "gated").sum(2) + dot(x, "up") + up, "down")

    w, mesh = {name: noise(1, *shape) for name, (shape, _) in kernels.items()}, mesh_of(kind)
    arrays = *noise(0, 2, 2, 4, 16), w
    specs = Spec("dp"), Spec("dp"), {name: spec for name, (_, spec) in kernels.items()}
    with te.autocast(True):
        wanted = both_passes(block)(*arrays)
    with te.autocast(True, None, RESOURCE), jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, specs)
        compiled = both_passes(block).lower(*arrays).compile()
    assert_near(compiled(*arrays), wanted, 2e-3)
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.parametrize("cache_spec", [Spec(), Spec("dp", "tp")])
@pytest.mark.slow
def test_a_cache_keeps_its_own_explicit_sharding(cache_spec):
    module = te.flax.MultiHeadAttention(8, 4, input_layernorm=False)
    x = noise(0, 2, 4, 8)
    variables = random_variables(module, x, decode=True)
    weights = variables["params"]
    q, k, v = np.einsum("bsi,ipo->pbso", as_float64(x), weights["qkv"]["kernel"]).reshape(
        3, 2, 4, 4, 8
    )
    wanted = plain_attention(q, k, v, True, 1).reshape(2, 4, 32) @ weights["out"]["kernel"]

    @jax.jit
    def decoded(cache, x):
        def step(cache, x):
            y, new = module.apply({"params": weights, **cache}, x, decode=True, mutable="cache")
            return new, y[0]

        return jax.lax.scan(step, cache, x)[1]

    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.sharding.global_shard_guard(RESOURCE):
        cache = jax.tree.map(
            lambda x: jax.device_put(x, cache_spec if x.ndim else Spec()), variables["cache"]
        )
        found = decoded(
            {"cache": cache}, jax.device_put(x.swapaxes(0, 1)[:, :, None], Spec(None, "dp"))
        )
    assert_near(np.asarray(found)[:, :, 0].swapaxes(0, 1), wanted, 1e-5)


@pytest.mark.parametrize(
    ("kind", "batch"),
    [(AxisType.Auto, ("dp", "ep")), (AxisType.Explicit, ("dp", "ep")), (AxisType.Explicit, "dp")],
)
def test_the_experts_axis_splits_the_batch_of_other_layers(kind, batch):
    mesh = jax.make_mesh((2, 4), ("dp", "ep"), (kind, kind), devices=jax.devices("cpu"))
    (grad, x), kernel = noise(0, 2, 8, 4), noise(1, 4, 4)
    step = both_passes(lambda x, kernel: x + te.dense.dense(x, kernel))
    with jax.set_mesh(mesh), te.autocast(mesh_resource=te.MeshResource("dp", ep_resource="ep")):
        arrays = *jax.device_put((grad, x), Spec(batch)), kernel
        compiled = step.lower(*arrays).compile()
        assert dict(te.flax.extend_logical_axis_rules(()))[te.sharding.BATCH_AXES] == ("dp", "ep")
    grad, x, kernel = map(as_float64, (grad, x, kernel))
    assert_near(compiled(*arrays), (x + x @ kernel, (grad + grad @ kernel.T, x.T @ grad)), 1e-6)
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.parametrize("groups", [3, 1])
@pytest.mark.sampled
def test_an_explicit_axis_need_not_divide_the_heads(groups):
    module = te.flax.MultiHeadAttention(8, 3, groups, enable_rotary_pos_emb=True)
    grad, x = noise(0, 2, 2, 4, 8)
    arrays, step = (grad, random_variables(module, x), x), lambda v, x: module.apply(v, x)[0]
    wanted = both_passes(step)(*arrays)
    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.sharding.global_shard_guard(RESOURCE):
        found = both_passes(step)(*jax.device_put(arrays, (Spec("dp"), Spec(), Spec("dp"))))
    assert_near(found, wanted, 1e-5)


def test_tokens_and_features_may_both_have_several_axes_on_an_explicit_mesh():
    x, kernel = noise(0, 2, 4, 3, 2, 5), noise(1, 2, 5, 3, 2)
    resource = te.MeshResource("dp", cp_resource="tp")
    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.sharding.global_shard_guard(resource):
        y = te.dense.dense(jax.device_put(x, Spec("dp", "tp")), kernel, None, ((3, 4), (0, 1)))
    assert_near(y, np.tensordot(as_float64(x), kernel), 1e-6)


def test_a_cache_that_was_never_placed_takes_a_step_on_an_explicit_mesh():
    module, x = te.flax.MultiHeadAttention(8, 2), noise(0, 1, 4, 8)
    variables = random_variables(module, x, decode=True)
    step = jax.jit(lambda v, x: module.apply(v, x, decode=True, mutable="cache"))
    wanted = step(variables, x[:, :2])
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_near(step(variables, x[:, :2]), wanted, 1e-5)


def test_a_layer_with_dropout_splits_its_input_for_sequence_parallelism():
    options = {"enable_relative_embedding": False, "attention_dropout": 0.0}
    layer = te.flax.TransformerLayer(16, 16, 2, enable_sequence_parallel=True, **options)
    x, resource = noise(0, 1, 8, 16), te.MeshResource(cp_resource="tp", tp_resource="dp")
    variables = random_variables(layer, x, deterministic=True)
    apply = jax.jit(lambda x: layer.apply(variables, x, rngs={"dropout": jax.random.key(0)}))
    wanted = apply(x)
    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.sharding.global_shard_guard(resource):
        found = apply(jax.device_put(x, Spec(None, "tp")))
    assert jax.typeof(found).sharding.spec[1] == ("tp", "dp")
    assert_near(found, wanted, 1e-5)


def test_parameters_lie_along_both_tensor_axes():
    mesh, layer = mesh_of(), te.flax.TransformerLayer(16, 16, 8, enable_relative_embedding=False)
    x, resource = noise(0, 1, 2, 16), te.MeshResource(tp_resource="tp", tpsp_resource="dp")
    with jax.set_mesh(mesh), te.sharding.global_shard_guard(resource):
        specs = nn.get_partition_spec(jax.eval_shape(layer.init, jax.random.key(0), x))
        shardings = nn.logical_to_mesh_sharding(specs, mesh, te.flax.extend_logical_axis_rules(()))
    assert shardings["params"]["mlp"]["wo_kernel"].spec[0] == ("tp", "dp")
