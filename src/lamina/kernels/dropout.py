"""``residual + dropout(x + bias)``, into a Usage. Backward is the same kernel on the gradient."""

import triton
import triton.language as tl

from lamina.common.dropout import Rate
from lamina.common.formats import Usage
from lamina.kernels.quantize.emit import VARYING, emit, is_needless, locate, producer_spec
from lamina.kernels.spec import KernelSpec, cached_spec


@triton.jit
def _draws(seed: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """24 random bits an element. Philox's counter is (column // 4, row), and gives four words."""
    quads = tl.program_id(0) % tl.cdiv(width, 128) * 32 + tl.arange(0, 32)[None, :]
    zero = tl.zeros((ROWS, 32), tl.uint32)
    counter = zero + quads.to(tl.uint32), zero + rows.to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(tl.load(seed), counter[0], counter[1], zero, zero)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(ROWS, 128)
    return (words >> 8).to(tl.int32)


@triton.jit(do_not_specialize=VARYING)
def dropout_tiles(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    seed: tl.tensor,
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
    residual_stride: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    if is_needless(scales, slot, rowwise, columnwise):
        return
    rows, columns = locate(tl.program_id(0), width, ROWS)
    real = (rows < num_rows) & (columns < width)
    values = tl.load(x + rows * stride + columns, real).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < width).to(tl.float32)
    if seed is not None:
        values *= tl.where(_draws(seed, rows, width, ROWS) >= threshold, gain, 0.0)
    if residual is not None:
        values += tl.load(residual + rows * residual_stride + columns, real).to(tl.float32)
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    emit(values, tl.program_id(0), 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@cached_spec
def dropout_spec(
    num_rows: int, width: int, strides: tuple[int, int], rate: Rate, usage: Usage, slot: int
) -> KernelSpec:
    """``strides`` are the row strides of ``x`` and ``residual``."""
    scalars = {"stride": strides[0], "residual_stride": strides[1], **rate._asdict()}
    return producer_spec(dropout_tiles, num_rows, width, usage, slot, scalars)
