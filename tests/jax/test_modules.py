"""The Flax modules' parameters, and the options that PyTorch's layers cannot vouch for."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

import lamina.jax as te
from lamina.common.recipe import Float8CurrentScaling
from lamina.jax import flax as modules
from lamina.jax.attention import SequenceDescriptor
from tests.jax.helpers import assert_near, both_passes, noise, plain_attention, random_variables

KEY = jax.random.key(0)


def shapes_of(module, *arguments):
    params = nn.unbox(jax.eval_shape(module.init, KEY, *arguments))["params"]
    return {name: x.shape for name, x in flatten_dict(params, sep="/").items()}


def test_the_default_layer_has_transformer_engines_parameters():
    assert shapes_of(modules.TransformerLayer(), noise(0, 1, 3, 512)) == {
        "relpos_bias/rel_embedding": (8, 32),
        "attention/qkv/scale": (512,),
        "attention/qkv/ln_bias": (512,),
        "attention/qkv/kernel": (512, 3, 512),
        "attention/out/kernel": (512, 512),
        "mlp/scale": (512,),
        "mlp/ln_bias": (512,),
        "mlp/wi_kernel": (512, 1, 2048),
        "mlp/wo_kernel": (2048, 512),
    }


@pytest.mark.slow
def test_unfused_projections_equal_fused_ones_and_the_query_starts_smaller():
    x = noise(0, 5, 2, 64)
    fused, apart = (
        modules.MultiHeadAttention(16, 4, fuse_qkv_params=fuse, transpose_batch_sequence=not fuse)
        for fuse in (True, False)
    )
    params = nn.unbox(jax.jit(lambda x: fused.init(KEY, x, x))(x))["params"]
    q, k, v = np.moveaxis(params["qkv"]["kernel"], 1, 0)
    np.testing.assert_allclose([q.std(), k.std(), v.std()], [1 / 32, 1 / 8, 1 / 8], rtol=0.05)
    split = {"query": {**params["qkv"], "kernel": q}, "key": {"kernel": k}, "value": {"kernel": v}}
    found, _ = jax.jit(lambda p, x: apart.apply({"params": p}, x, x))({**params, **split}, x)
    wanted, _ = jax.jit(lambda p, x: fused.apply({"params": p}, x, x))(params, x.swapaxes(0, 1))
    assert_near(found, wanted.swapaxes(0, 1), 1e-5)


@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.parametrize(
    "recipe",
    [None, Float8CurrentScaling(), pytest.param(Float8CurrentScaling(), marks=pytest.mark.gpu)],
)
@pytest.mark.sampled
def test_dense_contracts_any_axes(recipe, rows):
    ours, theirs = (kind((2, 5), axis=(1, 3)) for kind in (modules.DenseGeneral, nn.DenseGeneral))
    x, grad = noise(0, rows, 4, 6, 7), noise(1, rows, 6, 2, 5)
    variables = random_variables(ours, x)
    with te.autocast(recipe is not None, recipe):
        found = both_passes(ours.apply)(grad, variables, x)
    assert_near(found, both_passes(theirs.apply)(grad, variables, x), 0.1 if recipe else 1e-5)


@pytest.mark.parametrize("name", ["DenseGeneral", "LayerNormDenseGeneral", "LayerNormMLP"])
def test_the_quantization_checkpoint_name_is_only_a_hint(name):
    kind, x = getattr(modules, name), noise(0, 2, 4)
    assert shapes_of(kind(8, quantization_checkpoint_name="q"), x) == shapes_of(kind(8), x)


def clamped(a, b):
    a = jnp.minimum(a, 0.5)
    return a * jax.nn.sigmoid(1.702 * a) * (jnp.clip(b, -0.5, 0.5) + 1)


@pytest.mark.parametrize(
    ("activations", "function"),
    [
        (("quick_gelu", "linear"), lambda a, b: a * jax.nn.sigmoid(1.702 * a) * b),
        (("clamped_silu", "clamped_linear"), clamped),
        (("relu", "tanh", jnp.sin), lambda a, b, c: jax.nn.relu(a) * jnp.tanh(b) * jnp.sin(c)),
    ],
)
@pytest.mark.sampled
def test_activations_multiply(activations, function):
    params = {"limit": 0.5} if "clamped_silu" in activations else None
    options = {"activations": activations, "activation_params": params}
    mlp = modules.LayerNormMLP(10, return_layernorm_output=True, **options)
    x, *grads = noise(0, 3, 2, 5, 8)

    def plain(variables, x):
        p = variables["params"]
        normed = jax.nn.standardize(x, epsilon=1e-6) * p["scale"] + p["ln_bias"]
        return function(*jnp.einsum("bsh,hnf->nbsf", normed, p["wi_kernel"])) @ p[
            "wo_kernel"
        ], normed

    arguments = tuple(grads), random_variables(mlp, x), x
    assert_near(both_passes(mlp.apply)(*arguments), both_passes(plain)(*arguments), 1e-5)


def test_relative_positions_fall_in_t5s_buckets():
    module, table = modules.RelativePositionBiases(32, 128, 1), np.arange(32.0)[None]
    ahead, behind = (
        np.asarray(module.apply({"params": {"rel_embedding": table}}, 200, 200, both)[0, 0])
        for both in (True, False)
    )
    distances = [0, 1, 7, 8, 11, 12, 16, 32, 64, 127, 199]
    assert ahead[distances, 0].tolist() == [0, 1, 7, 8, 8, 9, 10, 12, 14, 15, 15]
    assert ahead[0, distances].tolist() == [0, 17, 23, 24, 24, 25, 26, 28, 30, 31, 31]
    assert behind[distances, 0].tolist() == [0, 1, 7, 8, 11, 12, 16, 21, 26, 31, 31]
    assert not behind[0].any()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_decoding_equals_the_whole_sequence(padded):
    options = {"enable_rotary_pos_emb": True, "window_size": (3, 0), "num_gqa_groups": 1}
    layer = modules.TransformerLayer(16, 16, 2, **options)
    x = noise(0, 2, 6, 16)
    mask = (np.arange(6) < np.array([[0], [1]]))[:, None, None] if padded else None
    variables = random_variables(layer, x, deterministic=True, decode=True)
    wanted = jax.jit(lambda x: layer.apply(variables, x, None, mask, deterministic=True))(x)

    @jax.jit
    def step(variables, x):
        options = {"deterministic": True, "decode": True, "mutable": ["cache"]}
        out, cache = layer.apply(variables, x, None, mask, **options)
        return out, te.update_collections(cache, variables)

    outs = []
    for first in range(0, 6, 2):
        out, variables = step(variables, x[:, first : first + 2])
        outs.append(out)
    assert_near(np.concatenate(outs, 1), wanted, 1e-5)
    out, after = step(variables, x[:, :2])
    assert np.isnan(out).all()
    assert_near(after, variables, 0)
    with pytest.raises(ValueError, match="the cache is full: it holds 6 of 6"):
        jax.eval_shape(lambda: step.__wrapped__(variables, x[:, :2]))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_a_decoding_steps_cross_attention_goes_on_from_its_position(padded):
    decoder = modules.TransformerLayerType.DECODER
    layer = modules.TransformerLayer(16, 16, 2, layer_type=decoder, enable_rotary_pos_emb=True)
    x, memory = noise(0, 2, 4, 16), noise(1, 2, 5, 16)

    @partial(jax.jit, static_argnums=2)
    def apply(variables, x, decode):
        lengths = SequenceDescriptor.from_seqlens((np.full(2, x.shape[1]), np.array([5, 3])))
        options = {"deterministic": True, "decode": decode, "mutable": ["cache"]}
        return layer.apply(variables, x, memory, None, lengths if padded else None, **options)

    variables = random_variables(layer, x, memory, deterministic=True, decode=True)
    _, cache = apply(variables, x[:, :2], True)
    found, _ = apply(variables | cache, x[:, 2:], True)
    assert_near(found, apply(variables, x, False)[0][:, 2:], 1e-5)


@pytest.mark.parametrize("form", ["lengths", "ids"])
@pytest.mark.slow
def test_a_default_layer_keeps_packed_sequences_apart(form):
    decoder = modules.TransformerLayerType.DECODER
    options = {"enable_rotary_pos_emb": True, "enable_relative_embedding": False}
    layer = modules.TransformerLayer(16, 16, 2, layer_type=decoder, **options)
    x, memory = noise(0, 1, 7, 16), noise(1, 1, 6, 16)
    own, other = np.array([[4, 3]]), np.array([[1, 5]])
    masks = SequenceDescriptor.from_seqlens(own), SequenceDescriptor.from_seqlens((own, other))
    if form == "ids":
        ids = [np.repeat([1, 2], side[0])[None] for side in (own, other)]
        counts = [np.concatenate([range(n) for n in side[0]])[None] for side in (own, other)]
        build = SequenceDescriptor.from_segment_ids_and_pos
        masks = build(ids[0], counts[0]), build(ids, counts)
    apply = jax.jit(partial(layer.apply, deterministic=True))
    variables = random_variables(layer, x, memory, deterministic=True)
    found = np.asarray(apply(variables, x, memory, *masks))[:, 4:]
    assert_near(found, apply(variables, x[:, 4:], memory[:, 1:]), 1e-5)


@pytest.mark.slow
def test_statistics_do_not_overflow_in_float16():
    module = modules.MultiHeadAttention(8, 2, softmax_type="learnable", use_bias=True)
    grad, x = noise(0, 2, 1, 4, 16, dtype="float16")
    variables, step = random_variables(module, x), both_passes(lambda *a: module.apply(*a)[0])
    variables["params"]["qkv"]["kernel"][:, :2] *= 300  # logits of 3e5, after squares of 1e6
    found, wanted = (step(grad.astype(t), variables, 1000 * x.astype(t)) for t in ("e", "f"))
    assert_near(found[0], wanted[0], 2e-3)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))


@pytest.mark.parametrize("rate", ["hidden_dropout", "intermediate_dropout", "drop_path"])
@pytest.mark.sampled
def test_dropout_is_unbiased_and_follows_its_key(rate):
    rates = {"hidden_dropout": 0.0, "attention_dropout": 0.0, rate: 0.3}
    layer = modules.TransformerLayer(8, 8, 1, enable_relative_embedding=False, **rates)
    x = np.broadcast_to(noise(0, 1, 2, 8), (4000, 2, 8))
    variables = random_variables(layer, x, deterministic=True)
    variables["params"]["attention"]["out"]["kernel"] *= (
        0  # so that the layer is linear in the draw
    )
    dropped = jax.jit(lambda n: layer.apply(variables, x, rngs={"dropout": jax.random.key(n)}))
    whole = jax.jit(lambda x: layer.apply(variables, x, deterministic=True))(x[:1])
    assert_near(np.mean(dropped(0), 0) - x[0], whole[0] - x[0], 0.05)
    assert np.array_equal(dropped(0), dropped(0))
    assert not np.array_equal(dropped(0), dropped(1))


def test_decoding_leaves_a_cache_of_numpy_arrays_alone():
    module, x = modules.MultiHeadAttention(8, 2), noise(0, 1, 4, 16)
    variables = random_variables(module, x, x, decode=True)
    step = jax.jit(lambda x: module.apply(variables, x, x, decode=True, mutable=["cache"]))
    (out, _), _ = step(x[:, :2])
    assert variables["cache"]["cache_index"] == 0
    assert_near(out, jax.jit(lambda x: module.apply(variables, x, x))(x[:, :2])[0], 1e-5)


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.sampled
def test_decoding_takes_prompts_padded_on_the_right(window):
    module = modules.MultiHeadAttention(8, 2, attn_mask_type="padding_causal", window_size=window)
    x, mask = noise(0, 2, 8, 16), (np.arange(8) >= np.array([[6], [3]]))[:, None, None]
    variables = random_variables(module, x, x, decode=True)
    wanted, _ = jax.jit(lambda x: module.apply(variables, x, x, mask))(x)
    prefill = jax.jit(lambda x: module.apply(variables, x, x, mask, decode=True, mutable=["cache"]))
    assert_near(prefill(x[:, :6])[0][0], wanted[:, :6], 1e-5)


def test_a_mask_of_keys_alone_keeps_self_attentions_diagonal():
    module = modules.DotProductAttention(8, 2, attn_mask_type="padding_causal_bottom_right")
    qkv, mask = noise(0, 3, 1, 8, 2, 8), (np.arange(8) >= 5)[None, None, None]
    attend = jax.jit(module.apply)
    found = np.asarray(attend({}, *qkv, mask))[:, :5]
    assert_near(found, plain_attention(*qkv[:, :, :5], causal=True), 1e-5)
