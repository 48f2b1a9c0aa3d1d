"""What stands in for :class:`~lamina.pytorch.matmul.grouped.Grouped`: a loop, and its shapes."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import BLOCK, expert_tiles
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.matmul.grouped import Grouped, Matrices, Rows
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.delayed.state import FORWARD_SLOTS
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.registry import transpose
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage


class Looped:
    """The dense casts and GEMMs, an expert at a time, for which the host reads the ``counts``.

    A cast has the storage of each expert that has rows, by its number, in place of a plain copy.
    """

    def __init__(
        self, counts: Tensor, experts: int, rows: int, q: GemmQuantizers, transposed: bool = False
    ) -> None:
        sizes = counts.tolist()
        if min(sizes) < 0 or sum(sizes) > rows:
            raise ValueError(f"m_splits is {sizes}; inp has {rows} rows")
        spans = enumerate(pairwise(accumulate(sizes, initial=0)))
        self.blocks = {expert: slice(start, end) for expert, (start, end) in spans if start < end}
        self.experts, self.end, self.q, self.transposed = experts, sum(sizes), q, transposed

    @staticmethod
    def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a result, on the device of ``like``."""
        return like.new_empty(shape, dtype=dtype)

    def cast_rows(self, rows: Rows, quantizer: Quantizer, step: int) -> QuantizedStorage:
        """``rows.x``, which is the matrix itself."""
        casts: Any = {
            n: self._cast(rows.x[own], quantizer, n * step) for n, own in self.blocks.items()
        }
        sums = None
        if quantizer.usage.sums:
            sums = rows.x.new_zeros(self.experts, rows.x.shape[1])
            for expert, storage in casts.items():
                sums[expert] = storage.sums
        return QuantizedStorage(casts, sums=sums)

    def cast_weights(self, weights: Matrices, quantizer: Quantizer) -> QuantizedStorage:
        """The weights, as ``[outputs, inputs]``."""
        wanted = self.blocks if quantizer.amax is None else range(self.experts)
        used = ((n, weights[n].t() if self.transposed else weights[n]) for n in wanted)
        return QuantizedStorage({n: self._cast(w, quantizer, n * FORWARD_SLOTS) for n, w in used})

    def transpose_weights(self, weights: Operand) -> QuantizedStorage:
        """The transposes of a stack of weights that is stored quantized."""
        fmt: Any = self.q.precision.weight
        flipped = {n: transpose(_member(weights, n), fmt) for n in self.blocks}
        return QuantizedStorage({n: QuantizedStorage(columnwise=t) for n, t in flipped.items()})

    def fprop(self, x: QuantizedStorage, w: QuantizedStorage, bias: Any, out: Tensor) -> None:
        """Fill ``out`` with each expert's rows of ``x`` times its weight, plus its bias."""
        for n, own in self.blocks.items():
            a, fast = x.plain[n].operand(), self.q.precision.fast.fprop
            b = w.plain[n].operand() if w.rowwise is None else _member(w.rowwise, n)
            out[own] = self._multiply(a, b, out[own], fast, bias if bias is None else bias[n])

    def dgrad(self, grad: QuantizedStorage, w: QuantizedStorage, out: Tensor) -> None:
        """The same for the gradient of ``x``."""
        q = self.q
        for n, own in self.blocks.items():
            a = grad.plain[n].operand()  # where its shape matters, it has no padding
            b = q.transposed(
                *q.keep(w.plain[n]), q.precision.weight, (a.data.shape[1], out.shape[1])
            )
            out[own] = self._multiply(a, b, out[own], q.precision.fast.dgrad)

    def wgrad(
        self, grad: QuantizedStorage, x: QuantizedStorage, out: Matrices, accumulate: bool
    ) -> None:
        """Write, or add, each weight's gradient to its matrix of ``out``."""
        q = self.q
        for n, total in enumerate(out):
            if not accumulate:
                total.zero_()
            if own := self.blocks.get(n):
                shape = own.stop - own.start, total.shape[not self.transposed]
                a, b = (
                    grad.plain[n].transposed(),
                    q.transposed(*q.keep(x.plain[n]), q.precision.input, shape),
                )
                a, b = (b, a) if self.transposed else (a, b)
                total += self._multiply(a, b, total, q.precision.fast.wgrad)

    def fill_spare(self, out: Tensor) -> None:
        """Write zeros in the rows that no expert has."""
        out[self.end :] = 0

    def flag_bad_counts(self, out: Matrices, accumulated: bool) -> None:
        """Bad counts have raised already."""

    def _cast(self, matrix: Tensor, quantizer: Quantizer, slots: int) -> QuantizedStorage:
        own = quantizer.using()
        own.slot += 0 if own.scales is None and own.amax is None else slots
        return cast(matrix, self.q.dtype, own)

    def _multiply(self, a: Operand, b: Operand, like: Tensor, fast: bool, bias: Any = None) -> Any:
        dtype = like.dtype if like.dtype is torch.float32 else self.q.dtype
        return matmul(
            a, b, (like.shape[0], like.shape[1]), dtype, bias=bias, fast_accumulation=fast
        )


def _member(stack: Any, expert: int) -> Operand:
    """A copy of a single scale is aligned, as its place in the stack is not."""
    scale = stack.scale[expert]
    return Operand(stack.data[expert], scale.clone() if len(scale) == 1 else scale, stack.block)


class Shapes(Grouped):
    """Empty results, for tracing."""

    empty = staticmethod(Looped.empty)

    @staticmethod
    def plan(counts: Tensor, rows: int) -> Tensor:
        records = expert_tiles(rows, counts.shape[0]) + counts.shape[0] + 1
        return counts.new_empty(records, 4, dtype=torch.int32)

    def cast_rows(self, rows: Rows, quantizer: Quantizer, step: int) -> QuantizedStorage:
        plain, *forms, sums = quantizer.reference(rows.x.new_empty(BLOCK, rows.x.shape[1]))
        rowwise, columnwise = _stacks(forms, self.tiles)
        return QuantizedStorage(
            None if plain is None else rows.x, rowwise, columnwise, _stack(sums, self.experts)
        )

    def cast_weights(self, weights: Matrices, quantizer: Quantizer) -> QuantizedStorage:
        if quantizer.usage.format is None and weights[0].dtype is self.q.dtype:
            return QuantizedStorage(weights)
        plain, *forms, _ = quantizer.reference(weights[0])
        return QuantizedStorage(_stack(plain, self.experts), *_stacks(forms, self.experts))

    def transpose_weights(self, weights: Operand) -> QuantizedStorage:
        return QuantizedStorage(columnwise=weights)  # no result's shape follows from it

    def _fill(self, *arguments: Any) -> None:
        """These write into tensors that their caller allocates."""

    fprop = dgrad = wgrad = fill_spare = flag_bad_counts = _fill  # type: ignore[assignment]


def _stacks(forms: Any, count: int) -> Any:
    return [
        o and o._replace(data=_stack(o.data, count), scale=_stack(o.scale, count)) for o in forms
    ]


def _stack(one: Any, count: int) -> Any:
    return one if one is None else one.new_empty(count, *one.shape)
