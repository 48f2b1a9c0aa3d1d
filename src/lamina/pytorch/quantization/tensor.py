"""``QuantizedTensor``: a tensor that is stored in FP8 or FP4, and looks like any other."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lamina.common.formats import BlockShape, QuantFormat, Usage
from lamina.pytorch.quantization.encoded import Encoded, decode, plain_values, prepare_write, write
from lamina.pytorch.quantization.encoding import TENSORS, Encoding, matrix_shape, padded
from lamina.pytorch.quantization.master import Master
from lamina.pytorch.quantization.registry import quantizer_for, transpose
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.operator import is_traced

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_INNER = dict(zip(("_fp8", "_scale", "_fp8_t", "_scale_t"), TENSORS, strict=True))


class QuantizedTensor(Encoded):
    """A tensor in FP8 or FP4, as a quantizer or :func:`~lamina.pytorch.quantized_model_init` makes.

    It reports a high-precision ``dtype``, and any operator takes it. A change in place, to it or to
    a view of it, is quantized into the same memory. ``detach``, ``clone``, a move to another device
    and a reshape that cuts no block keep the form; every other result, a change of dtype included,
    is an ordinary tensor.

    When a weight that requires a gradient is first updated, it takes on a master copy in ``dtype``,
    so that small updates add up; a frozen one does at its third update. From then on operators see
    that copy, and Lamina's layers and :meth:`dequantize` see its rounding. :meth:`quantize_` is for
    those who keep their own.
    """

    _classes: ClassVar[dict[BlockShape, type["QuantizedTensor"]]] = {}
    _encoding: Encoding
    _format: QuantFormat
    _shared: Master
    _reshaped = False
    """Whether its rows are not those of the encoding."""

    def __init_subclass__(cls, blocks: Sequence[BlockShape] = ()) -> None:
        cls._classes.update(dict.fromkeys(blocks, cls))

    def __new__(
        cls, fp8: Tensor, scale: Tensor, fmt: QuantFormat, shape: Any, dtype: torch.dtype
    ) -> "QuantizedTensor":
        return cls.around(Encoding(fmt, matrix_shape(shape), fp8, scale), shape, dtype)

    @classmethod
    def around(
        cls, encoding: Encoding, shape: Any, dtype: torch.dtype, master: Master | None = None
    ) -> "QuantizedTensor":
        """The tensor that ``encoding`` stands for, of the subclass for its format."""
        kind = cls._class_for(encoding.format)
        device = (encoding.scale_t if encoding.scale is None else encoding.scale).device
        self = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
        self._encoding, self._format, self._shared = encoding, encoding.format, master or Master()
        return self

    @classmethod
    def _class_for(cls, fmt: QuantFormat) -> type["QuantizedTensor"]:
        return QuantizedTensor._classes[fmt.block]

    @torch.compiler.disable
    def quantize_(self, tensor: Tensor) -> "QuantizedTensor":
        """Round ``tensor`` to ``dtype``, and quantize it into this memory. No master copy stays."""
        return self._overwrite(tensor, self._encoding.quantizer)

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Drop a form, or add one that follows exactly from the other."""
        has_master = self._master is not None  # which takes in what has been written so far
        self._encoding.show(rowwise_usage, columnwise_usage)
        if has_master:
            self._note_bytes()

    def _overwrite(self, tensor: Tensor, quantizer: Any) -> "QuantizedTensor":
        if tensor.shape != self.shape:
            raise ValueError(f"the tensor is {list(tensor.shape)}; it must be like {self}")
        write(self, plain_values(tensor).to(self.device), quantizer)
        self._shared.drop()
        return self

    def _adopt_bytes(self, data: Tensor, name: str, columnwise: bool = False) -> None:
        """Make the caller's buffer the data of one form, as it stands."""
        self._encoding.adopt(data, name, columnwise)
        self._shared.drop()
        self._shared.external = True

    def _exact(self) -> Tensor:
        """An ordinary copy of all that is known of the values."""
        return decode(self, self.dtype) if (master := self._master) is None else master.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name, types = type(self).__name__, f"{self.dtype} in {self._format.dtype}"
        return f"{name}({list(self.shape)}, {types}, device={self.device})"

    @property
    def data(self) -> Tensor:
        """An assignment adopts the storage of a tensor of this format, and copies any other."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"data is {list(values.shape)}, {values.dtype} on {values.device}; it must be like "
                f"{self}. To move or convert a weight, call .to() on its module"
            )
        if isinstance(values, type(self)) and values._format == self._format:
            self._encoding, self._shared = values._encoding, values._shared
            self._reshaped = values._reshaped
        else:
            self.detach().copy_(values.detach())

    @property
    def _weight(self) -> "QuantizedTensor":
        return self

    @property
    def _fp8(self) -> Tensor:
        data = self._encoding.data
        if self._reshaped:
            return self._encoding.bytes().view(matrix_shape(self.shape)).view(data.dtype)
        return data

    _scale = property(lambda self: self._encoding.scale)
    _fp8_t = property(lambda self: self._encoding.data_t)
    _scale_t = property(lambda self: self._encoding.scale_t)

    @property
    def _inner(self) -> Tensor:
        return self._scale_t if self._scale is None else self._scale

    @property
    def _operand(self) -> Operand:
        if not self._reshaped:
            return self._encoding.operand()
        return Operand(padded(self._fp8, matrix_shape(self.shape), self._format), self._scale)

    def _transposed(self) -> Operand:
        if self._fp8_t is None:
            return transpose(self._operand, self._format)
        return self._encoding.operand(columnwise=True)

    @property
    def _has_master(self) -> bool:
        return self._shared.values is not None

    @property
    def _master(self) -> Tensor | None:
        """The master copy, with what a caller has written. Finding that decodes the bytes."""
        values = self._shared.values
        if values is not None and self._shared.rounded is not None and not is_traced(values):
            self._shared.follow(decode(self, values.dtype))
        return values if values is None or values.shape == self.shape else values.view(self.shape)

    def _take_master(self) -> None:
        if not self._has_master:
            with torch.inference_mode(False):
                self._shared.values = decode(self, self.dtype)
            self._note_bytes()

    def _show(self) -> None:
        """A field is about to be handed out."""
        self._shared.shown = True
        if self._shared.rounded is None:
            self._note_bytes()

    def _note_bytes(self) -> None:
        """The bytes are the master copy's rounding, so any later change to them is a caller's."""
        shared = self._shared
        if shared.values is None or not shared.is_exposed:
            return
        with torch.inference_mode(False):
            stored = decode(self, self.dtype).view(shared.values.shape)
            # A CUDA graph may hold the address.
            shared.rounded = stored if shared.rounded is None else shared.rounded.copy_(stored)

    def _alias(self, shape: Sequence[int]) -> "QuantizedTensor":
        self._shared.observe(self)
        with torch.inference_mode(self.is_inference()):
            alias = self.around(self._encoding, shape, self.dtype, self._shared)
        alias._reshaped = matrix_shape(shape) != self._encoding.shape
        return alias

    def _map(self, move: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Any:
        """A tensor of its own, with ``move`` applied to each tensor inside this one."""
        master = Master(None if (values := self._master) is None else move(values).to(dtype))
        moved = self.around(self._encoding.map(move), self.shape, dtype, master)
        moved._reshaped = self._reshaped
        if moved._inner is self._inner and self._shared.is_exposed:
            moved._show()
        return moved

    def _keeps_form(self, shape: Sequence[int]) -> bool:
        """Whether a reshape can share the bytes and their scales."""
        is_flat = not self._format.blocked and self._encoding.bytes().is_contiguous()
        return is_flat or matrix_shape(shape) == self._encoding.shape

    def _keep_encoded(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if func in (aten.detach.default, aten.alias.default) or _selects_all(func, self, *args):
            return self._alias(self.shape)
        if func in _RESHAPES and not is_traced(self._inner):
            shape = torch.empty(self.shape, device="meta").view(args[0]).shape
            if self._keeps_form(shape):
                return self._alias(shape)
        if func is aten.clone.default:
            return self._map(Tensor.clone, self.dtype)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            device = kwargs.get("device") or self.device
            return self._map(lambda inner: inner.to(device, copy=True), self.dtype)
        if func is aten.copy_.default:
            _copy(self, args[0])
            return self
        if func in (aten.empty_like.default, aten.zeros_like.default):
            return func(self._inner.new_empty(self.shape, dtype=self.dtype), **kwargs)
        return None

    def __coerce_same_metadata_as_tangent__(self, meta: Any, kind: Any = None) -> Tensor | None:
        """Compiled code that expects an ordinary gradient gets the values."""
        return decode(self, self.dtype) if kind is Tensor else None

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in (*_INNER, "_master") if getattr(self, name) is not None]
        forms = self._encoding.rowwise, self._encoding.columnwise
        return names, (tuple(self._format), self.dtype, forms, len(names))

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        fields, dtype, forms, _ = meta
        held: Any = *map(inner.get, _INNER), *forms
        encoding = Encoding(QuantFormat(*fields), matrix_shape(shape), *held)
        return QuantizedTensor.around(encoding, shape, dtype, Master(inner.get("_master")))


def quantize(values: Tensor, fmt: QuantFormat) -> QuantizedTensor:
    """The row-wise form of ``values``, with scales taken from its own largest magnitudes."""
    encoding = Encoding.of(values, values.dtype, quantizer_for(Usage(None, fmt, True)))
    return QuantizedTensor.around(encoding, values.shape, values.dtype)


def _selects_all(func: Any, weight: QuantizedTensor, *args: Any) -> bool:
    """FSDP2 takes such a view of what it has gathered."""
    if func is not aten.as_strided.default:
        return False
    return (tuple(args[0]), tuple(args[1])) == (weight.shape, weight.stride()) and not any(args[2:])


def _copy(weight: QuantizedTensor, source: Any) -> None:
    prepare_write(weight, overwrites=True)
    alike = isinstance(source, type(weight)) and source._encoding.usage == weight._encoding.usage
    if alike and source.shape == weight.shape and not weight._has_master:
        weight._shared.note_write()
        return weight._encoding.store(source._encoding)
    values = plain_values(source).to(weight.device, weight.dtype).expand(weight.shape)
    if (master := weight._master) is not None:
        master.copy_(values)
    write(weight, values, weight._encoding.quantizer)
