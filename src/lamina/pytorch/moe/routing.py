"""Copying tokens to their experts' rows, and summing the copies. Each is the other's gradient.

The maps are those of :mod:`lamina.pytorch.moe.maps`, and ``weights`` has the shape of ``places``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina import kernels
from lamina.common.formats import PER_TENSOR, ROW_BLOCKS
from lamina.pytorch.moe.maps import BAD, origins_of
from lamina.pytorch.quantization.encoded import plain_values
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import DTYPE_NAMES, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.operator import NoOptions, Operator, Tensors


def _gather(x: Tensor, origins: Tensor, slots: int, weights: Any, dtype: torch.dtype) -> Tensor:
    """Each row's token of ``x``, times its weight, as ``dtype``; zeros where there is none."""
    tokens = (origins // slots).where(origins >= 0, x.shape[0])
    rows = F.pad(x, (0, 0, 0, 1)).index_select(0, tokens)
    if weights is not None:
        rows = widen(rows) * widen(_gather(weights.reshape(-1, 1), origins, 1, None, weights.dtype))
    if rows.is_floating_point():
        rows = rows.masked_fill_(origins[:, None] == BAD, torch.nan)
    return rows.to(dtype)


@kernel_for(_gather)
def gather(x: Tensor, origins: Tensor, slots: int, weights: Any, dtype: torch.dtype) -> Tensor:
    spec = kernels.experts.dispatch.gather_spec(len(origins), x.shape[1], slots, DTYPE_NAMES[dtype])
    return launch(spec, *_contiguous(x, origins, weights))[0]


def _sum_copies(x: Tensor, places: Tensor, weights: Any, dtype: torch.dtype) -> Tensor:
    """The sum of each token's rows of ``x`` times their weights, added in float32, as ``dtype``."""
    (tokens, slots), terms = places.shape, widen(x)
    origins = origins_of.reference(places, x.shape[0])
    if weights is not None:
        terms = terms * _gather(weights.reshape(-1, 1), origins, 1, None, terms.dtype)
    targets = (origins // slots).where(origins >= 0, tokens)
    sums = terms.new_zeros(tokens + 1, x.shape[1]).index_add_(0, targets, terms)
    return sums[:tokens].to(dtype)


@kernel_for(_sum_copies)
def sum_copies(x: Tensor, places: Tensor, weights: Any, dtype: torch.dtype) -> Tensor:
    spec = kernels.experts.dispatch.sum_spec(*places.shape, *x.shape, DTYPE_NAMES[dtype])
    return launch(spec, *_contiguous(x, places, weights))[0]


def _dot_copies(x: Tensor, places: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """For each place, the product of its row of ``x`` with its token; zero where there is none."""
    origins = origins_of.reference(places, x.shape[0])
    dots = (widen(_gather(tokens, origins, places.shape[1], None, tokens.dtype)) * x).sum(1)
    rows = places.flatten().long()
    rows = rows.where((rows >= 0) & (rows < x.shape[0]), -1)
    return _gather(dots[:, None], rows, 1, None, dtype).view(places.shape)


@kernel_for(_dot_copies)
def dot_copies(x: Tensor, places: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    spec = kernels.experts.dispatch.dot_spec(*places.shape, *x.shape, DTYPE_NAMES[dtype])
    return launch(spec, *_contiguous(x, places, tokens))[0]


def _contiguous(*tensors: Any) -> list[Any]:
    return [t if t is None else t.contiguous() for t in tensors]


def spread(x: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """``[rows, width]`` from ``x [tokens, width]``."""
    return _SPREAD(NoOptions(), x, places, origins)[0]


def reorder(x: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """The same where each of ``x [tokens, width]`` has one place."""
    return _REORDER(NoOptions(), x, places, origins)[0]


def pick(values: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """Each row's entry of ``values``, which has the shape of ``places``; or zero."""
    return reorder(values.reshape(-1, 1), places.flatten(), origins).view(-1)


def _spread(
    options: NoOptions, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, places, origins = inputs
    slots = places.shape[1] if places.dim() == 2 else 1
    if places.dim() == 2 and _moves_encoded(x):
        return (_gather_encoded(x, origins, slots),), (places,)
    return (gather(plain_values(x), origins, slots, None, x.dtype),), (places,)


def _moves_encoded(x: Tensor) -> bool:
    """Whether ``x`` is quantized with scales that follow its rows, and is no more than that."""
    if not isinstance(x, QuantizedTensor):
        return False
    return x._format.block[0] <= 1 and x._scale is not None and not x._has_master


def _gather_encoded(x: Any, origins: Tensor, slots: int) -> Tensor:
    (data, scale, block), shape = x._operand, (len(origins), x.shape[1])
    origins = F.pad(origins, (0, x._format.data_shape(*shape)[0] - len(origins)), value=-1)
    rows = gather(data.view(torch.uint8), origins, slots, None, torch.uint8).view(data.dtype)
    if block == PER_TENSOR:
        scale = scale.clone()
    elif block == ROW_BLOCKS:
        scale = gather(scale.t(), origins, slots, None, scale.dtype).t().contiguous()
    else:
        scale = gather(scale, origins, slots, None, scale.dtype)
    return QuantizedTensor(rows, scale, x._format, shape, x.dtype)


def _spread_backward(
    options: NoOptions, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return sum_copies(grads[0], saved[0], None, grads[0].dtype), None, None


def _reorder_backward(
    options: NoOptions, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return gather(grads[0], saved[0], 1, None, grads[0].dtype), None, None


_SPREAD = Operator("moe_spread", NoOptions, _spread, _spread_backward, replays=False)
_SPREAD.takes_quantized = True
_REORDER = Operator("moe_reorder", NoOptions, _spread, _reorder_backward, replays=False)
