"""Backward's shared memory, and the warp that fills it."""

from typing import NamedTuple

from lamina.kernels.attention.fp8.casts import DS_GAIN
from lamina.kernels.attention.fp8.operands import as_note, blocks_of, find_end
from lamina.kernels.attention.fp8.units import DOUT, RECORD, TOP, Q, V
from lamina.kernels.attention.hopper.memory import (
    await_turn,
    write_notes,
)
from lamina.kernels.attention.hopper.schedule import (
    Board,
    Tile,
    Walk,
    deal_tiles,
)
from lamina.kernels.attention.hopper.shim import (
    Value,
    gl,
    jit,
    mbarrier,
    tma_load,
)

STAGES = gl.constexpr(4)
# Notes on each step. They outlive the step's buffers, since dQ lags, so they have more slots.
LOW, HIGH, KEYS_LEFT, PLACE = map(gl.constexpr, range(4))
# Notes on each tile.
DK_GAIN, DV_GAIN, BATCH, END = map(gl.constexpr, range(4))


class Keys(NamedTuple):
    """What stays for a tile: maps, or their buffers."""

    k: Value
    steps: Value
    v: Value
    k_transposed: Value


class Queries(NamedTuple):
    """What a step takes: maps, or their rings of buffers."""

    q: Value
    steps: Value
    dout: Value
    q_transposed: Value
    dout_transposed: Value
    lse: Value
    delta: Value


class Shared(NamedTuple):
    """All that the warps share."""

    board: Board
    notes: Value
    keys: Keys
    keys_full: Value
    keys_free: Value
    queries: Queries
    full: Value
    free: Value
    ds: Value
    ds_full: Value
    outbox: Value


@jit
def step_notes(turn: gl.tensor) -> gl.tensor:
    """Where a step's notes start."""
    return (turn & 7) * 4


@jit
def tile_notes(number: gl.tensor) -> gl.tensor:
    """Where a tile's notes start."""
    return 32 + (number & 1) * 4


@jit
def _load_keys(shared: Shared, keys: Keys, place: gl.tensor) -> None:
    SIZE: gl.constexpr = keys.k.block_shape[1]
    full = shared.keys_full.index(0)
    mbarrier.expect(full, 3 * keys.k.block_type.nbytes + 2 * keys.steps.block_type.nbytes)
    tma_load(keys.k, [place, 0], full, shared.keys.k.index(0))
    tma_load(keys.v, [place, 0], full, shared.keys.v.index(0))
    for half in gl.static_range(2):
        at = [(place // 64 + half) * SIZE, 0]
        tma_load(keys.k_transposed, at, full, shared.keys.k_transposed.index(half))
        tma_load(keys.steps, [place + 64 * half], full, shared.keys.steps.index(half))


@jit
def _load_queries(shared: Shared, queries: Queries, place: gl.tensor, turn: gl.tensor) -> None:
    ROWS: gl.constexpr = queries.q.block_shape[0]
    slot, chunk = turn & (STAGES - 1), place // ROWS * queries.q.block_shape[1]
    full, into = shared.full.index(slot), shared.queries
    mbarrier.expect(full, 4 * queries.q.block_type.nbytes + 3 * queries.lse.block_type.nbytes)
    tma_load(queries.q, [place, 0], full, into.q.index(slot))
    tma_load(queries.dout, [place, 0], full, into.dout.index(slot))
    tma_load(queries.q_transposed, [chunk, 0], full, into.q_transposed.index(slot))
    tma_load(queries.dout_transposed, [chunk, 0], full, into.dout_transposed.index(slot))
    tma_load(queries.steps, [place], full, into.steps.index(slot))
    tma_load(queries.lse, [place], full, into.lse.index(slot))
    tma_load(queries.delta, [place], full, into.delta.index(slot))


@jit
def _feed(
    arguments: Value, walk: Walk, tile: Tile, number: gl.tensor, turn: gl.tensor, second: gl.tensor
) -> gl.tensor:
    """Issue a tile's steps, in the order of ``hopper``'s backward, which shares them in L2."""
    shared, keys, queries, records, q_starts, kv_starts, numbers = arguments
    scale, q_places, kv_places, members, triangular = numbers
    ROWS: gl.constexpr = queries.q.block_shape[0]
    blocks = blocks_of(tile, ROWS)
    batch, end, kv_end = find_end(kv_starts, tile.batch, tile.own_end, walk.own_rows)
    q_end = find_end(q_starts, tile.batch, tile.other_end, walk.other_rows)[2]
    record = records + ((tile.batch * walk.lanes + tile.lane) // walk.share).to(gl.int64) * RECORD
    dk_gain = scale / DS_GAIN * gl.load(record + Q) * gl.load(record + V) * gl.load(record + DOUT)
    notes = as_note(dk_gain), as_note(gl.load(record + DOUT) / TOP), batch, end
    # This wait also keeps the board from running over the tiles that are still being read.
    await_turn(shared.keys_free, number - 1)
    write_notes(shared.notes, tile_notes(number), notes)
    _load_keys(shared, keys, tile.lane // walk.share * kv_places + kv_end + tile.own_row)
    for step in range(blocks.total * members):
        block, member = step % blocks.total, step // blocks.total
        if triangular:
            block, member = step // members, step % members
            if second == 0:
                block = blocks.total - 1 - block
        row = blocks.row + block * ROWS
        place = (tile.lane * members + member) * q_places + q_end + row
        await_turn(shared.free, turn - STAGES)
        write_notes(
            shared.notes, step_notes(turn), (tile.low - row, tile.high - row, -tile.own_row, place)
        )
        _load_queries(shared, queries, place, turn)
        turn += 1
    return turn


@jit
def schedule(plan: gl.tensor, counter: gl.tensor, walk: Walk, arguments: Value) -> None:
    """Claim tiles and issue their copies, until none is left."""
    deal_tiles(plan, counter, walk, _feed, arguments, arguments[2].q.block_shape[0], 0)
