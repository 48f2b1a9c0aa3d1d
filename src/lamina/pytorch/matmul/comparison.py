"""Run a small product through an epilogue's kernel and through the references."""

from typing import NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import Usage
from lamina.common.prologue import Activation
from lamina.pytorch.fused.activation import activate, activate_backward
from lamina.pytorch.fused.slopes import Slopes, activate_with_slopes, slopes_backward
from lamina.pytorch.matmul import reference
from lamina.pytorch.matmul.epilogues import (
    Product,
    fused_backward,
    fused_forward,
    plain_backward,
    plain_forward,
)
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage

Results = list[Tensor | None]
_ROWS, _WIDTH, _DEPTH = 200, 384, 272


class Variant(NamedTuple):
    """What tells the kernels' binaries apart."""

    activation: Activation
    factors: tuple[torch.dtype, torch.dtype]
    dtype: torch.dtype
    usage: Usage
    backward: bool
    fast: bool
    delayed: bool = True
    bias: bool = False
    keeps: bool = True
    """Whether forward leaves the slopes or, in 16 bits, the product."""


def compare(variant: Variant, device: torch.device) -> tuple[Results, Results]:
    """The kernel's results, and the references'. Sums of small whole numbers are exact in both."""
    activation, dtype = variant.activation, variant.dtype
    generator = torch.Generator().manual_seed(0)

    def whole(kind: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=generator, device="cpu").to(device).to(kind)

    total, scale = _WIDTH * (1 + activation.gated), torch.full((1,), 0.125, device=device).float()
    shape = _ROWS, _WIDTH if variant.backward else total
    a, b = (
        Operand(whole(t, n, _DEPTH), scale) for t, n in zip(variant.factors, shape, strict=True)
    )
    bias = whole(dtype, total) if variant.bias else None
    if variant.usage.format is None:
        weight = b.data.t().contiguous().t() if variant.backward else b.data
        product = Product(Operand(a.data / 64), Operand(weight), shape, dtype, False, bias)
        return _compare_plain(variant, product, whole(dtype, _ROWS, total))
    product = Product(a, b, shape, dtype, variant.fast, bias)
    x = reference.matmul(a, b, shape, dtype, bias)
    ours, theirs = (
        quantizer_for(variant.usage, scale * 56 if variant.delayed else None, amax)
        for amax in ((scale * 0, scale * 0) if variant.delayed else (None, None))
    )
    if variant.backward:
        inputs = whole(dtype, _ROWS, total)
        _, kept = activate_with_slopes.reference(inputs, activation, plain(dtype))
        actual = _values(fused_backward(product, kept, activation, ours))
        expected = _values(slopes_backward.reference(x, kept, theirs))
    else:
        actual = _values(*fused_forward(product, activation, ours, variant.keeps))
        output, kept = activate_with_slopes.reference(x, activation, theirs)
        expected = _values(output, kept if variant.keeps else None)
    return [*actual, ours.amax], [*expected, theirs.amax]


def _compare_plain(variant: Variant, product: Product, source: Tensor) -> tuple[Results, Results]:
    activation, quantizer = variant.activation, quantizer_for(variant.usage)
    x = reference.matmul(*product[:4], product.bias)
    if variant.backward:
        expected = activate_backward.reference(x, source, activation, quantizer)
        actual = plain_backward(product, source, activation, variant.usage.sums, True)
        return [actual.plain, actual.sums], [expected.plain, expected.sums]
    actual, kept = plain_forward(product, activation, variant.keeps)
    expected = activate.reference(x, activation, quantizer)
    return [actual.plain, kept], [expected.plain, x if variant.keeps else None]


def _values(result: QuantizedStorage, slopes: Slopes | None = None) -> Results:
    forms = [dequantize(form) for form in (result.rowwise, result.columnwise) if form is not None]
    return [*forms, result.sums, None if slopes is None else slopes.decoded()]
