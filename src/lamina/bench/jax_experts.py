"""A block of SwiGLU experts on ``jax.lax.ragged_dot``, as a careful trainer writes it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lamina.bench.te_workloads import Experts

_PALLAS = "jax_ragged_dot_use_gpu_pallas_triton_lowering"


def inputs(shape: Experts) -> list[Array]:
    """The output's gradient, the input, the gate and both kernels, all in bfloat16.

    A feature that is always 1 makes some experts as much more popular as ``lamina bench te`` does.
    """
    tokens, hidden, ffn, experts, _ = shape
    shapes = [(tokens, hidden)] * 2 + [(hidden, experts), (experts, hidden, 2 * ffn)]
    grad, x, gate, wi, wo = (
        jax.random.normal(jax.random.key(n), s, jnp.bfloat16)
        for n, s in enumerate([*shapes, (experts, ffn, hidden)])
    )
    gate = (gate * hidden**-0.5).at[0].set(0.3 * gate[0])
    return [grad, x.at[:, 0].set(1), gate, wi * hidden**-0.5, wo * ffn**-0.5]


def block(chosen: int, x: Array, gate: Array, wi: Array, wo: Array) -> Array:
    """The router's ``chosen`` best experts, a sort, two ragged products and the weighted sum."""
    logits, ids = jax.lax.top_k(jnp.matmul(x, gate, preferred_element_type=jnp.float32), chosen)
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(wi))
    inverse = jnp.argsort(order)
    rows = _permuted(jnp.repeat(x, chosen, 0), order, inverse)
    rows = jax.lax.ragged_dot(_swiglu(jax.lax.ragged_dot(rows, wi, sizes)), wo, sizes)
    rows = _permuted(rows, inverse, order).reshape(len(x), chosen, -1)
    return (rows * jax.nn.softmax(logits)[..., None]).sum(1).astype(x.dtype)


@jax.checkpoint
def _swiglu(rows: Array) -> Array:
    first, second = jnp.split(rows.astype(jnp.float32), 2, 1)
    return (jax.nn.silu(first) * second).astype(rows.dtype)


@jax.custom_vjp
def _permuted(rows: Array, order: Array, inverse: Array) -> Array:
    """``rows[order]``, whose gradient is a gather too, and not a slower scatter."""
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


_permuted.defvjp(
    lambda rows, *maps: (_permuted(rows, *maps), maps),
    lambda maps, grad: (_permuted(grad, *maps[::-1]), None, None),
)


class Form(NamedTuple):
    """A way to compile ``ragged_dot`` for a GPU."""

    options: dict[str, Any]
    """XLA's."""
    pallas: bool = False

    def lowered(self, step: Any, *arrays: Array) -> Any:
        """A jitted ``step``, ready to compile."""
        if not self.pallas:
            return step.lower(*arrays)
        before = getattr(jax.config, _PALLAS)
        jax.config.update(_PALLAS, True)
        try:
            return step.lower(*arrays)
        finally:
            jax.config.update(_PALLAS, before)


FORMS = {
    "ragged_dot": Form({}),
    **({"ragged_dot on Pallas": Form({}, pallas=True)} if hasattr(jax.config, _PALLAS) else {}),
    "ragged_dot fused": Form({"xla_gpu_experimental_use_ragged_dot_fusion": True}),
}
