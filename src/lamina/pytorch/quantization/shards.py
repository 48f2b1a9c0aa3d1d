"""A GEMM's operand whose rows are spread over ranks. Each quantizer has a subclass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lamina.pytorch.comm.collectives import Group, Pending
from lamina.pytorch.comm.links import Link
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage

Reader = Callable[[Tensor, int], Operand]
"""Gives the operand of some of a matrix's rows, from their data and the number of the first."""


class Shards:
    """Each rank of ``group`` has ``rows`` rows, which travel in high precision."""

    in_chunks = True
    """Whether a GEMM can start on some of the rows before the others have arrived."""
    transposes = True
    """Whether :meth:`transposed` can make the transpose from what the ranks :meth:`sent`."""

    def __init__(self, group: Group, rows: int) -> None:
        self.group, self.rows = group, rows

    def sent(self, own: QuantizedStorage) -> Tensor:
        """The rows that travel for a GEMM that reduces along them, without padding."""
        return own.plain

    def reader(self, own: QuantizedStorage) -> Reader:
        """For the rows that all ranks :meth:`sent`."""
        return lambda rows, first: Operand(rows)

    def transposed(self, whole: Tensor, scale: Any) -> Operand:
        """The transpose of what all ranks :meth:`sent`."""
        return Operand(whole.t())

    def for_transpose(self, own: QuantizedStorage) -> tuple[Tensor, Any]:
        """The data and scale of this rank's that :meth:`gather_transposed` takes."""
        return own.plain, None

    def gather_transposed(self, link: Link, data: Tensor, scale: Any) -> Pending:
        """Start to gather the transpose of the whole matrix, as an Operand."""
        arriving = link.gather(data[: self.rows])
        return Pending(arriving, then=lambda rows: self.transposed(rows.wait(), scale))
