"""Reading keys and values through a page table, whose entries are clamped to the pool."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention.arguments import VECTOR, Call, counts, seal, unseal
from lamina.kernels.attention.tiles import clamp

_TILES_AHEAD = tl.constexpr(32)


class Pool(NamedTuple):
    """The number of pages, the tokens in each, and the entries in a row of the table."""

    pages: Any
    page_size: Any
    table_width: Any


def sealed_pool(call: Call) -> Pool:
    """The pool that a paged call reads."""
    return seal(Pool(call.pages, call.page_size, call.sizes.kv_rows // call.page_size))


def tiles_stay_in_one_page(call: Call, keys: int) -> bool:
    """The value of ``IN_ONE_PAGE`` for tiles of ``keys``."""
    return call.page_size % keys == 0 or call.page_size == call.sizes.kv_rows


@triton.jit
def find_slots(
    table: tl.tensor, sealed: tl.tensor, number: tl.tensor, keys: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The page of each of sequence ``number``'s ``keys``, and its row there."""
    pool = Pool(*counts(sealed))
    entry = (keys.to(tl.uint32) // pool.page_size.to(tl.uint32)).to(tl.int32)
    page = tl.load(table + number.to(tl.int64) * pool.table_width + entry, keys < end, 0)
    return page, keys - entry * pool.page_size


@triton.jit
def start_walk(
    table: tl.tensor,
    sealed: tl.tensor,
    number: tl.tensor,
    key: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The slots of a tile's keys; if no tile crosses a page, of the first keys of many tiles."""
    keys = tl.arange(0, _TILES_AHEAD) * KEYS if IN_ONE_PAGE else tl.arange(0, KEYS)
    return find_slots(table, sealed, number, key + keys, end)


@triton.jit
def walk(
    table: tl.tensor,
    sealed: tl.tensor,
    number: tl.tensor,
    slots: tl.tensor,
    turn: tl.tensor,
    key: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the tile at ``key`` lies, and the ``slots`` to bring to the loop's next turn.

    A read of the table queues behind the tiles in flight, so it comes early, and rarely if it can.
    Left to Triton's own pipelining, it would wait for all of them in every turn.
    """
    if IN_ONE_PAGE:
        current = tl.cast(turn, tl.int32) % _TILES_AHEAD
        here = [tl.sum(tl.where(tl.arange(0, _TILES_AHEAD) == current, part, 0)) for part in slots]
        spent = current == _TILES_AHEAD - 1
        page, row = start_walk(table, sealed, number, key + KEYS, end * spent, KEYS, True)
        slots = (tl.where(spent, page, slots[0]), tl.where(spent, row, slots[1]))
    else:
        here, slots = slots, start_walk(table, sealed, number, key + KEYS, end, KEYS, False)
    return here, slots


@triton.jit
def tile_pointers(
    cache: tl.tensor,
    strides: tl.tensor,
    sealed: tl.tensor,
    here: tl.tensor,
    head: tl.tensor,
    KEYS: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,
) -> tl.tensor:
    """Where one head starts in each row of the tile that :func:`walk` found."""
    page, row = clamp(here[0], 0, Pool(*counts(sealed)).pages - 1), here[1]
    stride = unseal(strides.row).to(tl.int32) * VECTOR
    cache += (head * unseal(strides.head) + page * unseal(strides.batch)) * VECTOR
    cache += row.to(tl.int64) * stride
    return cache + tl.arange(0, KEYS) * stride if IN_ONE_PAGE else cache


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
def find_owner(cu: tl.tensor, batch: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before ``token``.

    Counting takes one trip to memory where a bisection takes several, which a short kernel feels.
    """
    owner = 0
    for first in tl.range(1, batch, 256, num_stages=1):
        numbers = first + tl.arange(0, 256)
        starts = tl.load(cu + numbers, numbers < batch, 0)
        owner += tl.sum(((numbers < batch) & (starts <= token)).to(tl.int32))
    return owner
