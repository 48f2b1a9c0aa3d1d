"""What the MXFP8 and NVFP4 kernels share: short blocks in registers, and FP8 on any GPU.

A tile's blocks are a tuple of tensors, the nth of which has the nth value of every block. So a
block lies in one thread, and its amax, rotation and packing need nothing from any other.
"""

import triton
import triton.language as tl

from lamina.common.formats import BLOCK, QuantFormat
from lamina.kernels.quantize.emit import magnitude_bits
from lamina.kernels.spec import Buffer, ceil_div

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""The interpreter runs no inline assembly."""


@triton.jit
def corner(
    tile: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's first row and column. Tiles cover the padding too."""
    tile, across = tile.to(tl.uint32), (tl.cdiv(width, 128) * (128 // COLUMNS)).to(tl.uint32)
    return (tile // across).to(tl.int32) * ROWS, (tile % across).to(tl.int32) * COLUMNS


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """float32. Triton takes three instructions for a pair of bfloat16, and this takes two."""
    if values.dtype == tl.bfloat16 and not INTERPRETED:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        wide = tl.inline_asm_elementwise(code, "=f,=f,r", [values], tl.float32, True, 2)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """An operand's modifier. ``tl.abs`` of what :func:`widened` gives would be an instruction."""
    if INTERPRETED:
        sizes = tl.abs(values)
    else:
        sizes = tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    return sizes


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The larger magnitude, with either sign, or NaN. ``NATIVE`` takes bfloat16 in pairs."""
    if first.dtype == tl.bfloat16 and NATIVE and not INTERPRETED:
        code: tl.constexpr = "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;"
        larger = tl.inline_asm_elementwise(code, "=r,r,r", [first, second], tl.bfloat16, True, 2)
    else:
        sizes = magnitude(widened(first)), magnitude(widened(second))
        larger = tl.maximum(sizes[0], sizes[1], propagate_nan=tl.PropagateNan.ALL)
    return larger


@triton.jit
def block_amax(values: tl.tuple, SIZE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Each block's largest magnitude, or NaN."""
    amax = values[0]
    for n in tl.static_range(1, SIZE):
        amax = _larger(amax, values[n], NATIVE)
    return magnitude(widened(amax))


@triton.jit
def column_blocks(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    bounds: tl.tuple,
    SIZE: tl.constexpr,
    THROUGH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """The blocks that run down ``columns``, from each of ``rows`` on, and the amax of each."""
    num_rows, width, stride = bounds
    x += rows.to(tl.int64) * stride + columns
    left = tl.where(columns < width, num_rows - rows, 0)
    loaded: tl.tuple = ()
    values: tl.tuple = ()
    for n in tl.static_range(SIZE):
        loaded += (tl.load(x, left > n, 0.0).to(THROUGH),)
        values += (widened(loaded[n]),)
        x += stride
    return values, block_amax(loaded, SIZE, NATIVE)


@triton.jit
def row_blocks(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    bounds: tl.tuple,
    THROUGH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """The blocks of 16 that begin at the vectors ``rows`` and ``columns``, and the amax of each."""
    num_rows, width, stride = bounds
    LEVELS: tl.constexpr = 3 if x.dtype.element_ty.primitive_bitwidth == 16 else 2  # 16-byte loads
    values: tl.tuple = ()
    loaded: tl.tuple = ()
    for first in tl.static_range(0, 16, 1 << LEVELS):
        at = columns[:, None] + first + tl.arange(0, 1 << LEVELS)[None, :]
        real = (rows < num_rows)[:, None] & (at < width)
        loaded += (tl.load(x + rows[:, None].to(tl.int64) * stride + at, real, 0.0).to(THROUGH),)
        parts = (widened(loaded[first >> LEVELS]),)
        for level in tl.static_range(LEVELS):
            parts = _halved(parts, 1 << level)
        for n in tl.static_range(1 << LEVELS):
            values += (parts[n].reshape(rows.shape),)
    amax = loaded[0]
    for n in tl.static_range(1, 16 >> LEVELS):
        amax = _larger(amax, loaded[n], NATIVE)
    for _ in tl.static_range(LEVELS):  # by halves, so that neighbours stay in pairs
        amax = widened(amax) if amax.shape[1] == 2 else amax
        left, right = amax.reshape(rows.shape[0], 2, amax.shape[1] // 2).permute(0, 2, 1).split()
        amax = _larger(left, right, NATIVE)
    return values, amax.reshape(rows.shape)


@triton.jit
def _halved(parts: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """The even columns of each matrix, and then the odd ones of each."""
    evens: tl.tuple = ()
    odds: tl.tuple = ()
    for n in tl.static_range(COUNT):
        even, odd = parts[n].reshape(parts[n].shape[0], parts[n].shape[1] // 2, 2).split()
        evens += (even,)
        odds += (odd,)
    return evens + odds


@triton.jit
def squared(amax: tl.tensor, SIZE: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """The amax of square blocks: of each ``SIZE`` neighbours, which lie ``INNER`` apart."""
    bits = magnitude_bits(amax).reshape(amax.numel // (SIZE * INNER), SIZE, INNER)
    largest = tl.max(bits, 1, keep_dims=True).broadcast_to(bits.shape)
    return largest.reshape(amax.shape).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(values: tl.tensor, E5M2: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """FP8 bytes, rounded to nearest even and saturated. ``NATIVE`` takes the GPU's conversion."""
    if NATIVE:
        data = values.to(tl.float8e5 if E5M2 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 21 if E5M2 else 20
        SMALLEST: tl.constexpr = (113 if E5M2 else 121) << 23
        size = tl.minimum(tl.abs(values), 57344.0 if E5M2 else 448.0)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST)
        large = exponent + (DROPPED << 23)  # its last bit is worth one step of FP8
        steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        code = (steps + ((exponent - SMALLEST) >> DROPPED)) | sign
        data = tl.where(values == values, code, 0x7F).to(tl.uint8)
    return data


@triton.jit
def from_fp8(data: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """The float32 values of FP8 bytes, by way of float16's bits."""
    data = data.to(tl.uint16)
    if E5M2:
        values = (data << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        bits = tl.where(data & 0x7F == 0x7F, 0x7FFF, (data + (data & 0x80)) << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


def tile_grid(num_rows: int, width: int, tile: tuple[int, int]) -> tuple[int, int, int]:
    """The programs for :func:`corner`."""
    count = ceil_div(num_rows, BLOCK) * ceil_div(width, BLOCK)
    return count * (BLOCK // tile[0]) * (BLOCK // tile[1]), 1, 1


def form(
    fmt: QuantFormat, wanted: bool, rows: int, columns: int, dtype: str
) -> tuple[Buffer | None, Buffer | None]:
    """The data and the scales of one orientation, if that is ``wanted``."""
    if not wanted:
        return None, None
    scales = Buffer(fmt.scale_shape(rows, columns), "uint8", zeroed=columns == 0)
    return Buffer(fmt.data_shape(rows, columns), dtype), scales
