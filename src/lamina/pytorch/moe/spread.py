"""Copies of tokens in their experts' rows, with gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import PER_TENSOR, ROW_BLOCKS
from lamina.pytorch.matmul.grouped import Rows
from lamina.pytorch.moe.pending import placeholder, produce
from lamina.pytorch.moe.routing import gather, sum_copies
from lamina.pytorch.quantization.encoded import plain_values
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.operator import Operator, Tensors


class _Options(NamedTuple):
    waits: bool = False


def spread(x: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """``[rows, width]`` from ``x [tokens, width]``."""
    rows = Rows(x, origins, places.shape[1])
    return produce(rows, lambda waits: _SPREAD(_Options(waits), x, places, origins)[0])


def reorder(x: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """The same where each of ``x [tokens, width]`` has one place."""
    return _REORDER(_Options(), x, places, origins)[0]


def pick(values: Tensor, places: Tensor, origins: Tensor) -> Tensor:
    """Each row's entry of ``values``, which has the shape of ``places``; or zero."""
    return reorder(values.reshape(-1, 1), places.flatten(), origins).view(-1)


def _spread(
    options: _Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, places, origins = inputs
    if options.waits:
        return (placeholder(x, origins.shape[0], x.shape[1]),), (places,)
    slots = places.shape[1] if places.dim() == 2 else 1
    if places.dim() == 2 and _moves_encoded(x):
        return (_gather_encoded(x, origins, slots),), (places,)
    return (gather(plain_values(x), origins, slots, None, x.dtype),), (places,)


def _moves_encoded(x: Tensor) -> bool:
    """Whether ``x`` is quantized with scales that follow its rows, and is no more than that."""
    if not isinstance(x, QuantizedTensor):
        return False
    return x._format.block[0] <= 1 and x._scale is not None and x._master is None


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
    options: _Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return sum_copies(grads[0], saved[0], None, grads[0].dtype), None, None


def _reorder_backward(
    options: _Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return gather(grads[0], saved[0], 1, None, grads[0].dtype), None, None


_SPREAD = Operator("moe_spread", _Options, _spread, _spread_backward, replays=False)
_SPREAD.takes_quantized = True
_REORDER = Operator("moe_reorder", _Options, _spread, _reorder_backward, replays=False)
