"""Turn a padding mask into lengths, by moving each sequence's real tokens to its front."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.pytorch.runtime.operator import NoOptions, Operator, Tensors


class Compaction:
    """The reordering for one bool mask ``[b, 1, 1, s]``, in which True marks padding.

    The mask stays on its device, so right padding cannot be told apart, and is copied too.
    """

    def __init__(self, mask: Tensor, layout: str) -> None:
        hidden = mask[:, 0, 0]
        batch, length = hidden.shape
        self.offsets = pad((~hidden).sum(1).cumsum(0), (1, 0)).int()
        self.order = hidden.to(torch.uint8).argsort(dim=1, stable=True)
        numbers = torch.arange(batch, device=mask.device)
        if layout == "bshd":
            self._sources = (self.order + numbers[:, None] * length).flatten()
        else:
            self._sources = (self.order.T * batch + numbers).flatten()
        places = torch.arange(batch * length, device=mask.device)
        self._targets = places.scatter(0, self._sources, places)

    def compact(self, tensor: Tensor) -> Tensor:
        """q, k or v with its real tokens first."""
        return _reorder(tensor, self._sources, self._targets)

    def restore(self, tensor: Tensor) -> Tensor:
        """The reverse of :meth:`compact`."""
        return _reorder(tensor, self._targets, self._sources)

    def compact_bias(self, bias: Tensor, axis: int) -> Tensor:
        """``bias`` with this side's axis, 2 for queries or 3 for keys, in the compact order."""
        if bias.shape[axis] == 1:
            return bias
        bias = bias.expand(self.order.shape[0], -1, -1, -1)
        return bias.gather(axis, self.order[:, None].unsqueeze(5 - axis).expand(bias.shape))


def _reorder(tensor: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return _PERMUTE(NoOptions(), tensor.flatten(0, 1), sources, targets)[0].view(tensor.shape)


def _forward(_: Any, inputs: Tensors, needs: Sequence[bool], local: Any) -> tuple[Tensors, Tensors]:
    rows, sources, targets = inputs
    return (rows.index_select(0, sources),), (targets,)


def _backward(_: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any) -> Tensors:
    return grads[0].index_select(0, saved[0]), None, None


# Autograd would add the gradient up with atomics, not knowing that this is a permutation.
_PERMUTE = Operator("permute_rows", NoOptions, _forward, _backward)
