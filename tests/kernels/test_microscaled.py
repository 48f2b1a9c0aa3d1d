"""The MXFP8 and NVFP4 kernels equal their references bit for bit, and those a float64 oracle."""

import pytest
import torch

from lamina.common.formats import FP4, QuantFormat, Usage
from lamina.pytorch.checks.check import SIDES
from lamina.pytorch.matmul import block_scaled, reference
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.microscaled import split_scales
from lamina.pytorch.quantization.registry import dequantize, quantizer_for, quantizer_of, transpose
from lamina.pytorch.runtime import device as devices
from tests.support import microscaled as oracle
from tests.support.measure import error

E4, E5 = "float8_e4m3fn", "float8_e5m2"
FORMATS = {
    "gradient": QuantFormat(FP4, (1, 16), rotated=True, stochastic=True),
    "input": QuantFormat(FP4, (1, 16), rotated=True),
    "weight": QuantFormat(FP4, (16, 16)),
    "row-scaled": QuantFormat(FP4, (1, 16), row_scaled=True),
    "e4m3": QuantFormat(E4, (1, 32)),
    "e5m2": QuantFormat(E5, (1, 32)),
    "square": QuantFormat(E4, (32, 32)),
}


@pytest.fixture(autouse=True)
def _fused_multiply_add(monkeypatch):
    """Triton's interpreter rounds the product first."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def fma(self, x, y, z):
        exact = x.data.astype("longdouble") * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)


def spread(*shape, dtype=torch.bfloat16):
    """Blocks of many sizes, in both directions."""
    rows, columns = (torch.randn(n).mul(2).exp2() for n in shape)
    return (torch.randn(shape) * rows[:, None] * columns).to(dtype)


def both(x, fmt, run=cast.reference):
    torch.manual_seed(7)
    return run(x, x.dtype, quantizer_for(Usage(None, fmt, True, True)))


def assert_same_bits(x, fmt):
    torch.full((2**20,), 255, dtype=torch.uint8, device=x.device)  # what is allocated next
    actual, expected = (both(x, fmt, pick(cast)) for pick in SIDES)
    for got, wanted in zip(actual[1:3], expected[1:3], strict=True):
        assert got.data.dtype == wanted.data.dtype
        assert torch.equal(got.data.view(torch.uint8), wanted.data.view(torch.uint8))
        if fmt.dtype == FP4:  # NaN has many bit patterns
            for pair in zip(split_scales(got.scale), split_scales(wanted.scale), strict=True):
                torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)
        else:
            assert torch.equal(got.scale, wanted.scale)
    return actual


def without_fp8_units(monkeypatch, device):
    facts = devices.capabilities(device)._replace(no_fp8="pretending")
    monkeypatch.setitem(devices.KNOWN, device, facts)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.versions
@pytest.mark.sampled
def test_casts_and_decodes(kernel_device, name):
    x = spread(*((1000, 1040) if kernel_device.type == "cuda" else (130, 48))).to(kernel_device)
    x[:32, :32], x[40, :16] = 0, torch.arange(16) / 4 - 2
    for operand in assert_same_bits(x, FORMATS[name])[1:3]:
        values, factors = quantizer_of(operand).decode(operand, 45)
        decoded = values.float() if factors is None else values.float() * factors[:, None]
        assert torch.equal(decoded, dequantize(operand)[:45])


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", ["e4m3", "input", "e5m2"])
@pytest.mark.sampled
def test_every_bfloat16_value(kernel_device, monkeypatch, name, native):
    """Subnormals, infinities and NaN too, with and without the GPU's own conversions."""
    if not native:
        without_fp8_units(monkeypatch, kernel_device)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(256, 256)
    x = (every if kernel_device.type == "cuda" else every[128:, 64:192]).to(kernel_device)
    operand = assert_same_bits(x, FORMATS[name]).rowwise
    decoded = quantizer_of(operand).decode(operand, len(x))[0]
    assert not decoded[~x.isfinite()].isfinite().any()
    assert_same_bits(spread(128, 128).to(kernel_device), FORMATS[name])


