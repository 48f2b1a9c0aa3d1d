"""The second half of every producer kernel: a float32 tile goes out in each form a Usage asks for.

A producer's last parameters are the same: three inputs, the six outputs of :func:`producer_spec`,
and its scalars. The producer hands them on as two tuples. The inputs, each optional, are

``scales``
    Delayed scales, read at ``slot``. A scale of 1 stands for a tensor that has no history. For a
    repeated cast, which ``BLOCK_ROWS`` marks with -1, the inverse scale of the first.
``measured``
    The tensor's own amax, which gives its one scale if no delayed one does. A pass that writes no
    FP8 raises this number instead, from zero.
``amax``
    Raised at ``slot`` to the tensor's amax, for later steps.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from lamina.common.formats import BLOCK, FLOAT32_MAX, FP8_MAX, SQUARE_BLOCKS, Usage
from lamina.kernels.spec import Buffer, KernelSpec, ceil_div, round_up

LARGEST = tl.constexpr(FLOAT32_MAX)
ONE, EXPONENT = tl.constexpr(0x3F800000), tl.constexpr(0x7F800000)
"""The bits of the float32 1.0, and of any float32's exponent."""
_SELDOM_TILES = 32
"""Programs that return at once still take a nanosecond each, so a seldom pass has fewer."""
VARYING = ["num_rows", "slot"]
"""Parameters whose values should not cause another compile."""


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers that order like the magnitudes, NaN highest. ``tl.max`` of floats drops NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def record_amax(amax: tl.tensor, values: tl.tensor) -> None:
    """Raise ``*amax`` to the largest magnitude in ``values``."""
    largest = tl.max(magnitude_bits(values))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def scale_for(amax: tl.tensor, top: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """``top / amax``, capped; 1 where amax is zero or not finite."""
    top = top + tl.zeros_like(amax)
    amax = tl.where((amax > 0) & (amax <= LARGEST), amax, top)
    if POWER_OF_TWO:  # subtracting the bits subtracts exponents, and a borrow rounds down
        ratio = top.to(tl.int32, bitcast=True) - amax.to(tl.int32, bitcast=True)
        scale = ((tl.minimum(ratio, ONE) + ONE) & EXPONENT).to(tl.float32, bitcast=True)
    else:
        scale = tl.minimum(tl.div_rn(top, amax), LARGEST)
    return scale


@triton.jit
def _inverse(scale: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    if POWER_OF_TWO:  # 2**-127, the inverse of the cap, is subnormal
        bits = tl.maximum(2 * ONE - scale.to(tl.int32, bitcast=True), 0x00400000)
        inverse = bits.to(tl.float32, bitcast=True)
    else:
        inverse = tl.div_rn(tl.zeros_like(scale) + 1.0, scale)
    return inverse


@triton.jit
def _block_scale(
    values: tl.tensor, top: tl.tensor, AXIS: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    amax = tl.max(magnitude_bits(values), AXIS).to(tl.float32, bitcast=True)
    return scale_for(amax, top, POWER_OF_TWO)


@triton.jit
def _column_scales(
    values: tl.tensor, top: tl.tensor, one: tl.tensor, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    """A row of scales, each found in a thread of its own.

    ``tl.max`` across warps is slow, and leaves each thread the scales of 16 columns to work out.
    """
    bits = tl.max(magnitude_bits(values).reshape(values.shape[0] // 32, 32, 128), 0)
    bits = bits.T.reshape(128, 2, 2, 2, 2, 2)
    for _ in tl.static_range(5):
        first, second = bits.split()
        bits = tl.maximum(first, second)
    scales = scale_for(bits.to(tl.float32, bitcast=True), top, POWER_OF_TWO)
    return _pinned(scales, one)[None, :]


@triton.jit
def column_sums(values: tl.tensor) -> tl.tensor:
    """A row of sums. ``tl.sum`` across warps would spend longer on bank conflicts than on loads."""
    values = tl.sum(values.reshape(values.shape[0] // 32, 32, 128), 0)
    values = values.T.reshape(128, 2, 2, 2, 2, 2)
    for _ in tl.static_range(5):
        first, second = values.split()
        values = first + second
    return values[None, :]


@triton.jit
def _pinned(values: tl.tensor, one: tl.tensor) -> tl.tensor:
    """``values``, after a loop that never runs, across which Triton cannot move a transpose.

    It would otherwise transpose the producer's input, and do all the arithmetic twice.
    """
    while one < 0:
        values, one = -values, -one
    return values


@triton.jit
def is_needless(
    scales: tl.tensor, slot: tl.tensor, rowwise: tl.tensor, columnwise: tl.tensor
) -> tl.tensor:
    """Whether this pass would only measure a tensor whose delayed scale is known."""
    needless = False
    if scales is not None and rowwise is None and columnwise is None:
        needless = tl.load(scales + slot) != 1
    return needless


@triton.jit
def locate(tile: tl.tensor, width: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's rows as a column, and its columns as a row."""
    across = tl.cdiv(width, 128)
    rows = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile % across * 128 + tl.arange(0, 128)
    return rows[:, None], columns[None, :]


@triton.jit
def emit(
    values: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    pointers: tl.tuple,
    numbers: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    COLUMNS_FIRST: tl.constexpr = False,
) -> None:
    """Write a tile of the ``width`` columns that begin at column ``start`` of the matrix.

    ``COLUMNS_FIRST`` finds the transpose's block scales before any store, which is faster for a
    producer that does no arithmetic.
    """
    scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums = pointers
    num_rows, total_width, padded_rows, padded_width, slot, top, one = numbers
    ROWS: tl.constexpr = values.shape[0]
    rows, columns = locate(tile, width, ROWS)
    across = tl.cdiv(width, 128)
    tile_row = (tile // across).to(tl.int64)
    tile_column = (start // 128 + tile % across).to(tl.int64)
    real = (rows < num_rows) & (columns < width)
    stored = (rows < padded_rows) & (columns < width + (padded_width - total_width))
    values = tl.where(real, values, 0.0)
    at = start + columns
    if plain is not None:
        tl.store(plain + rows * total_width + at, values.to(plain.dtype.element_ty), real)
    if sums is not None:
        tl.store(sums + tile_row * total_width + at, column_sums(values), columns < width)
    if rowwise is None and columnwise is None:
        if measured is not None:
            record_amax(measured, values)
    else:
        values = values * 0.0 + values  # infinity becomes NaN; the conversion would saturate it
        if BLOCK_ROWS == 1:
            if columnwise is not None:
                values = _pinned(values, one)
                if COLUMNS_FIRST:
                    along_columns = _column_scales(values, top, one, POWER_OF_TWO)
            along_rows = _block_scale(values, top, 1, POWER_OF_TWO)[:, None]
            if rowwise is not None:
                tl.store(
                    row_scale + tile_column * padded_rows + rows, _inverse(along_rows, POWER_OF_TWO)
                )
        else:
            if BLOCK_ROWS > 1:
                along_rows = _block_scale(values, top, None, POWER_OF_TWO)
                in_rows = tile_row * (tl.cdiv(padded_width, 4 * ROWS) * 4) + tile_column
                in_columns = tile_column * (tl.cdiv(padded_rows, 4 * ROWS) * 4) + tile_row
            else:
                if BLOCK_ROWS < 0:
                    along_rows = scale_for(tl.load(scales), one, False)
                else:
                    along_rows = scale_for(tl.load(measured), top, POWER_OF_TWO)
                    if scales is not None:
                        delayed = tl.load(scales + slot)
                        along_rows = tl.where(delayed == 1, along_rows, delayed)
                in_rows, in_columns = 0, 0
                if columnwise is not None:
                    values = _pinned(values, one)
            # ptxas corrupts the transposed copy if both stores share one conversion to FP8
            # (triton-lang/triton#11111). A factor of 1 that it cannot see keeps them apart.
            along_columns = along_rows * one
        if rowwise is not None:
            encoded = (values * along_rows).to(rowwise.dtype.element_ty)
            tl.store(rowwise + rows * padded_width + at, encoded, stored)
        if columnwise is not None:
            if BLOCK_ROWS == 1:
                if not COLUMNS_FIRST:
                    along_columns = _column_scales(values, top, one, POWER_OF_TWO)
                inverse = _inverse(along_columns, POWER_OF_TWO)
                tl.store(column_scale + tile_row * padded_width + at, inverse)
            encoded = (values * along_columns).to(columnwise.dtype.element_ty)
            tl.store(columnwise + at.to(tl.int64) * padded_rows + rows, encoded, stored)
        if BLOCK_ROWS != 1:
            if (tl.program_id(0) == 0) | (BLOCK_ROWS > 1):
                if rowwise is not None:
                    tl.store(row_scale + in_rows, _inverse(along_rows, POWER_OF_TWO))
                if columnwise is not None:
                    tl.store(column_scale + in_columns, _inverse(along_rows, POWER_OF_TWO))
    if amax is not None:
        record_amax(amax + slot, values)


def producer_spec(
    kernel: Any,
    num_rows: int,
    width: int,
    usage: Usage,
    slot: int,
    scalars: Mapping[str, Any],
    parts: int = 1,
    repeats: bool = False,
) -> KernelSpec:
    """The launch of a producer of ``parts`` matrices side by side, each ``width`` wide.

    The outputs are the plain copy, the FP8 matrix and its inverse scales, the same for the
    transpose, and the column sums of each row of tiles. With several parts, FP8 needs a ``width``
    that takes no padding. A kernel that ``repeats`` takes ``TILES`` tiles in each program.
    """
    fmt, total = usage.format, parts * width
    tile_rows = BLOCK if fmt and fmt.blocked else 64
    down = ceil_div(num_rows, tile_rows)
    padded = fmt.data_shape(num_rows, total) if fmt else (round_up(num_rows, 16), total)

    def fp8(wanted: bool, rows: int, columns: int) -> tuple[Buffer | None, Buffer | None]:
        if fmt is None or not wanted:
            return None, None
        data, scale = fmt.data_shape(rows, columns), fmt.scale_shape(rows, columns)
        unwritten = num_rows == 0 or (fmt.block == SQUARE_BLOCKS and data[1] % (4 * BLOCK) != 0)
        return Buffer(data, fmt.dtype), Buffer(scale, "float32", zeroed=unwritten)

    outputs = (
        Buffer((num_rows, total), usage.plain) if usage.plain else None,
        *fp8(usage.rowwise, num_rows, total),
        *fp8(usage.columnwise, total, num_rows),
        Buffer((down, total), "float32") if usage.sums else None,
    )
    shared: dict[str, Any] = {
        "num_rows": num_rows,
        "width": width,
        "padded_rows": padded[0],
        "padded_width": padded[1],
        "slot": slot,
        "top": FP8_MAX[fmt.dtype] if fmt else 0.0,
        "one": 1.0,
        "BLOCK_ROWS": -1 if usage.repeated else fmt.block[0] if fmt else 0,
        "POWER_OF_TWO": fmt is not None and fmt.power_of_two,
        "ROWS": tile_rows,
    }
    tiles = _SELDOM_TILES if repeats and usage.seldom else 1
    shared |= {"TILES": tiles} if repeats else {}
    grid = (ceil_div(parts * down * ceil_div(width, 128), tiles), 1, 1)
    # The cap keeps two programs on each multiprocessor, so that one loads while the other stores.
    options = {"num_warps": 8, "maxnreg": 128} if tile_rows == BLOCK else {"num_warps": 8}
    return KernelSpec(kernel, grid, outputs, {**shared, **scalars}, options)
