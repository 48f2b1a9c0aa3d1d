"""Where one stage of the linear path runs: whole on a device, or split among ranks.

==========  =========================================  =====================================
            forward                                    input gradient
==========  =========================================  =====================================
column      GEMM                                       GEMM, all-reduce
  sequence  all-gather, GEMM                           GEMM, reduce-scatter
row         GEMM, all-reduce                           GEMM
  sequence  GEMM, reduce-scatter                       all-gather, GEMM
==========  =========================================  =====================================

A split placement serves one pass of one call, since it holds the transfers that are under way.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from lamina.common.dropout import Rate
from lamina.common.formats import BLOCK, Sink
from lamina.planning.overlap_schedule import gather_schedule, scatter_schedule
from lamina.pytorch.comm.collectives import Pending, Team, travels
from lamina.pytorch.comm.links import CollectiveLink, Link
from lamina.pytorch.comm.overlap import gather_gemm, gemm_scatter
from lamina.pytorch.comm.userbuffers import current_overlap
from lamina.pytorch.functional.linear_plan import Kept
from lamina.pytorch.functional.linear_shards import Shards, reader_of
from lamina.pytorch.primitives.chunked_matmul import chunked_matmul
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.matmul import matmul
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.quant.quantizers import Quantizers
from lamina.pytorch.runtime.device import DTYPE_NAMES

Shape = tuple[int, int]


class Split(NamedTuple):
    """How one stage is split. A Chain carries a JSON list of these."""

    team: Team
    mode: str
    sequence: bool
    ub_name: str
    flags: list[str]
    """The ``ub_*`` flags that act on it."""


class Whole:
    """One device. A ``shape`` counts the rows that this rank has of the GEMM's first operand."""

    def input(self, target: Target, rows: int) -> Target:
        """How the prologue writes the GEMM's input."""
        return target

    def keep(self, quantizers: Quantizers, x: Produced) -> tuple[Any, Any]:
        """What the weight's gradient will need of that input."""
        return quantizers.keep(x)

    def fprop(
        self, q: Quantizers, x: Produced, weight: Operand, shape: Shape, bias: Any, addend: Any
    ) -> Tensor:
        """``x @ weight.T + bias + addend``."""
        fast = q.precision.fast[0]
        return matmul(
            x.operand(), weight, shape, q.dtype, bias=bias, addend=addend, fast_accumulation=fast
        )

    def gradient(self, target: Target, rows: int, kept: Kept, width: int) -> Target:
        """Begin backward, and say how the output's gradient is written. The input is so wide."""
        return target

    def dgrad(
        self, q: Quantizers, grad: Produced, weight: Operand, shape: Shape, addend: Any
    ) -> Any:
        """``grad @ weight.T + addend``, for :meth:`finish`."""
        fast = q.precision.fast[1]
        return matmul(grad.operand(), weight, shape, q.dtype, addend=addend, fast_accumulation=fast)

    def wgrad_operands(
        self, q: Quantizers, grad: Produced, kept: Kept, shape: Shape
    ) -> tuple[Operand, Operand]:
        """The transposes of the output's gradient and of the input, over all tokens."""
        return grad.transposed(), q.transposed(
            kept.input, kept.input_scale, q.precision.input, shape
        )

    def finish(self, dgrad: Any) -> Tensor:
        """The input's gradient, once the weight's has been launched."""
        return dgrad


class _Sharded(Whole):
    def __init__(self, split: Split, quantizers: Quantizers) -> None:
        self.split, self.team, self.q = split, split.team, quantizers

    def _link(self, flag: str, like: Tensor, shard_bytes: int) -> Link:
        if flag in self.split.flags and travels(like):
            return current_overlap(self.team.size).link(self.team, like, shard_bytes)
        return CollectiveLink(self.team)

    def _chunks(self, flag: str, gemm: int, like: Tensor) -> int:
        """The number of chunks for the forward GEMM (0) or the input gradient's (1); or 0."""
        if flag not in self.split.flags or not travels(like):
            return 0
        splits = current_overlap(self.team.size).splits[self.q.precision.input is not None]
        return splits[f"{self.split.ub_name}_{('fprop', 'dgrad')[gemm]}"]

    def _gather_gemm(
        self, gemm: int, shards: Shards, own: Produced, weight: Operand, width: int, bias: Any
    ) -> tuple[Tensor, Any]:
        """The product of all ranks' rows; for the input gradient, also what they sent."""
        team, sent, read = self.team, shards.sent(own), shards.reader(own)
        dtype, fast = self.q.dtype, self.q.precision.fast[gemm]
        shape = (team.size * shards.rows, width)
        if shards.cast_late or not (chunks := self._chunks("ub_overlap_ag", gemm, sent)):
            whole = team.gather(sent).wait()
            out = matmul(read(whole, 0), weight, shape, dtype, bias=bias, fast_accumulation=fast)
            return out, whole
        sent, out = sent.contiguous(), sent.new_empty(shape, dtype=dtype)
        schedule = gather_schedule(team.rank, team.size, shards.rows, chunks, BLOCK)
        multiply = chunked_matmul(read(sent, 0), weight, schedule.heights, width, dtype, bias, fast)
        return out, gather_gemm(
            self._link("ub_overlap_ag", sent, sent.nbytes),
            schedule,
            sent,
            out,
            lambda rows, first, part: multiply(read(rows, first), part),
            keep=gemm == 1,
        )

    def _gemm_scatter(self, gemm: int, a: Operand, weight: Operand, shape: Shape) -> Pending:
        """This rank's rows of the sum of all ranks' products."""
        team, dtype, fast = self.team, self.q.dtype, self.q.precision.fast[gemm]
        flag, rows = ("ub_overlap_rs", "ub_overlap_rs_dgrad")[gemm], shape[0] // team.size
        chunks, shard_bytes = self._chunks(flag, gemm, a.data), rows * shape[1] * dtype.itemsize
        if not chunks or (a.scaling in ("rows", "tiles") and rows % BLOCK):
            link = self._link("ub_bulk_wgrad", a.data, shard_bytes)
            return link.scatter(matmul(a, weight, shape, dtype, fast_accumulation=fast))
        schedule = scatter_schedule(team.rank, team.size, rows, chunks, BLOCK)
        multiply = chunked_matmul(a, weight, schedule.heights, shape[1], dtype, None, fast)
        read = reader_of(a.scale, a.scaling)
        total = gemm_scatter(
            self._link(flag, a.data, shard_bytes),
            schedule,
            a.data[: shape[0]],
            a.data.new_empty(shape, dtype=dtype),
            lambda rows, first, part: multiply(read(rows, first), part),
        )
        return Pending(total)


