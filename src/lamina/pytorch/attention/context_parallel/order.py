"""Where context parallelism puts each token. Everything stays on the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.planning.context_schedule import Span


def token_order(rows: int, size: int, starts: Tensor | None, device: torch.device) -> Tensor:
    """``[size, rows]``: the row of the whole batch that each row of each rank holds.

    ``starts`` are the padded offsets of a packed batch; without them there is one sequence. Rows
    after the last sequence are dealt out in equal runs. Bad offsets give rows that are in range.
    """
    row, rank = torch.arange(rows, device=device), torch.arange(size, device=device)[:, None]
    if starts is None:
        return row + rows // 2 * torch.where(row < rows // 2, rank, 2 * size - 2 - rank)
    local = pad(starts.long() // size, (0, 1), value=rows)
    sequence = torch.searchsorted(local[1:-1].contiguous(), row, right=True)
    first = local[sequence]
    length, index = local[sequence + 1] - first, row - first
    skipped = length // 2 * torch.where(index < length // 2, rank, 2 * size - 2 - rank)
    skipped = torch.where(sequence == len(starts) - 1, rank * length, skipped)
    return (first * size + index + skipped).clamp_(0, max(rows * size - 1, 0))


def check_slots(name: str, starts: Tensor, size: int) -> None:
    """Raise unless every sequence's slot can be cut into chunks. This reads the offsets."""
    for number, length in enumerate(starts.diff().tolist()):
        if length % (2 * size):
            raise ValueError(
                f"{name} gives sequence {number} a slot of {length} tokens; with {size} "
                f"context-parallel ranks it must be a multiple of {2 * size} (see pad_sequences)"
            )


class Side:
    """The queries or the keys of one call, and how a :class:`Span` picks some of them.

    ``cu`` and ``starts`` describe whole sequences, and ``rows`` one rank's tensor.
    """

    def __init__(self, axis: int, rows: int, size: int, cu: Any, starts: Tensor | None) -> None:
        self._axis, self._packed, self._known = axis, starts is not None, dict[Span, Any]()
        before: Any = None if starts is None else starts // (2 * size)
        self._before = before
        self._chunk: Any = rows // 2 if starts is None else before.diff()
        self._totals: Any = None
        if cu is not None:
            ends = torch.arange(2 * size + 1, device=cu.device)[:, None] * self._chunk
            self._totals = _running(torch.minimum(ends, cu.diff()))
            """Row ``n`` is ``cu`` for the first ``n`` chunks of every sequence."""

    def rows(self, tensor: Tensor, span: Span, axis: int | None = None) -> Tensor:
        """A view of the span. A packed tensor stays whole, since :meth:`offsets` pick from it."""
        if self._packed:
            return tensor
        start, count = span.place * self._chunk, len(span.chunks) * self._chunk
        return tensor.narrow(
            self._axis if axis is None else axis, start + span.skip, count - span.skip
        )

    def offsets(self, span: Span) -> tuple[Tensor | None, Tensor | None]:
        """``cu`` and ``starts`` for what :meth:`rows` gives."""
        if self._totals is not None and span not in self._known:
            self._known[span] = self._cu(span), self._starts(span) if self._packed else None
        return self._known.get(span, (None, None))

    def _cu(self, span: Span) -> Tensor:
        first, last, totals = span.chunks[0], span.chunks[-1], self._totals
        cu = totals[last + 1] - totals[first]
        if last - first >= len(span.chunks):  # a rank's two chunks, without those between them
            cu -= totals[last] - totals[first + 1]
        return _running((cu.diff() - span.skip).clamp_(min=0)) if span.skip else cu

    def _starts(self, span: Span) -> Tensor:
        within = self._chunk * span.place + self._chunk.clamp(max=span.skip)
        return self._before * span.held + pad(within, (0, 1))


def _running(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(-1), (1, 0)).int()
