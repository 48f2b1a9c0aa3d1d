"""Several rows on tensor cores, with the weight as the operand that they can take from registers.

Every program reads its part of the input again, so tiles are tall, and K is split to fill the GPU.
A tile's last program adds the partial sums in a fixed order, which keeps results reproducible.

A small kernel stages the input first. It applies the norm and clears the counts of arrivals. For an
FP8 weight it writes float16, to which FP8 widens in one instruction, with a power of two taken out
of each row. Each run of 32 channels then has its even ones first, as the weight's bytes come apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lamina.common.skinny_problem import SkinnyProblem
from lamina.kernels.overlap import (
    await_previous_kernel,
    can_overlap,
    follow_previous_kernel,
    release_next_kernel,
)
from lamina.kernels.prefetch import prefetch
from lamina.kernels.skinny.tiles import find_rows, gated, load_before, of_piece, weight_scalars
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two, round_up
from lamina.kernels.widen import float16_unit, widen


class Tile(NamedTuple):
    """A program's tile, the parts of K, and the bytes of each row that it asks for ahead."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int
    ahead: int = 512


@triton.jit(do_not_specialize=["tiles"])
def skinny_stage(
    x: tl.tensor,
    gamma: tl.tensor,
    staged: tl.tensor,
    units: tl.tensor,
    arrivals: tl.tensor,
    tiles: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    GAMMA_OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_next_kernel(OVERLAP)
    token, depth = tl.program_id(0), tl.arange(0, triton.next_power_of_2(PITCH))
    await_previous_kernel(OVERLAP)
    values = tl.load(x + token * K + depth, depth < K, 0.0).to(tl.float32)
    if gamma is not None:
        gain = tl.load(gamma + depth, depth < K, 0.0).to(tl.float32) + GAMMA_OFFSET
        values *= tl.rsqrt(tl.sum(values * values) / K + eps) * gain
    if units is not None:
        unit = float16_unit(tl.max(tl.abs(values)))
        tl.store(units + token, unit)
        values = (values * (1.0 / unit)).to(tl.float16).reshape(depth.shape[0] // 32, 16, 2)
        values = values.permute(0, 2, 1).reshape(depth.shape)
    tl.store(staged + token * PITCH + depth, values, depth < PITCH)
    if arrivals is not None:
        for first in range(token * 128, tiles, tl.num_programs(0) * 128):
            tl.store(arrivals + first + tl.arange(0, 128), 0, first + tl.arange(0, 128) < tiles)


@triton.jit
def _product(
    tokens: tl.tensor, rows: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """``[rows, tokens]``, over the first ``end`` channels."""
    STORED: tl.constexpr = rows.dtype.element_ty
    ROWS: tl.constexpr = rows.shape[0]
    total = tl.zeros((ROWS, tokens.shape[0]), tl.float32)
    tl.assume(end > 0)  # with a way around the loop, ptxas would wait for each product in it
    for start in range(0, end, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        if STORED.is_fp8():
            places = tl.multiple_of(rows.to(tl.pointer_type(tl.int16)), 16)[:, None]
            half = tl.multiple_of(start // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
            pairs = load_before(places, half[None, :], end // 16 * 8, WHOLE)
            tile = tl.join(widen(pairs, False, STORED), widen(pairs, True, STORED))
            tile = tile.reshape(ROWS, BLOCK_K // 32, 16, 2).permute(0, 1, 3, 2)
            tile, last = tile.reshape(ROWS, BLOCK_K), tl.cdiv(end, 32) * 32
        else:
            tile, last = load_before(rows[:, None], depth[None, :], end, WHOLE), end
        total = tl.dot(tile, load_before(tokens[None, :], depth[:, None], last, WHOLE), total)
    return total


@triton.jit
def _sum_of_splits(places: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """As many are in flight as there are registers for."""
    TOGETHER: tl.constexpr = max(min(32768 // places.numel, 4), 1)
    total = tl.zeros(places.shape, tl.float32)
    for first in tl.range(0, splits, TOGETHER, num_stages=1):
        for more in tl.static_range(TOGETHER):
            split = first + more
            total += tl.load(
                places + split * places.numel, split < splits, 0.0, cache_modifier=".cg"
            )
    return total


@triton.jit(do_not_specialize=["m", "ahead", "second_row", "third_row"])
def skinny_several_rows(
    x: tl.tensor,
    units: tl.tensor,
    arrivals: tl.tensor,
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
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_pitch: tl.tensor,
    span: tl.tensor,
    ahead: tl.tensor,
    second_row: tl.tensor,
    third_row: tl.tensor,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that share a tile of the weight are neighbours, so it is read from memory once.
    tile, turns, splits = tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.num_programs(1)
    weights, starts = (weight, second, third), (second_row, third_row)
    column, row, piece, within = find_rows(tile // turns, weights, starts, n, GATE, BLOCK_N)
    low = tl.program_id(1) * span
    rows, end = piece + within * k + low, tl.minimum(span, k - low)
    if OVERLAP:
        prefetch(rows, tl.minimum(ahead, end * (weight.dtype.element_ty.primitive_bitwidth // 8)))
    follow_previous_kernel(OVERLAP)

    token = tile % turns * BLOCK_M + tl.arange(0, BLOCK_M)
    if scale is not None:
        factor = tl.load(of_piece(row, (scale, second_scale, third_scale), starts))
    total = _product(x + tl.minimum(token, m - 1) * x_pitch + low, rows, end, BLOCK_K, WHOLE)
    if arrivals is not None:
        places = tl.arange(0, BLOCK_N)[:, None] * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        places = partials + tile * splits * total.numel + places
        tl.store(places + tl.program_id(1) * total.numel, total)
        tl.debug_barrier()  # one thread arrives for all
        if tl.atomic_add(arrivals + tile, 1) < splits - 1:
            return
        total = _sum_of_splits(places, splits)

    total = total.T
    if units is not None:
        total *= tl.load(units + token, token < m)[:, None]
    if scale is not None:
        total *= factor[None, :]
    if bias is not None:
        shift = tl.load(of_piece(row, (bias, second_bias, third_bias), starts) + within)
        total += shift.to(tl.float32)[None, :]
    total, token, column = gated(total, GATE), token[:, None], column[None, :]
    place, real = token * n + column, (token < m) & (column < n)
    if addend is not None:
        total += tl.load(addend + place, real).to(tl.float32)
    tl.store(out + place, total.to(out.dtype.element_ty), real)


def _choose_tile(
    m: int, rows: int, itemsize: int, capability: tuple[int, int], processors: int
) -> Tile:
    """For a weight of so many ``rows``, as measured on Hopper at Llama-3-8B's sizes."""
    block_m = max(power_of_two(m), 16)
    if capability != (9, 0):  # fits the least shared memory that there is
        return Tile(min(block_m, 64), 32, 128, 4, 4, 1)
    if itemsize == 2 and m > 64:
        tall = rows > processors * 64
        return Tile(128, 128, 64, 8, 4, 1) if tall else Tile(128, 64, 128, 4, 4, 1)
    if itemsize == 2 and m > 32:
        if rows > processors * 128:
            return Tile(64, 256, 64, 8, 4, 1)
        tall = rows > processors * 64
        return Tile(64, 128, 128, 4, 4, 1) if tall else Tile(64, 64, 256, 4, 3, 1)
    if itemsize == 2:
        return Tile(block_m, 64, 256, 4, 4, 1)
    if m <= 32:
        tile, room = Tile(block_m, 64, 256, 4, 3, 1), 2 * processors
    elif m <= 64:
        tile, room = Tile(64, 64, 128, 4, 4, 1), 2 * processors
    elif rows * ceil_div(m, 128) > processors * 64:
        tile, room = Tile(128, 128, 128, 8, 4, 1), processors
    else:
        tile, room = Tile(128, 64, 128, 4, 4, 1), processors
    tiles = ceil_div(rows, tile.block_n) * ceil_div(m, tile.block_m)
    return tile._replace(splits=min(max(room // tiles, 1), 4))


@cached_spec
def several_rows_specs(
    problem: SkinnyProblem,
    shape: tuple[int, int],
    has_norm: bool,
    pitch: int,
    itemsize: int,
    dtype: str,
    capability: tuple[int, int],
    processors: int,
) -> tuple[KernelSpec | None, KernelSpec]:
    """The staging, if there is any, whose three outputs are the product's first inputs.

    ``shape`` and the 16-bit ``dtype`` are the input's. ``pitch`` and ``itemsize`` are those of the
    weight, which is aligned, and in FP8 padded with zeros to a multiple of 16.
    """
    (m, k), overlap, in_fp8 = shape, can_overlap(capability), itemsize == 1
    tile = _choose_tile(m, problem.weight_rows, itemsize, capability, processors)
    tiles = ceil_div(problem.weight_rows, tile.block_n) * ceil_div(m, tile.block_m)
    span = round_up(ceil_div(pitch, tile.splits), tile.block_k)
    splits, x_pitch = ceil_div(pitch, span), round_up(pitch, 32) if in_fp8 else k
    staged = (
        Buffer((m, x_pitch), "float16" if in_fp8 else dtype),
        Buffer((m,), "float32") if in_fp8 else None,
        Buffer((tiles,), "int32") if splits > 1 else None,
    )
    norm = {"eps": problem.eps, "GAMMA_OFFSET": problem.gamma_offset}
    stage = KernelSpec(
        skinny_stage,
        (m, 1, 1),
        staged,
        {**norm, "tiles": tiles, "K": k, "PITCH": x_pitch, "OVERLAP": overlap},
        {"num_warps": 8 if k <= 8192 else 16, "launch_pdl": overlap},
    )
    partials = Buffer((tiles, splits, tile.block_n, tile.block_m), "float32")
    product = KernelSpec(
        skinny_several_rows,
        (tiles, splits, 1),
        (Buffer((m, problem.out_features), dtype), partials if splits > 1 else None),
        {
            **weight_scalars(problem),
            "m": m,
            "k": pitch,
            "x_pitch": x_pitch,
            "span": span,
            "ahead": 0 if pitch * itemsize % 16 else tile.ahead,
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "BLOCK_K": tile.block_k,
            "WHOLE": pitch % tile.block_k == 0,
            "OVERLAP": overlap,
        },
        {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": overlap},
    )
    return stage if has_norm or in_fp8 or splits > 1 else None, product