class _Column(_Sharded):
    def dgrad(
        self, q: Quantizers, grad: Produced, weight: Operand, shape: Shape, addend: Any
    ) -> Any:
        return self.team.reduce(super().dgrad(q, grad, weight, shape, None)), addend

    def finish(self, dgrad: Any) -> Tensor:
        arriving, addend = dgrad
        return _add(arriving.wait(), None, addend)


class _SequenceColumn(_Column):
    """Only this rank's rows of the input are kept, and backward gathers them again."""

    def input(self, target: Target, rows: int) -> Target:
        self._shards = Shards(self.team, rows, self.q.dtype, target.sink.encoding)
        return self._shards.target(target)

    def keep(self, quantizers: Quantizers, x: Produced) -> tuple[Any, Any]:
        if quantizers.precision.gradient is None:
            return quantizers.keep(x)
        return self._shards.for_transpose(x)

    def fprop(
        self, q: Quantizers, x: Produced, weight: Operand, shape: Shape, bias: Any, addend: Any
    ) -> Tensor:
        return _add(self._gather_gemm(0, self._shards, x, weight, shape[1], bias)[0], None, addend)

    def gradient(self, target: Target, rows: int, kept: Kept, width: int) -> Target:
        q, data, scale, encoding = self.q, kept.input, kept.input_scale, self.q.precision.input
        if data is None:
            return target
        rows //= self.team.size
        if q.precision.gradient is None:
            data, encoding = q.transposed(data, scale, encoding, (rows, width)).data.t(), None
        link = self._link("ub_bulk_dgrad", data, data.numel() * data.element_size())
        self._input = Shards(self.team, rows, q.dtype, encoding).gather_transposed(
            link, data, scale
        )
        return target

    def dgrad(
        self, q: Quantizers, grad: Produced, weight: Operand, shape: Shape, addend: Any
    ) -> Any:
        return self._gemm_scatter(1, grad.operand(), weight, shape), addend

    def wgrad_operands(
        self, q: Quantizers, grad: Produced, kept: Kept, shape: Shape
    ) -> tuple[Operand, Operand]:
        return grad.transposed(), self._input.wait()


class _Row(_Sharded):
    def fprop(
        self, q: Quantizers, x: Produced, weight: Operand, shape: Shape, bias: Any, addend: Any
    ) -> Tensor:
        if self.split.sequence:
            arriving = self._gemm_scatter(0, x.operand(), weight, shape)
        else:
            arriving = self.team.reduce(super().fprop(q, x, weight, shape, None, None))
        return _add(arriving.wait(), bias, addend)


class _SequenceRow(_Row):
    """The bias's gradient covers only this rank's rows: the trainer adds the ranks' up."""

    def gradient(self, target: Target, rows: int, kept: Kept, width: int) -> Target:
        self._shards = Shards(self.team, rows, self.q.dtype, target.sink.encoding)
        self._gathered: Any = None
        return self._shards.target(target)

    def dgrad(
        self, q: Quantizers, grad: Produced, weight: Operand, shape: Shape, addend: Any
    ) -> Any:
        shards = self._shards
        product, whole = self._gather_gemm(1, shards, grad, weight, shape[1], None)
        if shards.cast_late or not shards.blocked:  # blocks of FP8 do not transpose
            self._gathered = whole
        return _add(product, None, addend)

    def wgrad_operands(
        self, q: Quantizers, grad: Produced, kept: Kept, shape: Shape
    ) -> tuple[Operand, Operand]:
        whole = (shape[0] * self.team.size, shape[1])
        x = q.transposed(kept.input, kept.input_scale, q.precision.input, whole)
        shards, (data, scale) = self._shards, self._shards.for_transpose(grad)
        if self._gathered is not None:
            return shards.transposed(self._gathered, scale), x
        return shards.gather_transposed(CollectiveLink(self.team), data, scale).wait(), x


_WHOLE = Whole()
_KINDS = {"column": (_Column, _SequenceColumn), "row": (_Row, _SequenceRow)}


def placement(splits: str, stage: int, quantizers: Quantizers) -> Whole:
    """The placement of a stage, given the Chain's ``splits``."""
    if not splits:
        return _WHOLE
    split = _read(splits)[stage]
    return _KINDS[split.mode][split.sequence](split, quantizers)


@lru_cache(maxsize=1024)
def _read(splits: str) -> list[Split]:
    return [Split(Team(*team), *rest) for team, *rest in json.loads(splits)]


def _add(x: Tensor, bias: Tensor | None, addend: Tensor | None) -> Tensor:
    """After the ranks' products are summed, so that these terms are added and rounded once."""
    if bias is None and addend is None:
        return x
    target = Target(Sink(DTYPE_NAMES[x.dtype]))
    return engine_for(x).dropout_add(x, bias, addend, None, Rate.of(0), target).plain