@pytest.mark.parametrize("name", ["input", "e4m3"])
@pytest.mark.sampled
def test_any_layout(kernel_device, name):
    assert_same_bits(spread(37, 70, dtype=torch.float32).to(kernel_device)[:, 1:], FORMATS[name])


def test_nvfp4_under_scales_of_every_size(kernel_device):
    """Each row has a scale of its own, which the kernel divides by those of its blocks."""
    rows = 4096 if kernel_device.type == "cuda" else 128
    sizes = torch.linspace(-145, 125, rows).exp2()[:, None]
    blocks = (-20 * torch.rand(rows, 8)).exp2().repeat_interleave(16, 1)
    x = torch.randint(-24, 25, (rows, 128)) / 24 * blocks * sizes  # with many near ties
    assert_same_bits(x.to(kernel_device), FORMATS["row-scaled"])


def decoded(operand, like):
    return dequantize(operand)[: like.shape[0], : like.shape[1]].double()


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "square"])
def test_mxfp8_is_as_defined(name):
    x, fmt = spread(70, 100), FORMATS[name]
    x[0, 0], x[1, 0] = fmt.top * 64, fmt.top * 64.5  # a scale that just fits, and the next
    result, table = both(x, fmt), oracle.E5M2 if name == "e5m2" else oracle.E4M3
    for operand, values in ((result.rowwise, x), (result.columnwise, x.t())):
        assert torch.equal(decoded(operand, values), oracle.mxfp8(values, table, name == "square"))


@pytest.mark.parametrize("name", ["input", "weight", "row-scaled"])
def test_nvfp4_is_as_defined(name):
    x, fmt = spread(70, 100, dtype=torch.float32), FORMATS[name]
    result, flipped = both(x, fmt), oracle.rotated(x.t()) if fmt.rotated else x.t()
    wanted = (
        oracle.nvfp4(x, name == "weight", fmt.row_scaled),
        oracle.nvfp4(flipped, name == "weight"),
    )
    for operand, expected in zip(result[1:3], wanted, strict=True):
        torch.testing.assert_close(decoded(operand, expected), expected, rtol=1e-6, atol=0)


def test_nvfp4_ties_and_packing():
    x = torch.zeros(1, 32)
    x[0, :9], x[0, 16] = torch.tensor([6, 0.25, -0.75, 1.25, 1.75, 2.5, -3.5, 5, -0.1]), 6 * 448
    operand = both(x, QuantFormat(FP4, (1, 16))).rowwise
    assert operand.data[0, :5].tolist() == [0x07, 0x2A, 0x44, 0x6E, 0x08]
    assert operand.scale[0, :2].view(torch.float8_e4m3fn).tolist() == [1, 448]


@pytest.mark.parametrize("mode", ["MAE", "MSE"])
@pytest.mark.parametrize("height", [1, 16])
def test_four_over_six_keeps_the_better(mode, height):
    x = torch.randn(32, 64)
    fmt = QuantFormat(FP4, (height, 16), four_over_six=mode, largest_scale=256.0)
    tried = [oracle.nvfp4(x, height > 1, top=256, target=target) for target in (6, 4)]
    six, four, actual = (
        (t - x).abs().pow(1 + (mode == "MSE")).view(-1, height, 4, 16).sum((1, 3))
        for t in (*tried, decoded(both(x, fmt).rowwise, x))
    )
    torch.testing.assert_close(actual, torch.minimum(six, four), rtol=1e-4, atol=0)
    assert height > 1 or ((four < six).any() and (six < four).any())


