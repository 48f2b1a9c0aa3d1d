"""The router, and the moves between tokens and their experts' rows, with their gradients.

A move's gradient is the opposite move, so nothing is scattered but the integers of the maps. Those
are described in :mod:`lamina.jax.primitives.routing_reference`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from lamina.common.router_problem import RouterProblem
from lamina.jax import bridge
from lamina.jax.placement import mesh_around
from lamina.jax.primitives import routing_reference as reference
from lamina.jax.primitives.expert_choice import compute


def suits_kernels(*arrays: Any) -> bool:
    """Whether kernels can read these arrays where they are. XLA cannot split one over a mesh."""
    for mesh in map(mesh_around, jax.tree.leaves(arrays)):
        for name, kind in () if mesh is None else zip(mesh.shape, mesh.axis_types, strict=True):
            if kind is AxisType.Explicit or (kind is AxisType.Auto and mesh.shape[name] > 1):
                return False
    return bridge.takes(*arrays)


def route(problem: RouterProblem, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    """The probabilities of ``logits [..., experts]``, and the mask of the chosen experts."""
    results: tuple[Array, Array] = _route(suits_kernels(logits, bias), problem, logits, bias)
    return results


@partial(jax.jit, static_argnums=(1, 2))
def maps_of(chosen: Array, rows: int, align: int = 1) -> tuple[Array, Array, Array]:
    """The places and the origins of a mask, and each expert's rows, padded to ``align``."""
    sizes = (chosen.sum(0, dtype=jnp.int32) + align - 1) // align * align
    places = sizes.cumsum() - sizes + chosen.cumsum(0, dtype=jnp.int32) - 1
    places = jnp.where(chosen, places, -1).astype(jnp.int32)
    return places, reference.origins_of(places, rows), sizes


def spread(x: Array, places: Array, origins: Array) -> Array:
    """``[rows, width]`` from ``x [tokens, width]``. Flat ``places`` give each token one row."""
    rows: Array = _spread(suits_kernels(x, places, origins), *_alike(x, places, origins))
    return rows


def pick(values: Array, places: Array, origins: Array) -> Array:
    """Each row's entry of ``values``, which has the shape of ``places``; or zero."""
    return jnp.ravel(_spread(False, *_alike(values.reshape(-1, 1), places.ravel(), origins)))


def combine(x: Array, places: Array, origins: Array, weights: Array | None) -> Array:
    """``[tokens, width]`` from ``x [rows, width]``, summed in float32 and in a fixed order."""
    arrays = x, places, origins, weights
    y: Array = _combine(suits_kernels(*arrays), *_alike(*arrays))
    return y


def _alike(*arrays: Any) -> Any:
    """Inside a ``shard_map``, the arrays with the types that their gradients will have."""
    return bridge.varying_like(arrays, arrays)


def _slots(places: Array) -> int:
    return places.shape[1] if places.ndim == 2 else 1


@partial(jax.jit, static_argnums=(0, 1))
def _route(kernels: bool, problem: RouterProblem, logits: Array, bias: Any) -> Any:
    if not kernels:
        return reference.route(problem, logits, bias)
    results = _on_kernel(problem, *_alike(logits.reshape(-1, logits.shape[-1]), bias))
    return tuple(result.reshape(logits.shape) for result in results)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_kernel(problem: RouterProblem, logits: Array, bias: Any) -> tuple[Array, Array]:
    return compute(True, reference.route, (problem,), logits, bias)


def _route_forward(problem: RouterProblem, logits: Array, bias: Any) -> Any:
    probs, mask = _on_kernel(problem, logits, bias)
    return (probs, mask), (logits, mask)


def _route_backward(problem: RouterProblem, saved: Any, grads: Any) -> Any:
    return compute(True, reference.route_backward, (problem,), *saved, grads[0]), None


_on_kernel.defvjp(_route_forward, _route_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(kernels: bool, x: Array, places: Array, origins: Array) -> Array:
    return compute(kernels, reference.gather, (_slots(places),), x, origins, None)


def _spread_forward(kernels: bool, x: Array, *maps: Array) -> Any:
    return _spread(kernels, x, *maps), maps


def _spread_backward(kernels: bool, maps: tuple[Array, Array], grad: Array) -> Any:
    places, origins = maps
    if places.ndim == 1:
        x_grad = _spread(kernels, grad, origins, places)
    else:
        x_grad = _combine(kernels, grad, places, origins, None)
    return reference.spoiled(x_grad, (origins == reference.BAD).any()), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(kernels: bool, x: Array, places: Array, origins: Array, weights: Any) -> Array:
    return compute(kernels, reference.sum_copies, (), x, places, weights)


def _combine_forward(kernels: bool, x: Array, places: Array, origins: Array, weights: Any) -> Any:
    saved = None if weights is None else x, places, origins, weights
    return _combine(kernels, x, places, origins, weights), saved


def _combine_backward(kernels: bool, saved: Any, grad: Array) -> Any:
    (x, places, origins, weights), weights_grad = saved, None
    x_grad = compute(kernels, reference.gather, (places.shape[1],), grad, origins, weights)
    if weights is not None:
        options = (weights.dtype.name,)
        weights_grad = compute(kernels, reference.dot_copies, options, x, places, grad)
    return x_grad, None, None, weights_grad


_spread.defvjp(_spread_forward, _spread_backward)
_combine.defvjp(_combine_forward, _combine_backward)
