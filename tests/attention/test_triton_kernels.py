"""What is particular to the general Triton kernels. test_sweep.py covers their results on a GPU."""

import random
from dataclasses import replace

import pytest
import torch

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention import backends
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.runtime import launch
from tests.attention.scenario import Call, Scenario
from tests.attention.variants import VARIANTS
from tests.support import pretend
from tests.support.measure import error

INTERPRETED = [
    *("gaps_bottom_right", "holes_cross", "wide_heads", "odd_heads", "float32", "arbitrary"),
    *("packed_key_bias", "slopes_softcap", "dropout", "widest_heads"),
]
PACKED = AttentionProblem("bfloat16", 2, 1, 64, 64, 0.125, "thd", "thd", right=0, padded=True)
SHARED_MEMORY = {(8, 6): 99 << 10, (9, 0): 227 << 10}  # 8.0 and 8.9 get the same kernels as 8.6


def both_ways(problem, inputs, backend="triton"):
    kernels = backends.load(backend)
    out, lse, *_ = kernels.forward(problem, inputs)
    return out, *kernels.backward(problem, inputs, out, lse, out)


def packed_inputs(problem, rows, cu, starts, device):
    shapes = ((2, problem.qk_size), (1, problem.qk_size), (1, problem.v_size))
    dtype = getattr(torch, problem.dtype)
    q, k, v = (torch.randn(rows, *shape, device=device).to(dtype) for shape in shapes)
    cu, starts = (torch.tensor(t, dtype=torch.int32, device=device) for t in (cu, starts))
    return AttentionInputs(q, k, v, cu_q=cu, cu_kv=cu, starts_q=starts, starts_kv=starts)


@pytest.mark.slow
@pytest.mark.parametrize("kernel_device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", INTERPRETED)
def test_variant_in_the_interpreter(kernel_device, name):
    scenario = VARIANTS[name]
    heads = (2, 1) if scenario.heads[0] > scenario.heads[1] else (1, 1)
    q_lengths, kv_lengths = ((66, 0, 3), (35, 2, 70)) if scenario.padded else ((66,), (35,))
    kv_lengths = kv_lengths if scenario.cross else q_lengths
    if name in ("float32", "dropout", "packed_key_bias"):  # the interpreter's costliest
        q_lengths = kv_lengths = (35, 3) if name == "float32" else (66, 3)
    scenario = replace(scenario, heads=heads, q_lengths=q_lengths, kv_lengths=kv_lengths)
    assert not Call(scenario, kernel_device).faults("triton")


@pytest.mark.parametrize("window", [(0, 0), (63, 1), (64, 64), (129, 62)])
@pytest.mark.sampled
def test_windows_at_the_edges_of_tiles(kernel_device, window):
    lengths = {"q_lengths": (193,), "kv_lengths": (257,)}
    scenario = Scenario(mask="no_mask", heads=(1, 1), cross=True, window=window, **lengths)
    assert not Call(scenario, kernel_device).faults("triton")


def test_a_large_uneven_bias_and_mask_are_read_in_place(kernel_device, monkeypatch):
    monkeypatch.setattr(backends.load("triton"), "_in_runs", lambda table, q: table)
    scenario = replace(VARIANTS["arbitrary"], heads=(2, 1), q_lengths=(35,), kv_lengths=(67,))
    call = Call(scenario, kernel_device)
    call.arguments["attention_mask"] = call.arguments["attention_mask"].mT.contiguous().mT
    assert not call.faults("triton")


@pytest.mark.slow
@pytest.mark.versions
def test_rows_ahead_of_the_first_sequence_are_zeroed(kernel_device):
    inputs = packed_inputs(PACKED, 200, [0, 20, 25], [130, 160, 200], kernel_device)
    results = zip(both_ways(PACKED, inputs), both_ways(PACKED, inputs, "reference"), strict=True)
    for actual, expected in list(results)[:4]:
        assert not actual[:130].any()
        assert error(actual, expected) < 1e-2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_bad_offsets_touch_nothing_outside_the_tensors(kernel_device, monkeypatch, seed):
    """Every tensor lies between fences of NaN, which must be neither read nor overwritten."""
    fences = []

    def fenced(tensor):
        whole = tensor.new_full((tensor.numel() + 2**17,), torch.nan)
        fences.extend((whole[: 2**16], whole[-(2**16) :]))
        return whole[2**16 : -(2**16)].view(tensor.shape).copy_(tensor)

    allocate = launch._allocate
    monkeypatch.setattr(launch, "_allocate", lambda *args: fenced(allocate(*args).zero_()))
    choices = [-(2**31), -70, -1, 0, 1, 30, 64, 89, 90, 91, 200, 2**31 - 1]
    rng = random.Random(seed)
    cu, starts = rng.choices(choices, k=5), rng.choices(choices, k=5)
    inputs = packed_inputs(PACKED, 90, cu, starts, kernel_device)
    inputs = inputs._replace(q=fenced(inputs.q), k=fenced(inputs.k), v=fenced(inputs.v))
    assert all(result.isfinite().all() for result in both_ways(PACKED, inputs)[:4])
    assert all(fence.isnan().all() for fence in fences)


