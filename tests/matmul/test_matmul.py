"""The GEMM behind the layers, against float64."""

import itertools
import random
import threading

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from lamina.common.formats import BLOCK, QuantFormat
from lamina.common.gemm_problem import SCALINGS
from lamina.pytorch.matmul import dense, routes
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime import device as devices
from tests.support import pretend
from tests.support.measure import error

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5, torch.float64: 1e-13}
FP8_UNITS = 1e-3  # they keep about 14 bits of a running sum
SHAPES = [
    (1, 256, 128),
    (50, 712, 120),
    (256, 640, 384),
    (3, 1, 5),
    (130, 128, 1),
    (0, 32, 16),
    (8, 0, 16),
]
EXTRAS = ["", "bias", "addend", "bias addend", "accumulate", "out"]


@pytest.fixture(
    params=[
        "cpu",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cublaslt", "torch", "emulated")),
    ]
)
def where(request, monkeypatch):
    """A device, with its GEMMs forced down one path."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    gpu = torch.device("cuda", 0)
    if request.param == "torch":
        monkeypatch.setattr(routes, "cublaslt", lambda: None)
    if request.param == "emulated":
        monkeypatch.setitem(devices.KNOWN, gpu, devices.capabilities(gpu)._replace(no_fp8="forced"))
    routes.forget()
    yield gpu
    routes.forget()


def cases(device, rng):
    """Every shape with every extra; a GPU gets a sample of those that need padding."""
    every = list(itertools.product(SHAPES, EXTRAS))
    if device.type == "cpu":
        return every
    return [case for case in every if case[0] == (256, 640, 384) or rng.random() < 0.3]


BLOCKS = {name: block for block, name in SCALINGS.items()}


def laid_out(values, layout):
    """The same numbers with other strides, or at an odd address."""
    if layout == "transposed":
        return values.t().contiguous().t()
    if layout == "unaligned":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "gaps":
        return values.new_empty(*values.shape[:-1], values.shape[-1] + 8)[..., 8:].copy_(values)
    if layout == "strided":
        return values.new_empty(*values.shape, 2)[..., 0].copy_(values)
    return values


def fp8(rows, k, dtype, scaling, device):
    """An operand with unequal scales, and the float64 numbers that it stands for."""
    fmt = QuantFormat(str(dtype), BLOCKS[scaling])
    data = torch.zeros(fmt.data_shape(rows, k))
    data[:rows, :k] = torch.randn(rows, k) * 20
    data, scale = data.to(dtype), torch.rand(fmt.scale_shape(rows, k)) / 20 + 0.01
    row, column = torch.arange(rows)[:, None], torch.arange(k)[None, :]
    factors = scale
    if scaling == "rows":
        factors = scale[column // BLOCK, row]
    if scaling == "tiles":
        factors = scale[row // BLOCK, column // BLOCK]
    values = data[:rows, :k].double() * factors.double()
    return Operand(data.to(device), scale.to(device), fmt.block), values


def compare(a, b, expected, dtype, extras, bound, layout="plain", **options):
    shape, device = tuple(expected.shape), a.data.device

    def noise(*size):
        return laid_out(torch.randn(size, dtype=dtype, device=device) * 4, layout)

    if "bias" in extras:
        options["bias"] = noise(shape[1])
        expected = expected + options["bias"].double().cpu()
    if "addend" in extras or extras == "accumulate":
        options["addend"] = noise(*shape)
        expected = expected + options["addend"].double().cpu()
    if extras in ("accumulate", "out"):
        options["out"] = (
            options["addend"] if extras == "accumulate" else noise(*shape).fill_(torch.nan)
        )
    kept = options["addend"].clone() if "addend" in extras else None
    result = matmul(a, b, shape, dtype, **options)
    if "out" in options:
        assert result is options["out"]
    else:
        assert result.is_contiguous() and result._base is None and result.dtype == dtype
    assert kept is None or torch.equal(kept, options["addend"])
    # A few elements can cancel, so the error is taken relative to a typical result.
    typical = expected.norm() + (a.data.shape[1] + 16) ** 0.5 * 2
    assert (result.double().cpu() - expected).norm() <= bound * typical, (shape, extras, layout)


@pytest.mark.parametrize(
    ("operands", "dtype"),
    [
        *((dtype, dtype) for dtype in BOUNDS),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_high_precision_with_any_shape_and_strides(where, operands, dtype):
    layouts, rng = ["plain", "transposed", "gaps", "unaligned", "strided"], random.Random(0)
    for (m, k, n), extras in cases(where, rng):
        x, weight = torch.randn(m, k).to(operands), torch.randn(n, k).to(operands)
        for choices in (layouts[:2], layouts):
            a, b = (Operand(laid_out(t.to(where), rng.choice(choices))) for t in (x, weight))
            expected = x.double() @ weight.double().t()
            compare(a, b, expected, dtype, extras, BOUNDS[dtype], rng.choice(choices))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "scalings", ["tensor tensor", "rows tiles", "tiles rows", "rows rows", "tiles tiles"]
)
@pytest.mark.sampled
def test_fp8_with_any_shape(where, scalings, dtype):
    rng, (left, right) = random.Random(0), scalings.split()
    for (m, k, n), extras in cases(where, rng):
        types = rng.choice([(E4, E4), (E4, E4), (E5, E4), (E4, E5), (E5, E5)])
        (a, x), (b, weight) = fp8(m, k, types[0], left, where), fp8(n, k, types[1], right, where)
        bound = BOUNDS[dtype] + (FP8_UNITS if where.type == "cuda" else 0)
        layout = rng.choice(["plain", "plain", "transposed", "unaligned", "strided"])
        compare(
            a, b, x @ weight.t(), dtype, extras, bound, layout, fast_accumulation=rng.random() < 0.5
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("m", "n"), [(1, 5), (48, 32)])
@pytest.mark.sampled
def test_fp8_with_a_very_long_reduction(where, m, n, dtype):
    k = 65536 + 1001
    (a, x), (b, weight) = fp8(m, k, E5, "tensor", where), fp8(n, k, E4, "tensor", where)
    for extras in EXTRAS:
        compare(a, b, x @ weight.t(), dtype, extras, BOUNDS[dtype] + FP8_UNITS)


@pytest.mark.parametrize("scaling", ["tensor", "rows"])
def test_fp8_at_odd_addresses(where, scaling):
    (a, x), (b, weight) = (fp8(128, 256, E4, scaling, where) for _ in range(2))
    a, b = (
        Operand(laid_out(t.data, "unaligned"), laid_out(t.scale, "unaligned"), t.block)
        for t in (a, b)
    )
    assert error(matmul(a, b, (128, 128), torch.float32), x @ weight.t()) < FP8_UNITS


@pytest.mark.parametrize("dtype", [E4, E5], ids=str)
def test_every_fp8_byte_is_decoded_and_nan_stays_visible(where, dtype):
    data = torch.zeros(256, 16, dtype=torch.uint8)
    data[:, 3] = torch.arange(256)
    one = torch.ones(1, device=where)
    a = Operand(data.view(dtype).to(where), one)
    b = Operand(torch.ones(16, 16, device=where).to(E4), one)
    result = matmul(a, b, (256, 16), torch.float32)[:, 0].cpu()
    torch.testing.assert_close(
        result, data[:, 3].view(dtype).float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("extras", EXTRAS)
def test_a_padded_product_is_cut_summed_and_rounded_once(kernel_device, dtype, extras):
    def noise(*size):
        return torch.randn(size, device=kernel_device).to(dtype)

    for (m, n), layout in [((3, 2100), "plain"), ((2, 5), "unaligned"), ((2, 16), "strided")]:
        product = torch.randn(4, n + 12, device=kernel_device)
        product[m:], product[:, n:] = torch.nan, torch.nan
        bias = laid_out(noise(n), layout) if "bias" in extras else None
        out = laid_out(noise(m, n), layout) if extras in ("accumulate", "out") else None
        addend = noise(m, n) if "addend" in extras else out if extras == "accumulate" else None
        expected = sum((t.float() for t in (bias, addend) if t is not None), product[:m, :n])
        result = dense._finish(product, (m, n), dtype, bias, addend, out)
        assert torch.equal(result, expected.to(dtype)) and (out is None or result is out)


@pytest.mark.compiles
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float32], ids=str)
def test_the_finish_of_a_padded_product_compiles(monkeypatch, wide):
    binaries, bias = pretend.compile_only(monkeypatch, (9, 0)), torch.ones(2100).bfloat16()
    dense._finish(torch.ones(4, 2112, dtype=wide), (1, 2100), bias.dtype, bias, bias[None], None)
    assert [binary.metadata.num_warps for binary in binaries] == [4]


def test_a_gradient_with_zero_strides(where):
    ones = torch.ones((), device=where, dtype=torch.bfloat16).expand(20, 32)
    weight = torch.randn(48, 32, device=where, dtype=torch.bfloat16)
    result = matmul(
        Operand(ones), Operand(weight), (20, 48), torch.bfloat16, addend=ones[:, :1].expand(20, 48)
    )
    assert error(result, (weight.double().sum(1) + 1).expand(20, 48)) < 4e-3


def test_fake_and_symbolic_tensors_take_the_reference(device):
    with FakeTensorMode():
        x = Operand(torch.empty(16, 32, dtype=E4, device=device), torch.empty(1, device=device))
        assert matmul(x, x, (9, 7), torch.bfloat16).stride() == (7, 1)

    def product(x, weight):
        return matmul(Operand(x), Operand(weight), (x.shape[0], weight.shape[0]), x.dtype)

    graph = make_fx(product, tracing_mode="symbolic")(torch.randn(5, 8), torch.randn(6, 8))
    x, weight = torch.randn(11, 4), torch.randn(3, 4)
    assert error(graph(x, weight), x.double() @ weight.double().t()) < 1e-6


@pytest.mark.gpu
def test_float32_obeys_the_precision_switch():
    x, weight = torch.randn(64, 256, device="cuda"), torch.randn(64, 256, device="cuda")
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        result = matmul(Operand(x), Operand(weight), (64, 64), torch.float32)
        errors[precision] = error(result, x.double() @ weight.double().t())
    assert errors["highest"] < 1e-6 < 1e-4 < errors["high"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2**19 + 48, 16, 4096), (2**19 + 48, 4096, 16), (2**24, 16, 16)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4], ids=str)
def test_huge_matrices(m, k, n, dtype):
    scale = (torch.ones(1, device="cuda"),) if dtype == E4 else ()
    x = torch.zeros(m, k, device="cuda", dtype=dtype)
    tail, weight = (torch.randn(rows, k, device="cuda").to(dtype) for rows in (64, n))
    x[-64:] = tail
    result = matmul(Operand(x, *scale), Operand(weight, *scale), (m, n), torch.bfloat16)
    assert error(result[-64:], tail.double() @ weight.double().t()) < 4e-3
    assert not result[:64].any()
    del x, result
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_values_and_nothing_synchronises():
    (a, x), (b, weight) = fp8(16, 8192, E4, "tensor", "cuda"), fp8(64, 8192, E4, "tensor", "cuda")
    matmul(a, b, (16, 64), torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would end the capture with an error
        result = matmul(a, b, (15, 64), torch.float32)
    a.scale.mul_(2)
    graph.replay()
    assert error(result, 2 * x[:15] @ weight.t()) < FP8_UNITS


@pytest.mark.gpu
def test_threads_do_not_see_each_others_scales():
    (a, x), (b, weight) = fp8(128, 256, E4, "tensor", "cuda"), fp8(128, 256, E4, "tensor", "cuda")
    operands, results = {factor: a._replace(scale=a.scale * factor) for factor in (1, 2, 4)}, {}

    def work(factor):
        results[factor] = [
            matmul(operands[factor], b, (128, 128), torch.float32) for _ in range(200)
        ]

    threads = [threading.Thread(target=work, args=(factor,)) for factor in operands]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for factor in operands:
        assert (
            error(torch.stack(results[factor]), (factor * x @ weight.t()).expand(200, -1, -1))
            < FP8_UNITS
        )


@pytest.mark.hopper
@pytest.mark.parametrize("n", [4096, 6144])
def test_big_fp8_gemms_with_the_tiles_that_replace_the_first_suggestion(n):
    one = torch.ones(1, device="cuda")
    x, weight = (torch.randn(rows, 4096, device="cuda").to(E4) for rows in (16384, n))
    addend = torch.randn(16384, n, device="cuda", dtype=torch.bfloat16) * 64
    a, b = Operand(x, one), Operand(weight, one)
    result = matmul(a, b, (16384, n), addend.dtype, addend=addend, fast_accumulation=True)
    rows = slice(60, None, 63)
    assert error(result[rows], x[rows].double() @ weight.double().t() + addend[rows]) < 4e-3


@pytest.mark.gpu
def test_every_small_token_count_in_all_three_gemms():
    """Nearby counts share cuBLASLt's choice of kernel."""
    weight = torch.randn(1536, 1024, device="cuda", dtype=torch.bfloat16)
    for tokens in range(127, 2050, 37):
        x, grad = (torch.randn(tokens, n, device="cuda").bfloat16() for n in (1024, 1536))
        for a, b in ((x, weight), (grad, weight.t()), (grad.t(), x.t())):
            result = matmul(Operand(a), Operand(b), (len(a), len(b)), a.dtype)
            assert error(result, a.double() @ b.double().t()) < 4e-3
