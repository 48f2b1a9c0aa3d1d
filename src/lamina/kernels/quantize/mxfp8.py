"""MXFP8: FP8 values in blocks of 32, each with a power of two that is stored as its exponent."""

import triton
import triton.language as tl

from lamina.common.formats import Usage
from lamina.kernels.quantize.blocks import (
    column_blocks,
    corner,
    form,
    from_fp8,
    squared,
    tile_grid,
    to_fp8,
    widened,
)
from lamina.kernels.quantize.emit import magnitude_bits
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

TILE, WARPS = (128, 128), 8


@triton.jit
def _exponent(amax: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """``127 + ceil(log2(amax / top))``. The top of either type is 1.75 times a power of two."""
    bits = magnitude_bits(amax)
    finite = tl.maximum(((bits + 0x1FFFFF) >> 23) - (15 if E5M2 else 8), 0)
    return tl.where(bits < 0x7F800000, finite, tl.where(bits == 0x7F800000, 254, 255))


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """``2 ** (exponent - 127)``, or NaN outside 0 to 254."""
    bits = tl.where(exponent & 255 == 255, 0x7FFFFFFF, tl.maximum(exponent << 23, 0x00400000))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _joined(parts: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    joined: tl.tuple = ()
    for n in tl.static_range(HALF):
        joined += (tl.join(parts[n], parts[n + HALF]),)
    return joined


@triton.jit(do_not_specialize=["num_rows"])
def cast_mxfp8(
    x: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    THROUGH: tl.constexpr,
    E5M2: tl.constexpr,
    SQUARE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_row, first_column = corner(tl.program_id(0), width, ROWS, COLUMNS)
    bounds = num_rows, width, stride
    if columnwise is not None:
        rows = first_row + tl.arange(0, ROWS // 32)[:, None] * 32
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        blocks, amax = column_blocks(x, rows, columns, bounds, 32, THROUGH, NATIVE)
        exponent = _exponent(squared(amax, 32, 1) if SQUARE else amax, E5M2)
        for level in tl.static_range(5):
            blocks = _joined(blocks, 16 >> level)
        scaled = blocks[0].reshape(ROWS // 32, COLUMNS, 32) * _power(254 - exponent)[:, :, None]
        at = columns.to(tl.int64) * (tl.cdiv(num_rows, 128) * 4) + (
            first_row // 32 + tl.arange(0, ROWS // 32)[:, None]
        )
        tl.store(column_scale + at, exponent.to(tl.uint8))
        target = columnwise.to(tl.pointer_type(tl.uint8)) + at[:, :, None] * 32
        tl.store(target + tl.arange(0, 32), to_fp8(scaled, E5M2, NATIVE))
    if rowwise is not None:
        down = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        across = first_column + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + down * stride + across, (down < num_rows) & (across < width), 0.0)
        values = widened(values.to(THROUGH)).reshape(ROWS, COLUMNS // 32, 32)
        largest = tl.max(magnitude_bits(values), 2).to(tl.float32, bitcast=True)
        power = _exponent(squared(largest, 32, COLUMNS // 32) if SQUARE else largest, E5M2)
        data = to_fp8(values * _power(254 - power)[:, :, None], E5M2, NATIVE)
        first = down * (tl.cdiv(width, 128) * 4)
        scales = row_scale + first + (first_column // 32 + tl.arange(0, COLUMNS // 32)[None, :])
        tl.store(scales, power.to(tl.uint8))
        start = rowwise.to(tl.pointer_type(tl.uint8)) + first * 32
        tl.store(start + across, data.reshape(ROWS, COLUMNS))


@cached_spec
def cast_spec(
    num_rows: int, width: int, stride: int, through: str, usage: Usage, native: bool
) -> KernelSpec:
    """Without ``native`` the GPU has no FP8 type, and the data come out as uint8."""
    fmt = usage.format
    assert fmt is not None
    dtype = fmt.dtype if native else "uint8"
    outputs = (
        *form(fmt, usage.rowwise, num_rows, width, dtype),
        *form(fmt, usage.columnwise, width, num_rows, dtype),
    )
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "stride": stride,
        "THROUGH": getattr(tl, through),
        "E5M2": fmt.dtype == "float8_e5m2",
        "SQUARE": fmt.block[0] > 1,
        "NATIVE": native,
        "ROWS": TILE[0],
        "COLUMNS": TILE[1],
    }
    grid = tile_grid(num_rows, width, TILE)
    return KernelSpec(cast_mxfp8, grid, outputs, scalars, {"num_warps": WARPS})


@triton.jit(do_not_specialize=["count"])
def decode_mxfp8(
    data: tl.tensor, scale: tl.tensor, values: tl.tensor, count: tl.tensor, E5M2: tl.constexpr
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)[:, None]
    at, real = blocks * 32 + tl.arange(0, 32)[None, :], blocks < count
    decoded = from_fp8(tl.load(data.to(tl.pointer_type(tl.uint8)) + at, real), E5M2)
    decoded *= _power(tl.load(scale + blocks, real).to(tl.int32))
    tl.store(values + at, decoded.to(tl.bfloat16), real)


@cached_spec
def decode_spec(rows: int, columns: int, dtype: str) -> KernelSpec:
    """The first ``rows`` rows in bfloat16. ``columns`` includes the padding."""
    count = rows * columns // 32
    scalars = {"count": count, "E5M2": dtype == "float8_e5m2"}
    outputs = (Buffer((rows, columns), "bfloat16"),)
    return KernelSpec(decode_mxfp8, (ceil_div(count, 128), 1, 1), outputs, scalars)
