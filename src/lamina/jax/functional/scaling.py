"""Delayed scaling's state, which a training step hands back as that state's gradient.

One GEMM has three slots: its input, its kernel and its output's gradient. Its state is

``scale [3]``
    The scales of the last step.
``amax_history [length, 3]``
    Row 0 holds what the last step measured. The next step turns that into scales before it starts.
``uses []``
    JAX adds up the gradients of a module that ran several times, and this counts the terms.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lamina.common.formats import FLOAT32_MAX
from lamina.common.precision import ScaleRule
from lamina.common.recipe import Recipe

State = dict[str, Array]
INPUT, KERNEL, GRADIENT = range(3)


def new_state(rule: ScaleRule) -> State:
    """The state before the first step, which quantizes with scales of 1."""
    ones = partial(jnp.ones, dtype=jnp.float32)
    return {"scale": ones(3), "amax_history": 0 * ones((rule.length, 3)), "uses": ones(())}


def is_state(node: Any) -> bool:
    """Whether this node of a collection is one GEMM's state, or a stack of them."""
    return isinstance(node, Mapping) and isinstance(node.get("uses"), Array | np.ndarray)


def unless_unused(new: Any, old: Any) -> Any:
    """``new``, but ``old`` for a GEMM that did not run, whose "gradient" is all zeros."""
    if not (is_state(new) and is_state(old)):
        return new
    if any(x.shape != old[name].shape for name, x in new.items()):
        return new  # another model's or another recipe's
    used = new["uses"] > 0

    def chosen(path: Any, x: Array) -> Array:
        return jnp.where(jnp.expand_dims(used, range(used.ndim, x.ndim)), x, old[path[0].key])

    return jax.tree.map_with_path(chosen, new)


def scales_from(state: State, rule: ScaleRule, recipe: Recipe | None) -> Array:
    """This step's scales. Their "gradient" must be the amax of each slot."""
    last = jax.tree.map(lambda x: x.astype(jnp.float32), jax.lax.stop_gradient(state))
    uses = jnp.maximum(last["uses"], 1)
    # Row 0 stays a sum: that is at least the largest of the terms, so nothing will saturate.
    history = (last["amax_history"] / uses).at[0].set(last["amax_history"][0])
    scale = jnp.minimum(jnp.where(last["uses"] > 0, last["scale"] / uses, 1), FLOAT32_MAX)
    scales: Array = _handing_back(dict(state), *_advanced(scale, history, rule, recipe))
    return scales


def _advanced(
    scale: Array, history: Array, rule: ScaleRule, recipe: Recipe | None
) -> tuple[Array, Array]:
    top = jnp.array([rule.forward_max, rule.forward_max, rule.backward_max], jnp.float32)
    # A slot that measured nothing is left alone, except that a user's function always sees it move.
    active = (history[0] > 0) | rule.custom
    if callable(rule.choose):
        amax = rule.choose(history)
    else:
        amax = history.max(0) if rule.choose == "max" else history[0]
    if rule.compute is None:
        new = top / amax * 2.0**-rule.margin
    else:
        new = rule.compute(amax, scale, top, recipe)
    usable = active & (amax > 0) & jnp.isfinite(amax)
    scale = jnp.where(usable, jnp.minimum(new, FLOAT32_MAX), scale)
    return scale, jnp.where(active, jnp.roll(history, -1, 0), history)


@jax.custom_vjp
def _handing_back(state: State, scale: Array, history: Array) -> Array:
    return scale


def _forward(state: State, scale: Array, history: Array) -> tuple[Array, tuple[Array, Array]]:
    return scale, (scale, history)


def _backward(saved: tuple[Array, Array], amax: Array) -> tuple[State, None, None]:
    scale, history = saved
    history = history.at[0].set(jnp.where(jnp.isfinite(amax), amax, 0))
    return {"scale": scale, "amax_history": history, "uses": jnp.ones_like(scale[0])}, None, None


_handing_back.defvjp(_forward, _backward)
