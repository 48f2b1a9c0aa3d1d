"""Attention on a sequence that is split among simulated devices equals that on one device."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec

import lamina.jax as te
from lamina.common.attention_problem import AttentionProblem
from lamina.jax.attention import ReorderStrategy, SequenceDescriptor
from lamina.jax.attention import inverse_reorder_causal_load_balancing as restore
from lamina.jax.attention import reorder_causal_load_balancing as reorder
from lamina.jax.functional import context
from lamina.jax.placement import Exchange, Placement
from lamina.jax.primitives.attention_inputs import AttentionInputs
from lamina.jax.primitives.sequences import Spans
from tests.jax.helpers import GPU, assert_near, both_passes, noise, random_variables
from tests.jax.test_sharding import collectives

IDS = np.int32([[1] * 3 + [2] * 9 + [0] + [3] * 3, [1] * 14 + [0] * 2])
POSITIONS = np.int32([[*range(3), *range(9), 0, *range(3)], [*range(14), 0, 0]])
PACKED = {"qkv_layout": "thd_thd_thd", "max_segments_per_seq": 3}


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("cp", "tp"), (kind, kind), devices=jax.devices("cpu"))


def test_the_balanced_orders():
    tokens = np.arange(8)
    orders = {
        (ReorderStrategy.DualChunkSwap, 2, 0): [0, 1, 6, 7, 2, 3, 4, 5],
        (ReorderStrategy.Striped, 2, 0): [0, 2, 4, 6, 1, 3, 5, 7],
        (ReorderStrategy.Striped, 2, -1, 2): [0, 1, 4, 5, 2, 3, 6, 7],
    }
    for options, order in orders.items():
        assert reorder(tokens, *options).tolist() == order
        assert restore(np.array(order), *options).tolist() == tokens.tolist()
    with pytest.raises(ValueError, match=r"8 tokens.*multiple of 6"):
        reorder(tokens, ReorderStrategy.DualChunkSwap, 3, 0)


@pytest.mark.parametrize(
    ("strategy", "balanced", "kind", "options"),
    [
        ("RING", True, AxisType.Explicit, PACKED | {"softmax_type": "learnable"}),
        ("RING", False, AxisType.Auto, {"attn_mask_type": "no_mask", "window_size": (5, 2)}),
        ("ALL_GATHER", True, AxisType.Auto, {"window_size": (5, 0)}),
        ("ALL_GATHER", False, AxisType.Explicit, {"attn_mask_type": "padding"}),
    ],
)
@pytest.mark.slow
def test_split_attention_equals_the_whole(strategy, balanced, kind, options):
    whole, packed = te.flax.DotProductAttention(8, 2, 1, **options), "qkv_layout" in options
    split = whole.clone(
        context_parallel_axis="cp",
        context_parallel_strategy=strategy,
        context_parallel_causal_load_balanced=balanced,
    )
    grad, *qkv = (noise(n, 2, 16, heads, 8) for n, heads in enumerate((2, 2, 1, 1)))
    for x in qkv if packed else ():
        x[IDS == 0] = np.nan

    def step(module, variables, grad, qkv, ids):
        lengths = SequenceDescriptor.from_segment_ids_and_pos(*ids) if packed else None
        if options.get("attn_mask_type") == "padding":
            lengths = SequenceDescriptor.from_seqlens((np.int32([16, 5]), np.int32([3, 9])))
        return both_passes(lambda v, qkv: module.apply(v, *qkv, lengths))(grad, variables, qkv)

    def ordered(x):
        order = ReorderStrategy.Striped if packed else ReorderStrategy.DualChunkSwap
        return x[:, np.asarray(reorder(np.arange(16), order, 4, 0))] if balanced else x

    variables, arrays = random_variables(whole, *qkv), (grad, qkv, (IDS, POSITIONS))
    out, (own, grads) = jax.device_get(jax.jit(partial(step, whole))(variables, *arrays))
    mesh = mesh_of(kind)
    arrays = jax.device_put(jax.tree.map(ordered, arrays), NamedSharding(mesh, Spec(None, "cp")))
    resource = te.MeshResource(tp_resource="tp" if kind == AxisType.Auto else None)
    with jax.set_mesh(mesh), te.sharding.global_shard_guard(resource):
        compiled = jax.jit(partial(step, split)).lower(variables, *arrays).compile()
    wanted = ordered(out), (own, jax.tree.map(ordered, grads))
    assert_near(compiled(variables, *arrays), wanted, 1e-5)
    used = collectives(compiled)
    assert ("collective-permute" if strategy == "RING" else "all-gather") in used


@pytest.mark.slow
def test_a_layer_follows_the_cp_resource():
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "enable_rotary_pos_emb": True}
    layer = te.flax.TransformerLayer(
        16, 16, 2, enable_relative_embedding=False, use_bias=True, **options
    )
    grad, x = noise(0, 2, 1, 8, 16)
    variables, step = random_variables(layer, x), both_passes(layer.apply)
    wanted = step(grad, variables, x)
    resource = te.MeshResource(tp_resource="tp", cp_resource="cp")
    with jax.set_mesh(mesh_of()), te.sharding.global_shard_guard(resource):
        found = step(grad, variables, x)
    assert found[0].addressable_shards[0].data.shape == (1, 2, 16)
    assert_near(found, wanted, 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_ring_on_stripes_gathers_nothing(kind):
    whole, arrays = te.flax.DotProductAttention(8, 2), noise(0, 4, 1, 72, 2, 8)
    split = whole.clone(context_parallel_strategy="RING", stripe_size=2, **BALANCED)
    order = np.asarray(reorder(np.arange(72), ReorderStrategy.Striped, 3, 0, 2))
    wanted = jax.tree.map(lambda x: x[:, order], both_passes(partial(whole.apply, {}))(*arrays))
    mesh = jax.make_mesh((3, 2), ("cp", "tp"), (kind, kind), devices=jax.devices("cpu")[:6])
    arrays = jax.device_put(list(arrays[:, :, order]), NamedSharding(mesh, Spec(None, "cp", "tp")))
    resource = te.MeshResource(tp_resource="tp", cp_resource="cp")
    with jax.set_mesh(mesh), te.autocast(mesh_resource=resource):
        compiled = both_passes(partial(split.apply, {})).lower(*arrays).compile()
    assert_near(compiled(*arrays), wanted, 1e-5)
    assert "all-to-all" in collectives(compiled) and "all-gather" not in collectives(compiled)


LLAMA = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "enable_rotary_pos_emb": True}
LLAMA |= {"enable_relative_embedding": False, "num_gqa_groups": 1}
BALANCED = {"context_parallel_causal_load_balanced": True}


@pytest.mark.parametrize(
    ("shards", "kind", "options", "split"),
    [
        (4, AxisType.Explicit, {"max_segments_per_seq": 3}, {"context_parallel_strategy": "RING"}),
        (
            3,
            AxisType.Auto,
            {"layer_type": te.flax.TransformerLayerType.DECODER},
            {"stripe_size": 2},
        ),
    ],
)
@pytest.mark.slow
def test_a_layer_runs_on_tokens_that_were_reordered_once(shards, kind, options, split):
    whole = te.flax.TransformerLayer(16, 16, 2, **LLAMA, **options)
    ids, positions = (np.pad(x, ((0, 0), (0, -16 % (2 * shards)))) for x in (IDS, POSITIONS))
    grad, x = noise(0, 2, *ids.shape, 16)
    later = positions[:, 2:14] - 2 * (ids[:, 2:14] == 1)
    arrays = grad, x, noise(1, 2, 12, 16), (ids, ids[:, 2:14]), (positions, later)
    order = ReorderStrategy.Striped if "stripe_size" in split else ReorderStrategy.DualChunkSwap

    def ordered(x):
        tokens = np.arange(x.shape[1])
        return x[:, np.asarray(reorder(tokens, order, shards, 0, split.get("stripe_size")))]

    def step(layer, variables, grad, x, memory, ids, positions):
        own = SequenceDescriptor.from_segment_ids_and_pos(ids[0], positions[0])
        both = SequenceDescriptor.from_segment_ids_and_pos(ids, positions)
        masks = (own, both) if "layer_type" in options else (own,)
        return both_passes(lambda *a: layer.apply(*a, *masks))(grad, variables, x, memory)

    arrays = arrays if "layer_type" in options else (grad, x, None, (ids,), (positions,))
    variables = random_variables(whole, *arrays[1:3])
    out, (own, *grads) = jax.device_get(jax.jit(partial(step, whole))(variables, *arrays))
    mesh = jax.make_mesh((shards,), ("cp",), (kind,), devices=jax.devices("cpu")[:shards])
    arrays = jax.device_put(jax.tree.map(ordered, arrays), NamedSharding(mesh, Spec(None, "cp")))
    with jax.set_mesh(mesh), te.autocast(mesh_resource=te.MeshResource(cp_resource="cp")):
        run = jax.jit(partial(step, whole.clone(**BALANCED, **split)))
        compiled = run.lower(variables, *arrays).compile()
    wanted = ordered(out), (own, *jax.tree.map(ordered, grads))
    assert_near(compiled(variables, *arrays), wanted, 1e-5)
    assert "stripe_size" in split or "collective-permute" in collectives(compiled)


def test_a_layer_refuses_what_load_balancing_would_get_wrong():
    layer, x = te.flax.TransformerLayer(16, 16, 2, **LLAMA, **BALANCED), noise(0, 2, 16, 16)

    def trace(layer, **arguments):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), x, **arguments))

    with pytest.raises(ValueError, match="needs a mesh"):
        trace(layer)
    with jax.set_mesh(mesh_of()), pytest.raises(ValueError, match="cp_resource"):
        trace(layer)
    with pytest.raises(ValueError, match="stripe_size needs"):
        trace(layer.clone(context_parallel_causal_load_balanced=False, stripe_size=1))
    with jax.set_mesh(mesh_of()), te.autocast(mesh_resource=te.MeshResource(cp_resource="cp")):
        with pytest.raises(NotImplementedError, match="enable_relative_embedding=False"):
            trace(layer.clone(enable_relative_embedding=True))
        with pytest.raises(NotImplementedError, match="decode"):
            trace(layer, decode=True)
        with pytest.raises(NotImplementedError, match="a mask array"):
            trace(layer, attention_mask=np.eye(16)[None, None])


def test_a_shard_map_over_the_sequence_is_refused():
    """Each shard would attend to its own keys alone."""
    attend, split = partial(te.flax.DotProductAttention(8, 1).apply, {}), Spec(None, "cp")
    mapped = jax.shard_map(attend, mesh=mesh_of(), in_specs=split, out_specs=split)
    resource, q = te.MeshResource(cp_resource="cp"), noise(0, 1, 8, 1, 8)
    with te.autocast(mesh_resource=resource), pytest.raises(NotImplementedError, match="shard_map"):
        jax.eval_shape(mapped, q, q, q)


@pytest.mark.slow
def test_backward_drops_what_forward_dropped():
    options = {"context_parallel_axis": "cp", "context_parallel_strategy": "RING"}
    module = te.flax.DotProductAttention(8, 1, None, 0.5, "no_mask", **options)
    q, v = np.zeros((1, 8, 1, 8), np.float32), np.eye(8, dtype=np.float32)[None, :, None]
    step = both_passes(lambda v: module.apply({}, q, q, v, rngs={"dropout": jax.random.key(0)}))
    with jax.set_mesh(mesh_of()):
        kept, (transposed,) = jax.device_get(step(v, v))
    assert_near(transposed.squeeze(), kept.squeeze().T, 1e-6)
    blocks = kept.reshape(4, 2, 4, 2).swapaxes(1, 2).reshape(16, 4)
    assert len(np.unique(blocks, axis=0)) > 4


@pytest.mark.parametrize(
    ("place", "ring"),
    [
        ("interpreter", False),
        *(pytest.param("gpu", ring, marks=GPU.marks) for ring in (False, True)),
    ],
)
@pytest.mark.slow
def test_the_kernels_take_the_cut_spans(place, ring):
    """One device holds both chunks, so it runs every kind of block."""
    size, scale, dtype = (128, 20, "bfloat16") if place == "gpu" else (16, 1, "float32")
    problem = AttentionProblem(dtype, 1, 1, size, size, 0.1, "thd", "thd", padded=True, right=0)
    grad, *qkv = noise(0, 4, 1, 16 * scale, 1, size, dtype=dtype)
    lengths, starts = scale * np.int32([[[3, 9, 3]], [[0, 3, 13]]])
    spans = Spans(lengths, starts)
    mesh = jax.sharding.Mesh(jax.devices("gpu" if place == "gpu" else "cpu")[:1], "cp")
    split = Placement(mesh, context=("cp",), exchange=Exchange(ring, True, True))

    def shard(grad, inputs):
        out, lse = context.forward(problem, split, inputs)
        trained = problem._replace(needs_grad=True)
        return out, context.backward(trained, split, inputs, out, lse, grad)[:3]

    inputs = AttentionInputs(tuple(qkv), q_spans=spans, kv_spans=spans)
    found = jax.jit(split.on_shards(shard, Spec(), Spec()))(grad, inputs)
    whole = te.flax.DotProductAttention(size, 1, scale_factor=0.1, qkv_layout="thd_thd_thd")
    described = SequenceDescriptor.from_seqlens_and_offsets(lengths, starts)
    wanted = both_passes(lambda *qkv: whole.apply({}, *qkv, described))(grad, *qkv)
    assert_near(found, wanted, 0.01 if place == "gpu" else 1e-5)


def test_a_bias_is_refused_under_load_balancing():
    options = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}
    attend, q = te.flax.DotProductAttention(8, 1, **options).apply, noise(0, 1, 8, 1, 8)
    with jax.set_mesh(mesh_of()), pytest.raises(NotImplementedError, match="a bias"):
        attend({}, q, q, q, None, noise(1, 1, 1, 8, 8))


@pytest.mark.slow
def test_dropout_and_lora_follow_an_explicit_mesh():
    options = {"hidden_dropout": 0.3, "intermediate_dropout": 0.3, "drop_path": 0.2}
    options |= {"low_rank_adaptation_scope": "mlp", "mlp_activations": ("silu", "linear")}
    layer, arrays = te.flax.TransformerLayer(16, 16, 2, **LLAMA | options), noise(0, 2, 2, 8, 16)
    variables = random_variables(layer, arrays[1])

    @jax.jit
    def step(key, grad, x):
        return both_passes(partial(layer.apply, rngs={"dropout": key}))(grad, variables, x)

    wanted, mesh = jax.device_get(step(jax.random.key(0), *arrays)), mesh_of(AxisType.Explicit)
    resource = te.MeshResource(tp_resource="tp", cp_resource="cp")
    with jax.set_mesh(mesh), te.autocast(mesh_resource=resource):
        found = step(jax.random.key(0), *jax.device_put(list(arrays), Spec(None, "cp")))
    assert_near(found, wanted, 1e-5)


@pytest.mark.parametrize("strategy", ["RING", "ALL_GATHER"])
def test_a_split_program_has_no_empty_index(strategy):
    """JAX 0.11.2 crashes while it compiles one, and the releases around it do not."""
    options = {"context_parallel_axis": "cp", "context_parallel_strategy": strategy}
    attend, q = te.flax.DotProductAttention(8, 2, **options).apply, np.ones((2, 16, 2, 8), "f")
    with jax.set_mesh(mesh_of()):
        program = jax.jit(jax.grad(lambda q: attend({}, q, q, q).sum())).lower(q).as_text()
    assert "manual_computation" in program and "tensor<0xi32>" not in program
