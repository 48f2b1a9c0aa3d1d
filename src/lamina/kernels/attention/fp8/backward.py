"""The backward kernel.

A tile is 128 keys, and scores are computed transposed, as in ``hopper``. Probabilities are E4M3,
and dS, whose range is far wider, is E5M2. Each warpgroup puts its half of dS in shared memory, and
a step later takes half of the product dS K, which the copy engine adds to float16 sums for dQ.

The tensor cores cut each term short at the 14th bit of its sum, so a long sum comes out too small.
dK and dV therefore start from zero after every *run* of steps, and wait in memory meanwhile.
"""

from lamina.kernels.attention.fp8.backward_feed import (
    BATCH,
    DK_GAIN,
    DV_GAIN,
    END,
    HIGH,
    KEYS_LEFT,
    LOW,
    PLACE,
    STAGES,
    Keys,
    Queries,
    Shared,
    schedule,
    step_notes,
    tile_notes,
)
from lamina.kernels.attention.fp8.casts import DQ_GAIN, DS_GAIN
from lamina.kernels.attention.fp8.operands import (
    allocate_boxes,
    as_factor,
    blocks_of,
    from_words,
    product_layout,
    read_float,
    start_product,
    to_words,
)
from lamina.kernels.attention.fp8.units import TOP
from lamina.kernels.attention.hopper.memory import (
    allocate_barriers,
    allocate_notes,
    await_turn,
    end_turn,
    hand_over,
    read_note,
)
from lamina.kernels.attention.hopper.schedule import (
    Walk,
    allocate_board,
    await_tile,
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
    sync_warps,
    tma_add,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@jit
def _opaque_zero() -> gl.tensor:
    """A visible 0 would let LLVM hoist a resident buffer's wgmma descriptors, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@jit
def _share_ds(shared: Shared, words: gl.tensor, slot: gl.tensor, GROUP: gl.constexpr) -> None:
    """Store dS by query. Only 16 bits can be stored transposed, so a thread pairs its two keys."""
    ROWS: gl.constexpr = words.shape[1]
    low, high = gl.split(
        words.reshape([4, 2, 8, ROWS]).permute((3, 0, 2, 1)).reshape([ROWS, 32, 2])
    )
    CODE: gl.constexpr = (
        "{.reg .b32 t; prmt.b32 t, $2, $6, 0x5140; prmt.b32 $1, $2, $6, 0x7362; mov.b32 $0, t;}"
    )
    pairs = gl.inline_asm_elementwise(CODE, "=r,=r,r,r,r,r,r,r,r,r", [low, high], gl.int16, True, 4)
    pairs = pairs.reshape([ROWS // 16, 4, 2, 2, 32]).permute((0, 2, 1, 3, 4)).reshape([ROWS, 32])
    shared.ds.index(slot * 2 + GROUP).store(pairs)


@jit
def _dq_factors(shared: Shared, slot: gl.tensor, HALF: gl.constexpr, GROUP: gl.constexpr) -> Value:
    ROWS: gl.constexpr = shared.ds.shape[1]
    k = shared.keys.k_transposed.index(_opaque_zero() + HALF)
    ds = reinterpret(shared.ds.index(slot * 2 + HALF), gl.float8e5, [ROWS, 64], k.layout)
    if ROWS == 64:
        k = k.slice(GROUP * 64, 64)
    else:
        ds = ds.slice(GROUP * 64, 64)
    return ds, k


@jit
def _start_dq(shared: Shared, slot: gl.tensor, GROUP: gl.constexpr) -> Value:
    """Half of dS K, for the step before ``slot``: by columns or, with heads of 64, by rows."""
    slot = gl.where(slot == 0, 2, slot - 1)
    ds, k = _dq_factors(shared, slot, 0, GROUP)
    started = start_product(ds, k)
    ds, k = _dq_factors(shared, slot, 1, GROUP)
    return warpgroup_mma(ds, k.permute((1, 0)), started, is_async=True)


@jit
def _add_dq(
    shared: Shared, target: Value, dq: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr
) -> None:
    row, column = read_note(shared.notes, step_notes(turn) + PLACE), 0
    if shared.ds.shape[1] == 64:
        column = GROUP * 64
    else:
        row += GROUP * 64
    hand_over(shared.outbox.index(GROUP), (dq * DQ_GAIN).to(target.dtype))
    tma_add(target, [row, column], shared.outbox.index(GROUP))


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
    shared: Shared, dq_target: Value, state: Value, step: gl.tensor, GROUP: gl.constexpr
) -> Value:
    dk, dv, turn, slot = state
    SIZE: gl.constexpr = dk.shape[1]
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, product_layout(shared.ds.shape[1]))
    queries, stage, notes = shared.queries, turn & (STAGES - 1), step_notes(turn)
    k, v = shared.keys.k.index(_opaque_zero()), shared.keys.v.index(_opaque_zero())

    await_turn(shared.full, turn)
    # Loads from shared memory would have to wait behind the products.
    low = read_note(shared.notes, notes + LOW) + GROUP * 64
    high = read_note(shared.notes, notes + HIGH) + GROUP * 64
    keys_left = read_note(shared.notes, notes + KEYS_LEFT) - GROUP * 64
    key_steps = shared.keys.steps.index(GROUP).load(gl.SliceLayout(1, BY_QUERY.parent))
    scoring = start_product(k.slice(GROUP * 64, 64), queries.q.index(stage))
    weighing = start_product(v.slice(GROUP * 64, 64), queries.dout.index(stage))
    scores = warpgroup_mma_wait(1, deps=[scoring]).to(gl.float32) * key_steps[:, None]
    scores = _hide(scores, low, high, keys_left)
    scores *= queries.steps.index(stage).load(BY_QUERY)[None, :]
    p = gl.exp2(scores - queries.lse.index(stage).load(BY_QUERY)[None, :])
    dp, p = warpgroup_mma_wait(0, deps=[weighing, p])
    ds = p * (dp * (DS_GAIN / TOP) - queries.delta.index(stage).load(BY_QUERY)[None, :])
    p, ds = to_words(as_factor(p, SIZE), "e4m3"), to_words(as_factor(ds, SIZE), "e5m2")

    # Once the other warpgroup has stored its last dS, it has also finished reading this slot.
    await_turn(shared.ds_full, turn - 1)
    _share_ds(shared, ds, slot, GROUP)
    p, ds = from_words(p, v.dtype), from_words(ds, gl.float8e5)
    summing_dq = _start_dq(shared, slot, GROUP)
    q = queries.q_transposed.index(stage).permute((1, 0))
    summing_dk = warpgroup_mma(ds, q, dk, is_async=True)
    dout = queries.dout_transposed.index(stage).permute((1, 0))
    summing_dv = warpgroup_mma(p, dout, dv, is_async=True)
    dq = warpgroup_mma_wait(2, deps=[summing_dq])
    if step > 0:
        _add_dq(shared, dq_target, dq, turn - 1, GROUP)  # whose fence and barrier serve dS too
    else:  # the first step multiplied a stale dS
        fence_async_shared()
        sync_warps()
    mbarrier.arrive(shared.ds_full.index(turn & 1))
    dk, dv = warpgroup_mma_wait(0, deps=[summing_dk, summing_dv])
    end_turn(shared.free, turn)
    return dk, dv, turn + 1, gl.where(slot == 2, 0, slot + 1)


@jit
def _finish(
    shared: Shared, targets: Value, state: Value, number: gl.tensor, GROUP: gl.constexpr
) -> None:
    """Make up dQ's lag, and write dK and dV."""
    dq_target, dk_target, dv_target, lanes, batch_step, row_step = targets
    dk, dv, turn, slot = state
    SIZE: gl.constexpr = dk.shape[1]
    await_turn(shared.ds_full, turn - 1)
    dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, slot, GROUP)])
    _add_dq(shared, dq_target, dq, turn - 1, GROUP)
    end_turn(shared.keys_free, number)
    tile, notes = read_tile(shared.board, number), tile_notes(number)
    rows = tile.own_row + GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, dk.type.layout))
    tokens = (read_note(shared.notes, notes + END) + rows).to(gl.int64) * row_step
    tokens += read_note(shared.notes, notes + BATCH).to(gl.int64) * batch_step
    at = ((tokens * lanes + tile.lane) * SIZE)[:, None]
    columns = gl.arange(0, SIZE, gl.SliceLayout(0, dk.type.layout))[None, :]
    dk = (dk * read_float(shared.notes, notes + DK_GAIN)).to(dk_target.dtype.element_ty)
    gl.store(dk_target + at + columns, dk, rows[:, None] < 0)
    dv = (dv * read_float(shared.notes, notes + DV_GAIN)).to(dv_target.dtype.element_ty)
    gl.store(dv_target + at + columns, dv, rows[:, None] < 0)