def test_huge_scores_give_finite_gradients(kernel_device):
    inputs = packed_inputs(PACKED, 40, [0, 40], [0, 40], kernel_device)
    inputs = inputs._replace(q=inputs.q * 1e6, k=inputs.k * 1e6)
    results = both_ways(PACKED, inputs)[:4]
    assert error(results[0], both_ways(PACKED, inputs, "reference")[0]) < 1e-2
    assert all(result.isfinite().all() for result in results)


@pytest.mark.gpu
def test_backward_gives_the_same_bits_every_time():
    scenario = Scenario(bias="post_scale_bias", bias_axes="q", q_lengths=(700,) * 3)
    call = Call(scenario, torch.device("cuda", 0))
    first = call.run("triton")
    for _ in range(5):
        assert all(torch.equal(t, first[name]) for name, t in call.run("triton").items())


@pytest.mark.gpu
def test_rows_whose_offsets_pass_32_bits():
    problem = PACKED._replace(q_format="bshd", kv_format="bshd", padded=False)
    storage = torch.empty(1, 130, 2**18 + 1, 64, dtype=torch.bfloat16, device="cuda")
    views = storage[:, :, :4].normal_().split((2, 1, 1), 2)
    expected = both_ways(problem, AttentionInputs(*(t.clone() for t in views)), "reference")
    for actual, wanted in zip(
        both_ways(problem, AttentionInputs(*views))[:4], expected, strict=False
    ):
        assert error(actual, wanted) < 1e-2


@pytest.mark.compiles
def test_lengths_heads_and_windows_cause_no_compilation(monkeypatch, tmp_path):
    binaries = pretend.compile_only(monkeypatch, (9, 0), metadata_in=tmp_path)
    for rows, batch, left, size in [(1, 1, -1, 64), (16, 16, 1, 40), (333, 7, 16, 8)]:
        problem = PACKED._replace(left=left, qk_size=size)
        offsets = [0] * (batch + 1)
        both_ways(problem, packed_inputs(problem, rows, offsets, offsets, "cpu"))
        q = torch.zeros(batch, rows, 2, 64, dtype=torch.bfloat16)
        dense = AttentionProblem("bfloat16", 2, 2, 64, 64, 1.0, left=left, sinks=True)
        both_ways(dense, AttentionInputs(q, q, q, sinks=torch.zeros(3)[1:]))
    assert len({id(binary) for binary in binaries}) == 3


@pytest.mark.compiles
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("has_tables", [False, True])
@pytest.mark.slow
def test_kernels_fit_shared_memory(monkeypatch, tmp_path, capability, size, has_tables):
    """A float32 bias and a mask, both aligned and so prefetched, take the most."""
    binaries = pretend.compile_only(monkeypatch, capability, metadata_in=tmp_path)
    problem = AttentionProblem("bfloat16", 1, 1, size, size, 1.0)
    q = torch.zeros(1, 16, 1, size, dtype=torch.bfloat16)
    inputs, bias = AttentionInputs(q, q, q), torch.zeros(1, 1, 16, 16)
    if has_tables:
        problem = problem._replace(bias="post_scale_bias", mask=True)
        inputs = inputs._replace(bias=bias, mask=bias.bool())
    if has_tables or capability != (9, 0):  # tests/kernels/test_checks.py measures the others
        both_ways(problem, inputs)
    if not has_tables:
        cu = torch.tensor([0, 16], dtype=torch.int32)
        inputs = inputs._replace(cu_q=cu, cu_kv=cu, page_table=cu[None, :1])
        for tokens in (0, 128 * 128 // size):
            paged = problem._replace(kv_format="paged", padded=True, decode_tokens=tokens)
            backends.load("triton").forward(paged, inputs)
    needs = [(binary.name, binary.metadata.shared) for binary in binaries]
    assert all(shared <= SHARED_MEMORY[capability] for _, shared in needs), needs
