"""The bytes and scales behind a quantized tensor, which its aliases and reshapes share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import ROW_BLOCKS, QuantFormat, Usage
from lamina.kernels.spec import ceil_div
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.float8 import decode_bytes
from lamina.pytorch.quantization.microscaled import rotate
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES
from lamina.pytorch.runtime.operator import is_traced

TENSORS = ("data", "scale", "data_t", "scale_t")


@dataclass
class Encoding:
    """A matrix of ``shape``, its transpose, or both; each as in an :class:`Operand`.

    Bytes and scales in a caller's buffers lack their padding, and MXFP8's transpose lies
    untransposed there. A format that is ``transposable`` holds no transpose, which could only go
    stale: that is made when it is needed.
    """

    format: QuantFormat
    shape: tuple[int, int]
    data: Any = None
    scale: Any = None
    data_t: Any = None
    scale_t: Any = None
    rowwise: bool = True
    columnwise: bool = False
    """With ``rowwise``, the forms that the tensor shows."""
    quantizer: Any = None
    """The public quantizer that writes it, once there is one."""

    @classmethod
    def of(cls, values: Tensor, dtype: torch.dtype, quantizer: Quantizer) -> "Encoding":
        """``values``, of any rank, rounded to ``dtype`` and then quantized."""
        fmt, usage, shape = quantizer.format, quantizer.usage, matrix_shape(values.shape)
        if fmt.transposable:
            quantizer = quantizer.using(rowwise=True, columnwise=False)
        run = cast.reference if is_traced(values) else cast
        self = cls(fmt, shape, rowwise=usage.rowwise, columnwise=usage.columnwise)
        if values.dim() < 2 and not fmt.blocked:  # one row would be padded to 16
            flat = values.reshape(-1)
            flat = F.pad(flat, (0, -len(flat) % 128)) if len(flat) % 128 else flat
            rowwise = run(flat.view(-1, 128), dtype, quantizer).operand()
            self.data, self.scale = rowwise.data.view(1, -1)[:, : shape[1]], rowwise.scale
            return self
        forms = run(values.reshape(shape), dtype, quantizer)
        if forms.rowwise is not None:
            self.data, self.scale = forms.rowwise.data, forms.rowwise.scale
        if forms.columnwise is not None:
            self.data_t, self.scale_t = forms.columnwise.data, forms.columnwise.scale
        return self

    @property
    def usage(self) -> Usage:
        """What fills all that is held."""
        return Usage(None, self.format, self.data is not None, self.data_t is not None)

    @property
    def lends_transpose(self) -> bool:
        """Whether ``data_t`` is a caller's buffer, which the caller gathers itself."""
        return self.data_t is not None and not self.data_t.is_contiguous()

    def bytes(self, columnwise: bool = False) -> Tensor:
        """A uint8 view of ``data`` without its padding; or of ``data_t``, as the matrix lies."""
        if columnwise:
            return unpadded(self.data_t, self.shape[::-1], self.format).t()
        return unpadded(self.data, self.shape, self.format)

    def operand(self, columnwise: bool = False) -> Operand:
        """The matrix, or the transpose that is held, for a GEMM."""
        data, scale = (self.data_t, self.scale_t) if columnwise else (self.data, self.scale)
        if data is None:
            raise RuntimeError("this tensor has no row-wise data; quantize it with rowwise=True")
        fmt, shape = self.format, self.shape[::-1] if columnwise else self.shape
        return Operand(padded(data, shape, fmt), padded_scales(scale, shape, fmt), fmt.block)

    def decode(self, dtype: torch.dtype) -> Tensor:
        """The matrix in new memory."""
        fmt, (rows, columns) = self.format, self.shape
        if not fmt.blocked:
            values = decode_bytes(self.data, self.scale, dtype)
        elif self.data is not None:
            values = dequantize(self.operand()).to(dtype)
        else:
            values = dequantize(self.operand(columnwise=True))
            values = (rotate(values, undo=True) if fmt.rotated else values).t().to(dtype)
        if values.shape == self.shape and values.is_contiguous():
            return values
        return values[:rows, :columns].clone(memory_format=torch.contiguous_format)

    def show(self, rowwise: bool | None, columnwise: bool | None) -> None:
        """Drop a form, or add one that follows exactly from the other. ``None`` changes nothing."""
        rowwise = self.rowwise if rowwise is None else bool(rowwise)
        columnwise = self.columnwise if columnwise is None else bool(columnwise)
        if not (rowwise or columnwise):
            raise ValueError("rowwise_usage and columnwise_usage are both off; one must stay")
        if not self.format.transposable:
            if rowwise > self.rowwise or columnwise > self.columnwise:
                raise RuntimeError(
                    "the tensor lacks that form, whose blocks are not those of the other; "
                    "quantize the high-precision tensor again"
                )
            if not rowwise:
                self.data = self.scale = None
            if not columnwise:
                self.data_t = self.scale_t = None
        self.rowwise, self.columnwise = rowwise, columnwise

    def adopt(self, data: Tensor, name: str, columnwise: bool = False) -> None:
        """Make the uint8 buffer that the user calls ``name`` one form's data, as it stands."""
        old = self.bytes(columnwise)
        fits = (data.dtype, data.numel(), data.device) == (old.dtype, old.numel(), old.device)
        if not (fits and data.is_contiguous()):
            raise ValueError(
                f"{name} is {list(data.shape)}, {data.dtype} on {data.device}; it must be "
                f"{old.numel()} contiguous uint8 on {old.device}"
            )
        own = data.data  # with its own version, which a write elsewhere in the buffer leaves alone
        own = own.view(old.shape).view(DTYPES[self.format.data_dtype])
        if columnwise:
            self.data_t = own.t()
        else:
            self.data = own

    def write(self, values: Tensor, dtype: torch.dtype, quantizer: Any) -> None:
        """Fill the forms that are held, and those that a public ``quantizer`` asks for."""
        if quantizer is None:
            return self.store(self.of(values, dtype, quantizer_for(self.usage)))
        rowwise = self.rowwise or quantizer.rowwise_usage
        columnwise = self.columnwise or quantizer.columnwise_usage
        writer = quantizer.writer(Usage(None, self.format, rowwise, columnwise), values.device)
        self.store(self.of(values, dtype, writer))
        self.rowwise, self.columnwise = rowwise, columnwise

    def store(self, source: "Encoding") -> None:
        """Take its values, into the memory that is there, whose address a CUDA graph may hold."""
        for name in TENSORS:
            target, new = getattr(self, name), getattr(source, name)
            if target is None:
                setattr(self, name, new)
            elif "scale" in name:
                write_scales(target, new)
            elif (target.shape, self.shape) == (new.shape, source.shape):
                target.copy_(new)
            else:
                own = self.bytes(name == "data_t")
                own.copy_(source.bytes(name == "data_t").reshape(own.shape))
        self.note_change()

    def note_change(self) -> None:
        """Raise the versions of what backward may have saved. Below autograd, a copy does not."""
        held = [getattr(self, name) for name in TENSORS]
        torch.autograd.graph.increment_version([tensor for tensor in held if tensor is not None])

    def map(self, move: Callable[[Tensor], Tensor]) -> "Encoding":
        """Another, with ``move`` applied to each tensor."""
        held = {name: getattr(self, name) for name in TENSORS}
        moved: Any = {name: move(t) for name, t in held.items() if t is not None}
        return replace(self, **moved)

    def __getstate__(self) -> dict[str, Any]:
        """The ``pickle`` module cannot read FP8 tensors back, so they travel as bytes."""
        return vars(self._viewed(torch.uint8))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._check_saved()
        vars(self).update(vars(self._viewed(DTYPES[self.format.data_dtype])))

    def _check_saved(self) -> None:
        fmt, (rows, columns) = self.format, self.shape
        forms = (
            (self.data, self.scale, (rows, columns)),
            (self.data_t, self.scale_t, (columns, rows)),
        )
        for data, scale, shape in forms:  # kernels trust these, and a file may hold anything
            least = shape[0], ceil_div(shape[1], fmt.packing)
            lent = [scale_blocks(shape, fmt)] if fmt.blocked and fmt.packing == 1 else []
            if data is not None and (
                (data.dtype, unpadded(data, shape, fmt).shape) != (torch.uint8, least)
                or scale.dtype is not DTYPES[fmt.scale_dtype]
                or scale.shape not in (fmt.scale_shape(*shape), *lent)
            ):
                raise ValueError(f"the saved bytes or scales do not fit a quantized {list(shape)}")

    def _viewed(self, dtype: torch.dtype) -> "Encoding":
        data, data_t = (t if t is None else t.view(dtype) for t in (self.data, self.data_t))
        return replace(self, data=data, data_t=data_t)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Blocks run along the last axis, and all the others count as rows."""
    return (math.prod(shape[:-1]), shape[-1]) if shape else (1, 1)


def unpadded(data: Tensor, shape: tuple[int, int], fmt: QuantFormat) -> Tensor:
    """A uint8 view of the data of a matrix of ``shape``."""
    return data.view(torch.uint8)[: shape[0], : ceil_div(shape[1], fmt.packing)]


def padded(data: Tensor, shape: tuple[int, int], fmt: QuantFormat) -> Tensor:
    """The data of a matrix of ``shape``, or of a stack of such, as a GEMM takes them: perhaps a
    copy."""
    rows, columns = fmt.data_shape(*shape)
    if data.shape[-2:] == (rows, columns):
        return data if data.stride(-1) == 1 else data.contiguous()
    edges = 0, columns - data.shape[-1], 0, rows - data.shape[-2]
    return F.pad(data.view(torch.uint8), edges).view(data.dtype)


def padded_scales(scale: Any, shape: tuple[int, int], fmt: QuantFormat) -> Any:
    """The same for one matrix's scales, if there are any."""
    if scale is None or not fmt.blocked:
        return scale
    rows, columns = fmt.scale_shape(*shape)
    if scale.shape != (rows, columns):
        scale = F.pad(scale, (0, columns - scale.shape[1], 0, rows - scale.shape[0]))
    return scale.contiguous()


def scale_blocks(shape: tuple[int, int], fmt: QuantFormat) -> tuple[int, int]:
    """The shape of a matrix's block scales without their padding."""
    down = shape[0] if fmt.microscaled else ceil_div(shape[0], fmt.block[0])
    across = ceil_div(shape[1], fmt.block[1])
    return (across, down) if fmt.block == ROW_BLOCKS else (down, across)


def write_scales(target: Tensor, source: Any) -> None:
    """Copy scales, of which either side may lack its padding."""
    if target.shape != source.shape and target.dim() == source.dim() == 2:
        corner = tuple(map(slice, map(min, target.shape, source.shape)))
        target, source = target[corner], source[corner]
    target.copy_(source)
