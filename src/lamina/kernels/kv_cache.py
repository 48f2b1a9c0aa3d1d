"""RoPE on a step's queries and keys, fused with the writing of its keys and values into a cache.

A program takes a few heads of one token, so that even a single token spreads over the GPU.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.common.append_problem import AppendProblem
from lamina.common.attention_problem import row_strides
from lamina.kernels.attention import pages
from lamina.kernels.attention.arguments import counts, seal
from lamina.kernels.attention.tiles import clamp
from lamina.kernels.overlap import can_overlap, follow_previous_kernel, overlap_options
from lamina.kernels.rope import pair_turns, rotate_pairs
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_HEADS = tl.constexpr(8)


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
    token: tl.tensor,
    block: tl.tensor,
    head_count: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rotate one block of a token's heads into ``target``, where they lie side by side."""
    number, row, position, is_real = token
    heads = block * _HEADS + tl.arange(0, _HEADS)[:, None]
    real = (heads < head_count) & is_real
    source += number * strides[0] + row * strides[1] + heads.to(tl.int64) * strides[2]
    target += heads * SIZE
    if ROTARY > 0:
        PAIRS: tl.constexpr = triton.next_power_of_2(ROTARY // 2)
        turns = pair_turns(angles, position, positions, ROTARY, PAIRS, INTERLEAVED, False)
        rotate_pairs(source, target, real, turns, ROTARY, INTERLEAVED)
    if SIZE > ROTARY:
        rest = ROTARY + tl.arange(0, triton.next_power_of_2(SIZE - ROTARY))[None, :]
        tl.store(target + rest, tl.load(source + rest, real & (rest < SIZE)), real & (rest < SIZE))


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
    q_out: tl.tensor,
    sealed_step: tl.tensor,
    sealed_pool: tl.tensor,
    k_strides: tl.tensor,
    v_strides: tl.tensor,
    q_strides: tl.tensor,
    QK: tl.constexpr,
    V: tl.constexpr,
    Q_ROTARY: tl.constexpr,
    K_ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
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
    slot = (clamp(page, 0, pool.pages - 1).to(tl.int64) * pool.page_size + line) * step.kv_heads
    block, blocks, heads = tl.program_id(1), tl.cdiv(step.kv_heads, _HEADS), step.kv_heads
    if block < blocks:
        k_cache += slot * QK
        rows = step.k_positions
        _carry(
            k, k_strides, k_cache, token, block, heads, k_angles, rows, QK, K_ROTARY, INTERLEAVED
        )
    elif block < 2 * blocks:
        _carry(v, v_strides, v_cache + slot * V, token, block - blocks, heads, None, 0, V, 0, False)
    elif q is not None:
        q_out += flat.to(tl.int64) * step.q_heads * QK
        block, heads, rows = block - 2 * blocks, step.q_heads, step.q_positions
        _carry(q, q_strides, q_out, token, block, heads, q_angles, rows, QK, Q_ROTARY, INTERLEAVED)


@cached_spec
def append_spec(
    problem: AppendProblem,
    operands: tuple[Operand, Operand, Operand],
    pool: tuple[int, ...],
    table: tuple[int, ...],
    dtype: str,
    capability: tuple[int, int],
) -> KernelSpec:
    """``operands`` are k, v and q. Output: the rotated q, if there is a q."""
    (k, v, q), layout = operands, problem.layout
    packed, overlap = layout == "thd", can_overlap(capability)
    outer, inner = (k.shape[0], 1) if packed else k.shape[:2]
    heads = q.shape[-2], k.shape[-2]
    step = Step(table[0], inner, packed, layout != "bshd", *heads, q.angles[0], k.angles[0])
    blocks = ceil_div(heads[0], _HEADS.value) + 2 * ceil_div(heads[1], _HEADS.value)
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
            "QK": k.shape[-1],
            "V": v.shape[-1],
            "Q_ROTARY": q.angles[1],
            "K_ROTARY": k.angles[1],
            "INTERLEAVED": problem.interleaved,
            "OVERLAP": overlap,
        },
        {"num_warps": 2, **overlap_options(overlap)},
    )
