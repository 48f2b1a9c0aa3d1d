"""GEMMs that end in an activation or its backward, against float64."""

import pytest
import torch

from lamina.common.formats import QuantFormat, Usage
from lamina.common.prologue import activation_of
from lamina.pytorch.fused.activation import activate
from lamina.pytorch.fused.slopes import activate_with_slopes, slopes_backward
from lamina.pytorch.matmul.epilogues import (
    Product,
    fused_backward,
    fused_forward,
    plain_backward,
    plain_forward,
)
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import Operand

pytestmark = pytest.mark.hopper

E4M3, E5M2 = QuantFormat("float8_e4m3fn"), QuantFormat("float8_e5m2")
ROUNDING = {E4M3: 3e-2, E5M2: 6e-2}
# Rows, the activation's width and the depth. The last has several tiles for each multiprocessor.
SHAPES = [(1, 128, 16), (203, 384, 272), (4500, 2176, 1040)]
CASES = [
    ("swiglu", False, torch.bfloat16),
    ("gelu", True, torch.bfloat16),
    ("clamped_swiglu", True, torch.float16),
]


def operand(rows, depth, fmt, gain=1.0):
    values = torch.randn(rows, depth, device="cuda") * gain
    return cast.reference(values, values.dtype, quantizer_for(Usage(None, fmt, True))).rowwise


def exact(product):
    (rows, columns), bias = product.shape, 0 if product.bias is None else product.bias.double()
    return dequantize(product.a)[:rows].double() @ dequantize(product.b)[:columns].double().T + bias


def curve(x, activation):
    return activate.reference(x, activation, plain(torch.float64)).plain


def close(actual, expected, tolerance):
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def quantizers(scaling, fmt, sums=None):
    """Under delayed scaling, one with a history and one without."""
    usage = Usage(None, fmt, True, True, sums)
    if scaling == "current":
        return [quantizer_for(usage)]
    states = [torch.tensor([[9.0, scale], [0, 0]], device="cuda") for scale in (3.0, 1.0)]
    return [quantizer_for(usage, *state, slot=1) for state in states]


def check(result, expected, quantizer):
    rows, fmt = len(expected), quantizer.usage.format
    decoded, data = dequantize(result.rowwise), result.rowwise.data.view(torch.uint8)
    close(decoded[:rows], expected, ROUNDING[fmt] * (1 if rows > 1 else 2))
    assert not decoded[rows:].any()
    assert torch.equal(data.T, result.columnwise.data.view(torch.uint8))
    assert torch.equal(result.rowwise.scale, result.columnwise.scale)
    if quantizer.scales is not None and quantizer.scales[1] != 1:
        assert result.rowwise.scale.item() == pytest.approx(1 / 3)
    else:
        assert result.rowwise.data.float().abs().max() == torch.finfo(result.rowwise.data.dtype).max
    if quantizer.amax is not None:
        assert quantizer.amax.tolist() == pytest.approx([0, expected.abs().max().item()], rel=2e-2)


@pytest.mark.parametrize(
    ("name", "bias", "dtype", "scaling"),
    [*[(*case, "delayed") for case in CASES], (*CASES[2], "current")],
)
def test_forward(name, bias, dtype, scaling):
    activation = activation_of(name, None)
    for rows, width, depth in SHAPES:
        total = width * (1 + activation.gated)
        factors = operand(rows, depth, E4M3), operand(total, depth, E4M3, depth**-0.5)
        added = torch.randn(total, device="cuda", dtype=dtype) if bias else None
        product = Product(*factors, (rows, total), dtype, True, added)
        x = exact(product).requires_grad_()
        y = curve(x, activation)
        (slopes,) = torch.autograd.grad(y.sum(), x)
        for quantizer in quantizers(scaling, E4M3):
            result, kept = fused_forward(product, activation, quantizer, slopes=True)
            check(result, y.detach(), quantizer)
            close(kept.decoded(), slopes, ROUNDING[E4M3] * (1 if rows > 1 else 2))


@pytest.mark.parametrize("scaling", ["delayed", "current"])
def test_forward_that_keeps_nothing_gives_the_same_bytes(scaling):
    activation, (rows, width, depth) = activation_of("swiglu", None), SHAPES[1]
    factors = operand(rows, depth, E4M3), operand(2 * width, depth, E4M3, depth**-0.5)
    product = Product(*factors, (rows, 2 * width), torch.bfloat16, True)
    quantizer = quantizers(scaling, E4M3)[0]
    expected = fused_forward(product, activation, quantizer, slopes=True)[0].rowwise
    result, kept = fused_forward(product, activation, quantizer.using(columnwise=False), False)
    assert kept is None and torch.equal(dequantize(result.rowwise), dequantize(expected))


def backward_case(activation, dtype, rows, width, depth):
    """The product, what forward kept, and the gradient in float64."""
    x = torch.randn(rows, width * (1 + activation.gated), device="cuda", dtype=dtype) * 3
    factors = operand(rows, depth, E5M2), operand(width, depth, E4M3, depth**-0.5)
    kept = activate_with_slopes.reference(x, activation, plain(dtype))[1]
    product = Product(*factors, (rows, width), dtype, False)
    return product, kept, exact(product).repeat(1, 1 + activation.gated) * kept.decoded().double()


