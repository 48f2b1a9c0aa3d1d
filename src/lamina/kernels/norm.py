"""LayerNorm and RMSNorm. A ``mean`` pointer of ``None`` makes each kernel an RMSNorm.

Statistics need whole rows. A transposed copy and block scales need tiles, and so a second kernel.
"""

import triton
import triton.language as tl

from lamina.common.formats import FP8_MAX, Usage
from lamina.common.prologue import Norm
from lamina.kernels.quantize.emit import (
    VARYING,
    emit,
    is_needless,
    locate,
    producer_spec,
    record_amax,
    scale_for,
)
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two, round_up

WIDEST = 16384
"""The longest row that a program holds in its registers."""


@triton.jit
def _affine(
    unit: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    gamma_offset: tl.tensor,
) -> tl.tensor:
    values = unit * (tl.load(gamma + columns, columns < width, 0.0).to(tl.float32) + gamma_offset)
    if beta is not None:
        values += tl.load(beta + columns, columns < width, 0.0).to(tl.float32)
    return values


@triton.jit
def _standardized(
    x: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
) -> tl.tensor:
    """Whole rows before gamma and beta. Their statistics are stored."""
    real = (rows < num_rows) & (columns < width)
    values = tl.load(x + rows * stride + columns, real, 0.0).to(tl.float32)
    if mean is not None:
        average = tl.sum(values, 1)[:, None] / width
        tl.store(mean + rows, average, rows < num_rows)
        values = tl.where(real, values - average, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    tl.store(rstd + rows, inverse, rows < num_rows)
    return values * inverse


@triton.jit(do_not_specialize=VARYING)
def norm_rows(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    slot: tl.tensor,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    real = (rows < num_rows) & (columns < width)
    values = _standardized(x, mean, rstd, rows, columns, num_rows, width, stride, eps)
    values = _affine(values, gamma, beta, columns, width, gamma_offset)
    if plain is not None:
        tl.store(plain + rows * width + columns, values.to(plain.dtype.element_ty), real)
    if amax is not None:
        record_amax(amax + slot, tl.where(real, values, 0.0))


@triton.jit(do_not_specialize=VARYING)
def norm_cast_rows(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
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
    padded_width: tl.tensor,
    stride: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A producer of ``rowwise`` alone, under delayed scaling, which also writes the statistics."""
    if is_needless(scales, slot, rowwise, columnwise):
        return
    # Threads hold the values that they do in ``norm_rows``, so the statistics have the same bits.
    VECTOR: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    columns = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    for block in range(BLOCKS):
        rows = (tl.program_id(0).to(tl.int64) * BLOCKS + block) * ROWS + tl.arange(0, ROWS)[:, None]
        values = _standardized(x, mean, rstd, rows, columns, num_rows, width, stride, eps)
        values = _affine(values, gamma, beta, columns, width, gamma_offset)
        values = tl.where((rows < num_rows) & (columns < width), values, 0.0)
        if rowwise is None:
            record_amax(measured, values)
        else:
            values = values * 0.0 + values  # infinity becomes NaN
            scale = tl.load(scales + slot)
            if scale == 1:
                scale = scale_for(tl.load(measured), top, False)
            stored = (rows < tl.cdiv(num_rows, 16) * 16) & (columns < padded_width)
            encoded = (values * scale).to(rowwise.dtype.element_ty)
            tl.store(rowwise + rows * padded_width + columns, encoded, stored)
            if tl.program_id(0) == 0:
                tl.store(row_scale, tl.div_rn(1.0, scale))
            if amax is not None:
                record_amax(amax + slot, values)


@triton.jit(do_not_specialize=VARYING)
def norm_tiles(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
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
    gamma_offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns = locate(tl.program_id(0), width, ROWS)
    real = (rows < num_rows) & (columns < width)
    values = tl.load(x + rows * stride + columns, real).to(tl.float32)
    if mean is not None:
        values -= tl.load(mean + rows, rows < num_rows)
    values *= tl.load(rstd + rows, rows < num_rows)
    values = _affine(values, gamma, beta, columns, width, gamma_offset)
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    emit(values, tl.program_id(0), 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@triton.jit(do_not_specialize=["num_rows"])
def norm_backward_rows(
    grad: tl.tensor,
    x: tl.tensor,
    gamma: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    addend: tl.tensor,
    x_grad: tl.tensor,
    gamma_grads: tl.tensor,
    beta_grads: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    grad_stride: tl.tensor,
    stride: tl.tensor,
    addend_stride: tl.tensor,
    gamma_offset: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    gammas = tl.load(gamma + columns, columns < width, 0.0).to(tl.float32) + gamma_offset
    gamma_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    beta_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    last = tl.cdiv(num_rows, ROWS)
    for block in tl.range(tl.program_id(0), last, tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        real = (rows < num_rows) & (columns < width)
        incoming = tl.load(grad + rows * grad_stride + columns, real, 0.0).to(tl.float32)
        unit = tl.load(x + rows * stride + columns, real, 0.0).to(tl.float32)
        inverse = tl.load(rstd + rows, rows < num_rows, 0.0)
        if addend is not None:
            extra = tl.load(addend + rows * addend_stride + columns, real, 0.0)
        if mean is not None:
            unit -= tl.load(mean + rows, rows < num_rows, 0.0)
            beta_sum += incoming
        unit *= inverse
        gamma_sum += incoming * unit
        incoming *= gammas
        result = incoming - unit * (tl.sum(incoming * unit, 1)[:, None] / width)
        if mean is not None:
            result -= tl.sum(incoming, 1)[:, None] / width
        result *= inverse
        if addend is not None:
            result += extra.to(tl.float32)
        tl.store(x_grad + rows * width + columns, result.to(x_grad.dtype.element_ty), real)
    mine = tl.program_id(0) * width + columns
    tl.store(gamma_grads + mine, tl.sum(gamma_sum, 0)[None, :], columns < width)
    if mean is not None:
        tl.store(beta_grads + mine, tl.sum(beta_sum, 0)[None, :], columns < width)


def _row_block(width: int) -> tuple[int, int, int]:
    """The rows and columns that a program holds, and its warps."""
    columns = power_of_two(width)
    rows = min(max(2048 // columns, 1), 64)
    return rows, columns, min(max(rows * columns // 512, 1), 16)


@cached_spec
def norm_rows_spec(
    num_rows: int, width: int, stride: int, norm: Norm, plain: str | None, slot: int
) -> KernelSpec:
    """The statistics, and with them the output in the type ``plain`` if that is given."""
    rows, columns, warps = _row_block(width)
    statistic = Buffer((num_rows,), "float32")
    output = Buffer((num_rows, width), plain) if plain else None
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "stride": stride,
        "slot": slot,
        "eps": norm.eps,
        "gamma_offset": norm.gamma_offset,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    outputs = (output, statistic if norm.centered else None, statistic)
    grid = (ceil_div(num_rows, rows), 1, 1)
    return KernelSpec(norm_rows, grid, outputs, scalars, {"num_warps": warps})


@cached_spec
def norm_cast_spec(
    num_rows: int, width: int, stride: int, norm: Norm, usage: Usage, slot: int
) -> KernelSpec:
    """The statistics, whose buffers are inputs, and the output in FP8 without its transpose."""
    fmt, padded = usage.format, (round_up(num_rows, 16), round_up(width, 16))
    (rows, columns, warps), blocks = _row_block(padded[1]), 32 if usage.seldom else 1
    written = (Buffer(padded, fmt.dtype), Buffer((1,), "float32")) if fmt else (None, None)
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "padded_width": padded[1],
        "stride": stride,
        "slot": slot,
        "top": FP8_MAX[fmt.dtype] if fmt else 0.0,
        "eps": norm.eps,
        "gamma_offset": norm.gamma_offset,
        "ROWS": rows,
        "COLUMNS": columns,
        "BLOCKS": blocks,
    }
    grid, outputs = (ceil_div(padded[0] or 1, rows * blocks), 1, 1), (None, *written, *[None] * 3)
    return KernelSpec(norm_cast_rows, grid, outputs, scalars, {"num_warps": warps})


@cached_spec
def norm_tiles_spec(
    num_rows: int, width: int, stride: int, norm: Norm, usage: Usage, slot: int
) -> KernelSpec:
    """The output from statistics that are already known."""
    scalars = {"stride": stride, "gamma_offset": norm.gamma_offset}
    return producer_spec(norm_tiles, num_rows, width, usage, slot, scalars)


@cached_spec
def norm_backward_spec(
    num_rows: int, width: int, strides: tuple[int, ...], dtype: str, norm: Norm, processors: int
) -> KernelSpec:
    """The input's gradient plus ``addend``, and each program's share of the parameters'.

    ``strides`` are the row strides of the gradient, the input and the addend.
    """
    rows, columns, warps = _row_block(width)
    programs = min(ceil_div(num_rows, rows), processors * max(16 // warps, 1))
    shares = Buffer((programs, width), "float32")
    # Prefetched rows wait in shared memory, of which the smallest supported GPU has 99 KiB.
    stages = 1 if columns > 4096 else 2 if dtype == "float32" else 3
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "grad_stride": strides[0],
        "stride": strides[1],
        "addend_stride": strides[2],
        "gamma_offset": norm.gamma_offset,
        "ROWS": rows,
        "COLUMNS": columns,
        "STAGES": stages,
    }
    outputs = (Buffer((num_rows, width), dtype), shares, shares if norm.centered else None)
    return KernelSpec(norm_backward_rows, (programs, 1, 1), outputs, scalars, {"num_warps": warps})
