"""The two ways in which the shards of a matrix travel beside a GEMM.

A link serves one gather and one scatter at a time. Their steps are those of
:mod:`lamina.planning.overlap_schedule`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lamina.planning.overlap_schedule import Step, gather_schedule, scatter_schedule
from lamina.pytorch.comm.collectives import Group, Pending

Sender = Callable[[Tensor], Any]


class Link(Protocol):
    """Only steps in which something travels are passed in. Matrices are contiguous."""

    group: Group

    def gather(self, shard: Tensor) -> Pending:
        """As :meth:`Group.gather`."""

    def scatter(self, product: Tensor) -> Pending:
        """As :meth:`Group.scatter`."""

    def fetch(
        self, shard: Tensor, chunks: Sequence[Tensor], steps: tuple[Step, ...]
    ) -> list[Callable[[], Any]]:
        """For each step, a call after which the current stream finds its chunk filled."""

    def senders(
        self, like: Tensor, shape: tuple[int, int, int], steps: tuple[Step, ...]
    ) -> tuple[Tensor, Sequence[Sender]]:
        """An inbox ``[size, rows, width]``, and for each step a call that sends its product."""

    def synchronize(self, sent: Sequence[Any] = ()) -> None:
        """Hold the current stream until all transfers are over. ``sent`` came from senders."""


class CollectiveLink:
    """Asynchronous calls to the process group, which work between any devices."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def gather(self, shard: Tensor) -> Pending:
        return self.group.gather(shard)

    def scatter(self, product: Tensor) -> Pending:
        return self.group.scatter(product)

    def fetch(
        self, shard: Tensor, chunks: Sequence[Tensor], steps: tuple[Step, ...]
    ) -> list[Callable[[], Any]]:
        return [
            self.group.shift(shard[s.start : s.stop], s.partner, chunks[s.chunk], s.owner).wait
            for s in steps
        ]

    def senders(
        self, like: Tensor, shape: tuple[int, int, int], steps: tuple[Step, ...]
    ) -> tuple[Tensor, Sequence[Sender]]:
        inbox = like.new_empty(shape)

        def send(s: Step, product: Tensor) -> Pending:
            return self.group.shift(product, s.owner, inbox[s.partner, s.start : s.stop], s.partner)

        return inbox, [partial(send, step) for step in steps]

    def synchronize(self, sent: Sequence[Any] = ()) -> None:
        for pending in sent:
            pending.wait()


class PeerLink:
    """Plain copies to and from the other GPUs' memory, which take no SM from the GEMMs.

    ``buffers`` holds each rank's bytes: an inbox of ``size`` shards, then an outbox of one.
    ``barrier`` is a kernel, and a GEMM may fill every SM, so it always runs on the GEMMs' stream.
    """

    def __init__(
        self, group: Group, buffers: Sequence[Tensor], barrier: Callable[[], None], stream: Any
    ) -> None:
        self.group, self._barrier, self._stream = group, barrier, stream
        self.capacity = buffers[0].numel() // (group.size + 1)
        """The bytes in the largest shard that fits."""
        # Making a view costs the host as much as starting a copy.
        self._views = lru_cache(maxsize=256)(partial(_views, group, buffers, self.capacity))

    def gather(self, shard: Tensor) -> Pending:
        rows, width = shard.shape
        whole = shard.new_empty((self.group.size * rows, width))
        steps, heights = gather_schedule(self.group.rank, self.group.size, rows, 1)
        chunks = whole.split_with_sizes(heights)
        arrival = self._aside(self.fetch(shard, chunks, steps[1:]))
        chunks[self.group.rank].copy_(shard)

        def finish(whole: Tensor) -> Tensor:
            self._barrier()
            return whole

        return Pending(whole, [arrival], finish)

    def scatter(self, product: Tensor) -> Pending:
        size, (tokens, width) = self.group.size, product.shape
        steps, heights = scatter_schedule(self.group.rank, size, tokens // size, 1)
        chunks = product.split_with_sizes(heights)
        inbox, senders = self.senders(product, (size, tokens // size, width), steps[:-1])
        sends = zip(senders, steps, strict=False)
        delivery = self._aside([partial(send, chunks[step.chunk]) for send, step in sends])
        inbox[self.group.rank].copy_(chunks[self.group.rank])
        return Pending(product, [delivery], lambda _: add_up(self, inbox, ()))

    def fetch(
        self, shard: Tensor, chunks: Sequence[Tensor], steps: tuple[Step, ...]
    ) -> list[Callable[[], Any]]:
        outbox, sources = self._views(shard.shape, shard.dtype, steps)
        outbox.copy_(shard)
        self._barrier()
        return [
            partial(chunks[s.chunk].copy_, rows) for s, rows in zip(steps, sources, strict=True)
        ]

    def senders(
        self, like: Tensor, shape: tuple[int, int, int], steps: tuple[Step, ...]
    ) -> tuple[Tensor, Sequence[Sender]]:
        inbox, targets = self._views(shape, like.dtype, steps)
        return inbox, [rows.copy_ for rows in targets]

    def synchronize(self, sent: Sequence[Any] = ()) -> None:
        self._barrier()

    def _aside(self, copies: Sequence[Callable[[], Any]]) -> Any:
        """Run the copies beside whatever the current stream does next, and return their event."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with self._stream:
            for copy in copies:
                copy()
        return self._stream.record_event()


def add_up(link: Link, inbox: Tensor, sent: Sequence[Any]) -> Tensor:
    """The sum of an inbox, once it is full: in rank order, and rounded once."""
    link.synchronize(sent)
    total = inbox.sum(0)
    link.synchronize()  # before any rank fills it again
    return total


@torch.inference_mode(False)
def _views(
    group: Group,
    buffers: Sequence[Tensor],
    capacity: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    steps: tuple[Step, ...],
) -> tuple[Tensor, list[Tensor]]:
    """This rank's outbox, or its inbox if ``shape`` is one's; and each step's rows in a peer's."""
    is_inbox, count = len(shape) == 3, torch.Size(shape).numel() * dtype.itemsize
    start = 0 if is_inbox else group.size * capacity
    boxes = [buffer[start : start + count].view(dtype).view(shape) for buffer in buffers]
    slots = [box[group.rank] for box in boxes] if is_inbox else boxes
    return boxes[group.rank], [slots[s.owner][s.start : s.stop] for s in steps]
