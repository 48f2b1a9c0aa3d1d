"""From a block tensor's fields, in Transformer Engine's shapes, to its ``Encoding``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import FP4, MXFP8_BLOCKS, NVFP4_BLOCK, QuantFormat
from lamina.kernels.spec import ceil_div
from lamina.pytorch.quantization.encoding import Encoding, scale_blocks, write_scales
from lamina.pytorch.quantization.nvfp4_amax import amax_field
from lamina.pytorch.runtime.device import DTYPES


class Form(NamedTuple):
    """The row-wise or the column-wise fields."""

    data: Any
    scale: Any
    amax: Any = None


def encoding_of(fmt: QuantFormat, shape: tuple[int, int], forms: Sequence[Form]) -> Encoding:
    """It shares the fields' memory, except in NVFP4, whose scales and amax lie together."""
    rowwise, columnwise = (any(field is not None for field in form) for form in forms)
    if not (rowwise or columnwise):
        raise ValueError("rowwise_data and columnwise_data are both None; a tensor needs one")
    if fmt.transposable and not rowwise:
        raise NotImplementedError("a tensor in square blocks needs its rowwise_data")
    if fmt.rotated and columnwise and shape[0] % NVFP4_BLOCK:  # its fields lack a part of a run
        raise ValueError(f"a rotated columnwise_data needs a multiple of 16 rows, not {shape[0]}")
    encoding = Encoding(fmt, shape, rowwise=rowwise, columnwise=columnwise)
    device = getattr(forms[not rowwise].data, "device", None)
    if rowwise:
        encoding.data, encoding.scale = _read("rowwise", forms[0], fmt, shape, device)
    if columnwise:
        flipped = _read("columnwise", forms[1], fmt, shape[::-1], device)
        if not fmt.transposable:
            encoding.data_t, encoding.scale_t = flipped
    return encoding


def _read(
    side: str, form: Form, fmt: QuantFormat, shape: tuple[int, int], device: Any
) -> tuple[Tensor, Tensor]:
    """One form, which is a matrix of ``shape``. The scales' padding may hold anything."""
    (rows, columns), (data, scale, amax) = shape, form
    width = ceil_div(columns, fmt.packing)
    _check(f"{side}_data", data, torch.uint8, device, rows * width)
    turned = side == "columnwise" and fmt.block in MXFP8_BLOCKS  # both fields are untransposed
    data = data.view(width, rows).t() if turned else data.view(rows, width)
    least = scale_blocks(shape, fmt)[:: -1 if turned else 1]
    _check(f"{side}_scale_inv", scale, DTYPES[fmt.scale_dtype], device)
    if scale.dim() != 2 or scale.shape[0] < least[0] or scale.shape[1] < least[1]:
        raise ValueError(f"{side}_scale_inv is {list(scale.shape)}; it must cover {list(least)}")
    scale = scale.detach()[: least[0], : least[1]]
    if fmt.dtype != FP4:
        return data.view(DTYPES[fmt.dtype]), scale.t() if turned else scale
    count = rows if fmt.row_scaled and side == "rowwise" else None
    joined = scale.new_zeros(fmt.scale_shape(rows, columns))
    write_scales(joined, scale)
    if rows:
        _check(f"amax_{side}", amax, torch.float32, device, count or 1)
        amax_field(joined, fmt, count).copy_(amax.detach().view(-1))
    return data.clone(), joined


def _check(name: str, field: Any, dtype: torch.dtype, device: Any, size: int | None = None) -> None:
    if not isinstance(field, Tensor) or field.dtype is not dtype:
        raise TypeError(f"{name} is {getattr(field, 'dtype', field)}; it must be {dtype}")
    if field.device != device:
        raise ValueError(f"{name} is on {field.device}; it must be on {device}")
    if size is not None and not (field.numel() == size and field.is_contiguous()):
        raise ValueError(f"{name} is {list(field.shape)}; it must be {size} contiguous elements")
