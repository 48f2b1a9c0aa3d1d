"""The forward kernel.

A warpgroup's step multiplies Q by one block of keys and the previous block's probabilities by their
values, and takes the softmax of the first product while the second runs. Steps run on from one tile
to the next, so the tensor cores do not drain in between.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.memory import (
    Ring,
    accumulator_layout,
    allocate_ring,
    allocate_tiles,
    as_operand,
    await_space,
    await_turn,
    end_turn,
    fill,
    locate,
    stage,
    start_product,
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
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

_LN_2 = gl.constexpr(0.6931471805599453)
# A finite first maximum keeps a row that has seen only hidden keys free of NaN.
_LOWEST = gl.constexpr(-3e38)
# Four partial sums a row, one in each thread that holds a part of it.
_PARTS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)


class _Shared(NamedTuple):
    board: Board
    q: Ring
    k: Ring
    v: Ring
    out: Value


@jit
def _stream(ring: Ring, source: Value, column: gl.tensor, tile: Tile, turn: gl.tensor) -> gl.tensor:
    for block in range(tile.blocks):
        row = tile.other_row + block * TILE
        await_space(ring, turn + block)
        fill(ring, turn + block, source, locate(tile.batch, tile.other_end, row, column))
    return turn + tile.blocks


@jit
def _feed_queries_and_keys(
    arguments: Value, walk: Walk, tile: Tile, number: gl.tensor, turn: gl.tensor, second: gl.tensor
) -> gl.tensor:
    shared, q, k, q_head, k_head = arguments
    await_space(shared.q, number)
    fill(shared.q, number, q, locate(tile.batch, tile.own_end, tile.own_row, tile.lane * q_head))
    return _stream(shared.k, k, tile.lane // walk.share * k_head, tile, turn)


@jit
def _feed_values(shared: _Shared, v: Value, v_head: gl.tensor, share: gl.tensor) -> None:
    number, turn = 0, 0
    while await_tile(shared.board, number).blocks > 0:
        tile = read_tile(shared.board, number)
        turn = _stream(shared.v, v, tile.lane // share * v_head, tile, turn)
        number += 1


@jit
def _take_queries(
    shared: _Shared, tile: Tile, number: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A tile's queries, in registers to spare shared memory, once its first keys are there."""
    await_turn(shared.q.full, number, tile.blocks > 0)
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(TILE), 2)
    q = stage(shared.q, number).slice(GROUP * 64, 64).load(layout)
    await_turn(shared.k.full, turn, tile.blocks > 0)
    return q


@jit
def _score(shared: _Shared, q: gl.tensor, turn: gl.tensor) -> Value:
    return start_product(q, stage(shared.k, turn).permute((1, 0)))


@jit
def _multiply(
    shared: _Shared, q: gl.tensor, p: gl.tensor, acc: gl.tensor, turn: gl.tensor
) -> Value:
    """The scores of block ``turn``, and the running product of the block before with its values."""
    scoring = _score(shared, q, turn)
    await_turn(shared.v.full, turn - 1)
    summing = warpgroup_mma(p, stage(shared.v, turn - 1), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scoring])
    end_turn(shared.k.free, turn)
    return scores, summing


@jit
def _collect(
    shared: _Shared, summing: Value, p: gl.tensor, weights: gl.tensor, turn: gl.tensor
) -> Value:
    """Wait for the second product of :func:`_multiply`, but only once ``weights`` are ready."""
    # This barrier has already passed. Its loop stops ptxas from moving the wait above the softmax.
    await_turn(shared.v.full, turn - 1)
    acc, p, weights = warpgroup_mma_wait(0, deps=[summing, p, weights])
    end_turn(shared.v.free, turn - 1)
    return acc, as_operand(weights.to(p.dtype), acc.shape[1])


@jit
def _hide(scores: gl.tensor, tile: Tile, block: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    rows = gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))
    key = tile.other_row + block * TILE
    low, high = tile.low + GROUP * 64 - key, tile.high + GROUP * 64 - key
    if low + 63 > 0:
        scores = hide_before(scores, low + rows)
    if gl.minimum(high, -1 - key) < TILE - 1:
        scores = hide_after(scores, gl.minimum(high + rows, -1 - key))
    return scores


