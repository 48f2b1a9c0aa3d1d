"""The backward kernel, and the warps that feed it. Its arithmetic is in ``fused`` and ``single``.

A tile of keys meets the queries of several heads, so dK and dV are summed over a group in
registers. A ``swapped`` form, which gives only dQ, is passed Q for K and dO for V, and the reverse.
"""

from lamina.kernels.attention.hopper.features import (
    ALIGNMENT,
    LOG2_E,
    VARYING,
    Features,
    allocate_words,
    draw,
    feed_bias,
)
from lamina.kernels.attention.hopper.fused import Targets, differentiate_all
from lamina.kernels.attention.hopper.heads import Heads, Rows, allocate_heads, fill_heads
from lamina.kernels.attention.hopper.memory import (
    allocate_barriers,
    allocate_notes,
    allocate_ring,
    allocate_tiles,
    await_space,
    end_turn,
    write_notes,
)
from lamina.kernels.attention.hopper.schedule import (
    HUGE_SCORE,
    TILE,
    Tile,
    Walk,
    allocate_board,
    await_tile,
    deal_tiles,
    read_tile,
)
from lamina.kernels.attention.hopper.shim import Value, fence_async_shared, gl, jit, sync_warps
from lamina.kernels.attention.hopper.single import Target, differentiate_one
from lamina.kernels.attention.hopper.steps import NOTES, Shared, notes_of


@jit
def _feed_keys_and_values(
    shared: Shared, k: Heads, v: Heads, share: gl.tensor, FORM: gl.constexpr
) -> None:
    number = 0
    while await_tile(shared.board, number).blocks > 0:
        tile = read_tile(shared.board, number)
        head = tile.lane if FORM.swapped else tile.lane // share
        rows = Rows(tile.batch, head, tile.own_end, tile.own_row)
        await_space(shared.v, number)
        fill_heads(shared.v, number, v, rows)
        await_space(shared.k, number)
        fill_heads(shared.k, number, k, rows)
        number += 1


