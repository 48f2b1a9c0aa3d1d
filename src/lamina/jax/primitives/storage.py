"""What a producer is asked for, and what it hands back."""

from typing import Any, NamedTuple

from lamina.common.formats import Usage


class Quantizer(NamedTuple):
    """The forms in which to write a matrix."""

    usage: Usage
    measure: bool = False
    """Also find its largest magnitude, or NaN if it holds one."""


class Operand(NamedTuple):
    """A matrix ``[rows, reduction]``. In FP8 it is padded with zeros, and has an inverse scale."""

    data: Any
    scale: Any = None


class QuantizedStorage(NamedTuple):
    """A matrix in the forms that its quantizer asked for."""

    plain: Any = None
    rowwise: Operand | None = None
    columnwise: Operand | None = None
    sums: Any = None
    amax: Any = None

    def operand(self) -> Operand:
        """The matrix, for a GEMM that reduces along its rows."""
        return self.rowwise or Operand(self.plain)

    def transposed(self) -> Operand:
        """Its transpose."""
        return self.columnwise or Operand(self.plain.T)