@jit
def _row_scale(top: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """``scale``, raised to a power of two in rows with a huge maximum.

    Their product is then exact. Its rounding error would overflow the weights, and at that size
    only the largest score has any weight, whatever the scale.
    """
    bits = (scale.to(gl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return gl.where(gl.abs(top) > HUGE_SCORE, bits.to(gl.float32, bitcast=True), scale)


@jit
def _softmax(scores: gl.tensor, top: gl.tensor, scale: gl.tensor) -> Value:
    """Weights relative to the new maximum, that maximum, and the weights' partial sums."""
    largest = gl.max(scores, 1)
    top = gl.maximum(top, largest * _row_scale(largest * scale, scale))
    weights = gl.exp2(scores * _row_scale(top, scale)[:, None] - top[:, None])
    parts = gl.sum(gl.sum(weights.reshape([64, scores.shape[1] // 8, 4, 2]), 3), 1)
    return weights, top, gl.convert_layout(parts, _PARTS, assert_trivial=True)


@jit
def _first_softmax(scores: gl.tensor, tile: Tile, scale: gl.tensor, GROUP: gl.constexpr) -> Value:
    lowest = gl.full([64], _LOWEST, gl.float32, gl.SliceLayout(1, scores.type.layout))
    return _softmax(_hide(scores, tile, 0, GROUP), lowest, scale)


@jit
def _by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@jit
def _finish(
    shared: _Shared,
    results: Value,
    tile: Tile,
    acc: gl.tensor,
    top: gl.tensor,
    parts: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    out, lse, heads, q_rows = results
    total = _by_row(gl.sum(parts, 1), acc)
    row = tile.own_row + GROUP * 64
    at = locate(tile.batch, tile.own_end, row, tile.lane * acc.shape[1])
    gain = gl.where(total == 0, 0.0, 1 / total)
    write_out(out, at, shared.out.index(GROUP), acc * gain[:, None])
    rows = row + gl.arange(0, 64, total.type.layout)
    lse += (tile.batch * heads + tile.lane).to(gl.int64) * q_rows + tile.own_end
    gl.store(lse + rows, (_by_row(top, acc) + gl.log2(total)) * _LN_2, rows < 0)


@jit
def _attend(shared: _Shared, results: Value, scale: gl.tensor, GROUP: gl.constexpr) -> None:
    SIZE: gl.constexpr = shared.out.shape[2]
    number, turn = gl.to_tensor(0), gl.to_tensor(0)
    tile = await_tile(shared.board, number)
    q = _take_queries(shared, tile, number, turn, GROUP)
    scores = warpgroup_mma_wait(0, deps=[_score(shared, q, turn)])
    end_turn(shared.k.free, turn)
    weights, top, parts = _first_softmax(scores, tile, scale, GROUP)
    p = as_operand(weights.to(shared.out.dtype), SIZE)
    while tile.blocks > 0:
        acc = gl.zeros([64, SIZE], gl.float32, accumulator_layout(SIZE))
        for block in range(1, tile.blocks):
            turn += 1
            await_turn(shared.k.full, turn)
            scores, summing = _multiply(shared, q, p, acc, turn)
            weights, new_top, new_parts = _softmax(_hide(scores, tile, block, GROUP), top, scale)
            fade = gl.exp2(top - new_top)
            top, parts = new_top, parts * _by_row(fade, parts)[:, None] + new_parts
            acc, p = _collect(shared, summing, p, weights, turn)
            acc *= _by_row(fade, acc)[:, None]
        end_turn(shared.q.free, number)
        # After the last tile, this step scores stale buffers, and the scores go unused.
        number, turn = number + 1, turn + 1
        tile = await_tile(shared.board, number)
        q = _take_queries(shared, tile, number, turn, GROUP)
        scores, summing = _multiply(shared, q, p, acc, turn)
        weights, new_top, new_parts = _first_softmax(scores, tile, scale, GROUP)
        acc, p = _collect(shared, summing, p, weights, turn)
        top *= gl.where(gl.abs(top) > HUGE_SCORE, scale / _row_scale(top, scale), 1.0)
        _finish(shared, results, read_tile(shared.board, number - 1), acc, top, parts, GROUP)
        top, parts = new_top, new_parts
    tma_store_wait(0)


@jit
def _schedule(plan: gl.tensor, counter: gl.tensor, walk: Walk, arguments: Value) -> None:
    deal_tiles(plan, counter, walk, _feed_queries_and_keys, arguments, TILE, 1)


@jit(do_not_specialize=[*Walk._fields, "q_head", "k_head", "v_head"])
def hopper_attention_forward(
    q: Value,
    k: Value,
    v: Value,
    plan: gl.tensor,
    out: Value,
    lse: gl.tensor,
    counter: gl.tensor,
    q_head: gl.tensor,
    k_head: gl.tensor,
    v_head: gl.tensor,
    scale: gl.tensor,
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
    """``scale`` includes log2(e); ``*_head`` are strides. Padding is left unwritten."""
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
    SIZE: gl.constexpr = q.block_shape[4]
    shared = _Shared(
        allocate_board(),
        allocate_ring(q, 2, 2),
        allocate_ring(k, 256 // SIZE, 2),
        allocate_ring(v, 256 // SIZE, 2),
        allocate_tiles(out.dtype, 2, 64, SIZE),
    )
    fence_async_shared()
    results = (out, lse, lanes, own_rows)
    gl.warp_specialize(
        [
            (_attend, (shared, results, scale, gl.constexpr(0))),
            (_attend, (shared, results, scale, gl.constexpr(1))),
            (_schedule, (plan, counter, walk, (shared, q, k, q_head, k_head))),
            (_feed_values, (shared, v, v_head, share)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
