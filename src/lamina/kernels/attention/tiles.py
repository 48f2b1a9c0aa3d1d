"""Where a program's tile lies, and how its rows are read and written.

Offsets from the device are clamped here, and every access is masked by the clamped values.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention.arguments import VECTOR, Schedule, counts, unseal


class Extent(NamedTuple):
    """A sequence's first row, its real tokens, and its rows with the padding after them."""

    start: Any
    length: Any
    slot: Any


class Sequence(NamedTuple):
    """Query ``i`` of sequence ``number`` has its diagonal at key ``i + diagonal``."""

    number: Any
    q: Any
    kv: Any
    diagonal: Any


class Rows(NamedTuple):
    """One head of one sequence in one tensor."""

    pointer: Any
    stride: Any
    extent: Any
    width: Any


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _extent(
    cu: tl.tensor,
    starts: tl.tensor,
    number: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    shape: tl.tensor,
) -> Extent:
    # Masks stand in for branches, so that all the loads are in flight together.
    real, has_next = number >= 0, number + 1 < shape.batch
    start = clamp(tl.load(starts + number, (packed != 0) & real, 0), 0, rows)
    end = clamp(tl.load(starts + number + 1, (packed != 0) & has_next, rows), start, rows)
    counted = (shape.padded != 0) & real
    length = tl.load(cu + number + 1, counted, rows * real) - tl.load(cu + number, counted, 0)
    return Extent(start, clamp(length, 0, end - start), end - start)


@triton.jit
def find_sequence(offsets: tl.tensor, number: tl.tensor, shape: tl.tensor) -> Sequence:
    """Sequence ``number``; -1 stands for the packed rows ahead of the first, all padding."""
    cu_q, cu_kv, starts_q, starts_kv = offsets
    q = _extent(cu_q, starts_q, number, shape.q_rows, shape.q_packed, shape)
    kv = _extent(cu_kv, starts_kv, number, shape.kv_rows, shape.kv_packed, shape)
    return Sequence(tl.maximum(number, 0), q, kv, (kv.length - q.length) * shape.bottom_right)


