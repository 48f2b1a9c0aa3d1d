"""``te.gemm``, Lamina's own GEMM kernels, and the layers' use of the table."""

import itertools
import warnings

import pytest
import torch

import lamina.pytorch as te
from lamina.common.gemm_problem import TORCH, LtConfig, SplitKConfig
from lamina.planning.gemm import store
from lamina.planning.gemm.candidates import split_k_configs
from lamina.planning.gemm.shapes import Shape
from lamina.planning.gemm.store import Platform, Result
from lamina.pytorch.matmul import routes
from lamina.pytorch.matmul.dense import rescale
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES
from tests.support.measure import error

SHAPES = [
    (1, 64, 32),
    (16, 128, 48),
    (17, 1030, 77),
    (100, 4096, 256),
    (0, 16, 16),
    (3, 0, 5),
    (3, 5, 0),
]


def int8(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def product(a, weight):
    return a.double() @ weight.double().t()


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_int8_is_exact(device, m, k, n):
    a, weight = int8(m, k, device=device), int8(n, k, device=device)
    a[:1], weight[:1] = -128, -127  # a sum that float32 cannot hold
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view(m, k)
    for left, right in ((a, weight), (shifted, weight.t().contiguous().t())):
        out = te.gemm(left, right)
        assert out.dtype == torch.int32 and out.is_contiguous()
        assert torch.equal(out.double(), product(a, weight))


def test_an_int8_sum_that_outgrows_int32_is_refused(device):
    a, weight = int8(2, 2**17 + 5, device=device), int8(3, 2**17 + 5, device=device)
    assert torch.equal(te.gemm(a, weight).double(), product(a, weight))
    a[1], weight[2] = -128, -128
    with pytest.raises(OverflowError, match="int32"):
        te.gemm(a, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 17])
def test_int8_without_nvmath(monkeypatch, table, m):
    monkeypatch.setattr(routes, "cublaslt", lambda: None)
    a, weight = int8(m, 100, device="cuda"), int8(30, 100, device="cuda")
    assert torch.equal(te.gemm(a, weight).double(), product(a, weight))


def test_int8_scales_and_leading_dimensions(device):
    a, weight = int8(2, 5, 72, device=device), int8(40, 72, device=device)
    rows, columns = torch.rand(2, 5, 1, device=device), torch.rand(80, device=device).half()[::2]
    exact = product(a, weight)
    out = te.gemm(a, weight, rows, columns)
    assert out.dtype == torch.float32 and error(out, exact * rows * columns) < 1e-6
    assert error(te.gemm(a, weight, rows[0, 0]), exact * rows[0, 0]) < 1e-6
    out = te.gemm(a, weight, column_scale=columns, out_dtype=torch.bfloat16)
    assert out.dtype == torch.bfloat16 and error(out, exact * columns) < 3e-3


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_fp8(device, m, k, n):
    a = torch.randn(m, k, device=device).to(torch.float8_e5m2)
    weight, half = (
        torch.randn(n, k, device=device).to(torch.float8_e4m3fn),
        torch.tensor(0.5, device=device),
    )
    assert te.gemm(a, weight).dtype == torch.bfloat16
    assert error(te.gemm(a, weight), product(a, weight)) < 4e-3
    assert error(te.gemm(a, weight, half, half), product(a, weight) / 4) < 4e-3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients(device, compiled):
    leaves = [
        torch.randn(size, device=device).bfloat16().requires_grad_()
        for size in ((3, 7, 40), (24, 40))
    ]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    function = torch.compile(te.gemm, backend="aot_eager", fullgraph=True) if compiled else te.gemm
    out, grad = function(*leaves), torch.randn(3, 7, 24, device=device).bfloat16()
    out.backward(grad)
    product(*exact).backward(grad.double())
    assert error(out, product(*exact)) < 3e-3
    assert all(error(leaf.grad, wide.grad) < 3e-3 for leaf, wide in zip(leaves, exact, strict=True))


