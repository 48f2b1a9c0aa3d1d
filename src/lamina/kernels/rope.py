"""RoPE fused with the split of a packed QKV tensor; backward rotates back and packs again.

A program takes one token and all its heads, so it computes each sine and cosine once.
"""

from typing import Any

import triton
import triton.language as tl

from lamina.common.rope_problem import RopeProblem
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, power_of_two


@triton.jit
def pair_turns(
    angles: tl.tensor,
    position: tl.tensor,
    table_rows: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tl.tuple:
    """The four entries of each pair's 2x2 matrix. A position outside the table gives NaN."""
    pairs = tl.arange(0, PAIRS)
    known = (pairs < ROTARY // 2) & (position >= 0) & (position < table_rows)
    at = angles + position * ROTARY + pairs * (2 if INTERLEAVED else 1)
    first = tl.load(at, known, float("nan")).to(tl.float32)
    second = tl.load(at + (1 if INTERLEAVED else ROTARY // 2), known, float("nan")).to(tl.float32)
    upper, lower = -tl.sin(first), tl.sin(second)
    if INVERSE:
        upper, lower = lower, upper
    return tl.cos(first)[None, :], upper[None, :], lower[None, :], tl.cos(second)[None, :]


@triton.jit
def rotate_pairs(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    turns: tl.tuple,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rotate the first ``ROTARY`` channels of the heads that ``source`` points to."""
    HEADS: tl.constexpr = source.shape[0]
    PAIRS: tl.constexpr = turns[0].shape[1]
    if INTERLEAVED:
        channels = tl.arange(0, 2 * PAIRS)[None, :]
        real &= channels < ROTARY
        x, y = tl.load(source + channels, real).to(tl.float32).reshape(HEADS, PAIRS, 2).split()
    else:
        channels = tl.arange(0, PAIRS)[None, :]
        real &= channels < ROTARY // 2
        x = tl.load(source + channels, real).to(tl.float32)
        y = tl.load(source + ROTARY // 2 + channels, real).to(tl.float32)
    dtype: tl.constexpr = target.dtype.element_ty
    x, y = (x * turns[0] + y * turns[1]).to(dtype), (x * turns[2] + y * turns[3]).to(dtype)
    if INTERLEAVED:
        tl.store(target + channels, tl.join(x, y).reshape(HEADS, 2 * PAIRS), real)
    else:
        tl.store(target + channels, x, real)
        tl.store(target + ROTARY // 2 + channels, y, real)


@triton.jit
def move_heads(
    packed: tl.tensor,
    separate: tl.tensor,
    turns: tl.tuple,
    where: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PACKING: tl.constexpr,
) -> None:
    """Carry one token's query, key or value heads between the two layouts."""
    token, groups, group_heads, head_stride = where
    REST: tl.constexpr = triton.next_power_of_2(SIZE - ROTARY)
    for start in range(0, groups * COUNT, 8):
        heads = start + tl.arange(0, 8)[:, None]
        real = heads < groups * COUNT
        among = (heads // COUNT * group_heads + FIRST + heads % COUNT).to(tl.int64)
        source = packed + among * head_stride
        target = separate + (token * groups * COUNT + heads) * SIZE
        if PACKING:
            source, target = target, source
        if ROTARY > 0:
            rotate_pairs(source, target, real, turns, ROTARY, INTERLEAVED)
        if SIZE > ROTARY:
            rest = ROTARY + tl.arange(0, REST)[None, :]
            tl.store(
                target + rest, tl.load(source + rest, real & (rest < SIZE)), real & (rest < SIZE)
            )


@triton.jit
def _place_in_sequence(offsets: tl.tensor, entries: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The token's distance from the last offset that is not past it."""
    low, high = entries * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(offsets + middle) <= token
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return tl.where(high < entries, token - tl.load(offsets + low), 0)


@triton.jit
def position_of(
    token: tl.tensor,
    place: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    OFFSETS: tl.constexpr,
) -> tl.tensor:
    """A token's row of the table, which is ``place`` if there are no ``positions``."""
    if OFFSETS:
        place = _place_in_sequence(positions, entries, token)
    elif positions is not None:
        place = tl.load(positions + token).to(tl.int64)
    return place


@triton.jit(
    do_not_specialize=["inner", "q_rows", "k_rows", "entries"],
    do_not_specialize_on_alignment=["positions"],
)
def rope_heads(
    q_angles: tl.tensor,
    k_angles: tl.tensor,
    positions: tl.tensor,
    packed_in: tl.tensor,
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    packed_out: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    head_stride: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    entries: tl.tensor,
    OFFSETS: tl.constexpr,
    GROUPS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_ROTARY: tl.constexpr,
    K_ROTARY: tl.constexpr,
    SEQUENCE_FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    if BACKWARD:
        packed, q, k, v = packed_out, q_in, k_in, v_in
    else:
        packed, q, k, v = packed_in, q_out, k_out, v_out
    token = tl.program_id(0).to(tl.int64)
    row, column = (tl.program_id(0) // inner).to(tl.int64), (tl.program_id(0) % inner).to(tl.int64)
    packed += row * outer_stride + column * inner_stride
    position = position_of(token, row if SEQUENCE_FIRST else column, positions, entries, OFFSETS)
    shared = (token, GROUPS, Q_HEADS + 2 * KV_HEADS, head_stride)

    if Q_ROTARY == 0:
        turns = shared  # never read
    else:
        PAIRS: tl.constexpr = triton.next_power_of_2(Q_ROTARY // 2)
        turns = pair_turns(q_angles, position, q_rows, Q_ROTARY, PAIRS, INTERLEAVED, BACKWARD)
    if Q_HEADS > 0:
        move_heads(packed, q, turns, shared, 0, Q_HEADS, SIZE, Q_ROTARY, INTERLEAVED, BACKWARD)
    if KV_HEADS > 0:
        if k_angles is not None:
            K_PAIRS: tl.constexpr = triton.next_power_of_2(K_ROTARY // 2)
            turns = pair_turns(k_angles, position, k_rows, K_ROTARY, K_PAIRS, INTERLEAVED, BACKWARD)
        move_heads(
            packed, k, turns, shared, Q_HEADS, KV_HEADS, SIZE, K_ROTARY, INTERLEAVED, BACKWARD
        )
        move_heads(
            packed, v, turns, shared, Q_HEADS + KV_HEADS, KV_HEADS, SIZE, 0, INTERLEAVED, BACKWARD
        )


@cached_spec
def rope_spec(
    problem: RopeProblem,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: str,
    q_table: tuple[int, ...],
    k_table: tuple[int, ...],
    entries: int = 0,
) -> KernelSpec:
    """Forward from a packed tensor with ``strides``; with ``None``, backward into a new one.

    ``shape`` is the packed tensor's. The separate tensors and the tables are contiguous. With
    tables of shape ``(0, 0)``, heads are only moved. ``entries`` counts the offsets, if any.
    """
    outer, inner, heads, size = shape
    q_heads = heads // problem.groups - 2 * problem.kv_heads
    backward = strides is None
    outputs: tuple[Buffer | None, ...] = (Buffer(shape, dtype), None, None, None)
    if strides is None:
        strides = (inner * heads * size, heads * size, size)
    else:
        counts = (0, q_heads, problem.kv_heads, problem.kv_heads)
        shapes = [(outer, inner, problem.groups * count, size) for count in counts]
        outputs = tuple(Buffer(part, dtype) if part[2] else None for part in shapes)
    scalars: dict[str, Any] = {
        "inner": inner,
        "outer_stride": strides[0],
        "inner_stride": strides[1],
        "head_stride": strides[2],
        "q_rows": q_table[0],
        "k_rows": k_table[0],
        "entries": entries,
        "OFFSETS": entries > 0,
        "GROUPS": problem.groups,
        "Q_HEADS": q_heads,
        "KV_HEADS": problem.kv_heads,
        "SIZE": size,
        "Q_ROTARY": q_table[1],
        "K_ROTARY": k_table[1],
        "SEQUENCE_FIRST": problem.sequence_first,
        "INTERLEAVED": problem.interleaved,
        "BACKWARD": backward,
    }
    warps = min(max(power_of_two(size) // 64, 1), 8)
    return KernelSpec(rope_heads, (outer * inner, 1, 1), outputs, scalars, {"num_warps": warps})
