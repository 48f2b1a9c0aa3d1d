"""The tables that tell a program where an expert's rows and matrices are.

``ends`` has, for each expert, the end of its rows, and in the upper 32 bits the end of its tiles of
128 rows. In FP8 each expert's rows begin a new tile, and zeros fill up its last.

``offsets`` has each matrix's distance from the one with the lowest address, in units of 16 bytes.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl

from lamina.common.formats import BLOCK
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, power_of_two

CHUNK = 64
"""The numbers that one launch writes."""


@triton.jit
def write_numbers(table: tl.tensor, numbers: tl.tuple) -> None:
    # As arguments they need no pinned memory, and a CUDA graph keeps its own copy.
    for index in tl.static_range(len(numbers)):
        tl.store(table + index, numbers[index])


WRITE_NUMBERS = KernelSpec(write_numbers, (1, 1, 1), (), {}, {"num_warps": 1})


def table_size(experts: int) -> int:
    """A table's length. Its last entry is repeated to fill it."""
    return power_of_two(max(experts, CHUNK))


def ends_of(sizes: Sequence[int]) -> list[int]:
    """The entries of ``ends`` for blocks of so many rows."""
    return list(accumulate([(size + BLOCK - 1) // BLOCK << 32 | size for size in sizes]))


@triton.jit
def write_ends(bounds: tl.tensor, ends: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr) -> None:
    expert = tl.arange(0, SIZE)
    end = tl.load(bounds + tl.minimum(expert, experts - 1))
    start = tl.load(bounds + tl.minimum(expert, experts) - 1, expert > 0, 0)
    tl.store(ends + expert, (tl.cumsum((end - start + 127) // 128, 0) << 32) | end)


@cached_spec
def ends_spec(experts: int) -> KernelSpec:
    """``ends``, from the int64 end of each expert's rows."""
    size = table_size(experts)
    scalars = {"experts": experts, "SIZE": size}
    return KernelSpec(write_ends, (1, 1, 1), (Buffer((size,), "int64"),), scalars)


@triton.jit
def count_tiles(ends: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The tiles of all experts."""
    return (tl.load(ends + SIZE - 1) >> 32).to(tl.int32)


@triton.jit
def owner(ends: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The expert that a tile belongs to, by bisection."""
    expert = tile * 0
    for level in tl.static_range(1, 17):
        if SIZE >> level:
            passed = (tl.load(ends + expert + (SIZE >> level) - 1) >> 32) <= tile
            expert += tl.where(passed, SIZE >> level, 0)
    return expert


@triton.jit
def span(ends: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """An expert's first row, its number of rows, and its first tile."""
    start = tl.where(expert > 0, tl.load(ends + tl.maximum(expert - 1, 0)), 0)
    rows = (tl.load(ends + expert) - start).to(tl.int32)
    return start.to(tl.int32), rows, (start >> 32).to(tl.int32)
