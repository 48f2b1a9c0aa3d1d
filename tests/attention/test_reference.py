"""What is particular to the ``reference`` back end, and to the operator around every back end."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import profile

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch import DotProductAttention
from lamina.pytorch.attention.backends import dense_batch, reference
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from tests.attention import oracle
from tests.attention.scenario import Call
from tests.attention.variants import VARIANTS
from tests.support.measure import error

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.float64, 1e-7)])
def test_wide_types_in_many_small_blocks(monkeypatch, name, dtype, bound):
    """ALiBi's slopes and a learnable sink are float32, which bounds the float64 results."""
    monkeypatch.setitem(dense_batch._BLOCK_SCORES, "cpu", 2**11)
    scenario = replace(VARIANTS[name], dtype=dtype)
    q_lengths, kv_lengths = (
        ((45, 9, 45), (30, 41, 30)) if scenario.padded else ((45,) * 2, (50,) * 2)
    )
    kv_lengths = kv_lengths if scenario.cross else q_lengths
    call = Call(replace(scenario, q_lengths=q_lengths, kv_lengths=kv_lengths), CPU)
    exact = call.expected(torch.float64)
    for key, result in call.run("reference").items():
        assert error(result, exact[key]) < bound, key


@pytest.mark.parametrize("window", [None, (3000, 0)])
@pytest.mark.sampled
def test_memory_is_linear_on_the_cpu(window):
    x = torch.randn(4096, 1, 1, 8, requires_grad=True)
    with profile(profile_memory=True) as trace:
        DotProductAttention(1, 8, window_size=window)(x, x, x).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) < 4096**2 * 4 / 4


def test_a_bias_of_minus_infinity_hides_keys_and_whole_rows(target):
    q, k, v = (target.randn(1, 40, 4, 64) for _ in range(3))
    allow = torch.rand(40, 40, device=target.device) < 0.5
    allow[::3] = False
    module = DotProductAttention(4, 64, qkv_format="bshd", attn_mask_type="no_mask")
    bias = {"core_attention_bias": allow[None, None].to(q).log()}
    out = target.attend(module, q, k, v, core_attention_bias_type="post_scale_bias", **bias)[0]
    exact = oracle.attend(q[0].double(), k[0].double(), v[0].double(), allow)[0].flatten(1)
    results = [(t, *torch.autograd.grad(t.sum(), (q, k, v))) for t in (out, exact)]
    assert all(error(*pair) < 0.01 for pair in zip(*results, strict=True))


def huge_bias_faults(backend, device, hidden):
    """Left padding as an additive mask: the first rows see only hidden keys, all alike."""
    scenario = replace(VARIANTS["bias"], mask="padding_causal", padding="offsets")
    if device.type == "cpu":
        scenario = replace(scenario, heads=(1, 1), q_lengths=(66, 9), kv_lengths=(66, 9))
    call = Call(scenario, device)
    call.leaves["bias"].detach()[..., :6] = hidden
    call.leaves["k"].detach()[:, :6] = 0  # Whether scores survive the addition depends on the type.
    return call.faults(backend)


@pytest.mark.parametrize("hidden", [-1e6, -1e9, torch.finfo(torch.bfloat16).min])
def test_rows_of_hugely_negative_bias_are_still_normalised(device, hidden):
    assert not huge_bias_faults("reference", device, hidden)


@pytest.mark.slow
def test_the_triton_kernels_normalise_such_rows_too(kernel_device):
    for hidden in (-1e9, torch.finfo(torch.bfloat16).min):
        assert not huge_bias_faults("triton", kernel_device, hidden)


@pytest.mark.parametrize("name", ["left_padding", "wide_heads"])
def test_sinks_are_applied_for_a_back_end_that_lacks_them(monkeypatch, name):
    monkeypatch.setattr(reference, "FEATURES", reference.FEATURES - {"sinks"})
    assert not Call(VARIANTS[name].drawn(1, 70), CPU).faults("reference")


def test_backward_takes_an_output_and_lse_that_cover_more_keys(target):
    """Each half of the keys gives its own dk and dv, and its share of dq."""
    from lamina.pytorch.attention.backends import load

    q, k, v, dout = (target.randn(2, 256, 4, 64).detach() for _ in range(4))
    target.require(DotProductAttention(4, 64, qkv_format="bshd", attn_mask_type="no_mask"), q, k, v)
    problem = AttentionProblem("bfloat16", 4, 4, 64, 64, 0.125, needs_grad=True)
    out, lse, *_ = reference.forward(problem, AttentionInputs(q, k, v))
    whole = reference.backward(problem, AttentionInputs(q, k, v), out, lse, dout)
    backend = load(target.backend)
    first, second = (
        backend.backward(problem, AttentionInputs(q, *half), out, lse, dout)
        for half in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    )
    assert error(backend.forward(problem, AttentionInputs(q, k, v)).lse, lse) < 1e-5
    assert error(first.dq + second.dq, whole.dq) < 0.01
    for name in ("dk", "dv"):
        joined = torch.cat((getattr(first, name), getattr(second, name)), 1)
        assert error(joined, getattr(whole, name)) < 0.01


@pytest.mark.slow
def test_varying_packed_batches_compile_once():
    torch.compiler.reset()
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, offsets in enumerate(([0, 3, 9, 11], [0, 20, 21, 22, 30], [0, 5, 17])):
        cu = torch.tensor(offsets, dtype=torch.int32)
        qkv = [torch.randn(offsets[-1], 2, 8, requires_grad=True) for _ in range(3)]
        keywords = {"cu_seqlens_q": cu, "cu_seqlens_kv": cu, "max_seqlen_q": offsets[-1]}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outs = compiled(*qkv, **keywords), module(*qkv, **keywords)
        torch.testing.assert_close(*([o, *torch.autograd.grad(o.sum(), qkv)] for o in outs))
