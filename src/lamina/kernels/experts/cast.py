"""All experts' rows, or all their weights, into a Usage. Each expert has scales of its own."""

from dataclasses import replace

import triton
import triton.language as tl

from lamina.common.formats import BLOCK, Usage
from lamina.kernels.experts.tables import count_tiles, owner, span, table_size
from lamina.kernels.quantize.emit import VARYING, emit, is_needless, locate, producer_spec
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div


@triton.jit(do_not_specialize=[*VARYING, "slot_step"])
def cast_expert_rows(
    x: tl.tensor,
    ends: tl.tensor,
    sources: tl.tensor,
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
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    if tl.program_id(1) >= count_tiles(ends, SIZE):
        return
    expert = owner(ends, tl.program_id(1), SIZE)
    slot += expert * slot_step
    if is_needless(scales, slot, rowwise, columnwise):
        return
    first_row, count, first_tile = span(ends, expert)
    tile, end = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), first_tile * 128 + count
    rows, columns = locate(tile, width, ROWS)
    source = rows + first_row - first_tile * 128
    if sources is not None:
        source = tl.load(sources + source.reshape(ROWS), rows.reshape(ROWS) < end, 0)[:, None]
    values = tl.load(x + source * width + columns, (rows < end) & (columns < width)).to(tl.float32)
    if measured is not None:
        measured += expert
        if rowwise is not None:
            row_scale += expert
        if columnwise is not None:
            column_scale += expert
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (end, width, padded_rows, padded_width, slot, top, one)
    emit(values, tile, 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@cached_spec
def rows_spec(
    tiles: int, width: int, experts: int, usage: Usage, slot: int, step: int
) -> KernelSpec:
    """The forms of one matrix with room for ``tiles``; one scale a tensor becomes one an expert.

    ``step`` separates the experts' slots. The usage asks for no plain copy.
    """
    scalars = {"slot_step": step, "SIZE": table_size(experts)}
    spec = producer_spec(cast_expert_rows, tiles * BLOCK, width, usage, slot, scalars)
    outputs = list(spec.outputs)
    if usage.format is not None and not usage.format.blocked:
        for position in (2, 4):
            outputs[position] = outputs[position] and Buffer((experts,), "float32")
    return replace(spec, grid=(spec.grid[0] // tiles, tiles, 1), outputs=tuple(outputs))


@triton.jit(do_not_specialize=[*VARYING, "slot_step"])
def cast_expert_weights(
    lowest: tl.tensor,
    offsets: tl.tensor,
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
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    THROUGH: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    if measured is not None:
        measured += expert
    if offsets is None:
        x = lowest + expert * num_rows * width
    else:
        x = lowest + tl.load(offsets + expert) * (128 // lowest.dtype.element_ty.primitive_bitwidth)
    rows, columns = locate(tl.program_id(0), width, ROWS)
    real = (rows < num_rows) & (columns < width)
    values = tl.load(x + rows * width + columns, real).to(THROUGH).to(tl.float32)
    if plain is not None:
        plain += expert * num_rows * width
    if rowwise is not None:
        rowwise += expert * padded_rows * padded_width
        row_scale += expert * row_scales
    if columnwise is not None:
        columnwise += expert * padded_rows * padded_width
        column_scale += expert * column_scales
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot + expert * slot_step, top, one)
    emit(values, tl.program_id(0), 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@cached_spec
def weights_spec(
    shape: tuple[int, int], experts: int, through: str, usage: Usage, slot: int, step: int
) -> KernelSpec:
    """Each weight's forms as a cast of its own would write them, stacked along a new first axis."""
    counts = {
        name: usage.format.scale_count(*edges) if usage.format else 0
        for name, edges in (("row_scales", shape), ("column_scales", shape[::-1]))
    }
    scalars = {"slot_step": step, "THROUGH": getattr(tl, through), **counts}
    spec = producer_spec(cast_expert_weights, *shape, usage, slot, scalars)
    outputs = tuple(b and Buffer((experts, *b.shape), b.dtype) for b in spec.outputs)
    return replace(spec, grid=(spec.grid[0], experts, 1), outputs=outputs)


@triton.jit
def add_expert_rows(
    partial: tl.tensor, ends: tl.tensor, total: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    _, count, first_tile = span(ends, expert)
    columns, rows = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 8)[:, None]
    partial += first_tile.to(tl.int64) * (128 // ROWS) * width + columns[None, :]
    sums = tl.zeros((8, 128), tl.float32)
    for first in range(0, tl.cdiv(count, ROWS), 8):
        real = (first + rows < tl.cdiv(count, ROWS)) & (columns[None, :] < width)
        sums += tl.load(partial + (first + rows).to(tl.int64) * width, real, 0.0)
    result = tl.sum(sums, 0).to(total.dtype.element_ty)
    tl.store(total + expert * width + columns, result, columns < width)


@cached_spec
def sums_spec(width: int, experts: int, per_tile: int, dtype: str) -> KernelSpec:
    """Each expert's column sums, from the ``per_tile`` rows of sums that a cast gives a tile."""
    grid, total = (ceil_div(width, 128), experts, 1), Buffer((experts, width), dtype)
    return KernelSpec(add_expert_rows, grid, (total,), {"width": width, "ROWS": BLOCK // per_tile})
