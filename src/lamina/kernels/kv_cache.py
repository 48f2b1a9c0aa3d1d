"""RoPE on a step's queries and keys, fused with the writing of its keys and values into a cache.

A program takes a few heads of one token, so that even a single token spreads over the GPU. It reads
the lengths and the page table while the kernel before it still runs: ``pre_step`` ends with a copy,
which is over before any kernel starts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.common.append_problem import LEAST_SCALE, SCALE_TRIES, AppendProblem
from lamina.common.attention_problem import row_strides
from lamina.kernels.attention import pages
from lamina.kernels.attention.arguments import counts, seal, unseal
from lamina.kernels.attention.tiles import clamp
from lamina.kernels.overlap import (
    await_previous_kernel,
    can_overlap,
    overlap_options,
    release_next_kernel,
)
from lamina.kernels.prefetch import prefetch_unaligned
from lamina.kernels.rope import pair_turns, rotate_pairs
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_LEAST_SCALE, _SCALE_TRIES = tl.constexpr(LEAST_SCALE), tl.constexpr(SCALE_TRIES)


class Operand(NamedTuple):
    """The shape and strides of q, k or v, and the shape of its table of angles; zeros if absent."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    angles: tuple[int, ...]


class Step(NamedTuple):
    """The counts of one append. ``inner`` is the second extent of "bshd" or "sbhd"."""

    batch: Any
    inner: Any
    packed: Any
    sequence_first: Any
    q_heads: Any
    kv_heads: Any
    q_positions: Any
    k_positions: Any


