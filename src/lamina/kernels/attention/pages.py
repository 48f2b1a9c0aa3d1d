"""Reading keys and values through a page table, whose entries are clamped to the pool."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention.arguments import VECTOR, Call, counts, seal, unseal
from lamina.kernels.attention.tiles import clamp


class Pool(NamedTuple):
    """The number of pages, the tokens in each, and the entries in a row of the table."""

    pages: Any
    page_size: Any
    table_width: Any


def sealed_pool(call: Call) -> Pool:
    """The pool that a paged call reads."""
    return seal(Pool(call.pages, call.page_size, call.sizes.kv_rows // call.page_size))


@triton.jit
def find_slots(
    table: tl.tensor, sealed: tl.tensor, number: tl.tensor, keys: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The page of each of sequence ``number``'s ``keys``, and its row there.

    Loops ask one turn ahead: Triton's own pipelining of this load drains all the others.
    """
    pool = Pool(*counts(sealed))
    entry = (keys.to(tl.uint32) // pool.page_size.to(tl.uint32)).to(tl.int32)
    page = tl.load(table + number.to(tl.int64) * pool.table_width + entry, keys < end, 0)
    return page, keys - entry * pool.page_size


@triton.jit
def slot_pointers(
    cache: tl.tensor, strides: tl.tensor, sealed: tl.tensor, slots: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Where one head starts in each of ``slots``."""
    page, row = clamp(slots[0], 0, Pool(*counts(sealed)).pages - 1), slots[1]
    offsets = page * unseal(strides.batch) + row * unseal(strides.row)
    return cache + head * unseal(strides.head) * VECTOR + offsets * VECTOR


@triton.jit
def load_slots(
    pointers: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile of the rows at ``pointers``, with zeros for those that are not ``real``."""
    columns = column + tl.arange(0, COLUMNS)[None, :]
    return tl.load(pointers[:, None] + columns, real[:, None] & (columns < width), 0.0)


@triton.jit
def find_owner(
    cu: tl.tensor, batch: tl.tensor, item: tl.tensor, unit: tl.tensor, SPARE: tl.constexpr
) -> tl.tensor:
    """The last sequence ``n`` whose first item, ``cu[n] // unit + SPARE * n``, is ``item`` or less.

    Counting takes one trip to memory where a bisection takes several, which a short kernel feels.
    """
    owner = 0
    for first in tl.range(1, batch, 256, num_stages=1):
        numbers = first + tl.arange(0, 256)
        starts = tl.load(cu + numbers, numbers < batch, 0) // unit + SPARE * numbers
        owner += tl.sum(((numbers < batch) & (starts <= item)).to(tl.int32))
    return owner
