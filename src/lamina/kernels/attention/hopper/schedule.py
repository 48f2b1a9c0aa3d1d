"""Which tile a program takes next, and which of its scores are hidden.

Programs claim *units* from a counter, heaviest first, so that they finish together. A unit is one
tile, or a heavy and a light one. A *lane* is a head of the own side. Row ``r`` of a tile's sequence
sees the other side's rows from ``r + shift - behind`` to ``r + shift + ahead``.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.memory import (
    allocate_barriers,
    allocate_notes,
    await_turn,
    end_turn,
    read_note,
    write_notes,
)
from lamina.kernels.attention.hopper.plan import PLAN_FIELDS, TILE
from lamina.kernels.attention.hopper.shim import Value, gl, jit

# The scheduler never waits for a slot. It posts tile n only after copying queries for n - 1, for
# which every reader must have begun n - 3, and so finished with n - 4.
_SLOTS = gl.constexpr(4)
HUGE_SCORE = gl.constexpr(2.0**24)
"""Beyond this, in base 2, one float32 rounding can more than double a probability."""


class Walk(NamedTuple):
    """The scalars that lay out a kernel's work."""

    sequences: Value
    own_rows: Value
    other_rows: Value
    lanes: Value
    share: Value
    """Lanes that read one key head."""
    behind: Value
    ahead: Value
    bottom_right: Value
    pair_above: Value
    """Where the other side is longer than this, a unit is two tiles from opposite ends."""
    resident: Value
    """Rows of the other side that should fit in L2 together. Lanes go in sections of that size."""


class Tile(NamedTuple):
    """One tile. Rows count from the end of their sequence, as ragged maps want them."""

    blocks: Value
    """How many blocks of the other side it meets: at least 1, or 0 when no tile is left."""
    batch: Value
    lane: Value
    own_end: Value
    own_row: Value
    other_end: Value
    other_row: Value
    """Where the first block starts."""
    low: Value
    high: Value
    """The first and last row of the other side that the tile's first row may see."""
    sequence: Value
    own_length: Value
    other_length: Value
    second: Value
    """1 in the second tile of a unit."""


_FIELDS = gl.constexpr(len(Tile._fields))


class Board(NamedTuple):
    """Where the scheduling warp posts tiles for the others."""

    notes: Value
    posted: Value


@jit
def allocate_board() -> Board:
    """An empty board."""
    return Board(allocate_notes(_SLOTS * _FIELDS), allocate_barriers(_SLOTS, 1))


@jit
def _post(board: Board, number: gl.tensor, tile: Value) -> None:
    write_notes(board.notes, (number & (_SLOTS - 1)) * _FIELDS, tile)
    end_turn(board.posted, number)


@jit
def read_tile(board: Board, number: gl.tensor) -> Tile:
    """This program's tile ``number``, already posted. Fields that are not used cost nothing."""
    first = (number & (_SLOTS - 1)) * _FIELDS
    return Tile(
        read_note(board.notes, first),
        read_note(board.notes, first + 1),
        read_note(board.notes, first + 2),
        read_note(board.notes, first + 3),
        read_note(board.notes, first + 4),
        read_note(board.notes, first + 5),
        read_note(board.notes, first + 6),
        read_note(board.notes, first + 7),
        read_note(board.notes, first + 8),
        read_note(board.notes, first + 9),
        read_note(board.notes, first + 10),
        read_note(board.notes, first + 11),
        read_note(board.notes, first + 12),
    )


@jit
def await_tile(board: Board, number: gl.tensor) -> Tile:
    """Wait for this program's tile ``number``."""
    await_turn(board.posted, number)
    return read_tile(board, number)


