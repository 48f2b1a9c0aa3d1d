"""The quantizer for each tensor of a linear layer: all that the layers know of a recipe."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.formats import QuantFormat, Usage
from lamina.common.precision import Precision
from lamina.pytorch.quantization.delayed.state import (
    BACKWARD_SLOTS,
    FORWARD_SLOTS,
    SLOTS,
)
from lamina.pytorch.quantization.encoding import padded
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.registry import dequantize, quantizer_for, transpose
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities


class GemmQuantizers(NamedTuple):
    """A precision, the compute type and, under delayed scaling, one pass's view of the state."""

    precision: Precision
    dtype: torch.dtype
    scales: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    first: int = 0
    """The place of stage 0 among the GEMMs that share the state."""

    @classmethod
    def of(cls, recipe_key: str, dtype: torch.dtype, *state: Any) -> "GemmQuantizers":
        """Those of an ``autocast`` region. ``state`` is the remaining fields."""
        return cls(SETTINGS[recipe_key].precision, dtype, *state)

    def input(self, stage: int, for_backward: bool, plain: bool = False) -> Quantizer:
        """A GEMM's input; with ``plain``, also in high precision."""
        quantizer = self._forward(self.precision.input, FORWARD_SLOTS * stage, for_backward, plain)
        if "input" in self.precision.undelayed:
            quantizer.scales = None
        return quantizer

    def weight(self, stage: int, for_backward: bool) -> Quantizer:
        """A GEMM's weight. Its values are at hand, so a delayed scale could only lag behind."""
        quantizer = self._forward(self.precision.weight, FORWARD_SLOTS * stage + 1, for_backward)
        quantizer.scales = None
        return quantizer

    def recast_weight(self, stage: int) -> Quantizer:
        """A weight in backward, for :meth:`keep`."""
        quantizer = self._replace(amax=None).weight(stage, for_backward=True)
        return quantizer if self.precision.gradient is None else quantizer.using(rowwise=False)

    def gradient(self, stage: int, dgrad: bool, wgrad: bool, bias_grad: bool) -> Quantizer:
        """A GEMM's output gradient, for the gradients that are wanted."""
        name, fmt = DTYPE_NAMES[self.dtype], self.precision.gradient
        sums = name if bias_grad else None
        if fmt is None or not (dgrad or wgrad):
            return quantizer_for(Usage(name, sums=sums))
        usage = Usage(None, fmt, dgrad, wgrad, sums, through=None if fmt.emitted else name)
        return self._backward(usage, stage, 0)

    def output(self, stage: int) -> Quantizer:
        """A GEMM's output, for ``fp8_output``."""
        return self._forward(self.precision.input, FORWARD_SLOTS * stage + 2, False)

    def input_gradient(self, stage: int) -> Quantizer:
        """A GEMM's input gradient, for ``fp8_grad``; plain if backward is not quantized."""
        if (fmt := self.precision.gradient) is None:
            return quantizer_for(Usage(DTYPE_NAMES[self.dtype]))
        return self._backward(Usage(None, fmt, True), stage, 1)

    def keep(self, matrix: QuantizedStorage) -> tuple[Any, Any]:
        """The data and scale of a forward matrix that backward will need."""
        if self.precision.gradient is not None:
            kept = matrix.transposed()
        elif self.precision.backward_override == "dequantized":
            kept = matrix.operand()
        else:
            kept = Operand(matrix.plain)
        return kept.data, kept.scale

    def transposed(self, data: Any, scale: Any, fmt: Any, shape: tuple[int, int]) -> Operand:
        """The transpose of the matrix of ``shape`` that :meth:`keep` kept.

        Data with a third, leading axis are those of the matrix itself, as are their scales. That is
        how a stored weight is kept without a copy.
        """
        if scale is None:
            return Operand(data.t())
        operand = Operand(data, scale, fmt.block)
        if self.precision.gradient is not None:
            if data.dim() == 3:
                return transpose(operand._replace(data=data[0]), fmt)
            if data.stride(1) != 1:  # MXFP8 in a trainer's buffer
                return operand._replace(data=padded(data, data.shape, fmt))
            return operand
        return Operand(dequantize(operand)[: shape[0], : shape[1]].to(self.dtype).t())

    def _backward(self, usage: Usage, stage: int, slot: int) -> Quantizer:
        if self.scales is None or "gradient" in self.precision.undelayed:
            return quantizer_for(usage)
        slot += FORWARD_SLOTS * (self.scales.shape[0] // SLOTS)
        slot += BACKWARD_SLOTS * (self.first + stage)
        return quantizer_for(usage, self.scales, self.amax, slot)

    def _forward(
        self, fmt: QuantFormat | None, slot: int, for_backward: bool, plain: bool = False
    ) -> Quantizer:
        precision = self.precision
        plain |= fmt is None or (for_backward and precision.backward_override == "high_precision")
        columnwise = for_backward and precision.gradient is not None
        name = DTYPE_NAMES[self.dtype]
        through = None if fmt is None or fmt.emitted else name
        usage = Usage(name if plain else None, fmt, fmt is not None, columnwise, through=through)
        slot = 0 if self.scales is None else FORWARD_SLOTS * self.first + slot
        return quantizer_for(usage, self.scales, self.amax, slot)


def warn_if_emulated(tensor: torch.Tensor) -> None:
    """Say once that FP8 on this tensor's device brings no speed."""
    if not isinstance(tensor, FakeTensor) and (reason := capabilities(tensor.device).no_fp8):
        _warn(tensor.device.type, reason)


@cache
def _warn(device: str, reason: str) -> None:
    message = f"FP8 is emulated on {device}, with the same rounding and no gain in speed: {reason}"
    warnings.warn(message, stacklevel=2)
