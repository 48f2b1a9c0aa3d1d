"""A linear layer on a few rows in one launch: RMSNorm, product, bias, gate and residual.

Such a layer costs what reading its weight costs, so the point is to keep memory busy. There is no
split of K, hence no second pass, and a program asks for the start of its weight before it waits for
the previous kernel.

A weight may lie in up to three pieces, each with a scale of its own.
An FP8 weight is widened in registers; the input stays in high precision.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lamina.common.skinny_problem import SkinnyProblem
from lamina.kernels.activation import curve
from lamina.kernels.overlap import can_overlap, follow_previous_kernel
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two


class SkinnyConfig(NamedTuple):
    """A program's tile of the weight, and the bytes of each row that it asks for ahead."""

    block_n: int
    block_k: int
    warps: int
    stages: int
    ahead: int = 0


@triton.jit
def _prefetch(rows: tl.tensor, size: tl.tensor) -> None:
    """Start to copy ``size`` bytes from each of ``rows`` into L2. Both are multiples of 16."""
    count: tl.constexpr = rows.shape[0]
    tl.inline_asm_elementwise(
        # Threads repeat the elements of a small tensor; only the first of each may ask.
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r",
        [
            rows.to(tl.int64),
            tl.full((count,), 0, tl.int32) + size,
            tl.full((count,), count, tl.int32),
        ],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _load(pointers: tl.tensor, depth: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if K % BLOCK == 0:
        values = tl.load(pointers + depth)
    else:
        values = tl.load(pointers + depth, depth < K, 0.0)
    return values


@triton.jit
def _one_row(
    x: tl.tensor,
    rows: tl.tensor,
    gamma: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Without tensor cores. The norm's factor is the same for all of K, so it comes last."""
    total = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        depth = start + tl.arange(0, BLOCK_K)[None, :]
        weight = _load(rows[:, None], depth, K, BLOCK_K)
        values = _load(x, depth, K, BLOCK_K).to(tl.float32)
        if gamma is not None:
            squares += values * values
            values *= _load(gamma, depth, K, BLOCK_K).to(tl.float32)
        total += weight.to(tl.float32) * values
    sums = tl.sum(total, 1)
    if gamma is not None:
        sums *= tl.rsqrt(tl.sum(squares) / K + eps)
    return sums[None, :]


@triton.jit
def _several_rows(
    tokens: tl.tensor, rows: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The weight is the left operand, which tensor cores can take from registers."""
    total = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        weight = _load(rows[:, None], depth[None, :], K, BLOCK_K)
        values = _load(tokens[None, :], depth[:, None], K, BLOCK_K)
        if weight.dtype != values.dtype:  # the direct way to bfloat16 is a slow instruction
            weight = weight.to(tl.float32).to(values.dtype)
        total = tl.dot(weight, values, total)
    return tl.trans(total)


@triton.jit(do_not_specialize=["m", "n", "ahead", "second_row", "third_row"])
def skinny_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    second: tl.tensor,
    second_scale: tl.tensor,
    third: tl.tensor,
    third_scale: tl.tensor,
    gamma: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    eps: tl.tensor,
    ahead: tl.tensor,
    second_row: tl.tensor,
    third_row: tl.tensor,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # With a gate, a program takes rows from the weight's two halves in turn.
    HALVES: tl.constexpr = 1 if GATE == "" else 2
    WIDTH: tl.constexpr = BLOCK_N // HALVES
    first, lane = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK_N)
    row = tl.minimum(first + lane // HALVES, n - 1) + lane % HALVES * n
    piece, within = weight, row
    if second is not None:
        piece = tl.where(row < second_row, piece, second)
        within = tl.where(row < second_row, within, row - second_row)
    if third is not None:
        piece = tl.where(row < third_row, piece, third)
        within = tl.where(row < third_row, within, row - third_row)
    if second is not None:  # later Tritons forget the alignment in a choice, and load by element
        piece = tl.multiple_of(piece, 16)
    rows = piece + within * PITCH
    if OVERLAP:
        if ahead > 0:
            _prefetch(rows, ahead)
    follow_previous_kernel(OVERLAP)

    token = tl.arange(0, BLOCK_M)
    if BLOCK_M == 1:
        total = _one_row(x, rows, gamma, eps, K, BLOCK_K, STAGES)
    else:
        total = _several_rows(x + tl.minimum(token, m - 1) * K, rows, K, BLOCK_K)
    if scale is not None:
        factor = tl.zeros((BLOCK_N,), tl.float32) + tl.load(scale)
        if second is not None:
            factor = tl.where(row < second_row, factor, tl.load(second_scale))
        if third is not None:
            factor = tl.where(row < third_row, factor, tl.load(third_scale))
        total *= factor[None, :]
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[None, :]
    if GATE != "":
        gate, linear = tl.split(tl.reshape(total, (BLOCK_M, WIDTH, 2)))
        total = curve(gate, 0.0, 0.0, GATE)[0] * linear
    column = first + tl.arange(0, WIDTH)[None, :]
    place, real = token[:, None] * n + column, (token[:, None] < m) & (column < n)
    if addend is not None:
        total += tl.load(addend + place, real).to(tl.float32)
    tl.store(out + place, total.to(out.dtype.element_ty), real)


def _choose_config(m: int, rows: int, itemsize: int, capability: tuple[int, int]) -> SkinnyConfig:
    """The tile for a weight of so many ``rows``, as measured on an H100 at Llama-3-8B's sizes."""
    if m == 1:
        return SkinnyConfig(8, 1024, 4, 3, ahead=1024)
    if capability != (9, 0):  # fits the least shared memory that there is
        return SkinnyConfig(32, 128, 4, 4)
    depth = 256 if m <= 32 else 128
    # Widening FP8 is work for every processor, so a short weight needs small tiles.
    if itemsize == 1 and (m <= 16 or rows <= 4096):
        return SkinnyConfig(32, 2 * depth, 4, 4)
    return SkinnyConfig(64, depth, 4, 5 if itemsize == 1 else 4)


@cached_spec
def skinny_spec(
    problem: SkinnyProblem,
    shape: tuple[int, int],
    pitch: int,
    itemsize: int,
    dtype: str,
    capability: tuple[int, int],
) -> KernelSpec:
    """``shape`` is the input's; ``pitch`` and ``itemsize`` are the weight's, which is aligned.

    Only a single row may have a gamma, and several rows must have a 16-bit type.
    """
    (m, k), n, overlap = shape, problem.out_features, can_overlap(capability)
    rows = n * (2 if problem.gate else 1)
    starts = *problem.starts, rows, rows
    block_n, block_k, warps, stages, ahead = _choose_config(m, rows, itemsize, capability)
    scalars = {
        "m": m,
        "n": n,
        "eps": problem.eps,
        "ahead": 0 if pitch * itemsize % 16 else min(ahead, pitch * itemsize),
        "second_row": starts[0],
        "third_row": starts[1],
        "K": k,
        "PITCH": pitch,
        "GATE": problem.gate,
        "BLOCK_M": 1 if m == 1 else max(power_of_two(m), 16),
        "BLOCK_N": block_n,
        "BLOCK_K": min(block_k, max(power_of_two(k), 32)),
        "STAGES": stages,
        "OVERLAP": overlap,
    }
    options = {"num_warps": warps, "num_stages": stages, "launch_pdl": overlap}
    grid = (ceil_div(rows, block_n), 1, 1)
    return KernelSpec(skinny_linear, grid, (Buffer((m, n), dtype),), scalars, options)
