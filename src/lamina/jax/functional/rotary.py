"""Differentiable rotary embedding, which also takes packed q, k and v apart."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec as Spec

from lamina.common.rope_problem import RopeProblem
from lamina.jax.placement import Placement
from lamina.jax.primitives import reference
from lamina.jax.primitives.dispatch import compute


@partial(jax.jit, static_argnums=(0, 1))
def rotary(place: Placement, interleaved: bool, angles: Array, x: Array) -> list[Array]:
    """The parts of ``x``, which is ``[b, s, h, d]`` or ``[b, s, 2 or 3, h, d]``.

    All but the last of several, the values, are turned by ``angles [b or 1, s, d]``.
    """
    if x.shape[-2] % place.size(place.tensor):
        place = place._replace(tensor=())
    arrays = place.admit((angles, x), _specs(place, angles, x.ndim))
    parts: list[Array] = _rotary(place, interleaved, *arrays)
    return parts


def _specs(place: Placement, angles: Array, rank: int) -> tuple[Spec, Spec]:
    by_token = Spec(place.data if len(angles) > 1 else (), place.context)
    return by_token, Spec(place.data, place.context, *[None] * (rank - 4), place.tensor)


def _flat(angles: Array, x: Array) -> Array:
    """``x [outer, inner, heads, size]``, in which ``inner`` counts the rows of the angles."""
    x = jax.lax.collapse(x, 2, -1)
    return x if len(angles) == 1 else jax.lax.collapse(x, 0, 2)[None]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rotary(place: Placement, interleaved: bool, angles: Array, x: Array) -> Any:
    def forward(angles: Array, x: Array) -> list[Array]:
        problem = RopeProblem(1, x.shape[3] if x.ndim == 5 else 0, False, interleaved)
        arrays = jax.lax.collapse(angles, 0, 2), _flat(angles, x)
        parts = compute(reference.rotate, (problem,), *arrays)
        return [part.reshape(*x.shape[:2], *x.shape[-2:]) for part in parts]

    takes, gives = _specs(place, angles, x.ndim), _specs(place, angles, 4)[1]
    return place.on_shards(forward, takes, gives)(angles, x)


def _forward(place: Placement, interleaved: bool, angles: Array, x: Array) -> Any:
    return _rotary(place, interleaved, angles, x), angles


def _backward(place: Placement, interleaved: bool, angles: Array, grads: list[Array]) -> Any:
    parts = (len(grads),) if len(grads) > 1 else ()

    def backward(angles: Array, grads: list[Array]) -> Array:
        shape = grads[0].shape
        problem = RopeProblem(1, shape[2] if parts else 0, False, interleaved)
        arrays = jax.lax.collapse(angles, 0, 2), [_flat(angles, grad) for grad in grads]
        packed = compute(reference.rotate_backward, (problem,), *arrays)
        return packed.reshape(*shape[:2], *parts, *shape[2:])

    takes, gives = _specs(place, angles, 4), _specs(place, angles, 4 + len(parts))[1]
    return None, place.on_shards(backward, takes, gives)(angles, grads)


_rotary.defvjp(_forward, _backward)
