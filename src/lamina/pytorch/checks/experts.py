"""The grouped kernels against one dense cast and GEMM an expert, and cross entropy's passes."""

from functools import partial
from typing import Any

import torch

from lamina.common.formats import (
    PER_TENSOR,
    ROW_BLOCKS,
    BlockShape,
    QuantFormat,
    Usage,
)
from lamina.common.prologue import activation_of
from lamina.pytorch.checks.check import SIDES, Check, Pick, Results
from lamina.pytorch.loss.softmax import Gradient, Softmax, scaled, softmax_rows
from lamina.pytorch.matmul import grouped
from lamina.pytorch.matmul.reference import matmul
from lamina.pytorch.moe.dispatch import combine, gather, route
from lamina.pytorch.moe.gate import Gate, weighted_gate
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage

_SIZES = (5, 0, 131)


def _grouped(block: BlockShape | None, device: torch.device) -> tuple[Results, Results]:
    """The output, the weights' gradients and the biases'."""
    kernels, dtype, (n, k) = grouped, torch.bfloat16, (144, 160)
    x, grad = (torch.randn(sum(_SIZES), width, device=device).to(dtype) for width in (k, n))
    weights = [torch.randn(n, k, device=device).to(dtype) for _ in _SIZES]
    usage = Usage("bfloat16", sums="float32")
    if block:
        usage = Usage(None, QuantFormat("float8_e4m3fn", block), True, True, "float32")
    quantizer, blocks = quantizer_for(usage), kernels.divide(_SIZES, x)

    def columns(matrix: QuantizedStorage) -> Operand:
        return matrix.columnwise or matrix.operand()

    rows, grads = (kernels.cast_rows(matrix, blocks, quantizer, 0) for matrix in (x, grad))
    stack = kernels.cast_weights(weights, dtype, quantizer_for(usage._replace(sums=None)), 0)
    y, wgrads = torch.empty_like(grad), x.new_empty(len(_SIZES), n, k)
    kernels.multiply_rows(rows.operand(), stack.operand(), blocks, y)
    kernels.multiply_columns(columns(grads), columns(rows), blocks, wgrads, False, False)
    dense = []
    for parts in zip(x.split(_SIZES), weights, grad.split(_SIZES), strict=True):
        a, b, c = (cast.reference(part, dtype, quantizer) for part in parts)
        product = matmul(a.operand(), b.operand(), (len(parts[0]), n), dtype)
        dense.append((product, matmul(c.transposed(), a.transposed(), (n, k), dtype), c.sums))
    products, *stacks = zip(*dense, strict=True)
    return [y, wgrads, grads.sums], [torch.cat(products), *map(torch.stack, stacks)]


def _routing(name: str, interleaved: bool, device: torch.device) -> tuple[Results, Results]:
    """Dispatch, the gate both ways, the sum, and the casts that read routes and stacks."""
    dtype, gate = torch.bfloat16, Gate(activation_of(name, {"limit": 1.0}), interleaved)
    x, grad = torch.randn(7, 1056, device=device), torch.randn(21, 528, device=device).to(dtype)
    chosen = torch.randint(4, (7, 3), device=device)
    routes, weights = route(chosen, torch.rand(7, 3, device=device), 3)

    def run(pick: Pick) -> list[Any]:
        rows = pick(gather)(x, routes.sources, dtype)
        gated = pick(weighted_gate)(rows, weights, None, gate)[0]
        grads = pick(weighted_gate)(rows, weights, grad, gate)
        return [rows, gated, *grads, pick(combine)(rows, routes.places, torch.float32)]

    sizes = [int((chosen == expert).sum()) for expert in range(3)]
    stack, ours, theirs = x[:6].view(3, 16, -1), run(SIDES[0]), run(SIDES[1])
    quantizer = quantizer_for(Usage(None, QuantFormat("float8_e4m3fn"), True, True))
    calls = (
        (ours, grouped.divide_at(routes.bounds, 21), x, routes.sources, stack),
        (theirs, grouped.divide(sizes, grad), x[routes.sources], None, stack.unbind()),
    )
    for results, blocks, matrix, sources, matrices in calls:
        rows = grouped.cast_rows(matrix, blocks, quantizer, 0, sources)
        both = grouped.cast_weights(matrices, dtype, quantizer, 0)
        used = sum(-(-size // 128) for size in sizes) * 128
        results += [blocks.ends, rows.operand().data[:used], rows.transposed().data[:, :used]]
        results += [*both.operand()[:2], both.transposed().data]
    return ours, theirs


def _softmax(softmax: Softmax, dtype: torch.dtype, device: torch.device) -> tuple[Results, Results]:
    """The statistics, the gradient in one call and in two, and a scaled matrix."""
    logits, width = (3 * torch.randn(3, 70016, device=device)).bfloat16(), 70001
    column, factor = torch.tensor([width - 1, -5, 0], device=device), logits[:, 0].float() * 512
    floor = factor.new_full((), 1e-6) if softmax.smoothing else None

    def run(pick: Pick) -> Results:
        rows, first = pick(softmax_rows), logits.clone()
        fused, second = first.to(dtype), torch.empty_like(logits, dtype=dtype)
        parts = rows(first, width, column, softmax, Gradient(fused, factor, floor))
        top, total, _, _ = rows(logits, width, column, softmax)
        rows(logits, width, column, softmax, Gradient(second, factor, floor, top, total.log()))
        return [*parts, fused, second, pick(scaled)(logits.float(), factor[0], torch.bfloat16)]

    return run(SIDES[0]), run(SIDES[1])


CHECKS = [
    Check("experts in bf16", partial(_grouped, None), 2e-3, (9, 0), (9, 0)),
    Check("experts in FP8", partial(_grouped, PER_TENSOR), 2e-3, (9, 0), (9, 0)),
    Check("experts in blocks of FP8", partial(_grouped, ROW_BLOCKS), 2e-3, (9, 0), (9, 0)),
    Check("experts' routing", partial(_routing, "swiglu", False), 2e-3, (8, 9)),
    Check("experts' clamped gate", partial(_routing, "clamped_swiglu", True), 2e-3, (8, 9)),
    Check("cross entropy", partial(_softmax, Softmax(), torch.bfloat16), 2e-3),
    Check("capped cross entropy", partial(_softmax, Softmax(0.1, 0.5, 5.0), torch.bfloat16), 2e-3),
    Check("cross entropy in FP8", partial(_softmax, Softmax(), torch.float8_e5m2), 1e-2, (8, 9)),
]
