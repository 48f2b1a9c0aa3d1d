"""What a producer is asked for, and what it hands back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lamina.common.formats import Sink
from lamina.pytorch.primitives.operand import Operand


class Target(NamedTuple):
    """A sink, with the delayed-scaling state that goes with it."""

    sink: Sink
    scales: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    """If given, ``amax[slot]`` is raised to the matrix's largest magnitude, or to NaN."""
    slot: int = 0
    share: Callable[[torch.Tensor], None] | None = None
    """Under current scaling, raises the measured amax in place to that of all shards."""


class Produced(NamedTuple):
    """A matrix in the forms that its :class:`~lamina.common.formats.Sink` asked for."""

    plain: torch.Tensor | None = None
    rowwise: Operand | None = None
    columnwise: Operand | None = None
    sums: torch.Tensor | None = None

    @classmethod
    def of(cls, outputs: Sequence[Any], scaling: str) -> "Produced":
        """Group the six outputs of a producer kernel."""
        plain, data, scale, data_t, scale_t, sums = outputs
        rowwise = None if data is None else Operand(data, scale, scaling)
        return cls(
            plain, rowwise, None if data_t is None else Operand(data_t, scale_t, scaling), sums
        )

    def operand(self) -> Operand:
        """The matrix, for a GEMM that reduces along its rows."""
        return self.rowwise or Operand(self.plain)  # type: ignore[arg-type]

    def transposed(self) -> Operand:
        """Its transpose."""
        return self.columnwise or Operand(self.plain.t())  # type: ignore[union-attr]