def test_stochastic_rounding_is_unbiased_and_independent():
    row = torch.cat([torch.linspace(-5.7, 5.3, 15), torch.tensor([6.0])])
    x, fmt = row.repeat(512, 8), QuantFormat(FP4, (1, 16), stochastic=True)
    drawn = decoded(both(x, fmt).rowwise, x).reshape(-1, 16)
    assert (drawn.mean(0) - row).abs().max() < 4 / len(drawn) ** 0.5
    upper = torch.bucketize(row.abs().double(), oracle.E2M1)
    assert (
        torch.stack([oracle.E2M1[upper - n] - drawn.abs() for n in (0, 1)]).abs().amin(0) < 1e-5
    ).all()
    assert (drawn[:, :15].t().corrcoef() - torch.eye(15)).abs().max() < 0.07
    again = cast(x, x.dtype, quantizer_for(Usage(None, fmt, True))).rowwise
    assert not torch.equal(decoded(again, x).reshape(-1, 16), drawn)


@pytest.mark.parametrize("name", ["weight", "square"])
def test_square_blocks_transpose_exactly(name):
    result = both(spread(70, 200), FORMATS[name])
    flipped = transpose(result.rowwise, FORMATS[name])
    assert torch.equal(flipped.data.view(torch.uint8), result.columnwise.data.view(torch.uint8))
    assert torch.equal(flipped.scale, result.columnwise.scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("names", [("e5m2", "e4m3"), ("row-scaled", "weight"), ("e4m3", "weight")])
def test_products(device, names, dtype):
    shape = 130, 70
    a, b = (
        both(torch.randn(rows, 208, device=device).bfloat16(), FORMATS[name]).rowwise
        for rows, name in zip(shape, names, strict=True)
    )
    bias, addend = (torch.randn(size, device=device).to(dtype) for size in (shape[1:], shape))
    expected = (dequantize(a).double() @ dequantize(b).double().T)[:130, :70] + bias + addend
    actual = matmul(a, b, shape, dtype, bias=bias, addend=addend, out=addend)
    assert actual is addend and error(actual, expected) < max(torch.finfo(dtype).eps / 2, 1e-6)


def blackwell_gemm(a, b, a_scale, a_kind, b_scale, b_kind, a_swizzle, b_swizzle, output_dtype):
    """cuBLASLt's documented layout of block scales, an offset at a time."""

    def values(data, scales):
        if data.dtype is torch.float4_e2m1fn_x2:
            codes = torch.stack(
                [data.view(torch.uint8) & 15, data.view(torch.uint8) >> 4], 2
            ).long()
            data = (oracle.E2M1[codes & 7] * (1 - 2 * (codes >> 3))).flatten(1)
        size = 32 if a_kind is torch.nn.functional.ScalingType.BlockWise1x32 else 16
        row, block = torch.arange(len(data))[:, None], torch.arange(data.shape[1]) // size
        tile = row // 128 * (data.shape[1] // size // 4) + block // 4
        at = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        return data.double() * scales.double()[at]

    return (values(a, a_scale) @ values(b.t(), b_scale).T).to(output_dtype)


@pytest.mark.parametrize("name", ["e4m3", "input"])
def test_the_blackwell_gemm_is_checked_before_use(monkeypatch, name):
    a, b = (both(spread(rows, 200), FORMATS[name]).rowwise for rows in (130, 70))
    assert not block_scaled.is_usable(a, b)
    facts = devices.Capabilities((10, 0), no_fp8="")
    monkeypatch.setitem(devices.KNOWN, torch.device("cpu"), facts)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", blackwell_gemm)
    block_scaled._passes.cache_clear()
    assert block_scaled.is_usable(a, b)
    actual = reference.rescale(*block_scaled.product(a, b, (130, 70), None), torch.float32)
    assert error(actual, reference.matmul(a, b, (130, 70), torch.float32)) < 1e-6
    block_scaled._passes.cache_clear()
    monkeypatch.setattr(block_scaled, "_swizzled", torch.Tensor.flatten)
    with pytest.warns(UserWarning, match="failed its check"):
        assert not block_scaled.is_usable(a, b)
    block_scaled._passes.cache_clear()
