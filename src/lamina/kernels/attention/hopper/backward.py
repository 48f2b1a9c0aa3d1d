"""The backward kernel.

A tile is 128 keys. It meets the queries of several heads, so dK and dV are summed over a group in
registers. Scores are computed transposed. Each warpgroup puts its half of dS in shared memory, and
a step later takes half of the product dS K, which the copy engine adds to a float32 dQ. That lag
keeps either warpgroup from waiting for the other. The order of the additions is not fixed.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.memory import (
    Ring,
    accumulator_layout,
    allocate_barriers,
    allocate_notes,
    allocate_ring,
    allocate_tiles,
    as_operand,
    await_space,
    await_turn,
    end_turn,
    fill,
    hand_over,
    locate,
    read_note,
    stage,
    start_product,
    write_notes,
    write_out,
)
from lamina.kernels.attention.hopper.schedule import (
    HUGE_SCORE,
    TILE,
    Board,
    Tile,
    Walk,
    allocate_board,
    await_tile,
    deal_tiles,
    hide_after,
    hide_before,
    read_tile,
)
from lamina.kernels.attention.hopper.shim import (
    Value,
    fence_async_shared,
    gl,
    jit,
    reinterpret,
    sync_warps,
    tma_add,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

_LOG2_E = gl.constexpr(1.4426950408889634)
# Notes on each step. They outlive the step's buffers, since dQ lags, so they have more slots.
_LOW, _HIGH, _KEYS_LEFT, _DQ_PLANE, _DQ_END, _DQ_ROW = map(gl.constexpr, range(6))


class _Shared(NamedTuple):
    board: Board
    k: Ring
    v: Ring
    q: Ring
    dout: Ring
    lse: Value
    delta: Value
    notes: Value
    ds: Value
    ds_full: Value
    outbox: Value


@jit
def _notes_of(turn: gl.tensor) -> gl.tensor:
    return (turn & 3) * 8


@jit
def _feed_keys_and_values(
    shared: _Shared, k: Value, v: Value, k_head: gl.tensor, v_head: gl.tensor, share: gl.tensor
) -> None:
    number = 0
    while await_tile(shared.board, number).blocks > 0:
        tile = read_tile(shared.board, number)
        head = tile.lane // share
        await_space(shared.v, number)
        fill(shared.v, number, v, locate(tile.batch, tile.own_end, tile.own_row, head * v_head))
        await_space(shared.k, number)
        fill(shared.k, number, k, locate(tile.batch, tile.own_end, tile.own_row, head * k_head))
        number += 1


@jit
def _subtrahend(lse: gl.tensor) -> gl.tensor:
    """What to take from a row's scores, in base 2, to leave its probabilities' logarithms."""
    x = lse * _LOG2_E
    # The rounding error of a huge one could overflow the probabilities, so it is made to err high.
    x += gl.where(gl.abs(x) > HUGE_SCORE, gl.abs(x) / 2**21, 0.0)
    return gl.where(lse == -float("inf"), float("inf"), x)


@jit
def _feed_queries(
    arguments: Value, walk: Walk, tile: Tile, number: gl.tensor, turn: gl.tensor, second: gl.tensor
) -> gl.tensor:
    """Issue a tile's steps, in an order that lets programs share Q, dO and dQ in L2.

    Tiles of a triangle end at the same query, so they start there and walk back together, taking
    every head at each block. A pair's second tile walks forward from the diagonal, which brings it
    level with the other second tiles. Other tiles are of one length, and take one head at a time.
    """
    shared, q, dout, lse, delta, q_head, members, triangular = arguments
    ROWS: gl.constexpr = shared.q.tiles.shape[1]
    for step in range(tile.blocks * members):
        block, member = step % tile.blocks, step // tile.blocks
        if triangular:
            block, member = step // members, step % members
            if second == 0:
                block = tile.blocks - 1 - block
        head, row = tile.lane * members + member, tile.other_row + block * ROWS
        plane = tile.batch * walk.lanes * members + head
        rows = row + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        at = plane.to(gl.int64) * walk.other_rows + tile.other_end + rows
        row_lse = gl.load(lse + at, rows < 0, -float("inf"))
        row_delta = gl.load(delta + at, rows < 0, 0.0)
        notes = (tile.low - row, tile.high - row, -tile.own_row, plane, tile.other_end, row)
        await_space(shared.q, turn)
        write_notes(shared.notes, _notes_of(turn), notes)
        shared.lse.index(turn & 1).store(_subtrahend(row_lse))
        shared.delta.index(turn & 1).store(row_delta)
        sync_warps()
        fill(shared.q, turn, q, locate(tile.batch, tile.other_end, row, head * q_head))
        await_space(shared.dout, turn)
        column = head * shared.q.tiles.shape[2]
        fill(shared.dout, turn, dout, locate(tile.batch, tile.other_end, row, column))
        turn += 1
    return turn


@jit
def _schedule(plan: gl.tensor, counter: gl.tensor, walk: Walk, arguments: Value) -> None:
    deal_tiles(plan, counter, walk, _feed_queries, arguments, arguments[0].q.tiles.shape[1], 0)


@jit
def _resident(ring: Ring) -> Value:
    """A ring's only buffer. A visible 0 would let LLVM hoist its wgmma descriptors, and spill."""
    return ring.tiles.index(
        gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
    )


