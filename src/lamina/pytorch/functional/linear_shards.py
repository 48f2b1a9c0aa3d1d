"""A GEMM's operand whose rows are spread over ranks, and the form in which they travel.

==================================  ==============================================================
no FP8                              the matrix itself
one scale a tensor                  FP8 bytes under a shared scale; the transpose is made from them
1x128 blocks that no shard cuts     FP8 bytes and their scales, for the matrix and its transpose
other blocks                        high precision, which is cast after it has been gathered
==================================  ==============================================================
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import BLOCK, Encoding, Sink
from lamina.pytorch.comm.collectives import Pending, Team
from lamina.pytorch.comm.links import Link
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.primitives.transpose import transpose_fp8
from lamina.pytorch.runtime.device import DTYPE_NAMES

Reader = Callable[[Tensor, int], Operand]
"""Gives the operand of some of a matrix's rows, from their data and the number of the first."""


class Shards:
    """Each rank of ``team`` has ``rows`` rows, of ``dtype``, that become FP8 under ``encoding``."""

    def __init__(self, team: Team, rows: int, dtype: torch.dtype, encoding: Any) -> None:
        self.team, self.rows, self.dtype = team, rows, dtype
        self.encoding: Encoding = encoding
        self.blocked = encoding is not None and encoding.blocked
        self.cast_late = self.blocked and not (
            encoding.scaling == "rows" and rows > 0 and rows % BLOCK == 0
        )

    def target(self, whole: Target) -> Target:
        """How a rank writes its rows, given how one device would write them all."""
        sink = whole.sink
        if self.cast_late:
            return whole._replace(
                sink=sink._replace(plain=DTYPE_NAMES[self.dtype], columnwise=False)
            )
        if self.encoding is None or self.blocked:
            return whole
        return whole._replace(sink=sink._replace(rowwise=True, columnwise=False), share=self._share)

    def for_transpose(self, own: Produced) -> tuple[Tensor, Any]:
        """The data and scale of this rank's that :meth:`gather_transposed` takes."""
        if self.encoding is None or self.cast_late:
            return own.plain, None  # type: ignore[return-value]
        return (own.columnwise if self.blocked else own.rowwise)[:2]  # type: ignore[index]

    def sent(self, own: Produced) -> Tensor:
        """The rows that travel for a GEMM that reduces along them, without padding."""
        return own.plain if self.cast_late else own.operand().data[: self.rows]  # type: ignore[return-value]

    def reader(self, own: Produced) -> Reader:
        """For the rows that all ranks :meth:`sent`."""
        if self.cast_late:
            return lambda rows, first: self._cast(rows, rowwise=True).operand()
        _, scale, scaling = own.operand()
        if self.blocked and scale is not None:
            scale = self._side_by_side(self.team.gather(scale).wait())
        return reader_of(scale, scaling)

    def gather_transposed(self, link: Link, data: Tensor, scale: Any) -> Pending:
        """Start to gather the transpose of the whole matrix, as an Operand."""
        if not self.blocked or self.cast_late:
            arriving = link.gather(data[: self.rows])
            return Pending(arriving, then=lambda rows: self.transposed(rows.wait(), scale))
        scales = self.team.gather(scale)
        return Pending(
            link.gather(data),
            then=lambda rows: Operand(self._side_by_side(rows.wait()), scales.wait(), "rows"),
        )

    def transposed(self, whole: Tensor, scale: Any) -> Operand:
        """The transpose of what all ranks :meth:`sent`, unless that was blocks of FP8."""
        if self.cast_late:
            return self._cast(whole, rowwise=False).transposed()
        if self.encoding is None:
            return Operand(whole.t())
        return Operand(transpose_fp8(whole), scale, self.encoding.scaling)

    def _share(self, amax: Tensor) -> None:
        # As integers, NaN is the largest amax and survives the reduction.
        self.team.reduce(amax.view(torch.int32), "MAX").wait()

    def _cast(self, whole: Tensor, rowwise: bool) -> Produced:
        target = Target(Sink(None, self.encoding, rowwise, not rowwise))
        return engine_for(whole).cast(whole, self.dtype, target)

    def _side_by_side(self, stacked: Tensor) -> Tensor:
        """Join the ranks' matrices along their columns; as 4-byte words, which copy faster."""
        size, words = self.team.size, stacked.view(torch.int32)
        joined = words.unflatten(0, (size, words.shape[0] // size)).transpose(0, 1)
        return joined.flatten(1).contiguous().view(stacked.dtype)


def reader_of(scale: Any, scaling: str) -> Reader:
    """For an operand with this scale. Where it has blocks, the rows must be whole ones."""

    def of_blocks(rows: Tensor, first: int) -> Operand:
        stop = first + rows.shape[0]
        part = scale[:, first:stop] if scaling == "rows" else scale[first // BLOCK : stop // BLOCK]
        return Operand(rows, part.contiguous(), scaling)

    if scaling in ("rows", "tiles"):
        return of_blocks
    return lambda rows, first: Operand(rows, scale, scaling)