@pytest.mark.parametrize(
    ("name", "bias", "dtype", "fast", "scaling"),
    [
        *[(*case, False, scaling) for case in CASES for scaling in ("delayed", "current")],
        (*CASES[0], True, "delayed"),
    ],
)
def test_backward(name, bias, dtype, fast, scaling):
    activation = activation_of(name, None)
    for shape in SHAPES:
        product, kept, expected = backward_case(activation, dtype, *shape)
        for quantizer in quantizers(scaling, E5M2, "float32" if bias else None):
            result = fused_backward(product._replace(fast=fast), kept, activation, quantizer)
            check(result, expected, quantizer)
            if bias:
                close(result.sums, expected.sum(0), 8e-3)


@pytest.mark.parametrize("bad", [None, torch.nan, torch.inf])
def test_the_epilogues_amax_is_the_one_that_a_pass_would_find(bad):
    activation, (quantizer,) = activation_of("swiglu", None), quantizers("current", E5M2)
    product, kept, _ = backward_case(activation, torch.bfloat16, *SHAPES[2])
    for side in product[:2]:  # whose sums are exact
        side.data.copy_(torch.randint(-2, 3, side.data.shape, device="cuda").float())
        side.scale.fill_(0.125)
    if bad is not None:
        product.a.data[7, 3:4] = torch.tensor([bad], device="cuda").to(torch.float8_e5m2)
    result = fused_backward(product, kept, activation, quantizer).rowwise
    expected = slopes_backward(product.run(), kept, quantizer).rowwise
    assert torch.equal(result.scale, expected.scale)
    torch.testing.assert_close(*map(dequantize, (result, expected)), rtol=0, atol=0, equal_nan=True)


def test_long_sums_stay_precise():
    """The tensor cores alone would lose the small terms, once the first ones have been added."""
    activation, depth = activation_of("swiglu", None), 32768
    product, kept, _ = backward_case(activation, torch.bfloat16, 128, 256, depth)
    terms = torch.full((256, depth), 0.0625, device="cuda")
    terms[:, :128] = 16
    one = torch.ones(1, device="cuda")
    a = Operand(torch.ones(128, depth, device="cuda").to(torch.float8_e5m2), one)
    product = product._replace(a=a, b=Operand(terms.to(torch.float8_e4m3fn), one))
    quantizer = quantizers("delayed", E5M2)[1]
    result = fused_backward(product, kept, activation, quantizer)
    check(result, exact(product).repeat(1, 2) * kept.decoded().double(), quantizer)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_the_result_and_its_amax(bad):
    activation = activation_of("swiglu", None)
    backward, kept, _ = backward_case(activation, torch.bfloat16, *SHAPES[1])
    backward.a.data[7, 3:4] = torch.tensor([bad], device="cuda").to(torch.float8_e5m2)
    quantizer = quantizers("delayed", E5M2)[0]
    result = fused_backward(backward, kept, activation, quantizer)
    broken = dequantize(result.rowwise).isnan().any(1)
    assert broken.nonzero().flatten().tolist() == [7] and not quantizer.amax[1].isfinite()


def plain_case(dtype, rows, columns, depth, bias=False, transposed=False):
    a = torch.randn(rows, depth, device="cuda", dtype=dtype)
    b = torch.randn(columns, depth, device="cuda", dtype=dtype) * depth**-0.5
    added = torch.randn(columns, device="cuda", dtype=dtype) if bias else None
    weight = Operand(b.T.contiguous().T if transposed else b)
    product = Product(Operand(a), weight, (rows, columns), dtype, False, added)
    return product, a.double() @ b.double().T + (added.double() if bias else 0)


def rounds(actual, expected):
    """Each element is within one rounding of its own, or of a typical one."""
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected, rtol=eps, atol=eps * 0.02)


@pytest.mark.parametrize(("name", "bias", "dtype"), CASES)
def test_plain_forward(name, bias, dtype):
    activation = activation_of(name, None)
    for rows, width, depth in SHAPES:
        product, x = plain_case(dtype, rows, width * (1 + activation.gated), depth, bias)
        result, kept = plain_forward(product, activation, keeps=True)
        rounds(kept, x)
        rounds(result.plain, curve(kept.double(), activation))
    alone, kept = plain_forward(product, activation, keeps=False)
    assert kept is None and torch.equal(alone.plain, result.plain)


@pytest.mark.parametrize(("name", "bias", "dtype"), CASES)
def test_plain_backward(name, bias, dtype):
    activation = activation_of(name, None)
    for rows, width, depth in SHAPES:
        product, grad = plain_case(dtype, rows, width, depth, transposed=True)
        source = torch.randn(rows, width * (1 + activation.gated), device="cuda", dtype=dtype) * 3
        x = source.double().requires_grad_()
        (expected,) = torch.autograd.grad(curve(x, activation), x, grad)
        apart = plain_backward(product, source, activation, "float32" if bias else None, False)
        assert torch.equal(source.double(), x)
        close(apart.plain, expected, torch.finfo(dtype).eps / 2)
        if bias:
            close(apart.sums, expected.sum(0), torch.finfo(dtype).eps / 2)
        result = plain_backward(product, source, activation, "float32" if bias else None, True)
        assert result.plain is source and torch.equal(source, apart.plain)
