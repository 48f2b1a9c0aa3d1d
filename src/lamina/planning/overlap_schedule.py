"""The order in which a GEMM's chunks are computed while other chunks travel between ranks.

The matrix has ``size`` shards of ``rows`` rows, one for each rank. Ranks stand in a ring. At each
distance round it, every rank sends to one rank and receives from one, so no link is shared.
"""

from functools import lru_cache
from typing import NamedTuple

from lamina.kernels.spec import ceil_div

LANES = 4
"""Chunks take turns on this many streams, so that small ones share the GPU."""


class Step(NamedTuple):
    """One GEMM, on rows ``start:stop`` of the shard of ``owner``.

    In a gather those rows first arrive from ``owner``, and the same rows of this rank's shard leave
    for ``partner``. In a scatter their product leaves for ``owner``, and that of ``partner``
    arrives. Nothing travels in the step that this rank owns.
    """

    lane: int
    chunk: int
    """The number of those rows' chunk, from the top of the matrix."""
    owner: int
    partner: int
    start: int
    stop: int


class Schedule(NamedTuple):
    """The steps of one rank, and how they cut the matrix."""

    steps: tuple[Step, ...]
    heights: tuple[int, ...]
    """The rows of each chunk, from the top of the matrix down."""


@lru_cache(maxsize=1024)
def gather_schedule(rank: int, size: int, rows: int, splits: int, unit: int = 1) -> Schedule:
    """All-gather and GEMM. A rank's own shard comes first, which hides the first transfer.

    The matrix is cut ``splits`` ways or more, where multiples of ``unit`` rows allow it.
    """
    return _schedule(rank, size, rows, splits, unit, tuple(range(size)))


@lru_cache(maxsize=1024)
def scatter_schedule(rank: int, size: int, rows: int, splits: int, unit: int = 1) -> Schedule:
    """GEMM and reduce-scatter. A rank's own shard comes last, which hides the last transfer."""
    return _schedule(rank, size, rows, splits, unit, (*range(1, size), 0))


def _schedule(
    rank: int, size: int, rows: int, splits: int, unit: int, distances: tuple[int, ...]
) -> Schedule:
    pieces = ceil_div(splits, size)
    height = max(ceil_div(rows, pieces * unit), 1) * unit
    cuts = [(start, min(start + height, rows)) for start in range(0, rows, height)]
    chunks = [
        ((rank + distance) % size, (rank - distance) % size, *cut)
        for distance in distances
        for cut in (cuts if distance else [(0, rows)])
    ]
    top_down = sorted(chunks)
    steps = (Step(n % LANES, top_down.index(chunk), *chunk) for n, chunk in enumerate(chunks))
    return Schedule(tuple(steps), tuple(stop - start for _, _, start, stop in top_down))
