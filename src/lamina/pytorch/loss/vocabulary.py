"""One rank's slice of a vocabulary, and the loss from every rank's statistics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.pytorch.comm.collectives import Group, may_inspect
from lamina.pytorch.loss.softmax import Softmax
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch


class Loss(NamedTuple):
    """The options of a cross entropy."""

    smoothing: float
    scale: float
    cap: float
    ignored: int

    @property
    def softmax(self) -> Softmax:
        """Those that the passes over the logits need."""
        return Softmax(self.smoothing, self.scale, self.cap)


class Vocabulary(NamedTuple):
    """Slices may differ in size. With several ranks, the sizes stay on the device."""

    loss: Loss
    group: Group
    width: int
    """The size of this rank's slice."""
    first: Any
    size: Any

    @classmethod
    def of(cls, loss: Loss, group: Group, width: int, target: Tensor) -> "Vocabulary":
        """Learn the other ranks' widths and, where that costs no wait, check ``target``."""
        first: Any = 0
        size: Any = width
        if group.size > 1:
            widths = group.gather(target.new_full((1,), width)).wait()
            first, size = widths[: group.rank].sum(), widths.sum()
        if may_inspect(target):
            bad = target[((target < 0) | (target >= size)) & (target != loss.ignored)]
            if len(bad):
                raise ValueError(
                    f"target holds {int(bad[0])}; it must be from 0 to {int(size) - 1}, "
                    f"or the ignored index, {loss.ignored}"
                )
        return cls(loss, group, width, first, size)

    def columns(self, target: Tensor) -> Tensor:
        """The targets, counted from this rank's first class."""
        return target - self.first if self.group.size > 1 else target

    def mask(self, target: Tensor, values: Tensor) -> Tensor:
        """Zero for the ignored rows, and NaN for those whose target is outside the vocabulary."""
        known = (target >= 0) & (target < self.size)
        return values.where(known, torch.nan).where(target != self.loss.ignored, 0)

    def floor(self, like: Tensor) -> Tensor | None:
        """The label that smoothing gives every class."""
        return like.new_full((), self.loss.smoothing) / self.size if self.loss.smoothing else None

    def join(self, parts: Tensor) -> Tensor:
        """The statistics of whole rows, from those of this rank's slice."""
        if self.group.size == 1:
            return parts
        own = torch.cat([parts, torch.full_like(parts[:1], self.width)])
        tops, totals, below, picked, widths = self.group.gather(own[None]).wait().unbind(1)
        top = tops.amax(0)
        total = (totals * (tops - top).exp()).sum(0)
        return torch.stack([top, total, (below + (tops - top) * widths).sum(0), picked.sum(0)])

    def losses(self, target: Tensor, whole: Tensor) -> Tensor:
        """Each row's loss. The maximum and the log of the sum stay apart: their sum would round."""
        top, total, below, picked = whole
        label, smoothing = picked - top, self.loss.smoothing
        if smoothing:
            label = (1 - smoothing) * label + smoothing * (below / self.size)
        return self.mask(target, total.log() - label)


def _row_terms(whole: Tensor, target: Tensor, vocabulary: Vocabulary, grad: Any = None) -> Any:
    """The losses and ``None``; or from their ``grad``, each row's factor and the log of its sum."""
    if grad is None:
        return vocabulary.losses(target, whole), None
    return vocabulary.mask(target, grad), whole[1].log()


@kernel_for(_row_terms)
def row_terms(whole: Tensor, target: Tensor, vocabulary: Vocabulary, grad: Any = None) -> Any:
    if vocabulary.group.size > 1:  # the size is then a tensor
        return _row_terms(whole, target, vocabulary, grad)
    loss, stride = vocabulary.loss, None if grad is None else grad.stride(0)
    numbers = whole.shape[1], vocabulary.size, loss.ignored, loss.smoothing, stride
    spec = kernels.softmax.terms_spec(*numbers)
    return launch(spec, whole.contiguous(), target.contiguous(), grad)
