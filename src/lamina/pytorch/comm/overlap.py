"""GEMMs in chunks of rows, each computed while the next one travels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lamina.planning.overlap_schedule import LANES, Step
from lamina.pytorch.comm.links import Link, add_up


def gather_gemm(
    link: Link,
    steps: Sequence[Step],
    shard: Tensor,
    multiply: Callable[[Tensor, int], object],
    keep: bool,
) -> Tensor | None:
    """Call ``multiply(chunk, first row)`` on each chunk of the gathered matrix as it arrives.

    With ``keep``, return that matrix. ``multiply`` may run on another stream, so it writes into
    memory that the caller allocated.
    """
    (own, *remote), rows = steps, shard.shape[0]
    whole = shard.new_empty((link.team.size, *shard.shape))
    arrivals = link.fetch(shard, whole, remote)
    with lanes(shard) as enter:
        multiply(shard, own.owner * rows)
        for (lane, owner, _, start, stop), arrival in zip(remote, arrivals, strict=True):
            enter(lane)
            arrival.wait()
            multiply(whole[owner, start:stop], owner * rows + start)
    link.synchronize()
    if not keep:
        return None
    whole[own.owner].copy_(shard)
    return whole.flatten(0, 1)


def gemm_scatter(
    link: Link,
    steps: Sequence[Step],
    like: Tensor,
    width: int,
    dtype: torch.dtype,
    multiply: Callable[[int, Tensor], object],
) -> Tensor:
    """This rank's rows of the sum of all ranks' products, each chunk sent as soon as it is made.

    ``multiply(first row, out)`` computes a chunk. The result is on the device of ``like``.
    """
    *remote, own = steps
    shape = (link.team.size, own.stop, width)
    products, inbox = like.new_empty(shape, dtype=dtype), link.inbox(like, shape, dtype)
    deliveries = []
    with lanes(like) as enter:
        for step in remote:
            enter(step.lane)
            product = products[step.owner, step.start : step.stop]
            multiply(step.owner * own.stop + step.start, product)
            deliveries.append(link.deliver(product, inbox, step))
        enter(own.lane)
        multiply(own.owner * own.stop, inbox[own.owner])
    for delivery in deliveries:
        delivery.wait()
    return add_up(link, inbox)


@contextmanager
def lanes(like: Tensor) -> Iterator[Callable[[int], None]]:
    """Give a function that switches lanes. Lane 0, the current stream, finally waits for all."""
    if not like.is_cuda:
        yield lambda lane: None
        return
    main = torch.cuda.current_stream(like.device)
    streams = (main, *_side_streams(like.device))
    for stream in streams[1:]:
        stream.wait_stream(main)
    try:
        yield lambda lane: torch.cuda.set_stream(streams[lane])
    finally:
        torch.cuda.set_stream(main)
        for stream in streams[1:]:
            main.wait_stream(stream)


@cache
def _side_streams(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device) for _ in range(1, LANES)]