@jit
def _start_dq(shared: _Shared, k: Value, slot: gl.tensor, GROUP: gl.constexpr) -> Value:
    """Half of dS K, for the step before ``slot``: by columns or, with heads of 64, by rows."""
    ds = shared.ds.index(gl.where(slot == 0, 2, slot - 1))
    if k.shape[1] == 128:
        started = start_product(ds.permute((1, 0)), k.slice(GROUP * 64, 64, 1))
    else:
        started = start_product(ds.slice(GROUP * 64, 64, 1).permute((1, 0)), k)
    return started


@jit
def _add_dq(
    shared: _Shared, target: Value, dq: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr
) -> None:
    notes = _notes_of(turn)
    plane, end = (
        read_note(shared.notes, notes + _DQ_PLANE),
        read_note(shared.notes, notes + _DQ_END),
    )
    row, column = read_note(shared.notes, notes + _DQ_ROW), 0
    if shared.k.tiles.shape[2] == 128:
        column = GROUP * 64
    else:
        row += GROUP * 64
    # Even columns go first in each run of 8, which avoids bank conflicts. The last pass undoes it.
    dq = dq.reshape([64, 8, 4, 2]).permute((0, 1, 3, 2)).reshape([64, 64])
    hand_over(shared.outbox.index(GROUP), dq)
    tma_add(target, locate(plane, end, row, column), shared.outbox.index(GROUP))


@jit
def _hide(scores: gl.tensor, low: gl.tensor, high: gl.tensor, keys_left: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = scores.shape[1]
    keys = gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))
    if (low + 63 > 0) | (keys_left < 64):
        scores = hide_before(scores, gl.where(keys < keys_left, low + keys, ROWS))
    if high < ROWS - 1:
        scores = hide_after(scores, high + keys)
    return scores


@jit
def _step(
    shared: _Shared,
    dq_target: Value,
    state: Value,
    scale: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> Value:
    dk, dv, turn, slot = state
    SIZE: gl.constexpr = dk.shape[1]
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator_layout(shared.q.tiles.shape[1]))
    k, v = _resident(shared.k), _resident(shared.v)
    q, dout = stage(shared.q, turn), stage(shared.dout, turn)

    await_turn(shared.q.full, turn)
    scoring = start_product(k.slice(GROUP * 64, 64), q.permute((1, 0)))
    await_turn(shared.dout.full, turn)
    weighing = start_product(v.slice(GROUP * 64, 64), dout.permute((1, 0)))
    low = read_note(shared.notes, _notes_of(turn) + _LOW) + GROUP * 64
    high = read_note(shared.notes, _notes_of(turn) + _HIGH) + GROUP * 64
    keys_left = read_note(shared.notes, _notes_of(turn) + _KEYS_LEFT) - GROUP * 64
    scores = _hide(warpgroup_mma_wait(1, deps=[scoring]), low, high, keys_left)
    p = gl.exp2(scores * scale - shared.lse.index(turn & 1).load(BY_QUERY)[None, :])
    dp, p = warpgroup_mma_wait(0, deps=[weighing, p])
    ds = (p * (dp - shared.delta.index(turn & 1).load(BY_QUERY)[None, :])).to(q.dtype)
    p = as_operand(p.to(q.dtype), SIZE)

    # Once the other warpgroup has stored its last dS, it has also finished reading this slot.
    await_turn(shared.ds_full, turn - 1)
    shared.ds.index(slot).slice(GROUP * 64, 64).store(ds)
    ds = as_operand(ds, SIZE)
    fence_async_shared()
    end_turn(shared.ds_full, turn)

    summing_dq = _start_dq(shared, k, slot, GROUP)
    summing_dk = warpgroup_mma(ds, q, dk, is_async=True)
    summing_dv = warpgroup_mma(p, dout, dv, is_async=True)
    dq = warpgroup_mma_wait(2, deps=[summing_dq])
    if step > 0:  # the first step multiplied a stale dS
        _add_dq(shared, dq_target, dq, turn - 1, GROUP)
    dk, ds = warpgroup_mma_wait(1, deps=[summing_dk, ds])
    end_turn(shared.q.free, turn)
    dv, p = warpgroup_mma_wait(0, deps=[summing_dv, p])
    end_turn(shared.dout.free, turn)
    return dk, dv, turn + 1, gl.where(slot == 2, 0, slot + 1)


