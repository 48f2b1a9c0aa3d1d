"""Every producer kernel against its reference, byte by byte and in both orientations."""

import pytest
import torch

from lamina.common.dropout import Rate
from lamina.common.formats import (
    PER_TENSOR,
    ROW_BLOCKS,
    SQUARE_BLOCKS,
    QuantFormat,
    Usage,
)
from lamina.common.prologue import ACTIVATIONS, Norm, activation_of
from lamina.pytorch.checks.check import SIDES
from lamina.pytorch.fused.activation import activate, activate_backward
from lamina.pytorch.fused.dropout import dropout_add
from lamina.pytorch.fused.norm import normalize, normalize_backward
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from tests.support.measure import error

pytest.importorskip("triton")


E4, E5 = "float8_e4m3fn", "float8_e5m2"
BLOCKS = {"rows": ROW_BLOCKS, "tiles": SQUARE_BLOCKS}
SCALINGS = ["delayed", "current", "rows"]
SHAPES = pytest.mark.parametrize("shape", [(144, 256), (67, 133)], ids=["even", "odd"])


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def target_for(device, scaling, dtype=E4, sums=None):
    if not scaling:
        return quantizer_for(Usage("bfloat16", sums=sums))
    usage = Usage(
        None,
        QuantFormat(dtype, BLOCKS.get(scaling, PER_TENSOR), scaling in BLOCKS),
        True,
        True,
        sums,
    )
    if scaling != "delayed":
        return quantizer_for(usage)
    return quantizer_for(
        usage, torch.full((3,), 150.0, device=device), torch.zeros(3, device=device), 2
    )


def assert_matches(produce, device, scaling, dtype=E4, sums=None, exact=False):
    """``produce(pick, target)`` agrees with the reference, to one FP8 step in 1 of 500."""
    torch.full((2**20,), torch.nan, device=device)  # what the allocator hands out next
    ours, theirs = (
        target_for(device, scaling, dtype, sums),
        target_for(device, scaling, dtype, sums),
    )
    actual, expected = produce(SIDES[0], ours), produce(SIDES[1], theirs)
    if not scaling:
        assert error(actual.plain, expected.plain) < 5e-4
        return
    for got, wanted in zip(actual[1:3], expected[1:3], strict=True):
        assert (got.data.shape, got.data.dtype) == (wanted.data.shape, wanted.data.dtype)
        torch.testing.assert_close(got.scale, wanted.scale, rtol=0 if exact else 1e-5, atol=0)
        codes = [t.data.view(torch.uint8).int() for t in (got, wanted)]
        steps = [torch.where(code >= 128, 128 - code, code) for code in codes]
        apart = (steps[0] - steps[1]).abs()
        # Where a formula cancels, float32 noise is many steps of a number that is next to nothing.
        noise = (dequantize(got) - dequantize(wanted)).abs() <= 2e-6 * dequantize(
            wanted
        ).abs().max()
        assert ((apart <= 1) | noise).all()
        assert ((apart > 0) & ~noise).float().mean() <= 0.002
        assert not exact or not apart.any()
    if scaling != "rows":
        assert torch.equal(*(t.view(torch.uint8) for t in (actual[1].data.t(), actual[2].data)))
    if sums:
        assert error(actual.sums, expected.sums) < 1e-5
    if scaling == "delayed":
        torch.testing.assert_close(ours.amax, theirs.amax, rtol=0 if exact else 1e-5, atol=0)


@SHAPES
@pytest.mark.parametrize("dtype", [E4, E5])
@pytest.mark.parametrize("scaling", [*SCALINGS, "tiles"])
@pytest.mark.versions
@pytest.mark.sampled
def test_cast(kernel_device, scaling, dtype, shape):
    x = random(kernel_device, *shape) * torch.logspace(-3, 1, shape[1]).to(kernel_device).bfloat16()
    sums = "float32" if dtype == E5 else None
    assert_matches(
        lambda pick, t: pick(cast)(x, x.dtype, t), kernel_device, scaling, dtype, sums, True
    )


@pytest.mark.parametrize("scaling", ["delayed", "rows"])
def test_cast_takes_any_strides_and_alignment(kernel_device, scaling):
    wide = random(kernel_device, 70, 300, dtype=torch.float32)
    for x in (wide[:, 1:134], wide[:, ::3], wide.t(), wide[0, :133].expand(5, 133)):
        assert_matches(lambda pick, t, x=x: pick(cast)(x, torch.float16, t), kernel_device, scaling)


