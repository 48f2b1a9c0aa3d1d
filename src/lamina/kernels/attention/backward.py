"""The general attention backward. It uses no atomics, so it gives the same bits on every run.

The first kernel holds queries and gives ``dq``, with the row statistics that the others read. The
second holds keys, and sums ``dk`` and ``dv`` over the queries of all the heads in their group.
"""

import triton
import triton.language as tl

from lamina.kernels.attention import arguments, scores, tiles
from lamina.kernels.attention.arguments import Call, Shape, counts, seal
from lamina.kernels.attention.configs import Config, compile_options
from lamina.kernels.attention.forward import SMALL_INPUTS
from lamina.kernels.attention.scores import HIDDEN, Place
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

# Each sequence's statistics fill whole blocks, so that the inner loop reads them without a mask.
# The second kernel's tile of queries is no larger than this, nor than the first kernel's.
_BLOCK = tl.constexpr(64)


@triton.jit
def _statistics_start(sequence: tl.tensor, head: tl.tensor, shape: tl.tensor) -> tl.tensor:
    whole = tl.where(shape.q_packed != 0, shape.q_rows // _BLOCK, 0)
    each = tl.where(shape.q_packed != 0, 1, tl.cdiv(shape.q_rows, _BLOCK))
    block = sequence.q.start // _BLOCK + sequence.number * each
    return (head.to(tl.int64) * (whole + shape.batch * each) + block) * _BLOCK


def _statistics_buffer(call: Call) -> Buffer:
    batch, rows, block = call.sizes.batch, call.sizes.q_rows, _BLOCK.value
    packed = call.problem.q_format == "thd"
    blocks = rows // block + batch if packed else batch * ceil_div(rows, block)
    return Buffer((call.problem.heads, blocks, block), "float32")


@triton.jit
def _row_products(
    a: tl.tensor, b: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((ROWS,), tl.float32)
    for column in tl.range(0, a.width, COLUMNS, num_stages=1):
        a_tile = tiles.load_tile(a, first, column, ROWS, COLUMNS).to(tl.float32)
        total += tl.sum(a_tile * tiles.load_tile(b, first, column, ROWS, COLUMNS).to(tl.float32), 1)
    return total


@triton.jit(do_not_specialize_on_alignment=[*SMALL_INPUTS, "lse"])
def attention_dq(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    starts_q: tl.tensor,
    starts_kv: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    seed: tl.tensor,
    dout: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dq: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    sealed_shape: tl.tensor,
    strides: tl.tensor,
    settings: tl.tensor,
    factors: tl.tensor,
    schedule: tl.tensor,
    dq_strides: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    RICH: tl.constexpr,
) -> None:
    shape, offsets = Shape(*counts(sealed_shape)), (cu_q, cu_kv, starts_q, starts_kv)
    sequence, head, query = tiles.find_tile(offsets, schedule, shape, QUERIES, False)
    if query >= sequence.q.slot:
        return
    number, extras = sequence.number, (bias, mask, slopes, seed, settings)
    column = tl.program_id(1) * QK if CHUNK else 0
    q_rows, k_rows, v_rows, dout_rows = tiles.head_rows(
        (q, k, v, dout), strides, sequence, head, shape, RICH
    )
    q_tile = tiles.load_tile(q_rows, query, 0, QUERIES, QK)
    dout_tile = tiles.load_tile(dout_rows, query, 0, QUERIES, V)

    queries = query + tl.arange(0, QUERIES)
    lse += tiles.lse_offset(sequence, head, shape)
    shift = scores.exponent_shift(tl.load(lse + queries, queries < sequence.q.length, HIDDEN), RICH)
    out_rows = tiles.rows_of(out, strides[3], number, sequence.q, head, shape.v_vectors, RICH)
    if CHUNK:
        delta = _row_products(out_rows, dout_rows, query, QUERIES, V)
    else:
        out_tile = tiles.load_tile(out_rows, query, 0, QUERIES, V)
        delta = tl.sum(out_tile.to(tl.float32) * dout_tile.to(tl.float32), 1)
    # Padded queries get a shift of +inf and a delta of 0.
    stored = _statistics_start(sequence, head, shape) + queries
    in_block = queries < tl.cdiv(sequence.q.length, _BLOCK) * _BLOCK
    tl.store(shifts + stored, shift, in_block)
    tl.store(deltas + stored, delta, in_block)

    total = tl.zeros((QUERIES, QK), tl.float32)
    low, turns = tiles.visible_keys(sequence, query, shape, QUERIES, KEYS)
    for turn in range(turns):
        key = low + turn * KEYS
        k_tile = tiles.load_tile(k_rows, key, column, KEYS, QK)
        if CHUNK:
            logits = tiles.streamed_products(q_rows, query, k_rows, key, QUERIES, KEYS, CHUNK)
            grads = tiles.streamed_products(dout_rows, query, v_rows, key, QUERIES, KEYS, CHUNK)
        else:
            logits = tiles.dot(q_tile, k_tile.T)
            grads = tiles.dot(dout_tile, tiles.load_tile(v_rows, key, 0, KEYS, V).T)
        place, statistics = Place(sequence, head, query, key), (shift[:, None], delta[:, None])
        grads = scores.score_gradients(
            logits, grads, statistics, place, shape, extras, factors, RICH, False
        )[2]
        total = tiles.dot(grads, k_tile, total)
    dq_rows = tiles.rows_of(dq, dq_strides, number, sequence.q, head, shape.qk_vectors, RICH)
    tiles.store_tile(dq_rows, query, column, total * factors.scale)


@triton.jit(do_not_specialize_on_alignment=SMALL_INPUTS)
def attention_dkv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    starts_q: tl.tensor,
    starts_kv: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    seed: tl.tensor,
    dout: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    sealed_shape: tl.tensor,
    strides: tl.tensor,
    settings: tl.tensor,
    factors: tl.tensor,
    schedule: tl.tensor,
    dkv_strides: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    RICH: tl.constexpr,
) -> None:
    shape, offsets = Shape(*counts(sealed_shape)), (cu_q, cu_kv, starts_q, starts_kv)
    sequence, kv_head, key = tiles.find_tile(offsets, schedule, shape, KEYS, True)
    if key >= sequence.kv.slot:
        return
    number, extras = sequence.number, (bias, mask, slopes, seed, settings)
    column = tl.program_id(1) * V if CHUNK else 0
    k_rows = tiles.rows_of(k, strides[1], number, sequence.kv, kv_head, shape.qk_vectors, RICH)
    v_rows = tiles.rows_of(v, strides[2], number, sequence.kv, kv_head, shape.v_vectors, RICH)
    k_tile = tiles.load_tile(k_rows, key, 0, KEYS, QK)
    v_tile = tiles.load_tile(v_rows, key, 0, KEYS, V)

    dk_total, dv_total = tl.zeros((KEYS, QK), tl.float32), tl.zeros((KEYS, V), tl.float32)
    low, high = tiles.visible_queries(sequence, key, shape, QUERIES, KEYS)
    corner = Place(sequence, kv_head, 0, key)
    steps = tl.cdiv(high - low, QUERIES) * shape.group
    if steps <= 0:  # apart from the loop, for the reason that visible_keys gives
        _store_keys(dk, dkv_strides[0], corner, column, shape.qk_vectors, dk_total, RICH)
        _store_keys(dv, dkv_strides[1], corner, column, shape.v_vectors, dv_total, RICH)
        return
    # One loop over heads and queries keeps one pipeline full. It starts from the last queries,
    # which under a causal mask all the programs of a group then read together.
    head, query = kv_head * shape.group, (high - 1) // QUERIES * QUERIES
    for _step in range(steps):
        q_rows = tiles.rows_of(q, strides[0], number, sequence.q, head, shape.qk_vectors, RICH)
        dout_rows = tiles.rows_of(dout, strides[3], number, sequence.q, head, shape.v_vectors, RICH)
        q_tile = tiles.load_tile(q_rows, query, column, QUERIES, QK)
        dout_tile = tiles.load_tile(dout_rows, query, column, QUERIES, V)
        place = Place(sequence, head, query, key)
        shift, delta = load_statistics(shifts, deltas, place, shape, QUERIES)
        if CHUNK:
            logits = tiles.streamed_products(k_rows, key, q_rows, query, KEYS, QUERIES, CHUNK)
            grads = tiles.streamed_products(v_rows, key, dout_rows, query, KEYS, QUERIES, CHUNK)
        else:
            logits, grads = tiles.dot(k_tile, q_tile.T), tiles.dot(v_tile, dout_tile.T)
        statistics = (shift[None, :], delta[None, :])
        weights, _, grads = scores.score_gradients(
            logits, grads, statistics, place, shape, extras, factors, RICH, True
        )
        dv_total = tiles.dot(weights, dout_tile, dv_total)
        dk_total = tiles.dot(grads, q_tile, dk_total)
        wraps = head + 1 == (kv_head + 1) * shape.group
        head = tl.where(wraps, kv_head * shape.group, head + 1)
        query = tl.where(wraps, query - QUERIES, query)
    dk_total *= factors.scale
    _store_keys(dk, dkv_strides[0], corner, column, shape.qk_vectors, dk_total, RICH)
    _store_keys(dv, dkv_strides[1], corner, column, shape.v_vectors, dv_total, RICH)


@triton.jit
def _store_keys(
    pointer: tl.tensor,
    strides: tl.tensor,
    corner: tl.tensor,
    column: tl.tensor,
    vectors: tl.tensor,
    tile: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    if pointer is not None:  # or else the compiler drops all the work behind the tile
        sequence = corner.sequence
        rows = tiles.rows_of(
            pointer, strides, sequence.number, sequence.kv, corner.head, vectors, WIDE
        )
        tiles.store_tile(rows, corner.key, column, tile)


@triton.jit
def load_statistics(
    shifts: tl.tensor, deltas: tl.tensor, place: tl.tensor, shape: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the first kernel stored, for a tile that starts at a multiple of its size."""
    first = _statistics_start(place.sequence, place.head, shape) + place.query // QUERIES * QUERIES
    rows = tl.arange(0, QUERIES)
    return tl.load(shifts + first + rows), tl.load(deltas + first + rows)


@cached_spec
def dq_spec(call: Call, config: Config) -> KernelSpec:
    """Outputs: ``dq``, and the two statistics of each query."""
    problem, sizes, tiling = call.problem, call.sizes, config.tilings.dq
    schedule = arguments.schedule(call, tiling.queries, of_keys=False)
    layout = problem.q_format
    dq = arguments.tensor_shape(layout, sizes.batch, sizes.q_rows, problem.heads, problem.qk_size)
    statistic = _statistics_buffer(call)
    return KernelSpec(
        attention_dq,
        (schedule.lanes * schedule.tiles, config.column_blocks(problem.qk_size), 1),
        (Buffer(dq, problem.dtype), statistic, statistic),
        {
            **arguments.shared_scalars(call, config.chunk > 0),
            "schedule": seal(schedule),
            "dq_strides": arguments.contiguous_strides(layout, dq),
            **config.constants(tiling),
        },
        compile_options(tiling),
    )


@cached_spec
def dkv_spec(call: Call, config: Config, wanted: tuple[bool, bool]) -> KernelSpec:
    """Outputs: ``dk`` and ``dv``, each if it is ``wanted``."""
    problem, sizes, tiling = call.problem, call.sizes, config.tilings.dkv
    schedule = arguments.schedule(call, tiling.keys, of_keys=True)
    layout, widths = problem.kv_format, (problem.qk_size, problem.v_size)
    shapes = [
        arguments.tensor_shape(layout, sizes.batch, sizes.kv_rows, problem.kv_heads, width)
        for width in widths
    ]
    return KernelSpec(
        attention_dkv,
        (schedule.lanes * schedule.tiles, config.column_blocks(max(widths)), 1),
        tuple(Buffer(s, problem.dtype) if w else None for s, w in zip(shapes, wanted, strict=True)),
        {
            **arguments.shared_scalars(call, config.chunk > 0),
            "schedule": seal(schedule),
            "dkv_strides": tuple(arguments.contiguous_strides(layout, shape) for shape in shapes),
            **config.constants(tiling),
        },
        compile_options(tiling),
    )
