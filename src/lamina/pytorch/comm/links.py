"""The two ways in which the shards of a matrix travel beside a GEMM.

A link serves one gather and one scatter at a time. Their steps are those of
:mod:`lamina.planning.overlap_schedule`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lamina.planning.overlap_schedule import Step, gather_steps, scatter_steps
from lamina.pytorch.comm.collectives import Pending, Team


class Link(Protocol):
    """``whole`` and ``inbox`` are ``[size, rows, width]``, with one entry from each rank."""

    team: Team

    def gather(self, shard: Tensor) -> Pending:
        """As :meth:`Team.gather`."""

    def scatter(self, partial: Tensor) -> Pending:
        """As :meth:`Team.scatter`."""

    def fetch(self, shard: Tensor, whole: Tensor, steps: Sequence[Step]) -> list[Any]:
        """Start to fill ``whole`` from other ranks. Returns something to wait on for each step."""

    def inbox(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Where the other ranks' products will arrive."""

    def deliver(self, product: Tensor, inbox: Tensor, step: Step) -> Any:
        """Start to send what the current stream computed. Returns something to wait on."""

    def synchronize(self) -> None:
        """Hold the current stream until every rank's transfers, already waited on, are over."""


class CollectiveLink:
    """Asynchronous calls to the process group, which work between any devices."""

    def __init__(self, team: Team) -> None:
        self.team, self.gather, self.scatter = team, team.gather, team.scatter

    def fetch(self, shard: Tensor, whole: Tensor, steps: Sequence[Step]) -> list[Any]:
        return [
            self.team.shift(shard[start:stop], partner, whole[owner, start:stop], owner)
            for _, owner, partner, start, stop in steps
        ]

    def inbox(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def deliver(self, product: Tensor, inbox: Tensor, step: Step) -> Any:
        _, owner, partner, start, stop = step
        return self.team.shift(product, owner, inbox[partner, start:stop], partner)

    def synchronize(self) -> None:
        """A finished receive says all there is to know."""


class PeerLink:
    """Plain copies to and from the other GPUs' memory, which take no SM from the GEMMs.

    ``buffers`` holds each rank's bytes: an inbox of ``size`` shards, then an outbox of one.
    ``barrier`` is a kernel, and a GEMM may fill every SM, so it always runs on the GEMMs' stream.
    """

    def __init__(
        self, team: Team, buffers: Sequence[Tensor], barrier: Callable[[], None], stream: Any
    ) -> None:
        self.team, self.synchronize, self._stream = team, barrier, stream
        self.capacity = buffers[0].numel() // (team.size + 1)
        """The bytes in the largest shard that fits."""
        self._inboxes = [buffer[: -self.capacity] for buffer in buffers]
        self._outboxes = [buffer[-self.capacity :] for buffer in buffers]

    def gather(self, shard: Tensor) -> Pending:
        whole = shard.new_empty((self.team.size, *shard.shape))
        own, *steps = gather_steps(self.team.rank, self.team.size, len(shard), 1)
        arrivals = self.fetch(shard, whole, steps)
        whole[own.owner].copy_(shard)

        def finish(whole: Tensor) -> Tensor:
            self.synchronize()
            return whole.flatten(0, 1)

        return Pending(whole, arrivals[-1:], finish)

    def scatter(self, partial: Tensor) -> Pending:
        parts = partial.unflatten(0, (self.team.size, -1))
        inbox = self.inbox(partial, parts.shape, partial.dtype)
        *steps, own = scatter_steps(self.team.rank, self.team.size, parts.shape[1], 1)
        deliveries = [self.deliver(parts[step.owner], inbox, step) for step in steps]
        inbox[own.owner].copy_(parts[own.owner])
        return Pending(parts, deliveries[-1:], lambda _: add_up(self, inbox))

    def fetch(self, shard: Tensor, whole: Tensor, steps: Sequence[Step]) -> list[Any]:
        _laid_out(self._outboxes[self.team.rank], shard).copy_(shard)
        self.synchronize()
        main, arrivals = torch.cuda.current_stream(), []
        self._stream.wait_stream(main)
        with self._stream:
            for _, owner, _, start, stop in steps:
                source = _laid_out(self._outboxes[owner], shard)
                whole[owner, start:stop].copy_(source[start:stop])
                arrivals.append(self._stream.record_event())
        return arrivals

    def inbox(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, rows, width = shape
        return self._inboxes[self.team.rank].view(dtype)[: size * rows * width].view(shape)

    def deliver(self, product: Tensor, inbox: Tensor, step: Step) -> Any:
        theirs = _laid_out(self._inboxes[step.owner], inbox)
        self._stream.wait_stream(torch.cuda.current_stream())
        with self._stream:
            theirs[self.team.rank, step.start : step.stop].copy_(product)
        return self._stream.record_event()


def add_up(link: Link, inbox: Tensor) -> Tensor:
    """The sum of an inbox whose deliveries were waited on: in rank order, and rounded once."""
    link.synchronize()
    total = inbox.sum(0)
    link.synchronize()  # before any rank fills it again
    return total


def _laid_out(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer[: like.nbytes].view(like.dtype).view(like.shape)
