"""One projection of all experts, on a stack of weights, with the routing fused at one end.

The first projection copies tokens to their rows, and the second sums each token's rows; in backward
they trade places. Backward casts the input again, which takes far less memory than its copies.
Every tensor is scaled by its own amax, so there is no state under any recipe.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import PER_TENSOR, expert_tiles
from lamina.pytorch.matmul import grouped
from lamina.pytorch.matmul.dense import matmul, packed
from lamina.pytorch.moe.dispatch import Routes, combine, gather
from lamina.pytorch.moe.operator import MOST_TILES, has_kernels
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.operator import Operator, Tensors


class Projection(NamedTuple):
    """The operator's options."""

    recipe_key: str
    dtype: torch.dtype
    """The type that the GEMMs compute in, and that rows have."""
    tokens_dtype: torch.dtype
    from_tokens: bool
    """Whether tokens go in and rows come out, or the reverse."""
    transposed: bool
    """Whether the weights are ``[experts, inputs, outputs]``."""
    grouped: bool
    """Whether the grouped kernels run. Otherwise the host reads the counts, and loops."""
    recast: bool
    """Whether backward casts the weights again."""


def suits_kernels(weight: Tensor, rows: int, dtype: torch.dtype, key: str) -> bool:
    """Whether the grouped kernels take this stack. They read rows of multiples of 16 bytes."""
    return (
        has_kernels(weight.device, dtype, key)
        and weight.shape[1] % 8 == weight.shape[2] % 8 == 0
        and rows > 0
        and expert_tiles(rows, weight.shape[0]) <= MOST_TILES
    )


class _Grouped:
    """One launch for each cast and each GEMM."""

    def __init__(self, options: Projection, routes: Routes, weight: Tensor) -> None:
        self.options, self.sources, self.weight = options, routes.sources, weight
        self.q = GemmQuantizers.of(options.recipe_key, options.dtype)
        self.blocks = grouped.divide_at(routes.bounds, len(routes.sources))

    def forward(self, x: Tensor, bias: Any, y: Tensor, keeps: bool) -> Tensors:
        options, q = self.options, self.q
        rows = self._rows(x, options.from_tokens, q.input(0, False)).operand()
        weight = self._weights(q.weight(0, keeps))
        flipped = options.transposed and weight.rowwise is None
        fast = q.precision.fast[0]
        grouped.multiply_rows(rows, weight.operand(), self.blocks, y, bias, fast, flipped)
        return q.keep(weight) if keeps and weight.plain is not self.weight else (None, None)

    def backward(self, grad: Tensor, x: Tensor, kept: Tensors, dx: Any, dw: Any, db: Any) -> None:
        options, q, (data, scale) = self.options, self.q, kept
        wanted = q.gradient(0, dx is not None, dw is not None, db is not None)
        incoming, fmt = self._rows(grad, not options.from_tokens, wanted), q.precision.weight
        if dx is not None:
            if data is None:
                data, scale = q.keep(self._weights(q.recast_weight(0)))
            weight = Operand(data, scale, fmt.block if fmt else PER_TENSOR)
            how = q.precision.fast[1], fmt is None and not options.transposed
            grouped.multiply_rows(incoming.operand(), weight, self.blocks, dx, None, *how)
            del weight, data
        if dw is not None:
            rows = self._rows(x, options.from_tokens, q.input(0, True).using(rowwise=False))
            a, b = (side.columnwise or side.operand() for side in (incoming, rows))
            a, b = (b, a) if options.transposed else (a, b)
            grouped.multiply_columns(a, b, self.blocks, dw, False, q.precision.fast[2])
        if db is not None:
            db.copy_(incoming.sums)

    def _rows(self, x: Tensor, is_tokens: bool, quantizer: Quantizer) -> QuantizedStorage:
        if is_tokens and quantizer.usage.format is None:
            x, is_tokens = gather(x, self.sources, self.q.dtype), False
        return grouped.cast_rows(x, self.blocks, quantizer, 0, self.sources if is_tokens else None)

    def _weights(self, quantizer: Quantizer) -> QuantizedStorage:
        """In FP8, the forms of ``[outputs, inputs]``; in 16 bits, the stack as it is stored."""
        usage, weight, dtype = quantizer.usage, self.weight, self.q.dtype
        if usage.format is None and weight.dtype is dtype:
            return QuantizedStorage(packed(weight))
        if not self.options.transposed:
            return grouped.cast_weights(weight, dtype, quantizer, 0)
        quantizer = quantizer.using(rowwise=usage.columnwise, columnwise=usage.rowwise)
        plain, rowwise, columnwise, _ = grouped.cast_weights(weight, dtype, quantizer, 0)
        return QuantizedStorage(plain, columnwise, rowwise)


