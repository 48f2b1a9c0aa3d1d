"""FP8 attention as a user meets it: the kernels on a Hopper GPU, and their emulation on a CPU."""

from dataclasses import replace

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from tests.attention import oracle
from tests.attention.scenario import Call, Scenario
from tests.support.measure import error, qdq

DPA = Float8CurrentScaling(fp8_dpa=True)
WIDE = {"sizes": (128, 128)}
KINDS = {
    "causal": Scenario(heads=(8, 2), **WIDE),
    "window": Scenario(mask="causal_bottom_right", cross=True, window=(200, 0), **WIDE),
    "one_buffer": Scenario("sbhd", "no_mask", heads=(3, 3), packing="h3d", scale=0.05, **WIDE),
    "gaps": Scenario("thd", "padding_causal", heads=(4, 1), padding="gaps", **WIDE),
    "packed_cross": Scenario("thd", "padding_causal_bottom_right", cross=True, **WIDE),
    "padded_band": Scenario("bshd", "padding", torch.float16, cross=True, window=(150, 40)),
    "holes": Scenario("sbhd", "padding_causal", torch.float16, heads=(6, 1), padding="holes"),
}
# One rounding errs by 2.7% in E4M3 and by 5.3% in E5M2, and errors add up in squares. The output
# and dV have two of the first kind behind them; dQ and dK have three, and one of the second. The
# scores add under 2%.
BOUNDS = {"out": 0.045, "dv": 0.045, "dq": 0.085, "dk": 0.085}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def device(request):
    return torch.device(request.param)


def normal(device, *shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, torch.bfloat16)


def sample(device, length=300):
    """q, k, v and the output's gradient."""
    return [normal(device, 1, length, h, 128, seed=n) for n, h in enumerate((4, 2, 2, 4))]


def attention(**options):
    return te.DotProductAttention(4, 128, 2, qkv_format="bshd", **options)


def both_ways(module, q, k, v, dout, recipe=DPA, backend="fp8", **arguments):
    leaves = [t.detach().requires_grad_() for t in (q, k, v)]
    with te.autocast(recipe=recipe), te.attention_backend(backend):
        out = module(*leaves, **arguments)
    return out, *torch.autograd.grad(out, leaves, dout.view_as(out))


