"""Move each sequence's real tokens to its front, as a padding mask says, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina import kernels
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of


def _read_padding(mask: Tensor) -> Sequence[Tensor]:
    """For bool ``[b, 1, 1, s]``: the offsets, and ``[b, s]``, each token's new position."""
    hidden = mask[:, 0, 0]
    places = torch.where(hidden, hidden.shape[1] - hidden.cumsum(1), (~hidden).cumsum(1) - 1)
    return pad((~hidden).sum(1).cumsum(0), (1, 0)).int(), places.int().contiguous()


@kernel_for(_read_padding)
def read_padding(mask: Tensor) -> Sequence[Tensor]:
    shape, strides = mask.shape, mask.stride()
    return launch(kernels.compaction.padding_spec(shape[0], shape[3], strides[0], strides[3]), mask)


def _move_tokens(
    places: Tensor, tensors: Sequence[Tensor], sequence_first: bool, back: bool
) -> Sequence[Tensor]:
    """Up to three tensors of one type, with each token at its place, or ``back`` from there."""
    sources = places.long() if back else places.argsort(1)
    numbers = torch.arange(places.shape[0], device=places.device)
    index = (sources.T, numbers) if sequence_first else (numbers[:, None], sources)
    return [t[index].contiguous() for t in tensors]


@kernel_for(_move_tokens)
def move_tokens(
    places: Tensor, tensors: Sequence[Tensor], sequence_first: bool, back: bool
) -> Sequence[Tensor]:
    tensors = [rows_of(t) for t in tensors]
    layouts, dtype = tuple([(t.shape, t.stride()) for t in tensors]), DTYPE_NAMES[tensors[0].dtype]
    spec = kernels.compaction.move_spec(layouts, dtype, sequence_first, back)
    return launch(spec, places, *(*tensors, None, None)[:3])[: len(tensors)]
