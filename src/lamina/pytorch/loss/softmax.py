"""Cross entropy's passes over the logits, a few rows at a time, so that few are ever widened."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of

CHUNK_ELEMENTS = 2**25


class Softmax(NamedTuple):
    """The softmax of ``cap * tanh(scale * logits / cap)``; a ``cap`` of 0 is none."""

    smoothing: float = 0.0
    scale: float = 1.0
    cap: float = 0.0


class Gradient(NamedTuple):
    """Where the gradient of ``scale * logits`` goes, and what it needs."""

    out: Tensor
    """Contiguous; it may be the logits. In FP8 it has zeros in the targets' places."""
    factor: Tensor
    """One for each row. Zero gives zeros, whatever the logits hold."""
    floor: Tensor | None = None
    """The label of every class, under smoothing."""
    top: Tensor | None = None
    log_sum: Tensor | None = None
    """With ``top``, the whole vocabulary's statistics, if they are known."""


def _softmax_rows(
    logits: Tensor, width: int, column: Tensor, softmax: Softmax, gradient: Gradient | None = None
) -> Any:
    """Write ``gradient``, and return the statistics of the first ``width`` columns unless known.

    They are ``[4, rows]``: the maximum ``top``, which is never minus infinity; the sum of
    ``exp(x - top)``; under smoothing the sum of ``x - top``; and the logit at ``column``, or zero
    if that lies outside.
    """
    wide, (smoothing, scale, cap) = torch.promote_types(logits.dtype, torch.float32), softmax
    parts = logits.new_zeros(4, logits.shape[0], dtype=wide)
    known = gradient is not None and gradient.top is not None
    at = column.clamp(0, width - 1)[:, None]
    inside, step = at == column[:, None], max(1, CHUNK_ELEMENTS // width)
    for start in range(0, logits.shape[0], step):
        rows = slice(start, start + step)
        x = logits[rows, :width].to(wide, copy=True).mul_(scale)
        slope = 1 - x.div_(cap).tanh_().square() if cap else 1
        picked = (x.mul_(cap) if cap else x).gather(1, at[rows]).where(inside[rows], 0)
        if gradient and gradient.top is not None and gradient.log_sum is not None:
            p = x.sub_(gradient.top[rows, None]).sub_(gradient.log_sum[rows, None]).exp_()
        else:
            top = x.amax(1).clamp(min=torch.finfo(wide).min)
            x.sub_(top[:, None])
            if smoothing:
                parts[2, rows] = x.sum(1)
            total = x.exp_().sum(1)
            parts[0, rows], parts[1, rows], parts[3, rows] = top, total, picked[:, 0]
            p = x.div_(total[:, None]) if gradient else x
        if gradient:
            peak = p.gather(1, at[rows]) if gradient.out.itemsize == 1 else 1 - smoothing
            p.scatter_add_(1, at[rows], inside[rows].to(wide) * -peak)
            if gradient.floor is not None:
                p.sub_(gradient.floor)
            factor = gradient.factor[rows, None]
            gradient.out[rows, :width] = p.mul_(factor * slope).masked_fill_(factor == 0, 0)
            gradient.out[rows, width:] = 0
        del x, p  # before the next are allocated
    return None if known else parts


@kernel_for(_softmax_rows)
def softmax_rows(
    logits: Tensor, width: int, column: Tensor, softmax: Softmax, gradient: Gradient | None = None
) -> Any:
    logits = rows_of(logits)
    out, factor, floor, top, log_sum = gradient or (None,) * 5
    peak = None if out is None or out.itemsize == 1 else 1 - softmax.smoothing
    wanted = top is None, top is None and softmax.smoothing > 0
    spec = kernels.softmax.rows_spec(
        logits.shape, logits.stride(0), width, softmax[1:], peak, *wanted
    )
    by_row = [t if t is None else t.contiguous() for t in (column, factor, floor, top, log_sum)]
    return launch(spec, logits, *by_row, out)[0]


def _scaled(sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """``sums`` times one number of their type, contiguous and rounded to ``dtype``."""
    return torch.mul(sums, factor, out=sums.new_empty(sums.shape, dtype=dtype))


@kernel_for(_scaled)
def scaled(sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    spec = kernels.softmax.scale_spec(sums.shape, sums.numel(), DTYPE_NAMES[dtype])
    return launch(spec, sums.contiguous(), factor)[0]
