"""All experts' rows, or all their weights, into a Usage. Each expert has scales of its own.

Each form is a stack of matrices, as casts of their own would write them: one for each weight, or
for each tile of 128 rows.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from lamina.common.formats import BLOCK, Usage
from lamina.common.prologue import Activation
from lamina.kernels.activation import activation_scalars, curve, gate_factor
from lamina.kernels.experts.dispatch import SLAB
from lamina.kernels.experts.tables import record
from lamina.kernels.quantize.emit import (
    VARYING,
    emit,
    is_needless,
    locate,
    producer_spec,
    record_amax,
    scale_for,
)
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_MEASURED = tl.constexpr(16384)
"""The values of a weight that one program measures."""


def _stacked(spec: KernelSpec, count: int, usage: Usage, shape: tuple[int, int]) -> dict[str, Any]:
    """The outputs and the scalars of ``count`` casts like ``spec``.

    Nothing is zeroed: no matrix is empty, and the grouped GEMM never reads the scales' padding.
    """
    counts = {
        name: usage.format.scale_count(*edges) if usage.format else 0
        for name, edges in (("row_scales", shape), ("column_scales", shape[::-1]))
    }
    outputs = tuple(b and Buffer((count, *b.shape), b.dtype) for b in spec.outputs)
    return {"outputs": outputs, "scalars": {**spec.scalars, **counts}}


@triton.jit(do_not_specialize=[*VARYING, "slot_step"])
def cast_expert_rows(
    x: tl.tensor,
    table: tl.tensor,
    origins: tl.tensor,
    weights: tl.tensor,
    source: tl.tensor,
    scales: tl.tensor,
    measured: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    one: tl.tensor,
    slot_step: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    THROUGH: tl.constexpr,
    SLOTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if FORWARD else 1 + GATED
    matrix, total = tl.program_id(1), PARTS * width
    expert, first_row, count, first_tile = record(table, matrix)
    if count == 0:
        return
    slot += expert * slot_step
    if is_needless(scales, slot, rowwise, columnwise):
        return
    first_row, count = first_row + (matrix - first_tile) * 128, count - (matrix - first_tile) * 128
    matrix = matrix.to(tl.int64)
    if measured is not None:
        measured += expert
    if rowwise is not None:
        rowwise += matrix * 128 * padded_width
        row_scale += matrix * row_scales
    if columnwise is not None:
        columnwise += matrix * 128 * padded_width
        column_scale += matrix * column_scales
    if sums is not None:
        sums += matrix * (128 // ROWS) * total
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (count, total, 128, padded_width, slot, top, one)
    across = tl.cdiv(width, 128)
    for step in range(TILES):
        # Neighbouring programs take the halves of a gated gradient, and share their loads in L2.
        unit = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILES + step
        half, unit = unit % PARTS, unit // PARTS
        depth, block = unit % (128 // ROWS), unit // (128 // ROWS)
        if block < across:
            rows = depth * ROWS + tl.arange(0, ROWS)[:, None]
            columns, live = block * 128 + tl.arange(0, 128)[None, :], rows < count
            rows = first_row.to(tl.int64) + rows
            origin = rows
            if origins is not None:
                origin = tl.load(origins + rows, live, -1)
                live = origin >= 0
                rows = (origin // SLOTS).to(tl.int64)
            real = live & (columns < width)
            at = x + rows * (width * (1 + GATED * FORWARD)) + columns
            values = tl.load(at, real, 0.0).to(tl.float32)
            if FORWARD:
                values = curve(values, limit, alpha, FUNCTION)[0]
                if GATED:
                    second = tl.load(at + width, real, 0.0).to(tl.float32)
                    values *= gate_factor(second, limit, offset, FUNCTION)[0]
            if weights is not None:
                values *= tl.load(weights + origin, live, 0.0).to(tl.float32)
            if source is not None:
                first = source + rows * total + columns
                value, slope = curve(tl.load(first, real).to(tl.float32), limit, alpha, FUNCTION)
                if GATED:
                    needed = real & ((half == 0) | (FUNCTION == "clamped"))
                    u = tl.load(first + width, needed, 0.0).to(tl.float32)
                    factor, factor_slope = gate_factor(u, limit, offset, FUNCTION)
                    slope = tl.where(half == 0, slope * factor, value * factor_slope)
                values *= slope
            values, tile = values.to(THROUGH).to(tl.float32), depth * across + block
            emit(values, tile, half * width, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@cached_spec
def rows_spec(
    tiles: int,
    width: int,
    through: str,
    slots: int,
    activation: Activation | None,
    usage: Usage,
    slot: int,
    step: int,
    forward: bool = False,
) -> KernelSpec:
    """The forms of ``x``, rounded to ``through`` first. ``step`` separates the experts' slots.

    With ``slots``, rows come from tokens, as in ``gather_tokens``. With ``activation``, ``x`` is
    the gradient of its output, and the matrix that of its input ``source``; or going ``forward``,
    they are its input and its output. There is no plain copy.
    """
    activation = activation or Activation("", False, 0.0, 0.0, 0.0)
    parts = 1 + activation.gated
    width, parts = (width // parts, 1) if forward else (width, parts)
    repeats = 16 if usage.seldom else 1 if usage.format or usage.sums else 4
    scalars = {
        "slot_step": step,
        "SLOTS": slots,
        "FORWARD": int(forward),
        "TILES": repeats,
        "THROUGH": getattr(tl, through),
        **activation_scalars(activation),
    }
    spec = producer_spec(cast_expert_rows, BLOCK, width, usage, slot, scalars, parts)
    programs = ceil_div(spec.grid[0], repeats)
    slab = min(programs, ceil_div(SLAB // spec.scalars["ROWS"], repeats)) if slots else programs
    grid = slab, tiles, ceil_div(programs, slab)
    options = dict(spec.options)
    if usage.format and not usage.sums and width % 16 == 0:  # the others would spill
        options.setdefault("maxnreg", 64)  # four programs a multiprocessor
    stacked = _stacked(spec, tiles, usage, (BLOCK, parts * width))
    return replace(spec, grid=grid, options=options, **stacked)


@triton.jit
def _weight(lowest: tl.tensor, offsets: tl.tensor, expert: tl.tensor, size: tl.tensor) -> tl.tensor:
    if offsets is None:
        distance = expert.to(tl.int64) * size
    else:
        distance = tl.load(offsets + expert) * (128 // lowest.dtype.element_ty.primitive_bitwidth)
    return lowest + distance


@triton.jit(do_not_specialize=[*VARYING, "slot_step", "experts"])
def cast_expert_weights(
    lowest: tl.tensor,
    offsets: tl.tensor,
    finished: tl.tensor,
    scales: tl.tensor,
    measured: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    one: tl.tensor,
    slot_step: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    experts: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    THROUGH: tl.constexpr,
    LAG: tl.constexpr,
) -> None:
    # With a lag, some programs measure a weight shortly before others cast it, out of L2. Programs
    # start in order, and wait only for earlier ones.
    size = num_rows.to(tl.int64) * width
    measurers = tl.num_programs(0) - tl.cdiv(num_rows, ROWS) * tl.cdiv(width, 128)
    tile = tl.program_id(0) - measurers
    if LAG > 0:
        if tile < 0:
            ahead = tl.program_id(1)
            if ahead < experts:
                at = tl.program_id(0).to(tl.int64) * _MEASURED + tl.arange(0, _MEASURED)
                part = tl.load(_weight(lowest, offsets, ahead, size) + at, at < size, 0.0)
                record_amax(measured + ahead, part.to(THROUGH).to(tl.float32))
                tl.atomic_add(finished + ahead, 1, sem="release")
            return
    expert = tl.program_id(1) - LAG
    if expert < 0:
        return
    rows, columns = locate(tile, width, ROWS)
    x = _weight(lowest, offsets, expert, size) + rows * width + columns
    values = tl.load(x, (rows < num_rows) & (columns < width), eviction_policy="evict_first")
    if LAG > 0:
        while tl.atomic_add(finished + expert, 0, sem="acquire") < measurers:
            pass
        measured += expert
    matrix = expert.to(tl.int64)
    if plain is not None:
        plain += matrix * size
    if rowwise is not None:
        rowwise += matrix * padded_rows * padded_width
        row_scale += matrix * row_scales
    if columnwise is not None:
        columnwise += matrix * padded_rows * padded_width
        column_scale += matrix * column_scales
    each, slot = None if LAG > 0 else amax, slot + expert * slot_step
    pointers = (scales, measured, each, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    values = values.to(THROUGH).to(tl.float32)
    emit(values, tile, 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)
    if LAG > 0:
        if tile == 0:  # the first program, which would write the scales, has measured instead
            largest = tl.load(measured)
            inverse = tl.div_rn(one, scale_for(largest, top, POWER_OF_TWO))
            if amax is not None:  # as in ``emit``, infinity becomes NaN
                record_amax(amax + slot, (largest * 0.0 + largest)[None])
            if rowwise is not None:
                tl.store(row_scale, inverse)
            if columnwise is not None:
                tl.store(column_scale, inverse)


@cached_spec
def weights_spec(
    shape: tuple[int, int],
    experts: int,
    through: str,
    measures: bool,
    usage: Usage,
    slot: int,
    step: int,
) -> KernelSpec:
    """If it ``measures``, ``measured`` and the int32 ``finished`` have a zero for each expert."""
    lag = 1 if measures else 0
    scalars = {"slot_step": step, "experts": experts, "THROUGH": getattr(tl, through), "LAG": lag}
    spec = producer_spec(cast_expert_weights, *shape, usage, slot, scalars)
    measurers = ceil_div(shape[0] * shape[1], _MEASURED.value) if measures else 0
    grid = spec.grid[0] + measurers, experts + lag, 1
    return replace(spec, grid=grid, **_stacked(spec, experts, usage, shape))


@triton.jit(do_not_specialize=["tiles"])
def add_expert_rows(
    partial: tl.tensor,
    table: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    expert, _, count, first_tile = record(table, tiles + tl.program_id(1))
    columns, rows = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 8)[:, None]
    partial += first_tile.to(tl.int64) * (128 // ROWS) * width + columns[None, :]
    sums = tl.zeros((8, 128), tl.float32)
    for first in range(0, tl.cdiv(count, ROWS), 8):
        real = (first + rows < tl.cdiv(count, ROWS)) & (columns[None, :] < width)
        sums += tl.load(partial + (first + rows).to(tl.int64) * width, real, 0.0)
    result = tl.sum(sums, 0).to(total.dtype.element_ty)
    tl.store(total + expert.to(tl.int64) * width + columns, result, columns < width)


@cached_spec
def sums_spec(tiles: int, per_tile: int, width: int, experts: int, dtype: str) -> KernelSpec:
    """Each expert's column sums, from the ``per_tile`` rows of sums that a cast gives a tile."""
    grid, total = (ceil_div(width, 128), experts, 1), Buffer((experts, width), dtype)
    scalars = {"width": width, "tiles": tiles, "ROWS": BLOCK // per_tile}
    return KernelSpec(add_expert_rows, grid, (total,), scalars)