def errors(results, *tensors):
    return [
        error(*pair) for pair in zip(results, oracle.causal_sequences(*tensors, [0]), strict=True)
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_and_mask_against_float64(kind, device):
    for seed in range(6 if device.type == "cuda" else 1):
        scenario = KINDS[kind].drawn(seed, 300)
        # One long sequence, so that the error is an average.
        longer = {
            "q_lengths": tuple(
                n + 130 * (not scenario.padded or i == 0) for i, n in enumerate(scenario.q_lengths)
            ),
            "kv_lengths": tuple(
                n + 130 * (not scenario.padded or i == 0) for i, n in enumerate(scenario.kv_lengths)
            ),
        }
        call = Call(replace(scenario, **longer), device)
        with te.autocast(recipe=DPA):
            results = call.run("fp8")
        for name, exact in call.expected(torch.float64).items():
            assert 0.01 < error(results[name], exact) < BOUNDS[name], (seed, name)
            side = call.queries if name in ("out", "dq") else call.keys
            assert not results[name][~side.real].any(), (seed, name)


def with_one_scale_a_tensor(q, k, v, dout):
    """Exact attention on inputs rounded as the hybrid format does: a floor for its error."""
    return oracle.causal_sequences(*map(qdq, (q, k, v)), qdq(dout, torch.float8_e5m2), [0])


@pytest.mark.parametrize(
    "outliers", ["spikes", "channels", "other_channels", "offset", "tokens", "sharp"]
)
def test_outliers_cost_less_than_with_one_scale_a_tensor(outliers, device):
    q, k, _, _ = tensors = sample(device)
    for seed, t in enumerate((q, k)):
        if outliers == "spikes":
            t += (
                10
                * normal(device, *t.shape, seed=seed + 7)
                * (normal(device, *t.shape, seed=seed + 9) > 2.5)
            )
        elif outliers == "channels":
            t[..., 5::64] *= 6
        elif outliers == "other_channels":
            t[..., 5 + seed :: 64] *= 16
        elif outliers == "tokens":
            t[:, 20 + seed :: 100] *= 10
        elif outliers == "sharp":
            t *= 3
    if outliers == "offset":
        k[..., 3::16] += 20
    ours = errors(both_ways(attention(), *tensors), *tensors)
    floor = errors(with_one_scale_a_tensor(*tensors), *tensors)
    assert all(a < b for a, b in zip(ours, floor, strict=True)), (ours, floor)


@pytest.mark.parametrize("gain", [3, 30, 1000])
def test_a_huge_key_costs_its_neighbours_no_precision(gain, device):
    """It is the last, which the mask hides from all the queries that count."""
    q, k, v, dout = tensors = sample(device, 120)
    k[:, -1] *= gain
    dout[:, -1] = 0
    results = both_ways(attention(), *tensors)
    exact = oracle.causal_sequences(q, k, v, dout, [0])
    for name, found, wanted in zip(("out", "dq", "dk", "dv"), results, exact, strict=True):
        assert error(found[:, :-1], wanted[:, :-1]) < BOUNDS[name], name


def test_magnitudes_do_not_matter(device):
    q, k, v, dout = sample(device)
    plain = both_ways(attention(), q, k, v, dout)
    scaled = both_ways(attention(), q * 2**20, k / 2**20, v * 2**30, dout / 2.0**70)
    for a, b, power in zip(scaled, plain, (30, -60, -20, -70), strict=True):
        assert error(a.double() / 2.0**power, b) < 2e-3


@pytest.mark.parametrize("gain", [0, 1e2, 1e3, 2e3, 1e6])
def test_scores_of_any_size_give_finite_results(gain, device):
    q, k, v, dout = sample(device, 1024 if device.type == "cuda" else 300)
    out, *grads = both_ways(attention(), q * gain, k * gain, v, dout)
    assert all(grad.isfinite().all() for grad in grads)
    assert out.abs().max() <= 1.07 * v.abs().max() and error(out[0, 0, :128], v[0, 0, 0]) < 0.04


@pytest.mark.parametrize("which", range(4))
def test_an_overflow_shows_in_its_sequence_and_in_no_other(which, device):
    tensors = [torch.cat((t, t)) for t in sample(device, 140)]
    tensors[which][1, 70, 0, 9] = torch.inf
    _, dq, dk, _ = results = both_ways(attention(), *tensors)
    assert dq[1].isnan().any() and dk[1].isnan().any()
    assert all(result[0].isfinite().all() for result in results)


@pytest.mark.slow
def test_a_sink_token_leaves_the_other_keys_their_weight(device):
    """Each of them has less than E4M3 can hold beside the sink's, but together they have 2%."""
    q, k, v = (
        torch.zeros(1, n, h, 128, dtype=torch.bfloat16, device=device)
        for n, h in ((1, 4), (2**15, 2), (2**15, 2))
    )
    q[..., 0], k[0, 0, :, 0], v[0, 1:], v[0, 0, :, ::2] = 8, 20, 1, 1
    with te.autocast(recipe=DPA), te.attention_backend("fp8"):
        out = attention(attn_mask_type="no_mask")(q, k, v)
    assert 0.01 < out[0, 0, 1] < 0.05 and abs(out[0, 0, 0] - 1) < 0.01


@pytest.mark.parametrize("how", ["NVTE_FP8_DPA_BWD", "bf16_backward"])
def test_backward_in_high_precision(how, device, monkeypatch):
    tensors, arguments = sample(device), {"bf16_backward": how == "bf16_backward"}
    tensors[1][..., 3] += 4  # which centring takes out of the scores, but must leave in their sum
    full = both_ways(attention(), *tensors)
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", str(int(how == "bf16_backward")))
    half = both_ways(attention(), *tensors, **arguments)
    assert torch.equal(half[0], full[0]) and max(errors(half, *tensors)[1:]) < 0.04


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_an_offset_of_the_keys_does_not_reach_dq_in_high_precision(kind, device, monkeypatch):
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    lengths = (70, 0, 41) if KINDS[kind].padded else (70, 70)
    call = Call(replace(KINDS[kind], q_lengths=lengths, kv_lengths=lengths), device)
    call.leaves["k"].data[..., 3] += 100
    with te.autocast(recipe=DPA):
        results = call.run("fp8")
    for name, exact in call.expected(torch.float64).items():
        assert error(results[name], exact) < 0.06, name


def test_the_environment_can_keep_attention_out_of_fp8(monkeypatch):
    q, k, v, _ = sample("cpu", 9)
    module = attention()
    plain = module(q, k, v)
    assert "fp8" not in module.explain(q, k, v)
    with te.autocast(recipe=DelayedScaling(fp8_dpa=True)):
        rounded = module(q, k, v)
        assert module.explain(q, k, v).startswith("fp8 would run")
        monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "Float8CurrentScaling")
        assert torch.equal(module(q, k, v), rounded) and not torch.equal(rounded, plain)
        monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "F16")
        assert torch.equal(module(q, k, v), plain)
        assert "fp8 declines: NVTE_DPA_FP8_RECIPE=F16" in module.explain(q, k, v)
        monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "DelayedScaling")
        with pytest.raises(NotImplementedError, match="NVTE_DPA_FP8_RECIPE=DelayedScaling"):
            module(q, k, v)
        monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "FP4")
        with pytest.raises(ValueError, match="NVTE_DPA_FP8_RECIPE"):
            module(q, k, v)
    assert module.get_extra_state().numel() == 0
    with te.attention_backend("fp8"), pytest.raises(ValueError, match="fp8_dpa"):
        module(q, k, v)


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (32, {}, "not 32"),
        (64, {"softmax_type": "off-by-one"}, "sinks"),
        (64, {"softcap": 9}, "softcap"),
    ],
)
def test_other_calls_run_in_high_precision_and_say_so(size, options, reason):
    module, x = te.DotProductAttention(2, size, **options), normal("cpu", 9, 1, 2, size)
    plain = module(x, x, x)
    with te.autocast(recipe=DPA):
        assert torch.equal(module(x, x, x), plain)
        lines = module.explain(x, x, x).splitlines()
    assert any(line.startswith("fp8 declines") and reason in line for line in lines)


