"""Reading keys and values through a page table, whose entries are clamped to the pool.

An FP8 cache is read as int16, two channels at a time: tensor cores' operands can be transposed on
their way from shared memory only in units of 16 bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention.arguments import VECTOR, Call, counts, seal, unseal
from lamina.kernels.attention.tiles import clamp
from lamina.kernels.widen import widen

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
        spent = current == _TILES_AHEAD - 1  # a branch on this would stop Triton's pipelining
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
    STEP: tl.constexpr = None,
) -> tl.tensor:
    """Where one head starts in each row of the tile that :func:`walk` found.

    ``STEP`` is the stride from row to row, if that is compiled in.
    """
    page, row = clamp(here[0], 0, Pool(*counts(sealed)).pages - 1), here[1]
    stride = unseal(strides.row).to(tl.int32) * VECTOR if STEP is None else STEP
    cache += head * unseal(strides.head) * VECTOR
    cache += page * unseal(strides.batch) * VECTOR + row.to(tl.int64) * stride
    return cache + tl.arange(0, KEYS) * stride if IN_ONE_PAGE else cache


@triton.jit
def load_slots(
    pointers: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of the rows at ``pointers``, with zeros for those that are not ``real``.

    Triton does not pipeline the load of a product's left operand if that is transposed later.
    """
    ALONG: tl.constexpr = 0 if TRANSPOSED else 1
    columns = (column + tl.arange(0, COLUMNS)).expand_dims(1 - ALONG)
    inside = real.expand_dims(ALONG) & (columns < width)
    return tl.load(pointers.expand_dims(ALONG) + columns, inside, 0)


@triton.jit
def load_pairs(
    pointers: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """:func:`load_slots` for FP8: the even and the odd channels, unscaled, in float16."""
    first, end = tl.cast(column, tl.int32) // 16 * VECTOR, width // 16 * VECTOR
    pairs = load_slots(pointers, real, first, end, COLUMNS // 2, TRANSPOSED)
    return widen(pairs, False), widen(pairs, True)


@triton.jit
def _scale_pointers(
    scales: tl.tensor, sealed: tl.tensor, here: tl.tensor, head: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Each of them points to a key's scale and its value's, as one int32."""
    pool = Pool(*counts(sealed))
    page = clamp(here[0], 0, pool.pages - 1).to(tl.int64)
    return scales + (page * heads + head) * pool.page_size + here[1]


@triton.jit
def load_scales(
    scales: tl.tensor,
    sealed: tl.tensor,
    here: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    IN_ONE_PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scales of a tile's keys and of its values; 0 for those that are not ``real``."""
    pointers = _scale_pointers(scales, sealed, here, head, heads)
    if IN_ONE_PAGE:
        pointers += tl.arange(0, real.shape[0])
    both = tl.load(pointers, real, 0)
    return (both << 16).to(tl.float32, bitcast=True), (both & -65536).to(tl.float32, bitcast=True)


@triton.jit
def load_cached(
    pointers: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """:func:`load_slots`, which decodes FP8 with each row's ``scale``."""
    if pointers.dtype.element_ty == tl.int16:
        even, odd = load_pairs(pointers, real, column, width, COLUMNS)
        tile = (tl.interleave(even, odd).to(tl.float32) * scale[:, None]).to(DTYPE)
    else:
        tile = load_slots(pointers, real, column, width, COLUMNS)
    return tile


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
