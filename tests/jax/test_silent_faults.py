"""Calls that could give a wrong number without an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import lamina.jax as te
from lamina.common.recipe import DelayedScaling
from lamina.jax.attention import SequenceDescriptor
from tests.jax.helpers import as_float64, assert_near, noise


@pytest.mark.parametrize("lengths", [[4, 5], [4, -2], [[1, 3], [3, 2]]])
def test_traced_lengths_that_do_not_fit_spoil_their_row(lengths):
    module, q = te.flax.DotProductAttention(8, 1), noise(0, 2, 4, 1, 8)
    arguments = {}, q, q, q, SequenceDescriptor.from_seqlens(np.array(lengths))
    assert np.isnan(jax.jit(module.apply)(*arguments)).any((1, 2, 3)).tolist() == [False, True]
    with pytest.raises(ValueError, match="seqlens"):
        module.apply(*arguments)


@pytest.mark.filterwarnings("ignore:FP8 is emulated")
def test_frozen_scales_do_not_clip():
    module, x = te.flax.DenseGeneral(16, use_bias=False), noise(0, 8, 16)
    with te.autocast(True, DelayedScaling()):
        variables = nn.unbox(jax.jit(module.init)(jax.random.key(0), x))
        state = jax.jit(jax.grad(lambda v: module.apply(v, x).sum()))(variables)["fp8_metas"]

        def loss(params):
            return 1e3 * module.apply({"params": params, "fp8_metas": state}, 1e3 * x).sum()

        found = jax.jit(jax.grad(loss))(variables["params"])["kernel"]
    assert_near(found, 1e6 * as_float64(x).T @ np.ones((8, 16)), 0.1)


def test_a_module_at_two_depths_is_refused_when_apply_makes_the_cache():
    class Looped(nn.Module):
        @nn.compact
        def __call__(self, x, decode):
            attention = te.flax.MultiHeadAttention(8, 2)
            return attention(attention(x, decode=decode)[0], decode=decode)[0]

    model, x = Looped(), jnp.zeros((1, 4, 16))
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), x, False))
    with pytest.raises(ValueError, match="runs twice with decode=True"):
        jax.eval_shape(lambda v: model.apply(v, x, True, mutable=["cache"]), variables)
