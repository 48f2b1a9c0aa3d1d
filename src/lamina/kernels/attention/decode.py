"""Attention for a few new tokens against a paged cache, bound by the memory's speed.

A program's rows are the new tokens times the query heads of one group, so each key is read once.
Scores are ``[keys, rows]``: tensor cores take 8 columns where they would need 16 rows, and a warp's
instructions, more than its bytes in flight, limit how fast it streams.

Long sequences are cut into pieces, which a second kernel joins. The cut follows the lengths on the
device, in proportion to them, so one grid suits every step, however ragged.

Both kernels read the lengths and the page table while the kernels before them still run. Those,
of which the last is the append, must not have written them. The first keys and values go to L2
meanwhile, where the append's writes reach them.

An FP8 cache is multiplied in float16, to which it widens in one instruction, with its even and its
odd channels apart. Its scales go to the scores and the weights, which are far fewer than its bytes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention import pages, scores, tiles
from lamina.kernels.attention.arguments import VECTOR, Shape, Switches, counts, unseal
from lamina.kernels.attention.scores import HIDDEN, LOG2_E
from lamina.kernels.overlap import (
    await_previous_kernel,
    follow_previous_kernel,
    release_next_kernel,
)
from lamina.kernels.prefetch import prefetch_unaligned
from lamina.kernels.widen import float16_unit

_SMALL_INPUTS = ["cu_q", "cu_kv", "sinks", "slopes", "page_table", "kv_scales"]


class Plan(NamedTuple):
    """All the keys make ``shares`` equal shares, of ``least`` keys or more. The grid has that many
    places, and one more for each sequence. The first ``eager`` places start before the append has
    ended, and ask for up to ``ahead`` keys meanwhile."""

    shares: Any
    least: Any
    has_sinks: Any
    eager: Any
    ahead: Any


@triton.jit
def _share(cu_kv: tl.tensor, shape: tl.tensor, plan: tl.tensor) -> tl.tensor:
    share = (tl.maximum(tl.load(cu_kv + shape.batch), 1) - 1) // plan.shares + 1
    return tl.maximum(share, plan.least)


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


@triton.jit
def _halves_in_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The even and the odd channels, and the power of two that was taken out of each row."""
    q = q.to(tl.float32)
    scale = float16_unit(tl.max(tl.abs(q), 1))
    q = (q * (1.0 / scale)[:, None]).to(tl.float16)
    even, odd = q.reshape(q.shape[0], q.shape[1] // 2, 2).split()
    return even, odd, scale


@triton.jit
def _softmax_step(
    logits: tl.tensor, peaks: tl.tensor, top: tl.tensor, totals: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """``scores.softmax_step`` down the columns. ``top`` follows ``peaks``; the sum comes last."""
    new_top = tl.maximum(top, tl.max(peaks, 0))
    shift = tl.where(new_top == HIDDEN, 0.0, new_top)
    weights = tl.exp2((logits - shift[None, :]) * LOG2_E)
    shrink = tl.exp2((top - shift) * LOG2_E)[None, :]
    return weights, shrink, new_top, totals * shrink + weights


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
    kv_scales: tl.tensor,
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
    WIDTHS: tl.constexpr,
    STEPS: tl.constexpr,
    SEALED_PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    shape, plan = Shape(*counts(sealed_shape)), Plan(*counts(sealed_plan))
    switches, kv_heads = Switches(*counts(settings[0])), shape.heads // GROUP
    if SEALED_PAGE is not None:  # saves a division in every turn
        pool = pages.Pool(pool.pages, tl.full((), SEALED_PAGE, tl.int64), pool.table_width)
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
    if OVERLAP and item < plan.eager:
        soon, stop = low + tl.arange(0, 64), tl.minimum(low + plan.ahead, high)
        spot = pool, pages.find_slots(page_table, pool, number, soon, stop), kv_head
        for side in tl.static_range(2):
            starts = pages.tile_pointers((k, v)[side], strides[1 + side], *spot, 64, False)
            length = WIDTHS[side] if kv_scales is None else WIDTHS[side] // 2
            prefetch_unaligned(starts, tl.where(soon < stop, length, 0))
    if row_count == 0:
        await_previous_kernel(OVERLAP)

    for first_row in tl.range(0, row_count, ROWS, disable_licm=True):
        rows = first_row + tl.arange(0, ROWS)
        tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
        real = tokens < sequence.q.length
        q_rows = q + _row_offsets(strides[0], sequence, tokens, heads)
        follow_previous_kernel(OVERLAP)
        q_tile = pages.load_slots(q_rows, real, 0, WIDTHS[0], QK)
        if kv_scales is not None:
            q_even, q_odd, q_scale = _halves_in_float16(q_tile)
        if slopes is not None:
            slope = tl.load(slopes + number * switches.slope_stride + heads)
        diagonal = tokens + sequence.diagonal
        last = tl.where(real, tl.minimum(diagonal + shape.right, high - 1), -1)
        earliest = diagonal - shape.left
        seen = tl.maximum(last + 1 - earliest, 0).to(tl.uint32)

        weighted, slots = tl.zeros((V, ROWS), tl.float32), first_slots
        even, odd = tl.zeros((V // 2, ROWS), tl.float32), tl.zeros((V // 2, ROWS), tl.float32)
        top, totals = tl.full((ROWS,), HIDDEN, tl.float32), tl.zeros((KEYS, ROWS), tl.float32)
        end = tl.where(first_row < sequence.q.length * shape.group, high, low)
        for turn in range(tl.cdiv(end - low, KEYS)):
            key = low + turn * KEYS
            here, slots = pages.walk(
                page_table, pool, number, slots, turn, key, high, KEYS, IN_ONE_PAGE
            )
            keys, cached = key + tl.arange(0, KEYS)[:, None], tl.arange(0, KEYS) < high - key
            place = pool, here, kv_head
            k_rows = pages.tile_pointers(k, strides[1], *place, KEYS, IN_ONE_PAGE, STEPS[0])
            v_rows = pages.tile_pointers(v, strides[2], *place, KEYS, IN_ONE_PAGE, STEPS[1])
            if kv_scales is None:
                k_tile = pages.load_slots(k_rows, cached, 0, WIDTHS[0], QK)
                v_tile = pages.load_slots(v_rows, cached, 0, WIDTHS[1], V, True)
                logits = tl.dot(k_tile, q_tile.T) * factors.scale
            else:
                k_scale, v_scale = pages.load_scales(
                    kv_scales, *place, kv_heads, cached, IN_ONE_PAGE
                )
                k_even, k_odd = pages.load_pairs(k_rows, cached, 0, WIDTHS[0], QK)
                v_even, v_odd = pages.load_pairs(v_rows, cached, 0, WIDTHS[1], V, True)
                logits = tl.dot(k_odd, q_odd.T, tl.dot(k_even, q_even.T))
                logits = logits * k_scale[:, None] * (q_scale * factors.scale)[None, :]
            if factors.softcap is not None:
                logits = scores.tanh(logits * (1.0 / factors.softcap)) * factors.softcap
            if slopes is not None:
                logits -= slope[None, :] * tl.abs(keys - diagonal[None, :]).to(tl.float32)
            visible = (keys - earliest[None, :]).to(tl.uint32) < seen[None, :]
            logits = tl.where(visible, logits, HIDDEN)
            if kv_scales is None:
                weights, shrink, top, totals = _softmax_step(logits, logits, top, totals)
                weighted = tl.dot(v_tile, weights.to(v_tile.dtype), weighted * shrink)
            else:
                # The largest weight times its scale is near 1024, whatever the values' magnitude.
                exponent = ((v_scale.to(tl.int32, bitcast=True) >> 23) - 137).to(tl.float32)
                scaled = logits + (exponent * (1 / LOG2_E))[:, None]
                weights, shrink, top, totals = _softmax_step(logits, scaled, top, totals)
                weights = (weights * v_scale[:, None]).to(tl.float16)
                even = tl.dot(v_even, weights, even * shrink)
                odd = tl.dot(v_odd, weights, odd * shrink)

        result = weighted.T if kv_scales is None else tl.interleave(even.T, odd.T)
        total = tl.sum(totals, 0)
        if (pieces > 1) & (first_row == 0):
            partial = _partial_rows(partials, tl.program_id(0), rows, ROWS, V)
            tl.store(partial[:, None] + tl.arange(0, V)[None, :], result, real[:, None])
            tl.store(partial + V, top, real)
            tl.store(partial + V + 1, total, real)
        if (pieces == 1) | (row_count > sequence.q.length * shape.group):
            whole = (tokens, heads, (rows < row_count) & ((pieces == 1) | ~real))
            state = (result, top, total)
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
    TOGETHER: tl.constexpr,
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
        for item in range(first, end, TOGETHER):
            items = item + tl.arange(0, TOGETHER)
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