@triton.jit
def _carry(
    source: tl.tensor,
    strides: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    centers: tl.tensor,
    apart: tl.tensor,
    token: tl.tensor,
    block: tl.tensor,
    head_count: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rotate one block of a token's heads into ``target``, in FP8 if that has ``scales``.

    There, each head starts ``apart`` heads after the last.
    """
    number, row, position, is_real = token
    heads = block * HEADS + tl.arange(0, HEADS)[:, None]
    real, heads = (heads < head_count) & is_real, heads.to(tl.int64)
    source += number * strides[0] + row * strides[1] + heads * strides[2]
    target += heads * apart * SIZE
    if target.dtype.element_ty.is_fp8():
        values = _whole_heads(source, real, angles, position, positions, SIZE, ROTARY, INTERLEAVED)
        channels = tl.arange(0, values.shape[1])[None, :]
        if centers is not None:
            values -= tl.load(centers + heads * SIZE + channels, real & (channels < SIZE), 0.0)
        scale = _best_scale(values)
        tl.store(scales + heads * apart * 2, scale, real)
        # Many quotients are exact ties, which an approximate division would round either way.
        values = tl.div_rn(values, scale.to(tl.float32).broadcast_to(values.shape))
        tl.store(target + channels, values, real & (channels < SIZE))
    else:
        if ROTARY > 0:
            PAIRS: tl.constexpr = triton.next_power_of_2(ROTARY // 2)
            turns = pair_turns(angles, position, positions, ROTARY, PAIRS, INTERLEAVED, False)
            rotate_pairs(source, target, real, turns, ROTARY, INTERLEAVED)
        if SIZE > ROTARY:
            rest = ROTARY + tl.arange(0, triton.next_power_of_2(SIZE - ROTARY))[None, :]
            real &= rest < SIZE
            tl.store(target + rest, tl.load(source + rest, real), real)


@triton.jit
def _best_scale(values: tl.tensor) -> tl.tensor:
    least = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * (1 / 448), _LEAST_SCALE)
    best, lowest = least.to(tl.bfloat16), tl.full(least.shape, float("inf"), tl.float32)
    for attempt in tl.static_range(_SCALE_TRIES):
        scale = (least * 2 ** (attempt / _SCALE_TRIES)).to(tl.bfloat16)
        scaled = values * (1 / scale.to(tl.float32))
        misses = scaled - scaled.to(tl.float8e4nv).to(tl.float32)
        error = tl.sum(misses * misses, 1, keep_dims=True) * 4 ** (attempt / _SCALE_TRIES)
        best, lowest = tl.where(error < lowest, scale, best), tl.minimum(error, lowest)
    return best


@triton.jit
def _whole_heads(
    source: tl.tensor,
    real: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    positions: tl.tensor,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The rotated heads as one float32 tile. A position outside the table gives NaN."""
    channels = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    values = tl.load(source + channels, real & (channels < SIZE), 0.0).to(tl.float32)
    if ROTARY > 0:
        turns = channels < ROTARY
        is_first = channels % 2 == 0 if INTERLEAVED else channels < ROTARY // 2
        partners = channels ^ 1 if INTERLEAVED else (channels + ROTARY // 2) % ROTARY
        others = tl.load(source + partners, real & turns, 0.0).to(tl.float32)
        known = turns & (position < positions)
        angle = tl.load(angles + position * ROTARY + channels, known, float("nan")).to(tl.float32)
        turned = values * tl.cos(angle) + tl.where(is_first, -others, others) * tl.sin(angle)
        values = tl.where(turns, turned, values)
    return values


@triton.jit(do_not_specialize_on_alignment=["page_table", "cu_q", "cu_kv"])
def rope_append(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    page_table: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    q: tl.tensor,
    q_angles: tl.tensor,
    k_angles: tl.tensor,
    scales: tl.tensor,
    centers: tl.tensor,
    q_out: tl.tensor,
    sealed_step: tl.tensor,
    sealed_pool: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    q_strides: tl.tensor,
    sealed_steps: tl.tensor,
    HEADS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    Q_ROTARY: tl.constexpr,
    K_ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_next_kernel(OVERLAP)
    step, pool = Step(*counts(sealed_step)), pages.Pool(*counts(sealed_pool))
    flat = tl.program_id(0)
    number = tl.where(step.sequence_first != 0, flat % step.inner, flat // step.inner)
    row = tl.where(step.sequence_first != 0, flat // step.inner, flat % step.inner)
    if step.packed != 0:
        number = pages.find_owner(cu_q, step.batch, flat)
    start, end = tl.load(cu_q + number), tl.load(cu_q + number + 1)
    index = tl.where(step.packed != 0, flat - start, row)
    length = tl.load(cu_kv + number + 1) - tl.load(cu_kv + number)
    position = tl.maximum(length - (end - start) + index, 0)
    length = tl.minimum(length, pool.table_width * pool.page_size)
    real = position < length
    token = (number.to(tl.int64), row.to(tl.int64), position.to(tl.int64), real)

    page, line = pages.find_slots(page_table, sealed_pool, number, position, length)
    block, blocks, heads = tl.program_id(1), tl.cdiv(step.kv_heads, HEADS), step.kv_heads
    slot = clamp(page, 0, pool.pages - 1).to(tl.int64) * pool.page_size * heads
    slot, apart = slot + line * unseal(sealed_steps[0]), unseal(sealed_steps[1])
    k_scales, v_scales = slot, slot
    if scales is not None:
        k_scales, v_scales = scales + 2 * slot, scales + 2 * slot + 1
    if OVERLAP and k_angles is not None:
        wanted = real & (block == 0) & (position < step.k_positions)
        prefetch_unaligned(k_angles + token[2] * K_ROTARY + tl.arange(0, 1), wanted * K_ROTARY)
    await_previous_kernel(OVERLAP)
    if block < blocks:
        place = k_cache + slot * QK, k_scales, centers, apart, token, block, heads
        _carry(k, k_strides, *place, k_angles, step.k_positions, HEADS, QK, K_ROTARY, INTERLEAVED)
    elif block < 2 * blocks:
        v_place = v_cache + slot * V, v_scales, None, apart, token, block - blocks, heads
        _carry(v, v_strides, *v_place, None, 0, HEADS, V, 0, False)
    elif q is not None:
        q_out += flat.to(tl.int64) * step.q_heads * QK
        q_place = q_out, slot, None, 1, token, block - 2 * blocks, step.q_heads
        _carry(q, q_strides, *q_place, q_angles, step.q_positions, HEADS, QK, Q_ROTARY, INTERLEAVED)


def _choose_block(tokens: int, in_fp8: bool) -> tuple[int, int]:
    """A program's heads and warps. The choice of a scale is quickest within one warp."""
    return (1, 1) if in_fp8 and tokens <= 256 else (8, 2)


@cached_spec
def append_spec(
    problem: AppendProblem,
    operands: tuple[Operand, Operand, Operand],
    pool: tuple[int, ...],
    table: tuple[int, ...],
    by_head: bool,
    dtype: str,
    capability: tuple[int, int],
) -> KernelSpec:
    """``operands`` are k, v and q. Output: the rotated q, if there is a q.

    ``by_head`` says that a page holds its heads one after another, rather than its tokens.
    """
    (k, v, q), layout = operands, problem.layout
    packed, overlap = layout == "thd", can_overlap(capability)
    outer, inner = (k.shape[0], 1) if packed else k.shape[:2]
    heads = q.shape[-2], k.shape[-2]
    step = Step(table[0], inner, packed, layout != "bshd", *heads, q.angles[0], k.angles[0])
    together, warps = _choose_block(outer * inner, by_head)
    blocks = ceil_div(heads[0], together) + 2 * ceil_div(heads[1], together)
    return KernelSpec(
        rope_append,
        (outer * inner, blocks, 1),
        (Buffer(tuple(q.shape), dtype) if heads[0] else None,),
        {
            "sealed_step": seal(step),
            "sealed_pool": seal(pages.Pool(pool[0], pool[1], table[1])),
            "k_strides": row_strides(layout, k.strides),
            "v_strides": row_strides(layout, v.strides),
            "q_strides": row_strides(layout, q.strides),
            "sealed_steps": seal((1, pool[1]) if by_head else (heads[1], 1)),
            "HEADS": together,
            "QK": k.shape[-1],
            "V": v.shape[-1],
            "Q_ROTARY": q.angles[1],
            "K_ROTARY": k.angles[1],
            "INTERLEAVED": problem.interleaved,
            "OVERLAP": overlap,
        },
        {"num_warps": warps, **overlap_options(overlap)},
    )
