"""The fused GEMMs compile once, and are tried before their first use on another Triton."""

import pytest
import torch

pytest.importorskip("triton")

from lamina.common.formats import QuantFormat, Usage
from lamina.common.prologue import activation_of
from lamina.pytorch.fused.slopes import Slopes
from lamina.pytorch.matmul import activated, comparison
from lamina.pytorch.matmul.comparison import Variant
from lamina.pytorch.matmul.epilogues import (
    Product,
    fused_backward,
    fused_forward,
    plain_backward,
    plain_forward,
)
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime import self_check
from tests.support import pretend
from tests.support.measure import error

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SWIGLU, GELU = activation_of("swiglu", None), activation_of("gelu", None)
VALUES = Usage(None, QuantFormat("float8_e4m3fn"), True, True)
GRADIENTS = Usage(None, QuantFormat("float8_e5m2"), True, True)
FORWARD = Variant(SWIGLU, (E4M3, E4M3), torch.bfloat16, VALUES, backward=False, fast=True)
BACKWARD = Variant(SWIGLU, (E5M2, E4M3), torch.bfloat16, GRADIENTS, backward=True, fast=False)
PLAIN = Variant(SWIGLU, (torch.bfloat16,) * 2, torch.bfloat16, Usage("bfloat16"), False, False)
VARIANTS = [
    FORWARD,
    FORWARD._replace(activation=GELU, bias=True),
    FORWARD._replace(delayed=False, keeps=False, usage=VALUES._replace(columnwise=False)),
    BACKWARD,
    BACKWARD._replace(delayed=False),
    BACKWARD._replace(activation=GELU, usage=GRADIENTS._replace(sums="float32")),
    PLAIN._replace(bias=True),
    PLAIN._replace(activation=GELU, backward=True, usage=Usage("bfloat16", sums="bfloat16")),
]


@pytest.mark.parametrize(
    ("rows", "width", "depth", "fused"),
    [
        (8448, 4096, 1024, True),  # eight tiles for each multiprocessor
        (8320, 4096, 1024, False),
        (8448, 4160, 1024, False),
        (8448, 4096, 1008, False),
    ],
)
def test_only_large_products_get_an_epilogue(monkeypatch, rows, width, depth, fused):
    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=132)
    a, b = (Operand(torch.empty(n, depth, dtype=torch.bfloat16)) for n in (rows, width))
    assert activated._suits(Product(a, b, (rows, width), torch.bfloat16, False), width) == fused


@pytest.mark.compiles
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_token_count_compiles_anything_that_the_trial_did_not(monkeypatch, tmp_path, variant):
    binaries = pretend.compile_only(monkeypatch, (9, 0), metadata_in=tmp_path)
    comparison.compare(variant, torch.device("cpu"))
    tried, one = set(map(id, binaries)), torch.ones(1)
    total = 256 * (1 + variant.activation.gated)
    for rows in (1, 64, 128, 4096, 4099):
        shape = rows, 256 if variant.backward else total
        sides = zip(shape, variant.factors, strict=True)
        factors = [Operand(torch.empty(n, 1024, dtype=kind), one) for n, kind in sides]
        bias = torch.empty(total, dtype=variant.dtype) if variant.bias else None
        product = Product(*factors, shape, variant.dtype, variant.fast, bias)
        quantizer = quantizer_for(variant.usage, *[one, one] if variant.delayed else [])
        if variant.usage.format is None and variant.backward:
            source = torch.empty(rows, total, dtype=variant.dtype)
            plain_backward(product, source, variant.activation, variant.usage.sums, True)
        elif variant.usage.format is None:
            plain_forward(product, variant.activation, variant.keeps)
        elif variant.backward:
            scales = torch.empty(total // 64, rows, dtype=torch.bfloat16)
            slopes = Slopes(torch.empty(rows, total, dtype=E4M3), scales)
            fused_backward(product, slopes, variant.activation, quantizer)
        else:
            fused_forward(product, variant.activation, quantizer, variant.keeps)
    assert {binary.name for binary in binaries if id(binary) not in tried} == set()
    assert all(binary.metadata.shared <= 227 << 10 for binary in binaries)


@pytest.mark.hopper
@pytest.mark.parametrize("variant", VARIANTS)
def test_sound_kernels_pass_the_trial(variant):
    actual, expected = comparison.compare(variant, torch.device("cuda", 0))
    assert all(a is e or error(a, e) < 0.04 for a, e in zip(actual, expected, strict=True))


@pytest.mark.hopper
@pytest.mark.parametrize("faulty", [False, True])
def test_an_untried_triton_is_checked_once(monkeypatch, faulty):
    trials, fused = [], []

    def tried(product, *arguments):
        trials.append(product)
        return fused_forward(product._replace(b=product.b._replace(scale=scale)), *arguments)

    scale = torch.full((1,), 0.25 if faulty else 0.125, device="cuda")
    monkeypatch.setattr(comparison, "fused_forward", tried)
    monkeypatch.setattr(activated, "fused_forward", lambda *a: fused.append(a) or fused_forward(*a))
    monkeypatch.setattr("lamina.planning.mlp.FEWEST_WAVES", 0)
    monkeypatch.setattr(self_check, "TRIED_TRITONS", ())
    self_check._outcome.cache_clear()
    a, b = (Operand(torch.randn(256, 1024, device="cuda").to(E4M3), scale) for _ in range(2))
    product = Product(a, b, (256, 256), torch.bfloat16, True)
    quantizer = quantizer_for(VALUES, torch.ones_like(scale), torch.zeros_like(scale))
    if faulty:
        with pytest.warns(UserWarning, match="steps aside"):
            activated.activated(product, SWIGLU, quantizer, "slopes")
    result, _ = activated.activated(product, SWIGLU, quantizer, "slopes")
    self_check._outcome.cache_clear()
    gate, factor = (dequantize(a).double() @ dequantize(b).double().T).chunk(2, 1)
    assert error(dequantize(result.rowwise), torch.nn.functional.silu(gate) * factor) < 0.03
    assert (len(trials), len(fused)) == (1, not faulty)
