"""What the two main kernels share: FP8 factors in memory and in registers, and a tile's blocks."""

from typing import NamedTuple

from lamina.kernels.attention.fp8.units import BLOCK
from lamina.kernels.attention.hopper.memory import read_note
from lamina.kernels.attention.hopper.schedule import Tile
from lamina.kernels.attention.hopper.shim import (
    TensorDescriptor,
    Value,
    constexpr_function,
    gl,
    jit,
    warpgroup_mma,
)
from lamina.kernels.spec import TensorMap


def matrix_map(elements: int, width: int, box: tuple[int, int], bits: int = 8) -> TensorMap:
    """A contiguous buffer as rows of ``width``."""
    layout = gl.NVMMASharedLayout(box[1] * bits // 8, bits, rank=2)
    fields = {"shape": [elements // width, width], "strides": [width, 1], "block_shape": [*box]}
    return TensorMap(TensorDescriptor, fields | {"layout": layout})


def vector_map(elements: int, box: int) -> TensorMap:
    """A buffer of float32 numbers."""
    fields = {"shape": [elements], "strides": [1], "block_shape": [box]}
    return TensorMap(TensorDescriptor, fields | {"layout": gl.NVMMASharedLayout(0, 32, rank=1)})


@jit
def allocate_boxes(source: Value, COUNT: gl.constexpr) -> Value:
    """Shared memory for ``COUNT`` boxes of a map."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)


@constexpr_function
def product_layout(columns: int) -> object:
    """How a warpgroup holds the 64 rows of a product of FP8 factors."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@jit
def start_product(a: Value, b: Value) -> Value:
    """Start multiplying ``a``, which has 64 rows, by the transpose of ``b``."""
    COLUMNS: gl.constexpr = b.shape[0]
    SUMS: gl.constexpr = gl.int32 if b.dtype == gl.int8 else gl.float32
    unused = gl.zeros([64, COLUMNS], SUMS, product_layout(COLUMNS))
    return warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def as_factor(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A product, left in its registers, as the left factor of one with ``COLUMNS`` columns.

    That reorders its columns. The transposed copies are in the same order.
    """
    WIDTH: gl.constexpr = x.shape[1]
    x = x.reshape([64, WIDTH // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([64, WIDTH])
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(COLUMNS), 4)
    return gl.convert_layout(x, layout, assert_trivial=True)


@constexpr_function
def _rounding(form: str) -> str:
    return f"""{{
        .reg .b16 low, high;
        cvt.rn.satfinite.{form}x2.f32 low, $5, $4;
        cvt.rn.satfinite.{form}x2.f32 high, $7, $6;
        mov.b32 $0, {{low, high}};
        mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
    }}"""


@jit
def to_words(factor: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """A factor in FP8, four numbers in the first of every four words.

    A loop would carry FP8 numbers byte by byte, and spend longer on that than on the softmax.
    """
    CODE: gl.constexpr = _rounding(FORM)
    return gl.inline_asm_elementwise(CODE, "=r,=r,=r,=r,r,r,r,r", [factor], gl.int32, True, 4)


@jit
def from_words(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The factor that :func:`to_words` made."""
    octets = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.int8, True, 4)
    return octets.to(dtype, bitcast=True)


class Blocks(NamedTuple):
    """The blocks that a tile meets. Rows count as in a ``Tile``."""

    total: Value
    """At least 1, or 0 when no tile is left."""
    row: Value
    low: Value
    high: Value


@jit
def blocks_of(tile: Tile, ROWS: gl.constexpr) -> Blocks:
    """Blocks that start at multiples of ``ROWS``, within the other side's copy.

    The plan is made without starts, so a tile's ``batch`` is its sequence and its ends are lengths.
    """
    length = tile.other_end
    row = (gl.maximum(length + gl.minimum(tile.other_row, -1), 0) & -ROWS) - length
    total = gl.maximum(gl.cdiv(gl.minimum(tile.high + BLOCK, 0) - row, ROWS), 1)
    return Blocks(gl.where(tile.blocks > 0, total, 0), row, tile.low, tile.high)


@jit
def find_end(starts: gl.tensor, n: gl.tensor, length: gl.tensor, rows: gl.tensor) -> Value:
    """Where sequence ``n`` ends: its batch and row in the caller's tensors, and its place."""
    if starts is None:
        batch, start, first = n, 0, n * gl.cdiv(rows, BLOCK)
    else:
        batch, start = n * 0, gl.minimum(gl.maximum(gl.load(starts + n), 0), rows - length)
        first = start // BLOCK + n
    return batch, start + length, first * BLOCK + length


@jit
def as_note(x: gl.tensor) -> gl.tensor:
    """A float32 number's bits."""
    return x.to(gl.int32, bitcast=True)


@jit
def read_float(notes: Value, index: gl.tensor) -> gl.tensor:
    """The reverse of :func:`as_note`."""
    return read_note(notes, index).to(gl.float32, bitcast=True)
