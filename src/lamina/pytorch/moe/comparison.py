"""Run a small call on the grouped kernels, and with one dense cast and GEMM an expert."""

from typing import Any

import torch
from torch import Tensor

from lamina.common.prologue import activation_of
from lamina.pytorch.matmul.grouped import Grouped, Rows, write_numbers
from lamina.pytorch.matmul.grouped_reference import Looped
from lamina.pytorch.moe.deferred import materialize
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers

_SIZES = (5, 0, 131)


def compare(q: GemmQuantizers, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """The output and all gradients, for rows that are copies of tokens, before a gated activation.

    The last two rows have no expert. The gradients of a layer after it are added to float32 sums.
    """
    generator, count, (n, k) = torch.Generator().manual_seed(0), sum(_SIZES) + 2, (256, 160)
    tokens, shares, outer, inner, *weights = (
        torch.randn(shape, generator=generator, device="cpu").to(device, q.dtype)
        for shape in ((9, k), (9, 2), (count, n // 2), (count, n), *[(n, k)] * len(_SIZES))
    )
    origins = torch.randint(-1, 18, (count,), generator=generator, device="cpu")
    x = Rows(tokens, origins.to(device, torch.int32), 2, shares.float())
    grad = Rows(outer, source=inner, activation=activation_of("swiglu", None))
    gated = Rows(inner, weights=outer[:, 0].float(), activation=grad.activation)

    def run(experts: Any) -> list[Tensor]:
        fuses = q.precision.input is not None and isinstance(experts, Grouped)
        a, b, c = (rows if fuses else Rows(materialize(rows, q.dtype)) for rows in (x, grad, gated))
        a, c = (experts.cast_rows(rows, q.input(0, True), 0) for rows in (a, c))
        b = experts.cast_rows(b, q.gradient(0, True, True, True), 0)
        w = experts.cast_weights(weights, q.weight(0, True))
        y, dx, dw = (tokens.new_empty(s) for s in ((count, n), (count, k), (len(_SIZES), n, k)))
        totals = [weight[:, : n // 2].float().contiguous() for weight in weights]
        experts.fprop(a, w, None, y)
        experts.dgrad(b, w, dx)
        experts.wgrad(b, a, dw, False)
        experts.wgrad(b, c, totals, True)
        experts.fill_spare(y)
        return [y, dx[:-2], dw, torch.stack(totals), b.sums]

    table, sizes = Grouped.plan(write_numbers(_SIZES, device), count), (len(_SIZES), count, q)
    return run(Grouped(table, *sizes)), run(Looped(torch.tensor(_SIZES, device="cpu"), *sizes))
