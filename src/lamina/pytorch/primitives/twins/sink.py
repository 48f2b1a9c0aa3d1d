"""FP8 emulated with the rounding of the hardware."""

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.formats import BLOCK, FLOAT32_MAX, FP8_MAX, Encoding, Sink
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.runtime.device import DTYPE_NAMES, DTYPES


def widen(x: torch.Tensor) -> torch.Tensor:
    """``x`` in the type that kernels compute in: float32, or float64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()


def cast(x: torch.Tensor, dtype: torch.dtype, target: Target) -> Produced:
    """Write the matrix ``x``, rounded to ``dtype`` first. A plain copy may be ``x`` itself."""
    if target.sink.plain != DTYPE_NAMES[x.dtype]:
        return emit(x.to(dtype), target)
    return emit(x, target._replace(sink=target.sink._replace(plain=None)))._replace(plain=x)


def emit(values: torch.Tensor, target: Target) -> Produced:
    """Write the matrix ``values`` in each form that ``target`` asks for."""
    sink, encoding = target.sink, target.sink.encoding
    if isinstance(values, FakeTensor):
        return _shapes(values, sink)
    plain = values.to(DTYPES[sink.plain]).contiguous() if sink.plain else None
    sums = widen(values).sum(0).to(DTYPES[sink.sums]) if sink.sums else None
    if target.amax is not None:
        slot = target.amax[target.slot]
        slot.copy_(torch.maximum(slot, _amax(values)))
    if encoding is None:
        return Produced(plain, sums=sums)
    values = values.float()
    rows, columns = encoding.data_shape(*values.shape)
    values = F.pad(values, (0, columns - values.shape[1], 0, rows - values.shape[0]))
    values = values.addcmul_(values, values.new_zeros(()))  # infinity becomes NaN
    if encoding.blocked:
        rowwise = _encode_blocks(values, encoding) if sink.rowwise else None
        columnwise = _encode_blocks(values.t(), encoding) if sink.columnwise else None
        return Produced(plain, rowwise, columnwise, sums)
    if target.scales is None:
        amax = _amax(values).view(1)
        if target.share is not None:
            target.share(amax)
        scale = _scale_for(amax, encoding)
    else:
        scale = target.scales[target.slot].view(1)
    data = _convert(values * scale, encoding)
    rowwise = columnwise = None
    if sink.rowwise:
        rowwise = Operand(data, scale.reciprocal(), encoding.scaling)
    if sink.columnwise:
        flipped = data.view(torch.uint8).t().clone(memory_format=torch.contiguous_format)
        columnwise = Operand(flipped.view(data.dtype), scale.reciprocal(), encoding.scaling)
    return Produced(plain, rowwise, columnwise, sums)


def _shapes(values: torch.Tensor, sink: Sink) -> Produced:
    """Empty results. Tracing the arithmetic would be slow, and would fix symbolic sizes."""
    rows, columns = values.shape

    def fp8(wanted: bool, *shape: int) -> Operand | None:
        if sink.encoding is None or not wanted:
            return None
        data = values.new_empty(sink.encoding.data_shape(*shape), dtype=DTYPES[sink.encoding.dtype])
        scale = values.new_empty(sink.encoding.scale_shape(*shape), dtype=torch.float32)
        return Operand(data, scale, sink.encoding.scaling)

    return Produced(
        values.new_empty((rows, columns), dtype=DTYPES[sink.plain]) if sink.plain else None,
        fp8(sink.rowwise, rows, columns),
        fp8(sink.columnwise, columns, rows),
        values.new_empty(columns, dtype=DTYPES[sink.sums]) if sink.sums else None,
    )


def _amax(values: torch.Tensor) -> torch.Tensor:
    return (
        values.abs().amax().float() if values.numel() else values.new_zeros((), dtype=torch.float32)
    )


def _scale_for(amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    top = torch.full_like(amax, FP8_MAX[encoding.dtype])  # number / tensor would round twice
    scale = (top / torch.where((amax > 0) & amax.isfinite(), amax, top)).clamp(max=FLOAT32_MAX)
    if encoding.power_of_two:
        return (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return scale


def _convert(scaled: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    top = FP8_MAX[encoding.dtype]
    return scaled.clamp_(-top, top).to(DTYPES[encoding.dtype]).contiguous()


def _encode_blocks(values: torch.Tensor, encoding: Encoding) -> Operand:
    rows, columns = values.shape
    height = BLOCK if encoding.scaling == "tiles" else 1
    blocks = values.contiguous().view(rows // height, height, columns // BLOCK, BLOCK)
    scale = _scale_for(blocks.abs().amax((1, 3)), encoding)
    data = _convert(blocks * scale[:, None, :, None], encoding).view(rows, columns)
    inverse = scale.reciprocal()
    if height == 1:
        inverse = inverse.t().clone(memory_format=torch.contiguous_format)
    else:
        inverse = F.pad(inverse, (0, encoding.scale_shape(rows, columns)[1] - inverse.shape[1]))
    return Operand(data, inverse, encoding.scaling)
