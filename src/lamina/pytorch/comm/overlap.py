"""GEMMs in chunks of rows, each computed while the next one travels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lamina.planning.overlap_schedule import LANES, Schedule
from lamina.pytorch.comm.links import Link, add_up

Multiply = Callable[[Tensor, int, Tensor], object]
"""``multiply(rows, number of the first, out)``, which runs on the current stream."""


def gather_gemm(
    link: Link, schedule: Schedule, shard: Tensor, out: Tensor, multiply: Multiply, keep: bool
) -> Tensor | None:
    """Fill ``out`` with the product of all ranks' shards; with ``keep``, return those too."""
    (steps, heights), (rows, width) = schedule, shard.shape
    whole, own = shard.new_empty((link.group.size * rows, width)), steps[0]
    chunks, outs = whole.split_with_sizes(heights), out.split_with_sizes(heights)
    fetches = link.fetch(shard, chunks, steps[1:])
    with Lanes(shard) as enter:
        multiply(shard, own.owner * rows, outs[own.chunk])
        for step, fetch in zip(steps[1:], fetches, strict=True):
            enter(step.lane)
            fetch()
            multiply(chunks[step.chunk], step.owner * rows + step.start, outs[step.chunk])
    link.synchronize()
    if not keep:
        return None
    chunks[own.chunk].copy_(shard)
    return whole


def gemm_scatter(
    link: Link, schedule: Schedule, x: Tensor, scratch: Tensor, multiply: Multiply
) -> Tensor:
    """This rank's rows of the sum of all ranks' products. ``scratch`` has room for one's."""
    steps, heights = schedule
    own, rows = steps[-1], steps[-1].stop
    chunks, products = x.split_with_sizes(heights), scratch.split_with_sizes(heights)
    inbox, senders = link.senders(scratch, (link.group.size, rows, scratch.shape[1]), steps[:-1])
    sent = []
    with Lanes(x) as enter:
        for step, send in zip(steps, senders, strict=False):
            enter(step.lane)
            multiply(chunks[step.chunk], step.owner * rows + step.start, products[step.chunk])
            sent.append(send(products[step.chunk]))
        enter(own.lane)
        multiply(chunks[own.chunk], own.owner * rows, inbox[own.owner])
    return add_up(link, inbox, sent)


class Lanes:
    """Gives a function that switches lanes. Lane 0, the current stream, finally waits for all."""

    def __init__(self, like: Tensor) -> None:
        self._device = like.get_device() if like.is_cuda else None

    def __enter__(self) -> Callable[[int], None]:
        if self._device is None:
            return lambda lane: None
        self._main = torch.cuda.current_stream(self._device)
        self._sides, self._event = _sides(self._device)
        self._event.record(self._main)
        for stream in self._sides:
            self._event.wait(stream)
        streams = (self._main, *self._sides)
        return lambda lane: torch.cuda.set_stream(streams[lane])

    def __exit__(self, *error: object) -> None:
        if self._device is not None:
            torch.cuda.set_stream(self._main)
            for stream in self._sides:
                self._event.record(stream)
                self._event.wait(self._main)


@cache
def _sides(device: int) -> tuple[list[Any], Any]:
    """The other lanes, and an event. A wait takes its state then, so one serves every purpose."""
    return [torch.cuda.Stream(device) for _ in range(1, LANES)], torch.cuda.Event()