class _Looped:
    """The same with the dense casts and GEMMs, an expert at a time."""

    def __init__(self, options: Projection, routes: Routes, weight: Tensor) -> None:
        self.options, self.routes = options, routes
        self.weight = weight.mT if options.transposed else weight
        self.q = GemmQuantizers.of(options.recipe_key, options.dtype)

    def forward(self, x: Tensor, bias: Any, y: Tensor, keeps: bool) -> Tensors:
        q, x = self.q, self._rows(x, self.options.from_tokens)
        for expert, rows in self._blocks():
            a = cast(x[rows], q.dtype, q.input(0, False)).operand()
            b = cast(self.weight[expert], q.dtype, q.weight(0, False)).operand()
            self._multiply(a, b, y[rows], 0, bias if bias is None else bias[expert])
        return None, None

    def backward(self, grad: Tensor, x: Tensor, kept: Tensors, dx: Any, dw: Any, db: Any) -> None:
        options, q = self.options, self.q
        grad, x = self._rows(grad, not options.from_tokens), self._rows(x, options.from_tokens)
        wanted = q.gradient(0, dx is not None, dw is not None, db is not None)
        for total in (dw, db):
            if total is not None:
                total.zero_()
        for expert, rows in self._blocks():
            incoming = cast(grad[rows], q.dtype, wanted)
            if dx is not None:
                weight = self._transposed(self.weight[expert], q.recast_weight(0))
                self._multiply(incoming.operand(), weight, dx[rows], 1)
            if dw is not None:
                a, b = incoming.transposed(), self._transposed(x[rows], q.input(0, True))
                a, b = (b, a) if options.transposed else (a, b)
                self._multiply(a, b, dw[expert], 2)
            if db is not None:
                db[expert] = incoming.sums

    def _blocks(self) -> Iterator[tuple[int, slice]]:
        spans = enumerate(pairwise([0, *self.routes.bounds.tolist()]))
        return ((expert, slice(start, end)) for expert, (start, end) in spans if start < end)

    def _rows(self, x: Tensor, is_tokens: bool) -> Tensor:
        return gather(x, self.routes.sources, self.q.dtype) if is_tokens else x

    def _transposed(self, matrix: Tensor, quantizer: Quantizer) -> Operand:
        kept, shape = self.q.keep(cast(matrix, self.q.dtype, quantizer)), matrix.shape
        return self.q.transposed(*kept, quantizer.usage.format, (shape[0], shape[1]))

    def _multiply(self, a: Operand, b: Operand, out: Tensor, gemm: int, bias: Any = None) -> None:
        shape, fast = (out.shape[0], out.shape[1]), self.q.precision.fast[gemm]
        dtype = out.dtype if out.dtype is torch.float32 else self.q.dtype
        out.copy_(matmul(a, b, shape, dtype, bias=bias, fast_accumulation=fast))


def _forward(
    options: Projection, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, weight, bias, *tables = inputs
    routes = Routes(*tables)
    y = x.new_empty(len(routes.sources), weight.shape[1 + options.transposed], dtype=options.dtype)
    experts = (_Grouped if options.grouped else _Looped)(options, routes, weight)
    kept = experts.forward(x, bias, y, needs[0] and not options.recast)
    if not options.from_tokens:
        y = combine(y, routes.places, options.tokens_dtype)
    return (y,), (*inputs, *kept)


def _backward(
    options: Projection, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    (x, weight, bias), routes = saved[:3], Routes(*saved[3:6])
    dx = x.new_empty(len(routes.sources), x.shape[1], dtype=options.dtype) if needs[0] else None
    dw, db = (t.new_empty(t.shape) if needs[n] else None for n, t in ((1, weight), (2, bias)))
    experts = (_Grouped if options.grouped else _Looped)(options, routes, weight)
    experts.backward(grads[0], x, saved[6:], dx, dw, db)
    if dx is not None and options.from_tokens:
        dx = combine(dx, routes.places, x.dtype)
    return dx, dw, db, None, None, None


def _fake_forward(
    options: Projection, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, weight, _, _, sources, places = inputs
    like, dtype = (
        (sources, options.dtype) if options.from_tokens else (places, options.tokens_dtype)
    )
    y = x.new_empty(like.shape[0], weight.shape[1 + options.transposed], dtype=dtype)
    return (y,), (*inputs, None, None)


def _fake_backward(
    options: Projection, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return [t.new_empty(t.shape) if need else None for t, need in zip(saved, needs, strict=False)]


_FAKES = _fake_forward, _fake_backward
routed_linear = Operator("routed_linear", Projection, _forward, _backward, 1, _FAKES, replays=False)
"""``(options, x, weight, bias in the GEMMs' type, *routes) -> (y,)``. A traced call must recast."""
