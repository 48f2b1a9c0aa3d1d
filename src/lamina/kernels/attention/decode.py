"""Attention for a few new tokens against a paged cache, bound by the memory's speed.

A tile's rows are the new tokens times the query heads of one group, so each key is read once. Long
sequences are cut into pieces, which a second kernel joins. The cut follows the lengths on the
device, in proportion to them, so one grid suits every step, however ragged.

Both kernels read the lengths and the page table while the kernel before them still runs, so that
one, which is the append, must not have written them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.common.attention_problem import lse_shape
from lamina.kernels.attention import arguments, pages, scores, tiles
from lamina.kernels.attention.arguments import VECTOR, Call, Shape, Switches, counts, seal, unseal
from lamina.kernels.attention.configs import Decoding
from lamina.kernels.attention.scores import HIDDEN, LOG2_E
from lamina.kernels.overlap import await_previous_kernel, overlap_options, release_next_kernel
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_SMALL_INPUTS = ["cu_q", "cu_kv", "sinks", "slopes", "page_table"]
_TOGETHER = tl.constexpr(64)  # the pieces that the second kernel joins in one pass


class Plan(NamedTuple):
    """All the keys make ``shares`` equal shares. The grid has that many places, and one more
    for each sequence."""

    shares: Any
    has_sinks: Any


@triton.jit
def _share(cu_kv: tl.tensor, shape: tl.tensor, plan: tl.tensor) -> tl.tensor:
    return (tl.maximum(tl.load(cu_kv + shape.batch), 1) - 1) // plan.shares + 1


@triton.jit
def _places(length: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The places in the grid that a sequence gets: one for each whole share, and at least one."""
    return tl.maximum((tl.maximum(length, 0).to(tl.uint32) // share.to(tl.uint32)).to(tl.int32), 1)


@triton.jit
def _count_places(
    cu_kv: tl.tensor, share: tl.tensor, sequences: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many of the first ``sequences`` fit wholly in ``most`` places, and the places they take.

    Places leave no gaps, because idle programs among busy ones would load the processors unevenly.
    """
    fitting, taken, seen = 0, 0, 0
    for block in tl.range(0, sequences, 128, num_stages=1):
        numbers = block + tl.arange(0, 128)
        real = numbers < sequences
        lengths = tl.load(cu_kv + numbers + 1, real, 0) - tl.load(cu_kv + numbers, real, 0)
        places = _places(lengths, share)
        fits = real & (seen + tl.cumsum(places) <= most)
        fitting += tl.sum(fits.to(tl.int32))
        taken += tl.sum(tl.where(fits, places, 0))
        seen += tl.sum(places)
    return fitting, taken


@triton.jit
def _cut(
    sequence: tl.tensor, share: tl.tensor, shape: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's number of pieces, its first visible key, and the keys in a piece."""
    low = tl.maximum(sequence.diagonal - shape.left, 0) // KEYS * KEYS
    steps = tl.maximum(tl.cdiv(sequence.kv.length - low, KEYS), 1)
    # Only one tile of rows has room for partial results. More is unexpected, and is left uncut.
    fits = (sequence.q.length > 0) & (sequence.q.length * shape.group <= ROWS)
    each = tl.cdiv(steps, tl.where(fits, _places(sequence.kv.length, share), 1))
    return tl.cdiv(steps, each), low, each * KEYS


@triton.jit
def _store_rows(
    results: tl.tensor,
    strides: tl.tensor,
    sequence: tl.tensor,
    rows: tl.tensor,
    state: tl.tensor,
    shape: tl.tensor,
    plan: tl.tensor,
) -> None:
    """Normalise and write the ``wanted`` rows of ``out`` and ``lse``; padding becomes zero."""
    out, lse, sinks = results
    tokens, heads, wanted = rows
    weighted, top, total = state
    real = tokens < sequence.q.length
    sink = tl.load(sinks + heads, real & (plan.has_sinks != 0), HIDDEN)
    factor, row_lse = scores.softmax_finish(top, total, sink)
    tl.store(lse + tiles.lse_offset(sequence, heads, shape) + tokens, row_lse, wanted)
    columns = tl.arange(0, weighted.shape[1])[None, :]
    pointers = out + _row_offsets(strides, sequence, tokens, heads)[:, None] + columns
    inside = wanted[:, None] & (columns < shape.v_vectors * VECTOR)
    tl.store(pointers, tl.where(real[:, None], weighted * factor[:, None], 0.0), inside)


@triton.jit
def _row_offsets(
    strides: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    within = (sequence.q.start + tokens) * unseal(strides.row) + heads * unseal(strides.head)
    return (sequence.number * unseal(strides.batch) + within) * VECTOR


@triton.jit(do_not_specialize_on_alignment=_SMALL_INPUTS)
def attention_decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    partials: tl.tensor,
    sealed_shape: tl.tensor,
    strides: tl.tensor,
    settings: tl.tensor,
    factors: tl.tensor,
    sealed_plan: tl.tensor,
    pool: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QK: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_next_kernel(OVERLAP)
    shape, plan = Shape(*counts(sealed_shape)), Plan(*counts(sealed_plan))
    switches, kv_heads = Switches(*counts(settings[0])), shape.heads // GROUP
    item, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    share = _share(cu_kv, shape, plan)
    number, first = _count_places(cu_kv, share, shape.batch, item)
    if number >= shape.batch:
        return
    sequence = tiles.find_sequence((cu_q, cu_kv, cu_q, cu_kv), number, shape)
    pieces, low, span = _cut(sequence, share, shape, ROWS, KEYS)
    if (item < first) | (item - first >= pieces):
        return
    low += (item - first) * span
    high = tl.minimum(low + span, sequence.kv.length)
    row_count = tl.where(item == first, sequence.q.slot, sequence.q.length) * shape.group

    first_slots = pages.start_walk(page_table, pool, number, low, high, KEYS, IN_ONE_PAGE)
    if row_count == 0:
        await_previous_kernel(OVERLAP)

    for first_row in tl.range(0, row_count, ROWS, disable_licm=True):
        rows = first_row + tl.arange(0, ROWS)
        tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
        real = tokens < sequence.q.length
        q_rows = q + _row_offsets(strides[0], sequence, tokens, heads)
        await_previous_kernel(OVERLAP)
        q_tile = pages.load_slots(q_rows, real, 0, shape.qk_vectors * VECTOR, QK)
        if slopes is not None:
            slope = tl.load(slopes + number * switches.slope_stride + heads)
        diagonal = tokens + sequence.diagonal
        last = tl.where(real, tl.minimum(diagonal + shape.right, high - 1), -1)

        weighted, slots = tl.zeros((ROWS, V), tl.float32), first_slots
        top, total = tl.full((ROWS,), HIDDEN, tl.float32), tl.zeros((ROWS,), tl.float32)
        end = tl.where(first_row < sequence.q.length * shape.group, high, low)
        for turn in range(tl.cdiv(end - low, KEYS)):
            key = low + turn * KEYS
            here, slots = pages.walk(
                page_table, pool, number, slots, turn, key, high, KEYS, IN_ONE_PAGE
            )
            keys = key + tl.arange(0, KEYS)
            k_rows = pages.tile_pointers(k, strides[1], pool, here, kv_head, KEYS, IN_ONE_PAGE)
            v_rows = pages.tile_pointers(v, strides[2], pool, here, kv_head, KEYS, IN_ONE_PAGE)
            cached = tl.arange(0, KEYS) < high - key
            k_tile = pages.load_slots(k_rows, cached, 0, shape.qk_vectors * VECTOR, QK)
            v_tile = pages.load_slots(v_rows, cached, 0, shape.v_vectors * VECTOR, V)
            logits = tiles.dot(q_tile, k_tile.T) * factors.scale
            if factors.softcap is not None:
                logits = scores.tanh(logits * (1.0 / factors.softcap)) * factors.softcap
            distance = keys[None, :] - diagonal[:, None]
            if slopes is not None:
                logits -= slope[:, None] * tl.abs(distance).to(tl.float32)
            visible = (distance >= -shape.left) & (keys[None, :] <= last[:, None])
            logits = tl.where(visible, logits, HIDDEN)
            weights, shrink, top, total = scores.softmax_step(logits, top, total, LOG2_E)
            weighted = tiles.dot(weights, v_tile, weighted * shrink[:, None])

        if (pieces > 1) & (first_row == 0):
            partial = _partial_rows(partials, tl.program_id(0), rows, ROWS, V)
            tl.store(partial[:, None] + tl.arange(0, V)[None, :], weighted, real[:, None])
            tl.store(partial + V, top, real)
            tl.store(partial + V + 1, total, real)
        if (pieces == 1) | (row_count > sequence.q.length * shape.group):
            whole = (tokens, heads, (rows < row_count) & ((pieces == 1) | ~real))
            state = (weighted, top, total)
            _store_rows((out, lse, sinks), strides[3], sequence, whole, state, shape, plan)


@triton.jit
def _partial_rows(
    partials: tl.tensor, program: tl.tensor, row: tl.tensor, ROWS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Each holds a piece's weighted values, then its largest score and its sum of weights."""
    return partials + (program.to(tl.int64) * ROWS + row) * (V + VECTOR)


@triton.jit(do_not_specialize_on_alignment=_SMALL_INPUTS[:3])
def attention_join(
    partials: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sealed_shape: tl.tensor,
    out_strides: tl.tensor,
    sealed_plan: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_next_kernel(OVERLAP)
    shape, plan = Shape(*counts(sealed_shape)), Plan(*counts(sealed_plan))
    head, number, share = tl.program_id(0), tl.program_id(1), _share(cu_kv, shape, plan)
    is_mine = number < shape.batch
    if tl.num_programs(1) < shape.batch:
        # A sequence that was cut holds a multiple of two shares, and the first such stands for it.
        mark = 2 * number * share
        number = pages.find_owner(cu_kv, shape.batch, mark)
        is_mine = mark - tl.load(cu_kv + number) < 2 * share
    sequence = tiles.find_sequence((cu_q, cu_kv, cu_q, cu_kv), number, shape)
    pieces, _, _ = _cut(sequence, share, shape, ROWS, KEYS)
    tokens = tl.where(is_mine & (pieces > 1), sequence.q.length, 0)
    if (tokens == 0) & (head + tl.program_id(1) > 0):  # one stays, to wait
        return
    places = plan.shares + shape.batch
    first = tl.maximum(_count_places(cu_kv, share, number, places)[1], 0)
    end = tl.minimum(first + pieces, places)
    await_previous_kernel(OVERLAP)
    for token in range(tokens):
        row = token * shape.group + head % shape.group
        weighted = tl.zeros((1, V), tl.float32)
        top, total = tl.full((1,), HIDDEN, tl.float32), tl.zeros((1,), tl.float32)
        for item in range(first, end, _TOGETHER):
            items = item + tl.arange(0, _TOGETHER)
            programs = items * (shape.heads // shape.group) + head // shape.group
            partial = _partial_rows(partials, programs, row, ROWS, V)
            values = pages.load_slots(partial, items < end, 0, V, V)
            tops = tl.load(partial + V, items < end, HIDDEN)
            totals = tl.load(partial + V + 1, items < end, 0.0)
            new_top = tl.maximum(top, tl.max(tops))
            shift = tl.where(new_top == HIDDEN, 0.0, new_top)
            weights, shrink, top = tl.exp(tops - shift), tl.exp(top - shift), new_top
            total = total * shrink + tl.sum(weights * totals)
            weighted = weighted * shrink[:, None] + tl.sum(weights[:, None] * values, 0)[None, :]
        one = tl.zeros((1,), tl.int32)
        rows, state = (one + token, one + head, one == 0), (weighted, top, total)
        _store_rows((out, lse, sinks), out_strides, sequence, rows, state, shape, plan)


@cached_spec
def decode_specs(call: Call, config: Decoding) -> tuple[KernelSpec, KernelSpec]:
    """The first kernel gives ``out``, ``lse`` and partial results; the second completes them."""
    problem, batch = call.problem, call.sizes.batch
    shares = max(1, config.programs // problem.kv_heads)
    if shares > _TOGETHER.value:  # a few pieces over would cost the join another pass
        shares -= shares % _TOGETHER.value
    programs = (shares + batch) * problem.kv_heads
    in_one_page = pages.tiles_stay_in_one_page(call, config.keys)
    shared = arguments.shared_scalars(call, every_option=False)
    both = {
        "sealed_shape": shared["sealed_shape"],
        "sealed_plan": seal(Plan(shares, problem.sinks)),
        "ROWS": config.rows,
        "KEYS": config.keys,
        "V": config.v_columns,
        "OVERLAP": config.overlap,
    }
    decode = KernelSpec(
        attention_decode,
        (programs, 1, 1),
        (
            Buffer(arguments.out_shape(call), problem.dtype),
            Buffer(lse_shape(problem, call.sizes), "float32"),
            Buffer((programs, config.rows, config.v_columns + VECTOR.value), "float32"),
        ),
        {
            **shared,
            **both,
            "pool": pages.sealed_pool(call),
            "QK": config.qk_columns,
            "IN_ONE_PAGE": in_one_page,
            "GROUP": problem.heads // problem.kv_heads,
        },
        {"num_warps": config.warps, "num_stages": config.stages, **overlap_options(config.overlap)},
    )
    join = KernelSpec(
        attention_join,
        (problem.heads, min(batch, ceil_div(shares, 2)), 1),
        (),
        {**both, "out_strides": shared["strides"][3]},
        {"num_warps": 4, "num_stages": 1, **overlap_options(config.overlap)},
    )
    return decode, join