def test_int8_compiles_with_changing_rows():
    function, weight = torch.compile(te.gemm, backend="aot_eager", fullgraph=True), int8(24, 40)
    for m in (5, 9):
        a, rows = int8(m, 40), torch.rand(m, 1)
        assert error(function(a, weight, rows), product(a, weight) * rows) < 1e-6


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((int8(4, 8), int8(4, 9)), {}, r"\(4, 8\).*\(4, 9\)"),
        ((int8(4, 8), torch.ones(4, 8)), {}, "one type"),
        ((int8(4, 8).int(), int8(4, 8).int()), {}, "a is torch.int32"),
        ((int8(4, 8), [1]), {}, "weight is a list"),
        ((int8(4, 8), int8(4, 8).to("meta")), {}, "meta"),
        ((int8(4, 8), int8(6, 8), torch.ones(6)), {}, "row_scale.*4 values"),
        ((int8(2, 5, 8), int8(6, 8), torch.ones(5, 2, 1)), {}, r"row_scale.*must be \(2, 5\)"),
        ((int8(4, 8), int8(6, 8), None, torch.ones(3, 2)), {}, r"column_scale.*must be \(6,\)"),
        ((int8(4, 8), int8(6, 8), None, 0.5), {}, "column_scale is float"),
        ((torch.ones(4, 8), torch.ones(6, 8), torch.ones(4)), {}, "row_scale is for int8"),
        ((int8(4, 8), int8(6, 8), torch.ones(4)), {"out_dtype": torch.int32}, "out_dtype"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        te.gemm(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "m", "block_m", "block_n", "splits"),
    [
        ("int8", 1, 16, 32, 1),
        ("int8", 70, 64, 64, 4),
        ("bf16", 20, 32, 32, 3),
        ("fp8", 64, 64, 64, 1),
    ],
)
@pytest.mark.sampled
def test_split_k_kernel(kernel_device, name, m, block_m, block_n, splits):
    problem = Shape(m, 1104, 80, name).problem()  # with 4 splits, the last has no share of K
    wanted = (block_m, block_n, splits)
    config = next(c for c in split_k_configs(problem) if (*c[:2], c.splits) == wanted)
    a, b = (int8(rows, 1104, device=kernel_device).to(DTYPES[problem.a.dtype]) for rows in (m, 80))
    scale = (torch.full((1,), 0.5, device=kernel_device),) if name == "fp8" else ()
    out = torch.ones(m, 80, dtype=DTYPES[problem.out], device=kernel_device)
    expected, bias, addend = product(a, b) / (4 if scale else 1), None, None
    if name != "int8":
        bias, addend = out[0] * torch.arange(80, device=kernel_device) * 1e3, out.normal_(0, 1e5)
        expected += bias.double() + addend.double()
    routes.split_k_route(problem, config)(Operand(a, *scale), Operand(b, *scale), out, bias, addend)
    assert error(out, expected) <= (0 if name == "int8" else 3e-3)


def test_rescale_kernel(kernel_device):
    sums = torch.randint(-(2**30), 2**30, (3, 600), dtype=torch.int32, device=kernel_device)
    rows, columns = torch.rand(3, device=kernel_device), torch.rand(600, device=kernel_device)
    expected = sums.double() * rows[:, None] * columns
    assert error(rescale(sums, rows, columns, torch.float32), expected) < 1e-6


@pytest.fixture
def routed(monkeypatch):
    """The choices that gave a route, in order."""
    choices, route = [], routes.Router.route

    def spy(self, choice):
        found = route(self, choice)
        choices.extend([choice] if found else [])
        return found

    monkeypatch.setattr(routes.Router, "route", spy)
    return choices


@pytest.mark.gpu
def test_only_entries_that_suit_are_used(table, routed):
    here, own = routes.platform(0), SplitKConfig(16, 32, 256, 1, 4, 4)
    entries = {8: own, 16: TORCH, 24: LtConfig(9999), 32: own._replace(block_n=33)}
    for m, choice in entries.items():
        store.add(table, here, Shape(m, 512, 64, "bf16"), Result(choice, 1))
    for other in (Platform("another GPU", here.cublas), here._replace(cublas=1)):
        store.add(table, other, Shape(40, 512, 64, "bf16"), Result(TORCH, 1))
    weight = torch.randn(64, 512, device="cuda").bfloat16()
    for m, offset in itertools.product((5, 9, 20, 30, 40), (0, 1)):
        a = torch.randn(m * 512 + offset, device="cuda").bfloat16()[offset:].view(m, 512)
        assert error(te.gemm(a, weight), product(a, weight)) < 3e-3
    assert routed == [own, TORCH, "default", "default", "default"]


@pytest.mark.gpu
def test_a_narrow_win_does_not_replace_a_kernel_that_it_never_met(table, routed):
    shape, weight = Shape(4096, 512, 2048, "bf16"), torch.ones(2048, 512, device="cuda").bfloat16()
    store.add(table, routes.platform(0), shape, Result(TORCH, 97, 100))
    for m in (4096, 8):
        te.gemm(weight.new_ones(m, 512), weight)
    assert routed == [TORCH, "default"]


@pytest.mark.gpu
def test_a_layer_uses_the_table_in_all_three_gemms(table, routed):
    for direction in ("forward", "dgrad", "wgrad"):
        shape = Shape(64, 512, 96, "bf16", direction)
        store.add(table, routes.platform(0), shape, Result(TORCH, 1))
    layer = te.Linear(512, 96, params_dtype=torch.bfloat16)
    x = torch.randn(56, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = layer(x)
    out.backward(torch.randn_like(out))
    assert routed == [TORCH] * 3
    assert error(out, product(x, layer.weight) + layer.bias) < 3e-3


@pytest.mark.gpu
def test_new_results_reach_a_layer_that_has_run_many_times(table, routed):
    layer = te.Linear(512, 96, params_dtype=torch.bfloat16)
    x = torch.randn(56, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = x.new_ones(56, 96)
    for _ in range(20):
        layer(x).backward(grad)
    for direction in ("forward", "dgrad", "wgrad"):
        shape = Shape(64, 512, 96, "bf16", direction)
        store.add(table, routes.platform(0), shape, Result(TORCH, 1))
    routes.forget()
    routed.clear()
    layer(x).backward(grad)
    assert routed == [TORCH] * 3


@pytest.mark.gpu
def test_a_damaged_table_warns_once_and_gemms_still_run(table):
    table.write_text('{"format": ')
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for m in (20, 30):
            a, weight = int8(m, 64, device="cuda"), int8(32, 64, device="cuda")
            assert torch.equal(te.gemm(a, weight).double(), product(a, weight))
    assert [str(table) in str(warning.message) for warning in caught] == [True]
