"""A block of SwiGLU experts on ``jax.lax.ragged_dot``, as a careful trainer writes it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lamina.bench.te_workloads import Experts

_PALLAS = "jax_ragged_dot_use_gpu_pallas_triton_lowering"
# XLA's own form multiplies every row by every expert, and tuning such GEMMs takes minutes.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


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


def _by_xla(options: dict[str, Any], step: Any, *arrays: Array) -> Any:
    compiled = step.lower(*arrays).compile(options)
    needed, memory = compiled.memory_analysis().temp_size_in_bytes, jax.devices()[0].memory_stats()
    if memory and needed > memory["bytes_limit"]:
        raise MemoryError(f"it needs {needed / 2**30:.0f} GiB")
    return compiled


def _by_pallas(step: Any, *arrays: Array) -> Any:
    before = getattr(jax.config, _PALLAS)
    jax.config.update(_PALLAS, True)
    try:
        return _by_xla({}, step, *arrays)
    finally:
        jax.config.update(_PALLAS, before)


COMPILERS: dict[str, Callable[..., Any]] = {
    "ragged_dot": partial(_by_xla, _CUBLAS),
    **({"ragged_dot on Pallas": _by_pallas} if hasattr(jax.config, _PALLAS) else {}),
    "ragged_dot fused": partial(
        _by_xla, _CUBLAS | {"xla_gpu_experimental_use_ragged_dot_fusion": True}
    ),
}
"""The ways in which this JAX compiles ``ragged_dot`` for a GPU, from a step and its arrays."""