@pytest.mark.parametrize("dtype", [E4, E5])
@pytest.mark.parametrize("scaling", [*SCALINGS, "tiles"])
def test_non_finite_values_become_nan(kernel_device, scaling, dtype):
    x = random(kernel_device, 144, 256)
    x[3, 5], x[70, 200], x[130, 9], x[0, 0] = torch.inf, -torch.inf, torch.nan, 3e38
    target = target_for(kernel_device, scaling, dtype, "float32" if dtype == E5 else None)
    result = cast.kernel(x, x.dtype, target)
    assert torch.equal(result.rowwise.data.float()[:144].isnan(), ~x.isfinite())
    assert torch.equal(result.columnwise.data.float()[:, :144].isnan(), ~x.isfinite().t())
    assert result.rowwise.scale.isfinite().all()
    assert scaling != "delayed" or target.amax[2].isnan()


@SHAPES
@pytest.mark.parametrize("centered", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize("scaling", ["", *SCALINGS])
@pytest.mark.sampled
def test_norm(kernel_device, scaling, centered, shape):
    x, gamma = random(kernel_device, *shape) + 3, random(kernel_device, shape[1])
    beta = random(kernel_device, shape[1]) if centered else None
    norm = Norm(centered, 1e-5, float(centered))
    assert_matches(
        lambda pick, t: pick(normalize)(x, gamma, beta, norm, t)[0], kernel_device, scaling
    )


@pytest.mark.parametrize(
    ("shape", "centered", "scale"), [((67, 133), True, 1.0), ((3, 4096), False, 50.0)]
)
def test_norm_without_a_transpose(kernel_device, shape, centered, scale):
    x, gamma = random(kernel_device, *shape) + 3, random(kernel_device, shape[1])
    beta = random(kernel_device, shape[1]) if centered else None
    state = torch.tensor([[9.0, scale], [0, 0]], device=kernel_device)
    target = quantizer_for(Usage(None, QuantFormat(E4), True), *state, slot=1)
    torch.full((2**20,), torch.nan, device=kernel_device)  # what the allocator hands out next
    result, (mean, rstd) = normalize.kernel(x, gamma, beta, Norm(centered, 1e-5, 1.0), target)
    unit = x.double() - x.double().mean(1, keepdim=True) * centered
    inverse = (unit.square().mean(1) + 1e-5).rsqrt()
    exact = unit * inverse[:, None] * (gamma.double() + 1) + (beta.double() if centered else 0)
    amax, decoded = exact.abs().max().item(), dequantize(result.rowwise)
    assert error(rstd, inverse) < 1e-6 and (not centered or error(mean, x.double().mean(1)) < 1e-6)
    assert error(decoded[: shape[0], : shape[1]], exact) < 3e-2
    assert not decoded[shape[0] :].any() and not decoded[:, shape[1] :].any()
    assert result.rowwise.scale.item() == pytest.approx(amax / 448 if scale == 1 else 1 / scale)
    assert target.amax.tolist() == pytest.approx([0, amax])


@pytest.mark.parametrize("shape", [(67, 133), (300, 16), (9, 4096), (3, 9001), (1, 1), (2, 17000)])
@pytest.mark.parametrize("centered", [True, False], ids=["layer", "rms"])
@pytest.mark.sampled
def test_norm_backward(kernel_device, centered, shape):
    x, grad, addend = (random(kernel_device, *shape, dtype=torch.float32) for _ in range(3))
    gamma, norm = x[0] + 1, Norm(centered, 1e-2, 0.0)
    results = []
    for pick in SIDES:
        target = quantizer_for(Usage("float32"))
        y, statistics = pick(normalize)(x, gamma, gamma if centered else None, norm, target)
        grads = pick(normalize_backward)(grad, x, gamma, statistics, norm, addend)
        results.append([y.plain, *grads[: 2 + centered]])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@SHAPES
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("scaling", ["", *SCALINGS])
@pytest.mark.sampled
def test_activation(kernel_device, scaling, name, shape):
    if kernel_device.type == "cpu" and scaling != "delayed" and name not in ("gelu", "swiglu"):
        pytest.skip("the interpreter is slow, and only a compiler can make this differ")
    activation = activation_of(name, {"limit": 1.5} if name == "clamped_swiglu" else None)
    x = random(kernel_device, shape[0], shape[1] * (1 + activation.gated)) * 2
    grad = random(kernel_device, *shape)
    assert_matches(lambda pick, t: pick(activate)(x, activation, t), kernel_device, scaling)
    assert_matches(
        lambda pick, t: pick(activate_backward)(grad, x, activation, t),
        kernel_device,
        scaling,
        E4 if scaling == "rows" else E5,
        "float32" if name != "swiglu" else None,
    )


@SHAPES
@pytest.mark.parametrize("probability", [0.3, 1.0])
def test_dropout(kernel_device, probability, shape):
    x, residual = random(kernel_device, *shape), random(kernel_device, *shape)
    bias, seed = x[0], torch.tensor([2**61 + 12345], device=kernel_device)
    rate = Rate.of(probability)
    assert_matches(
        lambda pick, t: pick(dropout_add)(x, bias, residual, seed, rate, t), kernel_device, ""
    )
