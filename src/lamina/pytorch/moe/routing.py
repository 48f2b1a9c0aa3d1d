"""Copying tokens to their experts' rows, and summing the copies. Each is the other's gradient.

The maps are those of :mod:`lamina.pytorch.moe.maps`, and ``weights`` has the shape of ``places``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina import kernels
from lamina.pytorch.moe.maps import BAD, origins_of
from lamina.pytorch.runtime.device import DTYPE_NAMES, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch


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