@jit
def _finish(
    shared: _Shared,
    targets: Value,
    state: Value,
    scale: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """Make up dQ's lag, and write dK and dV."""
    dq_target, dk_target, dv_target = targets
    dk, dv, turn, slot = state
    SIZE: gl.constexpr = dk.shape[1]
    outbox = reinterpret(
        shared.outbox.index(GROUP), dk_target.dtype, [128 // SIZE, 64, SIZE], shared.k.tiles.layout
    ).index(0)
    end_turn(shared.v.free, number)
    await_turn(shared.ds_full, turn - 1)
    summing_dq = _start_dq(shared, _resident(shared.k), slot, GROUP)
    tile = read_tile(shared.board, number)
    at = locate(tile.batch, tile.own_end, tile.own_row + GROUP * 64, tile.lane * SIZE)
    write_out(dv_target, at, outbox, dv)
    dq = warpgroup_mma_wait(0, deps=[summing_dq])
    end_turn(shared.k.free, number)
    write_out(dk_target, at, outbox, dk * (scale / _LOG2_E))
    _add_dq(shared, dq_target, dq, turn - 1, GROUP)


@jit
def _differentiate(
    shared: _Shared, targets: Value, scale: gl.tensor, members: gl.tensor, GROUP: gl.constexpr
) -> None:
    SIZE: gl.constexpr = shared.k.tiles.shape[2]
    number, turn, slot = 0, 0, 0
    while await_tile(shared.board, number).blocks > 0:
        steps = read_tile(shared.board, number).blocks * members
        gl.assume(steps > 0)
        dk = gl.zeros([64, SIZE], gl.float32, accumulator_layout(SIZE))
        dv = gl.zeros([64, SIZE], gl.float32, accumulator_layout(SIZE))
        await_turn(shared.k.full, number)
        await_turn(shared.v.full, number)
        for step in range(steps):
            dk, dv, turn, slot = _step(shared, targets[0], (dk, dv, turn, slot), scale, step, GROUP)
        _finish(shared, targets, (dk, dv, turn, slot), scale, number, GROUP)
        number += 1
    tma_store_wait(0)


@jit(do_not_specialize=[*Walk._fields, "q_head", "k_head", "v_head", "members", "triangular"])
def hopper_attention_backward(
    q: Value,
    k: Value,
    v: Value,
    dout: Value,
    lse: gl.tensor,
    delta: gl.tensor,
    plan: gl.tensor,
    counter: gl.tensor,
    dq: Value,
    dk: Value,
    dv: Value,
    q_head: gl.tensor,
    k_head: gl.tensor,
    v_head: gl.tensor,
    scale: gl.tensor,
    members: gl.tensor,
    triangular: gl.tensor,
    sequences: gl.tensor,
    own_rows: gl.tensor,
    other_rows: gl.tensor,
    lanes: gl.tensor,
    share: gl.tensor,
    behind: gl.tensor,
    ahead: gl.tensor,
    bottom_right: gl.tensor,
    pair_above: gl.tensor,
    resident: gl.tensor,
) -> None:
    """A lane is ``members`` query heads, and has its own head of ``dk`` and ``dv``.

    ``scale`` includes log2(e); ``*_head`` are strides. Padding is left unwritten.
    """
    walk = Walk(
        sequences,
        own_rows,
        other_rows,
        lanes,
        share,
        behind,
        ahead,
        bottom_right,
        pair_above,
        resident,
    )
    ROWS: gl.constexpr = q.block_shape[3]
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shared = _Shared(
        allocate_board(),
        allocate_ring(k, 1, 2),
        allocate_ring(v, 1, 2),
        allocate_ring(q, 2, 2),
        allocate_ring(dout, 2, 2),
        gl.allocate_shared_memory(gl.float32, [2, ROWS], FLAT),
        gl.allocate_shared_memory(gl.float32, [2, ROWS], FLAT),
        allocate_notes(32),
        allocate_tiles(q.dtype, 3, TILE, ROWS),
        allocate_barriers(2, 2),
        allocate_tiles(gl.float32, 2, 64, 64),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (shared, (dq, dk, dv), scale, members, gl.constexpr(0))),
            (_differentiate, (shared, (dq, dk, dv), scale, members, gl.constexpr(1))),
            (
                _schedule,
                (plan, counter, walk, (shared, q, dout, lse, delta, q_head, members, triangular)),
            ),
            (_feed_keys_and_values, (shared, k, v, k_head, v_head, share)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
