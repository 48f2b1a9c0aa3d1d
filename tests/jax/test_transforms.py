"""JAX's transformations do not change a layer's results."""

import jax
import numpy as np
import pytest

import lamina.jax as te
from lamina.common.recipe import DelayedScaling
from tests.jax.helpers import GPU, as_float64, assert_near, both_passes, noise, random_variables

RECIPE = DelayedScaling(amax_history_len=3)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.slow
@pytest.mark.versions
def test_vmap_scan_and_remat_equal_a_loop(place):
    # On a GPU this is the gpt layer of test_parity.py, whose kernels are compiled already.
    hidden, rows, dtype = (256, 160, "bfloat16") if place == "gpu" else (16, 6, "float32")
    options = {"use_bias": True, "enable_relative_embedding": False, "scale_attn_logits": True}
    layer = te.flax.TransformerLayer(hidden, 2 * hidden, 2, dtype=dtype, **options)
    grads, xs = noise(0, 2, 2, 2, rows, hidden, dtype=dtype)

    def apply(variables, x):
        return layer.apply(variables, x, deterministic=True)

    def transformed(stacked, xs):
        policy = jax.checkpoint_policies.save_only_these_names("context", "ffn1")
        mapped = jax.vmap(jax.checkpoint(apply, policy=policy), (None, 0))
        return jax.lax.scan(lambda xs, variables: (mapped(variables, xs), None), xs, stacked)[0]

    def looped(layers, xs):
        step = both_passes(apply)
        outs, x_grads, layer_grads = [], [], []
        for grad, x in zip(grads, xs, strict=True):
            middle, _ = step(grad, layers[0], x)
            out, (second, middle_grad) = step(grad, layers[1], np.asarray(middle))
            _, (first, x_grad) = step(np.asarray(middle_grad), layers[0], x)
            outs.append(out)
            x_grads.append(x_grad)
            layer_grads.append(stack(first, second))
        summed = jax.tree.map(lambda *x: sum(map(as_float64, x)), *layer_grads)
        return np.stack(outs), (summed, np.stack(x_grads))

    def stack(*trees):
        return jax.tree.map(lambda *x: np.stack(x), *trees)

    with te.autocast(True, RECIPE):
        first = random_variables(layer, xs[0], deterministic=True)
        layers = first, jax.tree.map(lambda x: x[::-1] if x.ndim else x, first)
        found, wanted = both_passes(transformed)(grads, stack(*layers), xs), looped(layers, xs)
    states = [result[1][0].pop("fp8_metas")["mlp"] for result in (found, wanted)]
    tolerance = 0.03 if place == "gpu" else 1e-5
    assert_near(found, wanted, tolerance)
    assert_near(*states, tolerance)


@pytest.mark.parametrize("options", [{}, {"num_gqa_groups": 1}, {"fuse_qkv_params": False}])
@pytest.mark.sampled
def test_self_attention_stays_so_when_jit_makes_two_arrays_of_its_input(options):
    module = te.flax.MultiHeadAttention(8, 2, attn_mask_type="no_mask", **options)
    grad, x = 3 * noise(0, 2, 2, 4, 16) + 1
    variables = random_variables(module, x)
    wanted = both_passes(lambda v, x: module.apply(v, x, x)[0])(grad, variables, x)
    twice = both_passes(lambda v, x, y: module.apply(v, x, y)[0])
    out, (grads, *x_grads) = twice(grad, variables, x, x)
    assert_near((out, (grads, np.add(*x_grads))), wanted, 1e-5)
    if not options:  # these parameters cannot do cross attention
        assert np.isnan(twice(grad, variables, x, grad)[0]).all()


def test_parameters_of_a_jitted_init_serve_self_and_cross_attention():
    module = te.flax.MultiHeadAttention(8, 1, attn_mask_type="no_mask")
    x, memory = 3 * noise(0, 2, 1, 4, 8) + 1
    variables = random_variables(module, x, memory)
    query, kv, out = (variables["params"][name] for name in ("query", "kv", "out"))
    normed = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True, dtype=float)
    normed = normed * query["scale"] + query["ln_bias"]

    def wanted(source):
        k, v = np.einsum("bsh,hnd->nbsd", source, kv["kernel"])
        weights = np.exp(normed @ query["kernel"] @ k.swapaxes(1, 2))
        return weights / weights.sum(2, keepdims=True) @ v @ out["kernel"]

    apply = jax.jit(module.apply)
    assert_near(apply(variables, x, memory)[0], wanted(memory), 1e-5)
    assert_near(apply(variables, x, x)[0], wanted(normed), 1e-5)
    assert_near(apply(variables, x)[0], wanted(normed), 1e-5)