@jit
def _parking(parked: gl.tensor, like: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Where a sum waits in memory. Each thread has its own part, and a warp's are adjacent."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, like.type.layout))
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    columns = gl.max_contiguous(gl.multiple_of(columns // 8 * 512 + columns % 8, 8), 8)
    parked += (gl.program_id(0) * 4 + WHICH + _opaque_zero()) * (64 * like.shape[1])
    return parked + (rows[:, None] * 8 + columns[None, :])


@jit
def _end_run(
    total: gl.tensor, parked: gl.tensor, first: gl.tensor, last: gl.tensor, WHICH: gl.constexpr
) -> gl.tensor:
    """Park a run's sum; or after the last run, give the sum of all."""
    if last:
        if not first:
            total += gl.load(_parking(parked, total, WHICH), cache_modifier=".cg")
    elif first:
        gl.store(_parking(parked, total, WHICH), total)
    else:
        gl.atomic_add(_parking(parked, total, WHICH), total, sem="relaxed")
    return total


@jit
def _differentiate(
    shared: Shared,
    targets: Value,
    parked: gl.tensor,
    run: gl.tensor,
    members: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = shared.keys.k.shape[2]
    number, turn, slot = 0, 0, 0
    while await_tile(shared.board, number).blocks > 0:
        steps = blocks_of(read_tile(shared.board, number), shared.ds.shape[1]).total * members
        gl.assume(steps > 0)
        dk = gl.zeros([64, SIZE], gl.float32, product_layout(SIZE))
        dv = gl.zeros([64, SIZE], gl.float32, product_layout(SIZE))
        await_turn(shared.keys_full, number)
        for first in range(0, steps, run):
            dk, dv = gl.zeros_like(dk), gl.zeros_like(dv)
            for step in range(first, gl.minimum(first + run, steps)):
                dk, dv, turn, slot = _step(shared, targets[0], (dk, dv, turn, slot), step, GROUP)
            dk = _end_run(dk, parked, first == 0, first + run >= steps, 2 * GROUP)
            dv = _end_run(dv, parked, first == 0, first + run >= steps, 2 * GROUP + 1)
        _finish(shared, targets, (dk, dv, turn, slot), number, GROUP)
        number += 1
    tma_store_wait(0)


_VARYING = ["q_starts", "kv_starts", "q_places", "kv_places", "batch_step", "row_step"]


@jit(do_not_specialize=[*Walk._fields, *_VARYING, "run", "members", "triangular"])
def fp8_attention_backward(
    q: Value,
    q_steps: Value,
    dout: Value,
    q_transposed: Value,
    dout_transposed: Value,
    lse: Value,
    delta: Value,
    k: Value,
    k_steps: Value,
    v: Value,
    k_transposed: Value,
    records: gl.tensor,
    q_starts: gl.tensor,
    kv_starts: gl.tensor,
    plan: gl.tensor,
    counter: gl.tensor,
    dq: Value,
    dk: gl.tensor,
    dv: gl.tensor,
    parked: gl.tensor,
    run: gl.tensor,
    scale: gl.tensor,
    q_places: gl.tensor,
    kv_places: gl.tensor,
    members: gl.tensor,
    triangular: gl.tensor,
    batch_step: gl.tensor,
    row_step: gl.tensor,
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

    ``*_places`` are the rows of one head of a copy. Padding is left unwritten.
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
    PAIRS: gl.constexpr = gl.NVMMASharedLayout(64, 16, rank=2)
    shared = Shared(
        allocate_board(),
        allocate_notes(64),
        Keys(
            allocate_boxes(k, 1),
            allocate_boxes(k_steps, 2),
            allocate_boxes(v, 1),
            allocate_boxes(k_transposed, 2),
        ),
        allocate_barriers(1, 1),
        allocate_barriers(1, 2),
        Queries(
            allocate_boxes(q, STAGES),
            allocate_boxes(q_steps, STAGES),
            allocate_boxes(dout, STAGES),
            allocate_boxes(q_transposed, STAGES),
            allocate_boxes(dout_transposed, STAGES),
            allocate_boxes(lse, STAGES),
            allocate_boxes(delta, STAGES),
        ),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 2),
        gl.allocate_shared_memory(gl.int16, [6, q.block_shape[0], 32], PAIRS),
        allocate_barriers(2, 2),
        allocate_boxes(dq, 2),
    )
    fence_async_shared()
    targets = (dq, dk, dv, lanes, batch_step, row_step)
    keys = Keys(k, k_steps, v, k_transposed)
    queries = Queries(q, q_steps, dout, q_transposed, dout_transposed, lse, delta)
    numbers = (scale, q_places, kv_places, members, triangular)
    gl.warp_specialize(
        [
            (_differentiate, (shared, targets, parked, run, members, gl.constexpr(0))),
            (_differentiate, (shared, targets, parked, run, members, gl.constexpr(1))),
            (
                schedule,
                (
                    plan,
                    counter,
                    walk,
                    (shared, keys, queries, records, q_starts, kv_starts, numbers),
                ),
            ),
        ],
        [4, 1],
        [240, 24],
    )
