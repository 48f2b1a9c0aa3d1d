"""The split of a packed QKV tensor, an RMSNorm of each query and key head and RoPE, in one pass.

A program takes whole tokens, and holds eight heads at a time as the two halves that RoPE pairs up.
It rounds where the separate steps do, and names the fused multiply-adds that those compile to.
"""

from typing import Any

import triton
import triton.language as tl

from lamina.common.prologue import Norm
from lamina.common.rope_problem import RopeProblem
from lamina.kernels.rope import move_heads, pair_turns, position_of
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, power_of_two

_VARYING = ["tokens", "inner", "table_rows", "entries"]


@triton.jit
def _load(heads: tl.tensor, real: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Both halves of the heads that begin at the pointers ``heads``."""
    pairs = tl.arange(0, triton.next_power_of_2(SIZE // 2))[None, :]
    real &= pairs < SIZE // 2
    first = tl.load(heads + pairs, real, 0.0).to(tl.float32)
    return first, tl.load(heads + SIZE // 2 + pairs, real, 0.0).to(tl.float32)


@triton.jit
def _store(
    heads: tl.tensor, x: tl.tensor, y: tl.tensor, real: tl.tensor, SIZE: tl.constexpr
) -> None:
    pairs = tl.arange(0, x.shape[1])[None, :]
    real &= pairs < SIZE // 2
    tl.store(heads + pairs, x.to(heads.dtype.element_ty), real)
    tl.store(heads + SIZE // 2 + pairs, y.to(heads.dtype.element_ty), real)


@triton.jit
def _head_sums(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A column of each head's sum over both halves, added in the order of ``kernels.norm``."""
    RUN: tl.constexpr = 8 if x.shape[1] > 8 else x.shape[1]
    first = tl.sum(x.reshape(x.shape[0], x.shape[1] // RUN, RUN), 2)
    second = tl.sum(y.reshape(y.shape[0], y.shape[1] // RUN, RUN), 2)
    return tl.sum(first + second, 1)[:, None]


@triton.jit
def _heads(start: tl.tensor, where: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Eight heads' offsets in the packed token, their rows in a separate tensor, and a mask."""
    token, groups, group_heads, head_stride = where
    heads = start + tl.arange(0, 8)[:, None]
    among = heads // COUNT * group_heads + FIRST + heads % COUNT
    return among * head_stride, token * groups * COUNT + heads, heads < groups * COUNT


@triton.jit
def _forward(
    packed: tl.tensor,
    pointers: tl.tuple,
    turns: tl.tuple,
    where: tl.tuple,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    gamma, out, kept, rstd = pointers
    dtype: tl.constexpr = out.dtype.element_ty
    gamma_x, gamma_y = _load(gamma, tl.full((1, 1), True, tl.int1), SIZE)
    for start in range(0, where[1] * COUNT, 8):
        at, rows, real = _heads(start, where, FIRST, COUNT)
        x, y = _load(packed + at, real, SIZE)
        inverse = tl.rsqrt(_head_sums(x * x, y * y) / SIZE + eps)
        if kept is not None:
            _store(kept + rows * SIZE, x, y, real, SIZE)
            tl.store(rstd + rows, inverse, real)
        x = (x * inverse * (gamma_x + gamma_offset)).to(dtype).to(tl.float32)
        y = (y * inverse * (gamma_y + gamma_offset)).to(dtype).to(tl.float32)
        x, y = x * turns[0] + y * turns[1], x * turns[2] + y * turns[3]
        _store(out + rows * SIZE, x, y, real, SIZE)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["positions"])
def norm_rope_heads(
    packed: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    q_gamma: tl.tensor,
    k_gamma: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_kept: tl.tensor,
    q_rstd: tl.tensor,
    k_kept: tl.tensor,
    k_rstd: tl.tensor,
    tokens: tl.tensor,
    inner: tl.tensor,
    table_rows: tl.tensor,
    entries: tl.tensor,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    OFFSETS: tl.constexpr,
    GROUPS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SEQUENCE_FIRST: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = triton.next_power_of_2(SIZE // 2)
    GROUP: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    place = tl.program_id(0) // inner if SEQUENCE_FIRST else tl.program_id(0) % inner
    token = tl.program_id(0).to(tl.int64)
    position = position_of(token, place.to(tl.int64), positions, entries, OFFSETS)
    turns = pair_turns(angles, position, table_rows, SIZE, PAIRS, False, False)
    packed += token * (GROUPS * GROUP * SIZE)
    where = (token, GROUPS, GROUP, SIZE)
    queries, keys = (q_gamma, q, q_kept, q_rstd), (k_gamma, k, k_kept, k_rstd)
    _forward(packed, queries, turns, where, eps, gamma_offset, 0, Q_HEADS, SIZE)
    _forward(packed, keys, turns, where, eps, gamma_offset, Q_HEADS, KV_HEADS, SIZE)
    move_heads(packed, v, turns, where, Q_HEADS + KV_HEADS, KV_HEADS, SIZE, 0, False, False)


@triton.jit
def _backward(
    packed: tl.tensor,
    pointers: tl.tuple,
    turns: tl.tuple,
    where: tl.tuple,
    sum_x: tl.tensor,
    sum_y: tl.tensor,
    gamma_offset: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Write one side's gradients, and add to the sums that are its gamma's."""
    gamma, grad, kept, rstd = pointers
    dtype: tl.constexpr = grad.dtype.element_ty
    gamma_x, gamma_y = _load(gamma, tl.full((1, 1), True, tl.int1), SIZE)
    inside = tl.arange(0, sum_x.shape[1])[None, :] < SIZE // 2
    for start in range(0, where[1] * COUNT, 8):
        at, rows, real = _heads(start, where, FIRST, COUNT)
        dx, dy = _load(grad + rows * SIZE, real, SIZE)
        x, y = _load(kept + rows * SIZE, real, SIZE)
        inverse = tl.load(rstd + rows, real, 0.0)
        dx, dy = tl.fma(dx, turns[0], dy * turns[1]), tl.fma(dx, turns[2], dy * turns[3])
        dx, dy = tl.where(inside, dx, 0.0), tl.where(inside, dy, 0.0)  # the turns are NaN outside
        dx, dy = dx.to(dtype).to(tl.float32), dy.to(dtype).to(tl.float32)
        x, y = x * inverse, y * inverse
        sum_x, sum_y = sum_x + dx * x, sum_y + dy * y
        dx, dy = dx * (gamma_x + gamma_offset), dy * (gamma_y + gamma_offset)
        along = _head_sums(dx * x, dy * y) / SIZE
        dx, dy = tl.fma(x, -along, dx), tl.fma(y, -along, dy)
        _store(packed + at, dx * inverse, dy * inverse, real, SIZE)
    return sum_x, sum_y


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["positions"])
def norm_rope_heads_backward(
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    q_gamma: tl.tensor,
    k_gamma: tl.tensor,
    q_kept: tl.tensor,
    q_rstd: tl.tensor,
    k_kept: tl.tensor,
    k_rstd: tl.tensor,
    packed: tl.tensor,
    q_shares: tl.tensor,
    k_shares: tl.tensor,
    tokens: tl.tensor,
    inner: tl.tensor,
    table_rows: tl.tensor,
    entries: tl.tensor,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    OFFSETS: tl.constexpr,
    GROUPS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SEQUENCE_FIRST: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = triton.next_power_of_2(SIZE // 2)
    GROUP: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    queries, keys = (q_gamma, q_grad, q_kept, q_rstd), (k_gamma, k_grad, k_kept, k_rstd)
    q_x, q_y = tl.zeros((8, PAIRS), tl.float32), tl.zeros((8, PAIRS), tl.float32)
    k_x, k_y = tl.zeros((8, PAIRS), tl.float32), tl.zeros((8, PAIRS), tl.float32)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        place = tl.cast(number // inner if SEQUENCE_FIRST else number % inner, tl.int64)
        token = tl.cast(number, tl.int64)
        position = position_of(token, place, positions, entries, OFFSETS)
        turns = pair_turns(angles, position, table_rows, SIZE, PAIRS, False, True)
        out = packed + token * (GROUPS * GROUP * SIZE)
        where = (token, GROUPS, GROUP, SIZE)
        q_x, q_y = _backward(out, queries, turns, where, q_x, q_y, gamma_offset, 0, Q_HEADS, SIZE)
        k_x, k_y = _backward(
            out, keys, turns, where, k_x, k_y, gamma_offset, Q_HEADS, KV_HEADS, SIZE
        )
        move_heads(out, v_grad, turns, where, Q_HEADS + KV_HEADS, KV_HEADS, SIZE, 0, False, True)
    mine, every = tl.program_id(0) * SIZE, tl.full((1, 1), True, tl.int1)
    _store(q_shares + mine, tl.sum(q_x, 0)[None, :], tl.sum(q_y, 0)[None, :], every, SIZE)
    _store(k_shares + mine, tl.sum(k_x, 0)[None, :], tl.sum(k_y, 0)[None, :], every, SIZE)


def _scalars(
    problem: RopeProblem, shape: tuple[int, ...], norm: Norm, table_rows: int, entries: int
) -> dict[str, Any]:
    outer, inner, heads, size = shape
    return {
        "tokens": outer * inner,
        "inner": inner,
        "table_rows": table_rows,
        "entries": entries,
        "eps": norm.eps,
        "gamma_offset": norm.gamma_offset,
        "OFFSETS": entries > 0,
        "GROUPS": problem.groups,
        "Q_HEADS": heads // problem.groups - 2 * problem.kv_heads,
        "KV_HEADS": problem.kv_heads,
        "SIZE": size,
        "SEQUENCE_FIRST": problem.sequence_first,
    }


def _warps(size: int) -> int:
    return min(max(power_of_two(size) // 64, 1), 8)


@cached_spec
def forward_spec(
    problem: RopeProblem, shape: tuple[int, ...], dtype: str, keeps: bool, *rest: Any
) -> KernelSpec:
    """q, k and v; if it ``keeps``, also each norm's input and inverse root mean square.

    ``shape`` is that of the contiguous packed tensor. ``rest`` is the norm, the table's rows, and
    the number of offsets.
    """
    scalars, (outer, inner, _, size) = _scalars(problem, shape, *rest), shape
    counts = [problem.groups * scalars[name] for name in ("Q_HEADS", "KV_HEADS", "KV_HEADS")]
    outputs: list[Buffer | None] = [Buffer((outer, inner, n, size), dtype) for n in counts]
    for rows in (outer * inner * n for n in counts[:2]):
        outputs += (
            [Buffer((rows, size), dtype), Buffer((rows,), "float32")] if keeps else [None] * 2
        )
    grid, options = (outer * inner, 1, 1), {"num_warps": _warps(size)}
    return KernelSpec(norm_rope_heads, grid, tuple(outputs), scalars, options)


@cached_spec
def backward_spec(
    problem: RopeProblem, shape: tuple[int, ...], dtype: str, processors: int, *rest: Any
) -> KernelSpec:
    """The packed tensor's gradient, and each program's share of both gammas'."""
    scalars, warps = _scalars(problem, shape, *rest), _warps(shape[3])
    programs = min(scalars["tokens"], processors * 16 // warps)
    shares = Buffer((programs, shape[3]), "float32")
    outputs = Buffer(shape, dtype), shares, shares
    grid, options = (programs, 1, 1), {"num_warps": warps, "maxnreg": 128}
    return KernelSpec(norm_rope_heads_backward, grid, outputs, scalars, options)
