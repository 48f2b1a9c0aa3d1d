"""Cross entropy over a vocabulary that ranks may share, a few rows at a time.

Only a chunk of the logits is ever in float32, and backward keeps the logits themselves and two
numbers a row. The row's maximum and the log of its sum stay apart, since their sum would round.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lamina.pytorch.comm.collectives import Team
from lamina.pytorch.runtime.operator import Operator, Tensors

CHUNK_ELEMENTS = 2**25


class Options(NamedTuple):
    """The loss, and the fields of the Team that shares the vocabulary."""

    smoothing: float
    ignored: int
    name: str
    size: int
    rank: int


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _chunks(logits: Tensor) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return (slice(start, start + step) for start in range(0, logits.shape[0], step))


def _columns(options: Options, target: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """``[rows, 1]``: a column that is safe to read, and whether it is the target's."""
    own = target[:, None] - options.rank * width
    column = own.clamp(0, width - 1)
    return column, column == own


def _mask(options: Options, target: Tensor, width: int, values: Tensor) -> Tensor:
    """Zero for the ignored rows, and NaN for those whose target is outside the vocabulary."""
    known = (target >= 0) & (target < width * options.size)
    return values.where(known, torch.nan).where(target != options.ignored, 0)


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    logits, target = inputs
    (rows, width), wide = logits.shape, _wide(logits)
    parts = logits.new_zeros(4, rows, dtype=wide)
    top, exponentials, below, picked = parts
    for chunk in _chunks(logits):
        top[chunk] = logits[chunk].amax(1).to(wide).clamp(min=torch.finfo(wide).min)
        shifted = logits[chunk].to(wide, copy=True).sub_(top[chunk, None])
        if options.smoothing:
            below[chunk] = shifted.mean(1)
        exponentials[chunk] = shifted.exp_().sum(1)
        del shifted  # before the next is allocated
    column, here = _columns(options, target, width)
    picked.copy_(logits.gather(1, column).where(here, 0)[:, 0])
    ranks = Team(*options[2:]).gather(parts[None]).wait() if options.size > 1 else parts[None]
    tops, exponentials, below, picked = ranks.unbind(1)
    top = tops.amax(0)
    log_sum = (exponentials * (tops - top).exp()).sum(0).log()
    loss = log_sum - (picked.sum(0) - top)
    if options.smoothing:
        uniform = log_sum - (below + (tops - top)).mean(0)
        loss = (1 - options.smoothing) * loss + options.smoothing * uniform
    return (_mask(options, target, width, loss),), (logits, target, top, log_sum)


def _backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    logits, target, top, log_sum = saved
    width, grad = logits.shape[1], logits.new_empty(logits.shape)
    column, here = _columns(options, target, width)
    at_target = here.to(top.dtype) * (options.smoothing - 1)
    factor, ignored = _mask(options, target, width, grads[0]), target == options.ignored
    for chunk in _chunks(logits):
        p = logits[chunk].to(top.dtype, copy=True).sub_(top[chunk, None])
        p.sub_(log_sum[chunk, None]).exp_().scatter_add_(1, column[chunk], at_target[chunk])
        if options.smoothing:
            p.sub_(options.smoothing / (width * options.size))
        grad[chunk] = p.mul_(factor[chunk, None]).masked_fill_(ignored[chunk, None], 0)
        del p
    return grad, None


def _fake_forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The loop over chunks would fix the number of rows."""
    loss, *kept = (inputs[1].new_empty(inputs[1].shape, dtype=_wide(inputs[0])) for _ in range(3))
    return (loss,), (*inputs, *kept)


def _fake_backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return saved[0].new_empty(saved[0].shape), None


cross_entropy = Operator(
    "cross_entropy", Options, _forward, _backward, fakes=(_fake_forward, _fake_backward)
)
"""``(options, logits [rows, width], int64 target [rows]) -> (loss [rows],)``."""
