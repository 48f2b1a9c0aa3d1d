"""Cross entropy's passes over the logits, a few rows at a time, so that few are ever widened."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lamina import kernels
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of

CHUNK_ELEMENTS = 2**25


def _softmax_statistics(logits: Tensor, mean: bool) -> Tensor:
    """``[3, rows]``: each row's maximum ``top``, the sum of ``exp(x - top)``, and the mean of
    ``x - top`` if it is asked for. ``top`` is never minus infinity."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    top, exponentials, below = parts = logits.new_zeros(3, logits.shape[0], dtype=wide)
    for chunk in _chunks(logits):
        top[chunk] = logits[chunk].amax(1).to(wide).clamp(min=torch.finfo(wide).min)
        shifted = logits[chunk].to(wide, copy=True).sub_(top[chunk, None])
        if mean:
            below[chunk] = shifted.mean(1)
        exponentials[chunk] = shifted.exp_().sum(1)
        del shifted  # before the next is allocated
    return parts


def _softmax_gradient(
    logits: Tensor, by_row: tuple[Tensor, ...], peak: float, floor: float
) -> Tensor:
    """The probabilities less ``floor``, and less ``peak`` at the target, times each row's factor.

    ``by_row`` holds the target's column, which may lie outside; the maximum; the log of the sum;
    the factor; and whether the row is ignored, which makes it zero.
    """
    target, top, log_sum, factor, ignored = (values[:, None] for values in by_row)
    column, grad = target.clamp(0, logits.shape[1] - 1), logits.new_empty(logits.shape)
    at_target = (column == target).to(top.dtype) * -peak
    for chunk in _chunks(logits):
        p = logits[chunk].to(top.dtype, copy=True).sub_(top[chunk]).sub_(log_sum[chunk]).exp_()
        p.scatter_add_(1, column[chunk], at_target[chunk])
        if floor:
            p.sub_(floor)
        grad[chunk] = p.mul_(factor[chunk]).masked_fill_(ignored[chunk], 0)
        del p
    return grad


def _chunks(logits: Tensor) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return (slice(start, start + step) for start in range(0, logits.shape[0], step))


@kernel_for(_softmax_statistics)
def softmax_statistics(logits: Tensor, mean: bool) -> Tensor:
    logits = rows_of(logits)
    return launch(kernels.softmax.statistics_spec(*logits.shape, logits.stride(0), mean), logits)[0]


@kernel_for(_softmax_gradient)
def softmax_gradient(
    logits: Tensor, by_row: tuple[Tensor, ...], peak: float, floor: float
) -> Tensor:
    logits = rows_of(logits)
    spec = kernels.softmax.gradient_spec(
        *logits.shape, logits.stride(0), DTYPE_NAMES[logits.dtype], peak, floor
    )
    return launch(spec, logits, *(values.contiguous() for values in by_row))[0]