@pytest.mark.parametrize(
    "how", ["checkpoint", "replay", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_a_layer_gives_the_same_results_however_it_runs(how, device):
    torch.manual_seed(0)
    layer = te.MultiheadAttention(
        256, 2, attention_dropout=0, qkv_format="bshd", params_dtype=torch.bfloat16, device=device
    )
    x, dy = (normal(device, 1, 144, 256, seed=n).requires_grad_() for n in range(2))

    def step(run, recipe=Float8CurrentScaling(fp8_dpa=True, fp8_mha=True), backend="fp8"):  # noqa: B008
        with te.autocast(recipe=recipe), te.attention_backend(backend):
            y = run(x)
        return y, *torch.autograd.grad(y, x, dy)

    first = step(layer)
    for a, b in zip(first, step(layer, Float8CurrentScaling(), "reference"), strict=True):
        assert 0.005 < error(a, b) < 0.12
    run = {
        "checkpoint": lambda x: te.checkpoint(layer, x, use_reentrant=False),
        "replay": layer,
        "compile": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }[how]
    for _ in range(20 if how == "replay" and device.type == "cuda" else 1):
        y, dx = step(run)
        assert torch.equal(y, first[0]) and error(dx, first[1]) < 0.01


def test_quantized_tensors_go_in_and_come_out():
    module, x = te.DotProductAttention(2, 64), normal("cpu", 16, 1, 3, 2, 64).requires_grad_()
    packed = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, "cpu")(x)
    plain = packed.dequantize().detach().requires_grad_()
    assert type(module(qkv_layer=plain, fp8_output=True)) is torch.Tensor
    with te.autocast(recipe=DPA):
        out, expected = module(qkv_layer=packed, fp8_output=True), module(qkv_layer=plain)
    assert isinstance(out, te.QuantizedTensor) and error(out.dequantize(), qdq(expected)) < 4e-3
    grads = torch.autograd.grad((out.dequantize().sum(), expected.sum()), (x, plain))
    assert torch.equal(*grads)


def test_the_emulation_of_a_sample_of_zeros_without_a_gradient_gives_zeros():
    *qkv, grad = [normal("cpu", 8, 2, 2, 64, seed=n) for n in range(4)]
    for tensor in (*qkv, grad):
        tensor[:, 0] = 0
    with te.autocast(recipe=DPA):
        out = te.DotProductAttention(2, 64)(*[t.requires_grad_() for t in qkv])
    for found in torch.autograd.grad(out, qkv, grad.flatten(2)):
        assert not found[:, 0].any() and found[:, 1].isfinite().all()
