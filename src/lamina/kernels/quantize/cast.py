"""A matrix as it is, into a Usage; and the last step of column sums."""

import triton
import triton.language as tl

from lamina.common.formats import Usage
from lamina.kernels.quantize.emit import VARYING, emit, is_needless, locate, producer_spec
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div


@triton.jit(do_not_specialize=VARYING)
def cast_tiles(
    x: tl.tensor,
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
    stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    THROUGH: tl.constexpr,
) -> None:
    if is_needless(scales, slot, rowwise, columnwise):
        return
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    first = tl.program_id(0)
    if rowwise is None and columnwise is None:  # a cast then starts on what is in cache
        first = tl.num_programs(0) - 1 - first
    for step in range(TILES):
        program = first * TILES + step
        rows, columns = locate(program, width, ROWS)
        real = (rows < num_rows) & (columns < width)
        values = tl.load(x + rows * stride + columns, real).to(THROUGH).to(tl.float32)
        emit(values, program, 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO, True)


@cached_spec
def cast_spec(
    num_rows: int, width: int, stride: int, through: str, usage: Usage, slot: int
) -> KernelSpec:
    """Round to the type ``through`` first, which is how ``torch.autocast`` treats a weight."""
    scalars = {"stride": stride, "THROUGH": getattr(tl, through)}
    return producer_spec(cast_tiles, num_rows, width, usage, slot, scalars, repeats=True)


@triton.jit(do_not_specialize=[*VARYING, "second_row", "third_row"])
def cast_stacked_tiles(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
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
    second_row: tl.tensor,
    third_row: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    THROUGH: tl.constexpr,
) -> None:
    if is_needless(scales, slot, rowwise, columnwise):
        return
    rows, columns = locate(tl.program_id(0), width, ROWS)
    real = (rows < num_rows) & (columns < width)
    at = rows * width + columns
    values = tl.load(first + at, real & (rows < second_row))
    inside = real & (rows >= second_row) & (rows < third_row)
    values = tl.load(second + (at - second_row.to(tl.int64) * width), inside, values)
    if third is not None:
        inside = real & (rows >= third_row)
        values = tl.load(third + (at - third_row.to(tl.int64) * width), inside, values)
    values = values.to(THROUGH).to(tl.float32)
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    emit(values, tl.program_id(0), 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO, True)


@cached_spec
def cast_stacked_spec(
    heights: tuple[int, ...], width: int, through: str, usage: Usage, slot: int
) -> KernelSpec:
    """The same for two or three contiguous matrices of one type, each below the one before."""
    starts = {"second_row": heights[0], "third_row": heights[0] + heights[1]}
    scalars = {**starts, "THROUGH": getattr(tl, through)}
    return producer_spec(cast_stacked_tiles, sum(heights), width, usage, slot, scalars)


@triton.jit(do_not_specialize=["num_rows"])
def add_rows(partial: tl.tensor, total: tl.tensor, num_rows: tl.tensor, width: tl.tensor) -> None:
    rows = tl.arange(0, 64)[:, None].to(tl.int64)
    columns = tl.program_id(0) * 32 + tl.arange(0, 32)
    sums = tl.zeros((64, 32), tl.float32)
    for first in range(0, num_rows, 64):
        real = (first + rows < num_rows) & (columns[None, :] < width)
        sums += tl.load(partial + (first + rows) * width + columns[None, :], real, 0.0)
    tl.store(total + columns, tl.sum(sums, 0).to(total.dtype.element_ty), columns < width)


@cached_spec
def add_rows_spec(num_rows: int, width: int, dtype: str) -> KernelSpec:
    """Add up a contiguous float32 matrix of partial sums, in a fixed order."""
    scalars = {"num_rows": num_rows, "width": width}
    return KernelSpec(add_rows, (ceil_div(width, 32), 1, 1), (Buffer((width,), dtype),), scalars)
