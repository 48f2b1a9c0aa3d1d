"""Top-k routing: tokens to their experts' rows and back, with every count on the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina import kernels
from lamina.pytorch.runtime.device import DTYPE_NAMES, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch


class Routes(NamedTuple):
    """One row for each choice of each token, sorted by expert. All three are int64."""

    bounds: Tensor
    """The end of each expert's rows. Rows past the last are never computed or read."""
    sources: Tensor
    """Each row's token."""
    places: Tensor
    """``[tokens, top_k]``: each choice's row, or -1."""


def route(chosen: Tensor, weights: Tensor, experts: int) -> tuple[Routes, Tensor]:
    """The routes of ``chosen [tokens, top_k]``, and each row's entry of ``weights``.

    A choice outside ``range(experts)`` belongs to another rank, and adds nothing.
    """
    ids = chosen.flatten().int()
    ids, order = ids.where(ids >= 0, experts).sort(stable=True)
    numbers = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    bounds, live = torch.searchsorted(ids, numbers, right=True), ids < experts
    rows = torch.arange(ids.shape[0], device=ids.device).where(live, -1)
    places = torch.empty_like(order).scatter_(0, order, rows).view(chosen.shape)
    by_row = weights.flatten().index_select(0, order).where(live, 0)
    return Routes(bounds, order // chosen.shape[1], places), by_row


def _gather(x: Tensor, sources: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows ``sources`` of ``x``, as ``dtype``."""
    return x.to(dtype).index_select(0, sources)


@kernel_for(_gather)
def gather(x: Tensor, sources: Tensor, dtype: torch.dtype) -> Tensor:
    spec = kernels.experts.dispatch.gather_spec(len(sources), x.shape[1], DTYPE_NAMES[dtype])
    return launch(spec, x.contiguous(), sources)[0]


def _combine(rows: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of each token's rows, added in float32 and in a fixed order, as ``dtype``."""
    return widen(F.pad(rows, (0, 0, 0, 1))[places]).sum(1).to(dtype)


@kernel_for(_combine)
def combine(rows: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    spec = kernels.experts.dispatch.sum_spec(*places.shape, rows.shape[1], DTYPE_NAMES[dtype])
    return launch(spec, rows.contiguous(), places.contiguous())[0]
