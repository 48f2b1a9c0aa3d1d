"""The tuner on a GPU."""

import itertools

import pytest
import torch
from typer.testing import CliRunner

import lamina
import lamina.pytorch as te
from lamina.cli import app
from lamina.common.gemm_problem import DEFAULT
from lamina.planning.gemm import paddle, store
from lamina.planning.gemm.candidates import explore
from lamina.planning.gemm.shapes import Shape
from lamina.pytorch.matmul import routes
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES
from lamina.pytorch.tuning import rig, sweep

pytestmark = pytest.mark.gpu


def test_tunes_every_type_and_skips_what_does_not_fit(table, tmp_path):
    sheet = tmp_path / "shapes.csv"
    sheet.write_text(
        "m,k,n,dtype\n3,1000,1030,int8\n130,1024,2048,fp8\n200,1032,1024,fp16\n99999,8192,8192,int8\n"
    )
    arguments = ["tune", str(sheet), "--backward", "--max-memory", "400MiB", "--budget", "0.02"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "Skipped 99999 8192 8192 int8: it needs" in result.output
    assert len(store.read(table)[routes.platform(0)]) == 7
    stored = table.read_bytes()
    assert CliRunner().invoke(app, arguments).exit_code == 0 and table.read_bytes() == stored
    a, weight = (torch.randint(-128, 128, (rows, 1000), device="cuda").char() for rows in (2, 1030))
    assert torch.equal(te.gemm(a, weight).double(), a.double() @ weight.double().t())


@pytest.mark.parametrize(
    ("refused", "code", "message"),
    [
        (lambda choice: choice == DEFAULT, 0, "the untuned kernel was refused"),
        (lambda choice: True, 1, "every kernel was refused"),
    ],
)
def test_refused_kernels_give_a_message(table, monkeypatch, refused, code, message):
    def refuse(*arguments):
        raise routes.cublaslt().lt.cuBLASLtError(15)

    route = routes.Router.route
    monkeypatch.setattr(routes.Router, "route", lambda r, c: refuse if refused(c) else route(r, c))
    arguments = ["tune", "--k", "1024", "--n", "2048", "--m", "256", "--budget", "0"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code and message in result.output


def test_buffers_stay_out_of_pytorchs_allocator_and_are_freed_on_an_interrupt(table, monkeypatch):
    from cuda.bindings import driver

    from lamina.vendor import device_memory

    calls = []
    for name in ("cuMemAlloc", "cuMemFree"):
        real = getattr(driver, name)
        monkeypatch.setattr(
            device_memory.driver, name, lambda x, n=name, f=real: calls.append(n) or f(x)
        )

    def interrupt(shape, result):
        if shape.m == 8192:
            raise KeyboardInterrupt

    sweep.tune([Shape(256, 2048, 2048, "int8")], table, interrupt, budget=0)  # PyTorch's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(KeyboardInterrupt):
        sweep.tune([Shape(m, 2048, 4096, "int8") for m in (512, 8192)], table, interrupt, budget=0)
    assert torch.cuda.max_memory_allocated() - before < 2 << 20
    assert calls == ["cuMemAlloc", "cuMemFree"] * 2


@pytest.mark.parametrize("dtype", ["int8", "bf16"])
def test_one_wrong_or_unwritten_element_fails_the_check(dtype):
    problem = Shape(2050, 256, 4112, dtype).problem()
    with rig.arena(rig.footprint(problem).total) as memory:
        timer = rig.Rig(memory, problem)
        honest = timer._route(DEFAULT)

        def wrong(a, b, out, *terms):
            honest(a, b, out, *terms)
            out[-1, -1] += 1 if dtype == "int8" else 4

        timer._routes.update(wrong=wrong, idle=lambda *arguments: None)
        assert [timer.is_correct(name) for name in (DEFAULT, "idle", "wrong")] == [
            True,
            False,
            False,
        ]


@pytest.mark.parametrize("dtype", ["int8", "fp8", "bf16"])
def test_paddles_interface_searches_appends_and_replays(tmp_path, dtype):
    path, k, n = tmp_path / "search.csv", torch.tensor([1024, 2048]), [2048, 1024]
    found = lamina.tune_cublaslt_gemm(k, n, 16, 32, dtype, True, False, path)
    assert [row[:3] for row in found] == [
        (m, *pair) for pair in ((1024, 2048), (2048, 1024)) for m in (16, 32)
    ]
    assert paddle.read(path) == found
    replayed = lamina.tune_cublaslt_gemm(k, n, 16, 32, dtype, False, True, path)
    assert [row[:11] for row in replayed] == [row[:11] for row in found]
    assert paddle.read(path) == found
    with pytest.warns(UserWarning, match="no line"):
        assert len(lamina.tune_cublaslt_gemm([1024], [2048], 64, 64, dtype, False, True, path)) == 1


@pytest.mark.parametrize("dtype", ["int8", "fp8", "bf16"])
def test_whatever_is_enumerated_is_right_or_refused_at_fewer_rows_and_with_terms(dtype):
    tuned = Shape(512, 2048, 1040, dtype).problem()
    plan = routes.Router(tuned, 0).plan
    times = {algorithm.config(): 1.0 for algorithm in plan.suggestions(8)}
    for config in itertools.islice(explore(plan.spaces(), times), 300):
        times[config] = 1.0 if plan.algorithm(config) else None
    configs = [config for config, time in times.items() if time][:48]
    scale = (torch.ones(1, device="cuda"),) if dtype == "fp8" else ()
    x, weight = (
        torch.randn(rows, 2048, device="cuda").mul(8).to(DTYPES[tuned.a.dtype])
        for rows in (512, 1040)
    )
    terms, errors = dtype != "int8", []
    for m in (1, 387):
        router = routes.Router(tuned._replace(m=m, bias=terms, addend=terms), 0)
        expected, bias, addend = x[:m].double() @ weight.double().t(), None, None
        if terms:
            bias, addend = (
                torch.randn(size, device="cuda").bfloat16() * 2048 for size in (1040, (m, 1040))
            )
            expected += bias.double() + addend.double()
        for route in filter(None, map(router.route, configs)):
            out = torch.zeros(m, 1040, dtype=DTYPES[tuned.out], device="cuda")
            route(Operand(x[:m], *scale), Operand(weight, *scale), out, bias, addend)
            errors.append((out - expected).norm() / expected.norm())
    assert len(errors) > 16
    assert torch.stack(errors).max() <= (4e-3 if terms else 0)
