"""Copying tokens to their experts' rows, and summing the copies. Each is the other's gradient.

A map ``[tokens, slots]`` holds the row of each of a token's copies, or -1. Its inverse, ``origins
[rows]``, holds ``token * slots + slot``, or ``tokens * slots`` for a row that no token fills.
Whatever has no place goes to, or comes from, one extra row; so no size depends on a value.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.pytorch.runtime.device import widen
from lamina.pytorch.runtime.operator import NoOptions, Operator, Tensors


def origins_of(row_map: Tensor, rows: int) -> Tensor:
    """The inverse of a map, over so many rows."""
    places, count = row_map.flatten().long(), row_map.numel()
    places = places.where((places >= 0) & (places < rows), rows)
    numbers = torch.arange(count, device=places.device)
    return places.new_full((rows + 1,), count).scatter(0, places, numbers)[:rows]


def pick(values: Tensor, origins: Tensor) -> Tensor:
    """Each row's entry of ``values [tokens, slots]``, or zero."""
    return F.pad(values.flatten(), (0, 1)).index_select(0, origins)


def spread(x: Tensor, row_map: Tensor, origins: Tensor) -> Tensor:
    """``[rows, width]`` from ``x [tokens, width]``."""
    return _SPREAD(NoOptions(), x, row_map, origins)[0]


def combine(x: Tensor, row_map: Tensor, origins: Tensor, weights: Tensor | None) -> Tensor:
    """``[tokens, width]`` from ``x [rows, width]`` and ``weights [rows]``, summed in float32."""
    return _COMBINE(NoOptions(), x, row_map, origins, weights)[0]


def _copies(x: Tensor, row_map: Tensor, origins: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1)).index_select(0, origins // row_map.shape[1])


def _sums(x: Tensor, row_map: Tensor, origins: Tensor, weights: Tensor | None = None) -> Tensor:
    tokens, slots = row_map.shape
    terms = widen(x) if weights is None else widen(x) * widen(weights)[:, None]
    sums = terms.new_zeros(tokens + 1, x.shape[1]).index_add_(0, origins // slots, terms)
    return sums[:tokens].to(x.dtype)


def _spread(
    options: NoOptions, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (_copies(*inputs),), inputs[1:]


def _spread_backward(
    options: NoOptions, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return _sums(grads[0], *saved), None, None


def _combine(
    options: NoOptions, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (_sums(*inputs),), (inputs[0] if needs[3] else None, *inputs[1:])


def _combine_backward(
    options: NoOptions, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    x, row_map, origins, weights = saved
    copies, weights_grad = _copies(grads[0], row_map, origins), None
    if needs[3]:
        weights_grad = (widen(copies) * x).sum(1).to(weights.dtype)
    if weights is not None and needs[0]:
        copies.mul_(widen(weights)[:, None])
    return copies if needs[0] else None, None, None, weights_grad


_SPREAD = Operator("moe_spread", NoOptions, _spread, _spread_backward)
_COMBINE = Operator("moe_combine", NoOptions, _combine, _combine_backward)