@jit
def _subtrahend(lse: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """What to take from a row's scores, in their base, to leave its probabilities' logarithms."""
    x = lse
    if not FORM.natural:
        x *= LOG2_E
        # The rounding error of a huge one could overflow the probabilities, so it errs high.
        x += gl.where(gl.abs(x) > HUGE_SCORE, gl.abs(x) / 2**21, 0.0)
    return gl.where(lse == -float("inf"), float("inf"), x)


@jit
def _place(tile: Tile, step: gl.tensor, order: Value, BLOCK: gl.constexpr) -> Value:
    """A step's query head and first row, in an order that lets programs share Q, dO and dQ in L2.

    Tiles of a triangle end at the same query, so they start there and walk back together, taking
    every head at each block. A pair's second tile walks forward from the diagonal, which brings it
    level with the other second tiles. Other tiles are of one length, and take one head at a time.
    """
    members, triangular = order
    block, member = step % tile.blocks, step // tile.blocks
    if triangular:
        block, member = step // members, step % members
        if tile.second == 0:
            block = tile.blocks - 1 - block
    return tile.lane * members + member, tile.other_row + block * BLOCK


@jit
def _feed_queries(
    arguments: Value, walk: Walk, tile: Tile, number: gl.tensor, turn: gl.tensor, second: gl.tensor
) -> gl.tensor:
    shared, sources, order = arguments[0], arguments[1], arguments[2]
    FORM: gl.constexpr = arguments[3]
    q, dout, lse, delta = sources
    for step in range(tile.blocks * order[0]):
        head, row = _place(tile, step, order, FORM.block)
        plane = tile.batch * walk.lanes * order[0] + head
        queries = gl.arange(0, shared.lse.shape[1], gl.BlockedLayout([1], [32], [1], [0]))
        if FORM.swapped:
            queries += tile.own_row
            at = plane.to(gl.int64) * walk.own_rows + tile.own_end + queries
            rows = Rows(tile.batch, head // walk.share, tile.other_end, row)
        else:
            queries += row
            at = plane.to(gl.int64) * walk.other_rows + tile.other_end + queries
            rows = Rows(tile.batch, head, tile.other_end, row)
        row_lse = gl.load(lse + at, queries < 0, -float("inf"))
        row_delta = gl.load(delta + at, queries < 0, 0.0)
        notes = (tile.low - row, tile.high - row, -tile.own_row, plane, tile.other_end, row, head)
        await_space(shared.q, turn)
        write_notes(shared.notes, notes_of(turn), notes)
        shared.lse.index(turn & 1).store(_subtrahend(row_lse, FORM))
        shared.delta.index(turn & 1).store(row_delta)
        sync_warps()
        fill_heads(shared.q, turn, q, rows)
        await_space(shared.dout, turn)
        fill_heads(shared.dout, turn, dout, rows)
        turn += 1
    return turn


@jit
def _schedule(
    plan: gl.tensor,
    counter: gl.tensor,
    walk: Walk,
    shared: Shared,
    sources: Value,
    order: Value,
    FORM: gl.constexpr,
) -> None:
    deal_tiles(
        plan,
        counter + (0 if FORM.dq else 1),
        walk,
        _feed_queries,
        (shared, sources, order, FORM),
        FORM.block,
        1 if FORM.swapped else 0,
        ALIGNMENT if shared.own_factors is not None else 1,
        shared.bias is not None,
        FORM.rows,
    )


@jit
def _feed_features(shared: Shared, features: Features, order: Value, FORM: gl.constexpr) -> None:
    if features.bias is not None or features.seed is not None:
        number, turn = 0, 0
        while await_tile(shared.board, number).blocks > 0:
            tile = read_tile(shared.board, number)
            for step in range(tile.blocks * order[0]):
                head, row = _place(tile, step, order, FORM.block)
                own, other = tile.own_row + tile.own_length, row + tile.other_length
                if features.seed is not None:
                    own_factors = draw(features, tile, head, own, TILE, not FORM.swapped)
                    other_factors = draw(features, tile, head, other, FORM.block, FORM.swapped)
                    await_space(shared.q, turn)
                    shared.own_factors.index(turn & 1).store(own_factors)
                    shared.other_factors.index(turn & 1).store(other_factors)
                    end_turn(shared.q.full, turn)
                if features.bias is not None:
                    feed_bias(shared.bias, turn, features.bias, tile, head, other, own)
                turn += 1
            number += 1


@jit
def _differentiate(
    shared: Shared,
    features: Features,
    targets: Value,
    members: gl.tensor,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    if FORM.fused:
        differentiate_all(shared, features, targets, members, FORM, GROUP)
    else:
        differentiate_one(shared, features, targets[GROUP], members, FORM, GROUP)


_STEPS = [f"{name}_{axis}" for name in ("q", "k", "v", "dout") for axis in ("batch", "head")]
_COUNTS = ["grad_batch", "grad_row", "qk_vectors", "v_vectors", "members", "triangular"]


@jit(do_not_specialize=[*Walk._fields, *_STEPS, *_COUNTS, *VARYING])
def hopper_attention_backward(
    q: Value,
    k: Value,
    v: Value,
    dout: Value,
    bias: Value,
    slopes: gl.tensor,
    seed: gl.tensor,
    lse: gl.tensor,
    delta: gl.tensor,
    plan: gl.tensor,
    counter: gl.tensor,
    dq: Value,
    dk: Value,
    dv: Value,
    dbias: Value,
    q_batch: gl.tensor,
    q_head: gl.tensor,
    k_batch: gl.tensor,
    k_head: gl.tensor,
    v_batch: gl.tensor,
    v_head: gl.tensor,
    dout_batch: gl.tensor,
    dout_head: gl.tensor,
    grad_batch: gl.tensor,
    grad_row: gl.tensor,
    qk_vectors: gl.tensor,
    v_vectors: gl.tensor,
    dk_gain: gl.tensor,
    members: gl.tensor,
    triangular: gl.tensor,
    scale: gl.tensor,
    squeeze: gl.tensor,
    slope_step: gl.tensor,
    limit: gl.tensor,
    gain: gl.tensor,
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
    FORM: gl.constexpr,
) -> None:
    """A lane is ``members`` query heads, and has its own head of ``dk`` and ``dv``.

    The other scalars are those of ``Heads``, ``Target``, ``Features`` and ``Walk``. Padding is left
    unwritten.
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
    features = Features(scale, squeeze, bias, slopes, slope_step, behind, seed, limit, gain)
    DROPS: gl.constexpr = seed is not None
    QUERIES: gl.constexpr = TILE if FORM.swapped else FORM.block
    shared = Shared(
        allocate_board(),
        allocate_heads(k, FORM.qk, 1),
        allocate_heads(v, FORM.v, 1),
        allocate_heads(q, FORM.qk, 2, 2 if DROPS else 1),
        allocate_heads(dout, FORM.v, FORM.dout_stages),
        allocate_words(gl.float32, 2, QUERIES),
        allocate_words(gl.float32, 2, QUERIES),
        allocate_notes(4 * NOTES),
        allocate_ring(bias, FORM.bias_stages, 2) if bias is not None else None,
        allocate_words(gl.uint32, 2, TILE) if DROPS else None,
        allocate_words(gl.uint32, 2, FORM.block) if DROPS else None,
        allocate_tiles(q.dtype, 2, FORM.rows, FORM.block) if FORM.dkv else None,
        allocate_barriers(2, 2 if FORM.fused else 1) if FORM.dkv else None,
        allocate_tiles(gl.float32, 4 if FORM.dbias_box else 2, 64, 64) if FORM.fused else None,
    )
    fence_async_shared()
    if FORM.fused:
        targets: Value = Targets(
            dq, Heads(dk, grad_batch, 1), Heads(dv, grad_batch, 1), dbias, dk_gain
        )
    else:
        target = Target(dk, grad_batch, grad_row, qk_vectors, dk_gain)
        targets = Target(dv, grad_batch, grad_row, v_vectors, gain) if FORM.dkv else target, target
    sources = (Heads(q, q_batch, q_head), Heads(dout, dout_batch, dout_head), lse, delta)
    keys, values = Heads(k, k_batch, k_head), Heads(v, v_batch, v_head)
    order = (members, triangular)
    gl.warp_specialize(
        [
            (_differentiate, (shared, features, targets, members, FORM, gl.constexpr(0))),
            (_differentiate, (shared, features, targets, members, FORM, gl.constexpr(1))),
            (_schedule, (plan, counter, walk, shared, sources, order, FORM)),
            (_feed_keys_and_values, (shared, keys, values, share, FORM)),
            (_feed_features, (shared, features, order, FORM)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
