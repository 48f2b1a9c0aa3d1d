"""One row in one launch, without tensor cores and without a split of K."""

from typing import NamedTuple

import triton
import triton.language as tl

from lamina.common.skinny_problem import SkinnyProblem
from lamina.kernels.overlap import can_overlap, follow_previous_kernel
from lamina.kernels.prefetch import prefetch
from lamina.kernels.skinny.tiles import find_rows, gated, load_before, of_piece, weight_scalars
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two


class Tile(NamedTuple):
    """A program's tile of the weight, and the bytes of each row that it asks for ahead."""

    block_n: int
    block_k: int
    warps: int
    stages: int
    ahead: int


@triton.jit(do_not_specialize=["n", "ahead", "second_row", "third_row"])
def skinny_one_row(
    x: tl.tensor,
    gamma: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    second: tl.tensor,
    second_scale: tl.tensor,
    third: tl.tensor,
    third_scale: tl.tensor,
    addend: tl.tensor,
    bias: tl.tensor,
    second_bias: tl.tensor,
    third_bias: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    eps: tl.tensor,
    ahead: tl.tensor,
    second_row: tl.tensor,
    third_row: tl.tensor,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    GATE: tl.constexpr,
    GAMMA_OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    weights, starts = (weight, second, third), (second_row, third_row)
    column, row, piece, within = find_rows(tl.program_id(0), weights, starts, n, GATE, BLOCK_N)
    rows = piece + within * PITCH
    if OVERLAP:
        prefetch(rows, ahead)
    follow_previous_kernel(OVERLAP)

    # The small terms are asked for first, so that the kernel's end does not wait for memory.
    column = column[None, :]
    if scale is not None:
        factor = tl.load(of_piece(row, (scale, second_scale, third_scale), starts))
    if bias is not None:
        shift = tl.load(of_piece(row, (bias, second_bias, third_bias), starts) + within)
    if addend is not None:
        residual = tl.load(addend + column, column < n)

    WHOLE: tl.constexpr = K % BLOCK_K == 0
    products, squares = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        depth = start + tl.arange(0, BLOCK_K)[None, :]
        tile = load_before(rows[:, None], depth, K, WHOLE)
        values = load_before(x, depth, K, WHOLE).to(tl.float32)
        if gamma is not None:
            squares += values * values
            gain = load_before(gamma, depth, K, WHOLE).to(tl.float32)
            values *= gain + GAMMA_OFFSET if GAMMA_OFFSET != 0 else gain
        products += tile.to(tl.float32) * values
    total = tl.sum(products, 1)
    if gamma is not None:  # the norm's factor is the same for all of K, so it can come last
        total *= tl.rsqrt(tl.sum(squares) / K + eps)
    if scale is not None:
        total *= factor
    if bias is not None:
        total += shift.to(tl.float32)
    total = gated(total[None, :], GATE)
    if addend is not None:
        total += residual.to(tl.float32)
    tl.store(out + column, total.to(out.dtype.element_ty), column < n)


def _choose_tile(rows: int, k: int, itemsize: int, processors: int) -> Tile:
    """For a weight of so many ``rows``, as measured on Hopper at Llama-3-8B's sizes."""
    if itemsize == 1 and rows > processors * 128:  # with many waves, all is in flight
        return Tile(8, 1024, 4, 5, 1024)
    if itemsize == 1 and rows > 4096:  # so that one wave does it
        return Tile(16, 512, 4, 4, 1024)
    # Long rows are those of an MLP's second weight, which waits while the first one's waves drain.
    return Tile(8, 1024, 4, 3, 4096 if itemsize == 1 and k > 8192 else 1024)


@cached_spec
def one_row_spec(
    problem: SkinnyProblem,
    k: int,
    pitch: int,
    itemsize: int,
    dtype: str,
    capability: tuple[int, int],
    processors: int,
) -> KernelSpec:
    """``pitch`` and ``itemsize`` are those of the weight, which is aligned."""
    tile = _choose_tile(problem.weight_rows, k, itemsize, processors)
    overlap = can_overlap(capability)
    scalars = {
        **weight_scalars(problem),
        "eps": problem.eps,
        "ahead": 0 if pitch * itemsize % 16 else min(tile.ahead, pitch * itemsize),
        "K": k,
        "PITCH": pitch,
        "GAMMA_OFFSET": problem.gamma_offset,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": min(tile.block_k, max(power_of_two(k), 32)),
        "STAGES": tile.stages,
        "OVERLAP": overlap,
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": overlap}
    grid, out = ceil_div(problem.weight_rows, tile.block_n), (1, problem.out_features)
    return KernelSpec(skinny_one_row, (grid, 1, 1), (Buffer(out, dtype),), scalars, options)