@jit
def _seek(plan: gl.tensor, walk: Walk, place: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """The entry of the plan that holds ``unit``. It is never before ``place``."""
    passed = 32
    while passed == 32:
        entries = place + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        ends = gl.load(plan + gl.minimum(entries, walk.sequences - 1) * PLAN_FIELDS)
        passed = gl.sum((ends <= unit).to(gl.int32), 0)
        place += passed
    return place


@jit
def _split(
    walk: Walk, left: gl.tensor, lanes: gl.tensor, units: gl.tensor, rows: gl.tensor
) -> Value:
    """The lane of the unit that ``left`` others follow, and its rank there, heaviest first.

    Counting from the end makes the last section a whole one, which evens out the finish.
    """
    width = gl.minimum(gl.maximum(walk.resident // gl.maximum(rows, 1) * walk.share, 1), lanes)
    first = left // (width * units) * width
    left -= first * units
    width = gl.minimum(width, lanes - first)
    return lanes - 1 - first - left % width, units - 1 - left // width


@jit
def _units(walk: Walk, own: gl.tensor, other: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """The units in one lane of a sequence of these lengths."""
    return gl.cdiv(own, gl.where(other > walk.pair_above, 2 * ROWS, ROWS))


@jit
def _find(
    plan: gl.tensor,
    walk: Walk,
    place: gl.tensor,
    unit: gl.tensor,
    total: gl.tensor,
    BY_HEAD: gl.constexpr,
    ROWS: gl.constexpr,
) -> Value:
    """The sequence, lane and rank of ``unit``, which entry ``place`` of the plan holds."""
    if plan is None:  # Every sequence is whole, so a section may span several.
        own, other = walk.own_rows, walk.other_rows
        lanes = walk.sequences * walk.lanes
        lane, rank = _split(walk, total - 1 - unit, lanes, _units(walk, own, other, ROWS), other)
        if BY_HEAD:
            batch, lane = lane % walk.sequences, lane // walk.sequences
        else:
            batch, lane = lane // walk.lanes, lane % walk.lanes
        sequence = (batch, own, own, other, other)
    else:
        entry = plan + place * PLAN_FIELDS
        own, other = gl.load(entry + 3), gl.load(entry + 5)
        left = gl.load(entry) - 1 - unit
        lane, rank = _split(walk, left, walk.lanes, _units(walk, own, other, ROWS), other)
        sequence = (gl.load(entry + 1), gl.load(entry + 2), own, gl.load(entry + 4), other)
    return sequence, lane, rank


@jit
def _tile(
    walk: Walk,
    sequence: Value,
    place: Value,
    BLOCK: gl.constexpr,
    ALIGN: gl.constexpr,
    ROWS: gl.constexpr,
) -> Tile:
    batch, own_end, own_length, other_end, other_length = sequence
    number, lane, row, second = place
    diagonal = row + walk.bottom_right * (other_length - own_length) - other_length
    low, high = diagonal - walk.behind, diagonal + walk.ahead
    begin = gl.minimum(gl.maximum(low, -other_length), 0)
    if ALIGN > 1:
        begin -= (begin + other_length) & (ALIGN - 1)
    stop = gl.minimum(high + gl.minimum(own_length - row, ROWS), 0)
    # A tile that sees nothing takes one hidden block, which gives zeros with no special case.
    blocks = gl.maximum(gl.cdiv(stop - begin, BLOCK), 1)
    return Tile(
        blocks,
        batch,
        lane,
        own_end,
        row - own_length,
        other_end,
        begin,
        low,
        high,
        number,
        own_length,
        other_length,
        second,
    )


@jit
def deal_tiles(
    plan: gl.tensor,
    counter: gl.tensor,
    walk: Walk,
    feed: gl.constexpr,
    arguments: Value,
    BLOCK: gl.constexpr,
    HEAVY_END: gl.constexpr,
    ALIGN: gl.constexpr = 1,
    BY_HEAD: gl.constexpr = False,
    ROWS: gl.constexpr = TILE,
) -> None:
    """Claim tiles, and post them on ``arguments[0].board``, until none is left.

    ``feed(arguments, walk, tile, number, turn, second)`` issues a tile's copies and returns the
    next turn of its rings. The next claim waits for that, since an early one spoils the balance.
    ``HEAVY_END`` is 1 if a sequence's last tile is its heaviest, and 0 if its first is. Blocks
    start at a multiple of ``ALIGN`` rows of their sequence. ``BY_HEAD`` takes one lane of all whole
    sequences before the next, so that they share a bias in L2.
    """
    if plan is None:
        total = walk.sequences * walk.lanes * _units(walk, walk.own_rows, walk.other_rows, ROWS)
    else:
        total = gl.load(plan + (walk.sequences - 1) * PLAN_FIELDS)
    board, unit = arguments[0].board, gl.program_id(0)
    place, number, turn = 0, 0, 0
    while unit < total:
        if plan is not None:
            place = _seek(plan, walk, place, unit)
        sequence, lane, rank = _find(plan, walk, place, unit, total, BY_HEAD, ROWS)
        mirror = gl.cdiv(sequence[2], ROWS) - 1 - rank
        for second in range(1 + ((sequence[4] > walk.pair_above) & (rank < mirror))):
            index = rank if second == HEAVY_END else mirror
            n = sequence[0] if plan is None else gl.load(plan + place * PLAN_FIELDS + 6)
            tile = _tile(walk, sequence, (n, lane, index * ROWS, second), BLOCK, ALIGN, ROWS)
            _post(board, number, tile)
            turn = feed(arguments, walk, tile, number, turn, second)
            number += 1
        unit = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    _post(board, number, (0,))


@jit
def hide_before(scores: gl.tensor, first: gl.tensor) -> gl.tensor:
    """``scores`` with -inf before each row's ``first`` visible column."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    # A thread's columns differ only outside bits 1 and 2, so this compares with constants.
    return gl.where(
        (columns & ~6)[None, :] >= first[:, None] - (columns & 6)[None, :], scores, -float("inf")
    )


@jit
def hide_after(scores: gl.tensor, last: gl.tensor) -> gl.tensor:
    """``scores`` with -inf after each row's ``last`` visible column."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(
        (columns & ~6)[None, :] <= last[:, None] - (columns & 6)[None, :], scores, -float("inf")
    )