@triton.jit
def find_tile(
    offsets: tl.tensor,
    sealed_schedule: tl.tensor,
    shape: tl.tensor,
    TILE: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """This program's sequence, its head, and its first row, which may lie beyond the slot."""
    schedule = Schedule(*counts(sealed_schedule))
    section = schedule.span * schedule.tiles
    first_lane, rank = tl.program_id(0) // section * schedule.span, tl.program_id(0) % section
    span = tl.minimum(schedule.span, schedule.lanes - first_lane)
    lane, tile = first_lane + rank % span, rank // span
    if OF_KEYS:
        starts, rows = offsets[3], shape.kv_rows
    else:
        starts, rows = offsets[2], shape.q_rows
        tile = schedule.tiles - 1 - tile  # under a causal mask the last queries take longest
    number = lane // schedule.heads
    if shape.q_packed != 0:
        # Sequence n's first tile is starts[n] // TILE + n + 1, which leaves room for all of it.
        number, beyond, first_tile = number - 1, shape.batch, number
        while beyond - number > 1:
            middle = (number + beyond) // 2
            candidate = clamp(tl.load(starts + middle), 0, rows) // TILE + middle + 1
            reached = candidate <= tile
            number = tl.where(reached, middle, number)
            beyond = tl.where(reached, beyond, middle)
            first_tile = tl.where(reached, candidate, first_tile)
        tile -= first_tile
    return find_sequence(offsets, number, shape), lane % schedule.heads, tile * TILE


@triton.jit
def visible_keys(
    sequence: tl.tensor,
    first: tl.tensor,
    shape: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a tile of queries can see: a multiple of ``KEYS``, and how many tiles follow.

    There is always one: if a loop might not run, ptxas makes all its matrix products wait in turn.
    """
    end = tl.minimum(first + QUERIES, sequence.q.length)
    low = tl.maximum(first + sequence.diagonal - shape.left, 0) // KEYS * KEYS
    high = tl.minimum(end + sequence.diagonal + shape.right, sequence.kv.length)
    return low, tl.maximum(tl.cdiv(tl.where(first < end, high, 0) - low, KEYS), 1)


@triton.jit
def visible_queries(
    sequence: tl.tensor,
    first: tl.tensor,
    shape: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The range of queries that can see a tile of keys, starting at a multiple of ``QUERIES``."""
    end = tl.minimum(first + KEYS, sequence.kv.length)
    low = tl.maximum(first - sequence.diagonal - shape.right, 0) // QUERIES * QUERIES
    high = tl.minimum(end - sequence.diagonal + shape.left, sequence.q.length)
    return low, tl.where(first < end, high, 0)


@triton.jit
def rows_of(
    pointer: tl.tensor,
    strides: tl.tensor,
    number: tl.tensor,
    extent: tl.tensor,
    head: tl.tensor,
    vectors: tl.tensor,
    WIDE: tl.constexpr,
) -> Rows:
    """A head's rows. Unless ``WIDE``, offsets within a tile have 32 bits, which saves registers."""
    stride = unseal(strides.row)
    offset = number * unseal(strides.batch) + extent.start * stride + head * unseal(strides.head)
    if not WIDE:
        stride = stride.to(tl.int32)
    return Rows(pointer + offset * VECTOR, stride * VECTOR, extent, vectors * VECTOR)


@triton.jit
def head_rows(
    tensors: tl.tensor,
    strides: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    shape: tl.tensor,
    WIDE: tl.constexpr,
) -> tuple[Rows, Rows, Rows, Rows]:
    """The rows that query head ``head`` has in q, k, v and a tensor shaped like the output."""
    number, kv_head = sequence.number, head // shape.group
    return (
        rows_of(tensors[0], strides[0], number, sequence.q, head, shape.qk_vectors, WIDE),
        rows_of(tensors[1], strides[1], number, sequence.kv, kv_head, shape.qk_vectors, WIDE),
        rows_of(tensors[2], strides[2], number, sequence.kv, kv_head, shape.v_vectors, WIDE),
        rows_of(tensors[3], strides[3], number, sequence.q, head, shape.v_vectors, WIDE),
    )


@triton.jit
def _tile_of(
    rows: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, columns = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    corner = rows.pointer + tl.cast(first, tl.int64) * rows.stride
    return corner + (row * rows.stride + columns), (row < count - first) & (columns < rows.width)


@triton.jit
def load_tile(
    rows: tl.tensor, first: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The tile at row ``first`` and ``column``. Padding is never read: it comes back as zeros."""
    pointers, inside = _tile_of(rows, first, column, rows.extent.length, ROWS, COLUMNS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(rows: tl.tensor, first: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    """Write a tile's real rows, and zeros to the padding that it covers."""
    real = first + tl.arange(0, tile.shape[0]) < rows.extent.length
    tile = tl.where(real[:, None], tile, 0.0).to(rows.pointer.dtype.element_ty)
    pointers, inside = _tile_of(rows, first, column, rows.extent.slot, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, inside)


@triton.jit
def lse_offset(sequence: tl.tensor, head: tl.tensor, shape: tl.tensor) -> tl.tensor:
    """Where a head of a sequence starts in ``lse`` and the tensors shaped like it."""
    lane = tl.where(shape.q_packed != 0, 0, sequence.number).to(tl.int64) * shape.heads + head
    return lane * shape.q_rows + sequence.q.start


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """``a @ b + total`` in float32, with ``a`` rounded to the type of ``b``. Never TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def streamed_products(
    a: tl.tensor,
    a_first: tl.tensor,
    b: tl.tensor,
    b_first: tl.tensor,
    A_ROWS: tl.constexpr,
    B_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The products of two tiles of rows that are too wide to hold, ``CHUNK`` columns at a time."""
    total = tl.zeros((A_ROWS, B_ROWS), tl.float32)
    for column in range(0, a.width, CHUNK):
        a_tile = load_tile(a, a_first, column, A_ROWS, CHUNK)
        b_tile = load_tile(b, b_first, column, B_ROWS, CHUNK)
        if a_tile.dtype == tl.float32:
            # Short sums round less than one long one. Triton would fold an addition into the dot.
            total -= dot(a_tile * -1.0, b_tile.T)
        else:
            total = dot(a_tile, b_tile.T, total)
    return total
