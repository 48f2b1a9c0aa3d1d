"""What a producer is asked for, and what it hands back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from lamina.common.formats import PER_TENSOR, BlockShape, Usage
from lamina.common.prologue import Activation


class Quantizer(NamedTuple):
    """The forms in which to write a matrix."""

    usage: Usage
    measure: bool = False
    """Also find its largest magnitude, or NaN if it holds one."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """A matrix ``[rows, reduction]``. Quantized, it is padded with zeros and has inverse scales."""

    data: Any
    scale: Any = None
    block: BlockShape = field(default=PER_TENSOR, metadata={"static": True})


class Slopes(NamedTuple):
    """An activation's derivative by each element of its input, in FP8."""

    data: Any
    scale: Any
    """``[column block, row]``: a power of two that multiplies ``SLOPE_BLOCK`` values of a row."""


class Epilogue(NamedTuple):
    """An FP8 GEMM of so many rows, and the activation or its backward in which it ends."""

    activation: Activation
    rows: int
    dtype: str
    """What the product is rounded to."""
    fast: bool
    usage: Usage
    """The forms of the result. A pass that only measures runs the kernel that writes those."""
    slopes: bool


class QuantizedStorage(NamedTuple):
    """A matrix in the forms that its quantizer asked for."""

    plain: Any = None
    rowwise: Operand | None = None
    columnwise: Operand | None = None
    sums: Any = None
    amax: Any = None
    slopes: Slopes | None = None
    """Those of the activation that wrote it."""

    def operand(self) -> Operand:
        """The matrix, for a GEMM that reduces along its rows."""
        return self.rowwise or Operand(self.plain)

    def transposed(self) -> Operand:
        """Its transpose."""
        return self.columnwise or Operand(self.plain.T)
