"""Cross entropy over a vocabulary that ranks may share.

Backward keeps the logits themselves and two numbers a row. The row's maximum and the log of its
sum stay apart, since their sum would round.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.loss.softmax import softmax_gradient, softmax_statistics
from lamina.pytorch.runtime.operator import Operator, Tensors


class Options(NamedTuple):
    """The loss, and the fields of the Group that shares the vocabulary."""

    smoothing: float
    ignored: int
    name: str
    size: int
    rank: int


def _mask(options: Options, target: Tensor, width: int, values: Tensor) -> Tensor:
    """Zero for the ignored rows, and NaN for those whose target is outside the vocabulary."""
    known = (target >= 0) & (target < width * options.size)
    return values.where(known, torch.nan).where(target != options.ignored, 0)


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    logits, target = inputs
    width = logits.shape[1]
    parts = softmax_statistics(logits, bool(options.smoothing))
    own = target[:, None] - options.rank * width
    column = own.clamp(0, width - 1)
    parts = torch.cat([parts, logits.gather(1, column).where(column == own, 0).t()])
    ranks = Group(*options[2:]).gather(parts[None]).wait() if options.size > 1 else parts[None]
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
    width, smoothing = logits.shape[1], options.smoothing
    factor, ignored = _mask(options, target, width, grads[0]), target == options.ignored
    by_row = target - options.rank * width, top, log_sum, factor, ignored
    labels = 1 - smoothing, smoothing / (width * options.size)
    return softmax_gradient(logits, by_row, *labels), None


def _fake_forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The twins' loop over chunks would fix the number of rows."""
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    loss, *kept = (inputs[1].new_empty(inputs[1].shape, dtype=wide) for _ in range(3))
    return (loss,), (*inputs, *kept)


def _fake_backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return saved[0].new_empty(saved[0].shape), None


cross_entropy = Operator(
    "cross_entropy", Options, _forward, _backward, fakes=(_fake_forward, _fake_backward)
)
"""``(options, logits [rows, width], int64 target [rows]) -> (loss [rows],)``."""
