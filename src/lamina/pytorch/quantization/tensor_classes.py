"""A subclass of ``QuantizedTensor`` for each format, with Transformer Engine's fields.

The fields are uint8 and float32 views, in Transformer Engine's shapes. A form that the tensor lacks
is ``None``. Megatron-Core looks for ``dequantize`` in a tensor's own class, so each has it.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lamina.common.errors import check_choice, refuse_unbuilt
from lamina.common.formats import (
    BLOCK,
    FP4,
    MXFP8_BLOCKS,
    NVFP4_BLOCK,
    NVFP4_BLOCKS,
    PER_TENSOR,
    ROW_BLOCKS,
    SQUARE_BLOCKS,
    QuantFormat,
    Usage,
)
from lamina.kernels.spec import ceil_div, round_up
from lamina.pytorch.quantization.encoding import Encoding, matrix_shape, unpadded
from lamina.pytorch.quantization.fields import Form, encoding_of
from lamina.pytorch.quantization.master import Master
from lamina.pytorch.quantization.nvfp4_amax import amax_field
from lamina.pytorch.quantization.public import (
    NAMED,
    DType,
    Quantizer,
    fp8_name,
    public_quantizer,
)
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import DTYPES, DeviceLike

FSDP_MARK = "__fsdp_param__"
"""The attribute that Megatron-FSDP sets on its parameters."""


class _Fields(QuantizedTensor):
    _first_values: Any

    @classmethod
    def _from_forms(
        cls,
        shape: Any,
        dtype: torch.dtype,
        fmt: QuantFormat,
        forms: tuple[Form, Form],
        quantizer: Quantizer | None,
        with_gemm_swizzled_scales: bool = False,
        requires_grad: bool = False,
        device: DeviceLike = None,
    ) -> QuantizedTensor:
        """A block tensor. Its ``quantizer`` gives the format, which must agree with ``fmt``."""
        refuse_unbuilt(with_gemm_swizzled_scales=with_gemm_swizzled_scales)
        if quantizer is not None:
            fmt, named = quantizer.format, fmt
            same = cls._class_for(fmt) is cls if fmt.microscaled else fmt.block == named.block
            if fmt.dtype != named.dtype or not same:
                raise ValueError(f"quantizer is a {type(quantizer).__name__} of another format")
        encoding = encoding_of(fmt, matrix_shape(shape), forms)
        encoding.quantizer = quantizer and quantizer.copy()
        self = QuantizedTensor.around(encoding, shape, dtype)
        if device is not None and torch.empty(0, device=device).device != self.device:
            raise ValueError(f"device is {device}, and the data is on {self.device}")
        self._shared.external, self.requires_grad = fmt.dtype != FP4, requires_grad
        return self

    @property
    def _quantizer(self) -> Quantizer:
        encoding = self._encoding
        if encoding.quantizer is None:
            forms = encoding.rowwise, encoding.columnwise
            encoding.quantizer = public_quantizer(encoding.format, *forms)
        return encoding.quantizer

    def _get_quantizer(self) -> Quantizer:
        """The quantizer that changes in place go through."""
        return self._quantizer

    @property
    def _high_precision_init_val(self) -> Tensor | None:
        return self._first_values.values

    @_high_precision_init_val.setter
    def _high_precision_init_val(self, values: Tensor | None) -> None:
        vars(self).setdefault("_first_values", SimpleNamespace()).values = values

    @property
    def _fp8_dtype(self) -> DType:
        return NAMED[self._format.dtype]

    @property
    def _rowwise_data(self) -> Tensor | None:
        if not self._encoding.rowwise:
            return None
        self._show()
        data = unpadded(self._fp8, matrix_shape(self.shape), self._format)
        shape = (*self.shape[:-1], data.shape[1]) if self.dim() else ()
        return data.view(shape).detach()  # Megatron-FSDP checks that it has no base

    @_rowwise_data.setter
    def _rowwise_data(self, data: Tensor) -> None:
        self._replace_bytes(data, "_rowwise_data", "data")

    def _replace_bytes(self, data: Tensor, name: str, field: str) -> None:
        old = getattr(self._encoding, field)
        self._adopt_bytes(data, name, columnwise=field == "data_t")
        new = getattr(self._encoding, field)
        if (old.data_ptr(), old.shape, old.stride()) == (new.data_ptr(), new.shape, new.stride()):
            setattr(self._encoding, field, old)
        else:  # the caller may reuse the old buffer, which a backward pass must then not read
            torch.autograd.graph.increment_version(old)

    @property
    def _columnwise_data(self) -> Tensor | None:
        if (flipped := self._columnwise()) is None:
            return None
        rows, columns = matrix_shape(self.shape)
        data = unpadded(flipped.data, (columns, rows), self._format)
        is_packed = self._format.packing > 1
        return data if is_packed or self.dim() < 2 else data.view(columns, *self.shape[:-1])

    @property
    def _rowwise_scale_inv(self) -> Tensor | None:
        self._show()
        shown = self._encoding.rowwise
        return self._scales(self._scale, *matrix_shape(self.shape)) if shown else None

    @_rowwise_scale_inv.setter
    def _rowwise_scale_inv(self, scale: Tensor) -> None:
        raise NotImplementedError(
            "_rowwise_scale_inv can be written in place, and cannot be replaced. Megatron-Core's "
            "experimental FSDP replaces it in weights stored in MXFP8; leave fp8_param off"
        )

    @property
    def _columnwise_scale_inv(self) -> Tensor | None:
        flipped, (rows, columns) = self._columnwise(), matrix_shape(self.shape)
        return flipped and self._scales(flipped.scale, columns, rows)

    def _scales(self, scale: Any, rows: int, columns: int) -> Tensor:
        return scale

    def _columnwise(self) -> Operand | None:
        self._show()
        if self._fp8_t is None:
            return self._transposed() if self._encoding.columnwise else None
        return Operand(self._fp8_t, self._scale_t) if self._encoding.columnwise else None


class Float8Tensor(_Fields, blocks=[PER_TENSOR]):
    """FP8 values that stand for ``_data * _scale_inv``.

    The constructor shares the memory of ``data``, which is contiguous uint8, and of
    ``fp8_scale_inv``, one float32.
    """

    def __new__(  # type: ignore[misc]
        cls,
        shape: Any,
        dtype: torch.dtype,
        *,
        data: Tensor,
        fp8_scale_inv: Tensor,
        fp8_dtype: DType,
        quantizer: Quantizer | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        fmt, matrix, scale = QuantFormat(fp8_name(fp8_dtype)), matrix_shape(shape), fp8_scale_inv
        if (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, data.device):
            raise ValueError(f"fp8_scale_inv is {scale!r}; it must be one float32 on {data.device}")
        if quantizer is not None:
            fmt, named = quantizer.format, fmt
            if (fmt.dtype, fmt.block) != (named.dtype, named.block):
                raise ValueError(f"quantizer is a {type(quantizer).__name__} of another format")
        blank = data.new_empty((), dtype=DTYPES[fmt.dtype]).expand(matrix)
        encoding = Encoding(fmt, matrix, blank, scale.detach().view(1), quantizer=quantizer)
        self = QuantizedTensor.around(encoding, shape, dtype)
        self._adopt_bytes(data, "data")
        encoding.data = data.view(matrix).view(blank.dtype)  # with its version, for backward
        self.requires_grad = requires_grad
        return self

    dequantize = QuantizedTensor.dequantize
    _data = _Fields._rowwise_data

    @property
    def _scale_inv(self) -> Tensor:
        self._show()
        return self._scale

    @_scale_inv.setter
    def _scale_inv(self, inverse: Tensor) -> None:
        self._scale.copy_(inverse.detach().view(1))
        self._shared.drop()

    @property
    def _transpose(self) -> Tensor | None:
        return self._columnwise_data

    @_transpose.setter
    def _transpose(self, data: None) -> None:
        if data is not None:
            raise NotImplementedError("_transpose is made from _data; it can only be set to None")
        self._transpose_invalid = True

    @property
    def _transpose_invalid(self) -> bool:
        return not self._encoding.columnwise

    @_transpose_invalid.setter
    def _transpose_invalid(self, invalid: bool) -> None:
        self.update_usage(columnwise_usage=not invalid)


class Float8BlockwiseQTensor(_Fields, blocks=[ROW_BLOCKS, SQUARE_BLOCKS]):
    """FP8 values with a float32 scale for each 1x128 or 128x128 block.

    The constructor shares the memory of its tensors, which have the shapes of the fields, with or
    without the scales' padding. It also takes ``requires_grad`` and ``device``.
    """

    def __new__(  # type: ignore[misc]
        cls,
        shape: Any,
        dtype: torch.dtype,
        *,
        rowwise_data: Tensor | None = None,
        rowwise_scale_inv: Tensor | None = None,
        columnwise_data: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
        fp8_dtype: DType,
        quantizer: Quantizer | None = None,
        is_2D_scaled: bool,
        **more: Any,
    ) -> QuantizedTensor:
        block = SQUARE_BLOCKS if is_2D_scaled else ROW_BLOCKS
        fmt = QuantFormat(fp8_name(fp8_dtype), block, power_of_two=True)
        forms = Form(rowwise_data, rowwise_scale_inv), Form(columnwise_data, columnwise_scale_inv)
        return cls._from_forms(shape, dtype, fmt, forms, quantizer, **more)

    dequantize = QuantizedTensor.dequantize

    @property
    def _is_2D_scaled(self) -> bool:
        return self._format.block[0] == BLOCK

    def _scales(self, scale: Any, rows: int, columns: int) -> Tensor:
        return scale if self._is_2D_scaled else scale[:, : round_up(rows, 4)]


class MXFP8Tensor(_Fields, blocks=MXFP8_BLOCKS):
    """FP8 values with an E8M0 scale for each 32. The column-wise form shows untransposed.

    The constructor is like :class:`Float8BlockwiseQTensor`'s. Square blocks need their quantizer.
    """

    def __new__(  # type: ignore[misc]
        cls,
        shape: Any,
        dtype: torch.dtype,
        *,
        rowwise_data: Tensor | None = None,
        rowwise_scale_inv: Tensor | None = None,
        columnwise_data: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
        fp8_dtype: DType,
        quantizer: Quantizer | None = None,
        **more: Any,
    ) -> QuantizedTensor:
        fmt = QuantFormat(fp8_name(fp8_dtype), MXFP8_BLOCKS[0])
        forms = Form(rowwise_data, rowwise_scale_inv), Form(columnwise_data, columnwise_scale_inv)
        return cls._from_forms(shape, dtype, fmt, forms, quantizer, **more)

    dequantize = QuantizedTensor.dequantize

    @property
    def _columnwise_data(self) -> Tensor | None:
        if FSDP_MARK in vars(self) and not self._encoding.columnwise:
            self._add_columnwise()  # Megatron-FSDP gathers this form alone for backward
        data = super()._columnwise_data
        return data if data is None else data.movedim(0, -1).view(self.shape).detach()

    @_columnwise_data.setter
    def _columnwise_data(self, data: Tensor) -> None:
        if self._fp8_t is None:
            raise ValueError(
                "_columnwise_data can replace only column-wise data with its own scales"
            )
        self._replace_bytes(data, "_columnwise_data", "data_t")

    def _add_columnwise(self) -> None:
        if self._format.transposable:
            raise NotImplementedError(
                "Lamina does not support Megatron-FSDP with weights stored in square MXFP8 blocks; "
                "turn enable_2d_quantization or fp8_param off"
            )
        encoding, first = self._encoding, getattr(self, "_high_precision_init_val", None)
        values = self._exact() if first is None else first.to(self.device)
        made = Encoding.of(
            values, self.dtype, quantizer_for(Usage(None, self._format, columnwise=True))
        )
        encoding.data_t, encoding.scale_t, encoding.columnwise = made.data_t, made.scale_t, True

    @property
    def _columnwise_scale_inv(self) -> Tensor | None:
        scale = super()._columnwise_scale_inv
        return scale if scale is None else scale.t()


class NVFP4Tensor(_Fields, blocks=NVFP4_BLOCKS):
    """E2M1 values, two to a byte, with an E4M3 scale for each 16 and an amax for all.

    The constructor is like :class:`Float8BlockwiseQTensor`'s, but copies its tensors. It needs the
    ``quantizer`` that made them, which says whether they are rotated and how they are scaled.
    """

    def __new__(  # type: ignore[misc]
        cls,
        shape: Any,
        dtype: torch.dtype,
        *,
        rowwise_data: Tensor | None = None,
        rowwise_scale_inv: Tensor | None = None,
        columnwise_data: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
        amax_rowwise: Tensor | None = None,
        amax_columnwise: Tensor | None = None,
        fp4_dtype: DType = DType.kFloat4E2M1,
        quantizer: Quantizer,
        **more: Any,
    ) -> QuantizedTensor:
        check_choice("fp4_dtype", fp4_dtype, (DType.kFloat4E2M1,))
        if not isinstance(quantizer, Quantizer):
            raise TypeError(f"quantizer is {quantizer!r}; it must be an NVFP4Quantizer")
        rowwise = Form(rowwise_data, rowwise_scale_inv, amax_rowwise)
        forms = rowwise, Form(columnwise_data, columnwise_scale_inv, amax_columnwise)
        return cls._from_forms(shape, dtype, QuantFormat(FP4), forms, quantizer, **more)

    dequantize = QuantizedTensor.dequantize
    _fp4_dtype = DType.kFloat4E2M1

    @property
    def _amax_rowwise(self) -> Tensor | None:
        self._show()
        rows = matrix_shape(self.shape)[0] if self._format.row_scaled else None
        return amax_field(self._scale, self._format, rows) if self._encoding.rowwise else None

    @property
    def _amax_columnwise(self) -> Tensor | None:
        flipped: Any = self._columnwise()
        return flipped and amax_field(flipped.scale, self._format)

    def _scales(self, scale: Any, rows: int, columns: int) -> Tensor:
        return scale[:, : round_up(ceil_div(columns, NVFP4_BLOCK), 4)]


# What a saved tensor consists of, so that torch.load reads it with weights_only=True.
torch.serialization.add_safe_globals(
    [*_Fields.__subclasses__(), *Quantizer.__subclasses__(), DType, Encoding, Master, QuantFormat]
)
