"""The forward kernel.

A warpgroup's step multiplies Q by one block of keys and the previous block's weights by their
values, and finds the first product's maximum while the second runs. Each block's weights are
relative to its own largest score, so they use all of E4M3 whatever other blocks hold. The running
sums are kept relative to the same *level*.
"""

from typing import NamedTuple

from lamina.kernels.attention.fp8.operands import (
    Blocks,
    allocate_boxes,
    as_factor,
    as_note,
    blocks_of,
    find_end,
    from_words,
    product_layout,
    read_float,
    start_product,
    to_words,
)
from lamina.kernels.attention.fp8.units import BLOCK, RECORD, V
from lamina.kernels.attention.hopper.memory import (
    NOTES,
    allocate_barriers,
    allocate_notes,
    allocate_tiles,
    await_turn,
    end_turn,
    locate,
    read_note,
    write_notes,
    write_out,
)
from lamina.kernels.attention.hopper.schedule import (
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
    mbarrier,
    reinterpret,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

_STAGES = gl.constexpr(4)
_LN_2 = gl.constexpr(0.6931471805599453)
# A finite first maximum keeps a row that has seen only hidden keys free of NaN.
_LOWEST = gl.constexpr(-3e38)
# An integer that is added to this number's bits adds as much to its value.
_BASE = gl.constexpr(1.5 * 2**23)
# Notes on each tile.
_V_UNIT, _BATCH, _END = map(gl.constexpr, range(3))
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
    notes: Value
    q: Value
    q_steps: Value
    q_full: Value
    q_free: Value
    k: Value
    k_steps: Value
    v: Value
    full: Value
    free: Value
    out: Value


@jit
def _notes_of(number: gl.tensor) -> gl.tensor:
    return (number & 3) * 4


@jit
def _feed(
    arguments: Value, walk: Walk, tile: Tile, number: gl.tensor, turn: gl.tensor, second: gl.tensor
) -> gl.tensor:
    shared, maps, records, q_starts, kv_starts, q_places, kv_places = arguments
    q, q_steps, k, k_steps, v = maps
    blocks, head = blocks_of(tile, BLOCK), tile.lane // walk.share
    batch, end, q_end = find_end(q_starts, tile.batch, tile.own_end, walk.own_rows)
    first = find_end(kv_starts, tile.batch, tile.other_end, walk.other_rows)[2]
    first += head * kv_places + blocks.row
    record = records + ((tile.batch * walk.lanes + tile.lane) // walk.share).to(gl.int64) * RECORD
    notes = as_note(gl.load(record + V)), batch, end
    await_turn(shared.q_free, number - 2)
    write_notes(shared.notes, _notes_of(number), notes)
    full, place = shared.q_full.index(number & 1), tile.lane * q_places + q_end + tile.own_row
    mbarrier.expect(full, q.block_type.nbytes + 2 * q_steps.block_type.nbytes)
    tma_load(q, [place, 0], full, shared.q.index(number & 1))
    for half in gl.static_range(2):
        tma_load(q_steps, [place + 64 * half], full, shared.q_steps.index((number & 1) * 2 + half))
    for block in range(blocks.total):
        await_turn(shared.free, turn - _STAGES)
        slot = turn & (_STAGES - 1)
        full = shared.full.index(slot)
        mbarrier.expect(full, 2 * k.block_type.nbytes + k_steps.block_type.nbytes)
        tma_load(k_steps, [first + block * BLOCK], full, shared.k_steps.index(slot))
        tma_load(k, [first + block * BLOCK, 0], full, shared.k.index(slot))
        tma_load(v, [(first // BLOCK + block) * v.block_shape[0], 0], full, shared.v.index(slot))
        turn += 1
    return turn


@jit
def _schedule(plan: gl.tensor, counter: gl.tensor, walk: Walk, arguments: Value) -> None:
    deal_tiles(plan, counter, walk, _feed, arguments, BLOCK, 1)


@jit
def _next_tile(shared: _Shared, number: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr) -> Value:
    """A tile's blocks and its rows' steps, once its queries and first keys are there."""
    blocks = blocks_of(await_tile(shared.board, number), BLOCK)
    await_turn(shared.q_full, number, blocks.total > 0)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK))
    scale = shared.q_steps.index((number & 1) * 2 + GROUP).load(BY_ROW)
    await_turn(shared.full, turn, blocks.total > 0)
    return blocks, scale


@jit
def _bases() -> gl.tensor:
    """The bits of ``_BASE``. Sums that start from them need no conversion to float32.

    The step before sets them, while it waits for its exponentials.
    """
    zeros = gl.zeros([64, BLOCK], gl.int32, product_layout(BLOCK))
    return gl.inline_asm_elementwise("mov.b32 $0, 0x4B400000;", "=r,r", [zeros], gl.int32, False, 1)


@jit
def _score(
    shared: _Shared, number: gl.tensor, turn: gl.tensor, bases: gl.tensor, GROUP: gl.constexpr
) -> Value:
    q = shared.q.index(number & 1).slice(GROUP * 64, 64)
    k = shared.k.index(turn & (_STAGES - 1)).permute((1, 0))
    return warpgroup_mma(q, k, bases, is_async=True)


@jit
def _await_scores(
    shared: _Shared,
    scoring: Value,
    blocks: Blocks,
    block: gl.tensor,
    turn: gl.tensor,
    PENDING: gl.constexpr,
    GROUP: gl.constexpr,
) -> Value:
    """Products in float32, with -inf where hidden; their base; and the step that they lack."""
    steps = shared.k_steps.index(turn & (_STAGES - 1))
    common = read_float(reinterpret(steps, gl.int32, [BLOCK, 1], NOTES), 0)
    key = blocks.row + block * BLOCK
    low, high = blocks.low + GROUP * 64 - key, blocks.high + GROUP * 64 - key
    scores = warpgroup_mma_wait(PENDING, deps=[scoring]).to(gl.float32, bitcast=True)
    own, before, after = common < 0, low + 63 > 0, gl.minimum(high, -1 - key) < BLOCK - 1
    if own | before | after:  # most blocks then jump once, and not three times
        rows = gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))
        if own:
            scores = (scores - _BASE) * steps.load(gl.SliceLayout(0, scores.type.layout))[None, :]
        if before:
            scores = hide_before(scores, low + rows)
        if after:
            scores = hide_after(scores, gl.minimum(high + rows, -1 - key))
    return scores, gl.where(own, 0.0, _BASE), gl.where(own, 1.0, common)


@jit
def _level(scores: gl.tensor, top: gl.tensor, base: gl.tensor, scale: gl.tensor) -> Value:
    """The new maximum, a level for weights of at most 256, and that with the scaled base.

    The level is never so far below the maximum that the running sums could overflow.
    """
    parts = gl.max(scores.reshape([64, BLOCK // 8, 8]), 1)  # four chains that do not wait
    largest = (_by_row(gl.max(parts, 1), scores) - base) * scale
    top = gl.maximum(top, largest)
    less = base * scale + gl.maximum(largest, top - 24)
    CODE: gl.constexpr = "sub.rp.f32 $0, $1, 8.0;"  # a huge one must not be rounded down
    less = gl.inline_asm_elementwise(CODE, "=f,f", [less], gl.float32, True, 1)
    # A level far below the maximum would lose too many bits there, and its weights are negligible.
    return top, gl.where(largest < top - 24, top - 32, less - base * scale), less


@jit
def _encode(weights: gl.tensor, SIZE: gl.constexpr) -> Value:
    """The weights in FP8, and their partial sums."""
    parts = gl.sum(gl.sum(weights.reshape([64, BLOCK // 8, 4, 2]), 3), 1)
    return to_words(as_factor(weights, SIZE), "e4m3"), gl.convert_layout(
        parts, _PARTS, assert_trivial=True
    )


@jit
def _step(
    shared: _Shared,
    blocks: Blocks,
    block: gl.tensor,
    state: Value,
    number: gl.tensor,
    turn: gl.tensor,
    GROUP: gl.constexpr,
) -> Value:
    """Weigh block ``turn``, and add the weights ``p`` of the block before, times its values."""
    p, acc, fade, top, scale, bases = state
    scoring = _score(shared, number, turn, bases, GROUP)
    summing = start_product(
        from_words(p, shared.v.dtype), shared.v.index((turn - 1) & (_STAGES - 1))
    )
    scores, base, step = _await_scores(shared, scoring, blocks, block, turn, 1, GROUP)
    scale *= step
    top, level, less = _level(scores, top, base, scale)
    # This barrier has already passed. Its loop stops ptxas from moving the next wait any higher.
    await_turn(shared.full, turn - 1)
    product, less = warpgroup_mma_wait(0, deps=[summing, less])
    end_turn(shared.free, turn - 1)
    p, parts = _encode(gl.exp2(scores * scale[:, None] - less[:, None]), acc.shape[1])
    acc = acc * _by_row(fade, acc)[:, None] + product
    return acc, p, top, level, parts, _bases()


@jit
def _by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@jit
def _finish(
    shared: _Shared,
    results: Value,
    number: gl.tensor,
    acc: gl.tensor,
    level: gl.tensor,
    parts: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    out, lse, heads, q_rows = results
    tile, notes = read_tile(shared.board, number), _notes_of(number)
    batch, end = read_note(shared.notes, notes + _BATCH), read_note(shared.notes, notes + _END)
    total = _by_row(gl.sum(parts, 1), acc)
    row = tile.own_row + GROUP * 64
    gain = gl.where(total == 0, 0.0, 1 / total)
    acc = acc * gain[:, None] * read_float(shared.notes, notes + _V_UNIT)
    write_out(out, locate(batch, end, row, tile.lane * acc.shape[1]), shared.out.index(GROUP), acc)
    rows = row + gl.arange(0, 64, total.type.layout)
    lse += (batch * heads + tile.lane).to(gl.int64) * q_rows + end
    # An addition in memory, since a load would have to be waited for.
    gl.atomic_add(lse + rows, (_by_row(level, acc) + gl.log2(total)) * _LN_2, rows < 0, "relaxed")


@jit
def _attend(shared: _Shared, results: Value, GROUP: gl.constexpr) -> None:
    SIZE: gl.constexpr = shared.out.shape[2]
    number, turn = gl.to_tensor(0), gl.to_tensor(0)
    blocks, scale = _next_tile(shared, number, turn, GROUP)
    scoring = _score(shared, number, turn, _bases(), GROUP)
    scores, base, step = _await_scores(shared, scoring, blocks, 0, turn, 0, GROUP)
    first_scale = scale * step
    lowest = gl.full([64], _LOWEST, gl.float32, gl.SliceLayout(1, scores.type.layout))
    top, level, less = _level(scores, lowest, base, first_scale)
    p, parts = _encode(gl.exp2(scores * first_scale[:, None] - less[:, None]), SIZE)
    while blocks.total > 0:
        acc = gl.zeros([64, SIZE], gl.float32, product_layout(SIZE))
        fade, bases = gl.zeros_like(level), _bases()
        for block in range(1, blocks.total):
            turn += 1
            await_turn(shared.full, turn)
            acc, p, top, new_level, new_parts, bases = _step(
                shared, blocks, block, (p, acc, fade, top, scale, bases), number, turn, GROUP
            )
            fade = gl.exp2(level - new_level)
            level, parts = new_level, parts * _by_row(fade, parts)[:, None] + new_parts
        end_turn(shared.q_free, number)
        # After the last tile, this step scores stale buffers, and the scores go unused.
        number, turn = number + 1, turn + 1
        blocks, scale = _next_tile(shared, number, turn, GROUP)
        acc, p, top, new_level, new_parts, _ = _step(
            shared, blocks, 0, (p, acc, fade, lowest, scale, bases), number, turn, GROUP
        )
        _finish(shared, results, number - 1, acc, level, parts, GROUP)
        level, parts = new_level, new_parts
    tma_store_wait(0)


@jit(do_not_specialize=[*Walk._fields, "q_starts", "kv_starts", "q_places", "kv_places"])
def fp8_attention_forward(
    q: Value,
    q_steps: Value,
    k: Value,
    k_steps: Value,
    v: Value,
    records: gl.tensor,
    q_starts: gl.tensor,
    kv_starts: gl.tensor,
    plan: gl.tensor,
    counter: gl.tensor,
    lse: gl.tensor,
    out: Value,
    q_places: gl.tensor,
    kv_places: gl.tensor,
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
    """``*_places`` are the rows of one head of a copy. Padding is left unwritten."""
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
    shared = _Shared(
        allocate_board(),
        allocate_notes(16),
        allocate_boxes(q, 2),
        allocate_boxes(q_steps, 4),
        allocate_barriers(2, 1),
        allocate_barriers(2, 2),
        allocate_boxes(k, _STAGES),
        allocate_boxes(k_steps, _STAGES),
        allocate_boxes(v, _STAGES),
        allocate_barriers(_STAGES, 1),
        allocate_barriers(_STAGES, 2),
        allocate_tiles(out.dtype, 2, 64, q.block_shape[1]),
    )
    fence_async_shared()
    results, maps = (out, lse, lanes, own_rows), (q, q_steps, k, k_steps, v)
    gl.warp_specialize(
        [
            (_attend, (shared, results, gl.constexpr(0))),
            (_attend, (shared, results, gl.constexpr(1))),
            (
                _schedule,
                (
                    plan,
                    counter,
                    walk,
                    (shared, maps, records, q_starts, kv_starts, q_places, kv_places),
                ),
            ),
        ],
        [4, 1],
        [240, 24],
    )
