"""``GroupedTensor``: all experts' weights as one quantized tensor, each with scales of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import QuantFormat
from lamina.kernels.spec import ceil_div, round_up
from lamina.pytorch.quantization.encoding import Encoding, matrix_shape, padded
from lamina.pytorch.quantization.master import Master
from lamina.pytorch.quantization.public import Quantizer, public_quantizer
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import DTYPES


@dataclass
class _Stack(Encoding):
    """The row-wise forms of equal matrices, which share out the rows of ``shape``.

    ``data`` has no padding. ``scale`` has a row for each matrix, padded so that each is aligned.
    """

    members: list[QuantizedTensor] | None = None
    """Those that a trainer keeps. They are views, so they go when the memory changes."""

    def parts(self) -> list[Encoding]:
        """Each matrix, on this memory."""
        pairs = zip(*_stacks(self.data, self.scale, self.format, self._each), strict=True)
        return [Encoding(self.format, self._each, data, scale) for data, scale in pairs]

    @property
    def _each(self) -> tuple[int, int]:
        return self.shape[0] // len(self.scale), self.shape[1]

    def operand(self, columnwise: bool = False) -> Operand:
        raise NotImplementedError("a GroupedTensor is not one matrix; pass its dequantize()")

    def decode(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([part.decode(dtype) for part in self.parts()])

    def show(self, rowwise: bool | None, columnwise: bool | None) -> None:
        if rowwise not in (None, True) or columnwise:
            raise NotImplementedError("a GroupedTensor holds only the row-wise form")

    def adopt(self, data: Tensor, name: str, columnwise: bool = False) -> None:
        super().adopt(data, name, columnwise)
        self.members = None

    def write(self, values: Tensor, dtype: torch.dtype, quantizer: Any) -> None:
        for part, own in zip(self.parts(), values.reshape(len(self.scale), -1), strict=True):
            part.write(own.view(part.shape), dtype, None)

    def map(self, move: Callable[[Tensor], Tensor]) -> Encoding:
        return replace(self, data=move(self.data), scale=move(self.scale), members=None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": None}

    def _check_saved(self) -> None:
        count = len(self.scale)
        blank = _blank(self.format, (count, *self._each), "meta")
        found = self.shape, self.data.dtype, self.data.shape, self.scale.dtype, self.scale.shape
        wanted = blank.shape, torch.uint8, blank.data.shape, blank.scale.dtype, blank.scale.shape
        if found != wanted or self.data_t is not None:
            raise ValueError(f"the saved bytes or scales do not fit {count} quantized matrices")


def _stacks(data: Tensor, scale: Tensor, fmt: QuantFormat, each: Any) -> tuple[Tensor, Tensor]:
    """Views of a stack's data and scales, with an axis for its matrices of the shape ``each``."""
    scales = scale[:, : fmt.scale_count(*each)].unflatten(1, fmt.scale_shape(*each))
    return data.unflatten(0, (-1, each[0])), scales


def _blank(fmt: QuantFormat, shape: Sequence[int], device: Any) -> _Stack:
    count, rows, columns = shape
    size = count * rows, ceil_div(columns, fmt.packing)
    data = torch.empty(size, dtype=DTYPES[fmt.data_dtype], device=device)
    width = round_up(fmt.scale_count(rows, columns), 16)
    scale = data.new_zeros(count, width, dtype=DTYPES[fmt.scale_dtype])
    return _Stack(fmt, (count * rows, columns), data, scale)


class _Share(Master):
    """A member's part of the whole's master copy. It never starts one, and drops all of it."""

    _whole: Any = None

    def __init__(self, whole: Master, index: int) -> None:
        super().__init__()
        self._whole, self._index, self.shown = whole, index, True

    @property
    def values(self) -> Tensor | None:
        return None if self._whole.values is None else self._whole.values[self._index]

    @values.setter
    def values(self, values: Tensor | None) -> None:
        if self._whole is not None:
            self._whole.drop()

    @property
    def rounded(self) -> Tensor | None:
        return None if self._whole.rounded is None else self._whole.rounded[self._index]

    @rounded.setter
    def rounded(self, rounded: Tensor | None) -> None:
        """It is written in place, and dropped with the values."""

    def is_needed(self, overwrites: bool) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Master, (self.values,)


class GroupedTensor(QuantizedTensor):
    """``[experts, rows, columns]``, in which each expert's matrix is quantized on its own.

    It is the ``weight`` of a ``GroupedLinear`` that is built with ``single_grouped_weight`` under
    :func:`~lamina.pytorch.quantized_model_init`, and behaves as any :class:`QuantizedTensor`.
    """

    _encoding: _Stack
    columnwise_data = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "GroupedTensor":
        raise NotImplementedError(
            "Lamina does not support GroupedTensor's constructor; build a GroupedLinear with "
            "single_grouped_weight=True under quantized_model_init"
        )

    @staticmethod
    def of(values: Tensor, fmt: QuantFormat) -> QuantizedTensor:
        """The stack ``values``, each matrix with scales from its own largest magnitudes."""
        stack = _blank(fmt, values.shape, values.device)
        stack.write(values, values.dtype, None)
        return GroupedTensor.around(stack, values.shape, values.dtype)

    @classmethod
    def _class_for(cls, fmt: QuantFormat) -> type[QuantizedTensor]:
        return cls

    dequantize = QuantizedTensor.dequantize

    @property
    def quantizer(self) -> Quantizer:
        """One that writes the members."""
        return public_quantizer(self._format)

    @property
    def rowwise_data(self) -> Tensor:
        """All members' bytes, flat. An assignment makes the caller's buffer the storage."""
        self._show()
        return self._encoding.bytes().view(-1)

    @rowwise_data.setter
    def rowwise_data(self, data: Tensor) -> None:
        self._adopt_bytes(data, "rowwise_data")

    @property
    def quantized_tensors(self) -> list[QuantizedTensor]:
        """The members, which stay the same objects until the storage is replaced."""
        if self._encoding.members is None:
            self._encoding.members = self.split_into_quantized_tensors()
        return self._encoding.members

    @quantized_tensors.setter
    def quantized_tensors(self, members: list[QuantizedTensor] | None) -> None:
        self._encoding.members = members

    def split_into_quantized_tensors(self) -> list[QuantizedTensor]:
        """Each expert's matrix on this memory, outside autograd."""
        self._show()
        return [
            QuantizedTensor.around(part, part.shape, self.dtype, _Share(self._shared, index))
            for index, part in enumerate(self._encoding.parts())
        ]

    def all_same_shape(self) -> bool:
        """Whether the members have one shape, as they always do."""
        return True

    def _operands(self) -> tuple[Tensor, Tensor]:
        """Contiguous stacks of the members' data and scales, padded for the experts' GEMMs."""
        fmt, each = self._format, (self.shape[1], self.shape[2])
        data, scale = _stacks(self._fp8, self._scale, fmt, each)
        return padded(data, each, fmt), scale.contiguous()

    def _keeps_form(self, shape: Sequence[int]) -> bool:
        return shape == self.shape

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, shape: Any, strides: Any) -> QuantizedTensor:
        stack = _Stack(QuantFormat(*meta[0]), matrix_shape(shape), inner["_fp8"], inner["_scale"])
        return GroupedTensor.around(stack, shape, meta[1], Master(inner.get("_master")))


torch.serialization.add_safe_globals([GroupedTensor, _Stack])
