"""What is particular to the Gluon kernels: long schedules, wide offsets and the self-check."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper import calls, division, forms, passes, plan, specs
from lamina.pytorch.attention.backends import hopper, reference
from lamina.pytorch.attention.backends.protocol import AttentionInputs, like_rows
from lamina.pytorch.runtime import device as devices
from lamina.pytorch.runtime import self_check
from lamina.pytorch.runtime.launch import launch
from tests.attention.scenario import Call, Scenario
from tests.support import pretend
from tests.support.measure import error

GPU = torch.device("cuda", 0)
DENSE = AttentionProblem("bfloat16", 4, 2, 128, 128, 0.1, right=0, needs_grad=True)
PACKED = DENSE._replace(q_format="thd", kv_format="thd", padded=True)
KINDS = {
    "causal": Scenario(heads=(8, 2), sizes=(128, 128)),
    "causal_single_heads": Scenario("sbhd", heads=(3, 3), packing="h3d"),
    "window": Scenario(mask="causal_bottom_right", sizes=(128, 128), cross=True, window=(200, 0)),
    "unmasked": Scenario(mask="no_mask", heads=(6, 1), cross=True),
    "gaps": Scenario("thd", "padding_causal", heads=(4, 1), sizes=(128, 128), padding="gaps"),
    "padded_band": Scenario("bshd", "padding", cross=True, window=(150, 40)),
    "dropout": Scenario(sizes=(128, 128), cross=True, window=(201, 0), dropout=0.25),
    "heads_of_72": Scenario("sbhd", "no_mask", heads=(3, 3), sizes=(72, 72), packing="h3d"),
    "heads_of_96": Scenario("thd", "padding_causal", sizes=(96, 40), softcap=2.0, padding="gaps"),
    "latent": Scenario("thd", "padding_causal", heads=(4, 1), sizes=(192, 128), window=(300, 0)),
    "wide": Scenario(sizes=(256, 256), softmax="off-by-one"),
    "wide_dropout": Scenario("thd", "padding", sizes=(200, 256), cross=True, dropout=0.2),
    "wide_capped": Scenario(
        "thd", "padding_causal", sizes=(256, 256), window=(300, 0), softcap=2.0
    ),
    "wide_values": Scenario("sbhd", heads=(4, 1), sizes=(80, 192)),
    "wide_alibi": Scenario(mask="causal_bottom_right", sizes=(192, 96), cross=True, bias="alibi"),
    "alibi": Scenario(mask="padding_causal_bottom_right", heads=(6, 2), cross=True, bias="alibi"),
    "shared_bias": Scenario(mask="no_mask", cross=True, bias="post_scale_bias", bias_axes="hq"),
    "key_bias": Scenario(mask="no_mask", cross=True, bias="post_scale_bias", bias_axes="b"),
    "whole_bias": Scenario(
        mask="padding", sizes=(128, 128), window=(77, 9), bias="pre_scale_bias", dropout=0.1
    ),
}


def both_ways(backend, problem, inputs):
    out, lse, *_ = backend.forward(problem, inputs)
    return out, *backend.backward(problem, inputs, out, lse, out)[:3]


def assert_matches(problem, inputs):
    results = both_ways(hopper, problem, inputs)
    for actual, expected in zip(results, both_ways(reference, problem, inputs), strict=True):
        assert error(actual, expected) < 1e-2
    return results


def with_processors(monkeypatch, count):
    facts = devices.capabilities(GPU)._replace(processors=count)
    monkeypatch.setitem(devices.KNOWN, GPU, facts)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", KINDS)
def test_programs_that_take_many_tiles(monkeypatch, kind):
    """With few programs every ring laps many times, and the work is divided in other ways."""
    scenario = KINDS[kind]
    q_lengths = (700, 0, 129, 385) if scenario.padded else (641, 641)
    kv_lengths = (300, 64, 0, 900) if scenario.padded else (513, 513)
    lengths = {"q_lengths": q_lengths, "kv_lengths": kv_lengths if scenario.cross else q_lengths}
    call = Call(replace(scenario, **lengths), GPU)
    for processors in (1, 7):
        with_processors(monkeypatch, processors)
        assert not call.faults("hopper")


@pytest.mark.hopper
def test_more_sequences_than_one_chunk_of_the_plan(monkeypatch):
    with_processors(monkeypatch, 3)
    monkeypatch.setattr(division, "_LONGEST_UNPAIRED", 8)  # pairs only the longer sequences
    lengths = random.Random(0).choices((0, 0, 1, 70, 130, 390), k=150)
    cu = integers([0, *itertools.accumulate(lengths)], GPU)
    q, k, v = (torch.randn(sum(lengths), n, 128, device=GPU).bfloat16() for n in (4, 2, 2))
    assert_matches(PACKED, AttentionInputs(q, k, v, cu_q=cu, cu_kv=cu, starts_q=cu, starts_kv=cu))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "dropout"),
    [((64, 64), 0), ((128, 128), 0.1), ((72, 72), 0), ((192, 128), 0), ((256, 256), 0)],
)
def test_a_full_gpu_repeats_its_results(sizes, dropout):
    """A race would show as a change. Only dQ's order of summation is free."""
    problem = DENSE._replace(
        heads=16, kv_heads=8, qk_size=sizes[0], v_size=sizes[1], dropout=dropout
    )
    heads = ((16, sizes[0]), (8, sizes[0]), (8, sizes[1]))
    q, k, v = (torch.randn(5, 2100, *head, device=GPU).bfloat16() for head in heads)
    inputs = AttentionInputs(q, k, v, seed=torch.tensor([3], device=GPU) if dropout else None)
    first = assert_matches(problem, inputs)
    for out, dq, dk, dv in [both_ways(hopper, problem, inputs) for _ in range(10)]:
        assert all(map(torch.equal, (out, dk, dv), (first[0], *first[2:])))
        assert error(dq, first[1]) < 1e-4


@pytest.mark.hopper
@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_beyond_32_bits(far_axis):
    shape, strides = [2, 130, 4, 128], [130 * 512, 512, 128, 1]
    strides[far_axis] = 2**31 // (shape[far_axis] - 1) // 512 * 512 + 2**17
    q = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=GPU)
    q.copy_(torch.randn(shape))
    assert_matches(DENSE, AttentionInputs(q, q[:, :, 2:], q[:, :, 1::2]))


@pytest.mark.hopper
@pytest.mark.parametrize("gain", [1e2, 3e3, 1e6])
def test_huge_scores_give_the_right_output_and_finite_gradients(gain):
    q, k, v = (torch.randn(1, 300, n, 128, device=GPU).bfloat16() for n in (4, 2, 2))
    inputs = AttentionInputs(q * gain, k * gain, v)
    results = both_ways(hopper, DENSE, inputs)
    assert error(results[0], reference.forward(DENSE, inputs).out) < 1e-2
    assert all(result.isfinite().all() for result in results)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [64, 128])
def test_a_wide_unaligned_bias_with_rows_that_hide_every_key(size):
    problem = DENSE._replace(qk_size=size, v_size=size, right=-1)
    problem = problem._replace(bias="post_scale_bias", needs_bias_grad=True)
    q, k, v = (torch.randn(2, 197, n, size, device=GPU).bfloat16() for n in (4, 2, 2))
    bias = torch.randn(1, 1, 197, 197, device=GPU).mT
    bias[:, :, 3], bias[:, :, 4], bias[:, :, 5] = -1e9, torch.finfo().min, -torch.inf
    inputs, dout, results = AttentionInputs(q, k, v, bias), torch.randn_like(q), []
    for backend in (hopper, reference):
        attended = backend.forward(problem, inputs)
        out, lse, correction = attended.out, attended.lse, attended.correction
        scaled = (dout * like_rows(problem, correction)).bfloat16().contiguous()
        results.append((out, correction, *backend.backward(problem, inputs, out, lse, scaled)))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype and actual.shape == expected.shape
        assert error(actual, expected) < 1e-2


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("problem", "fault"), [(DENSE, None), (PACKED, None), (PACKED, "wrong"), (DENSE, "raises")]
)
def test_an_untried_triton_is_checked_once(monkeypatch, problem, fault):
    runs, honest = [], hopper.backward

    def backward(*arguments):
        runs.append(arguments)
        if fault == "raises":
            raise RuntimeError("it did not compile")
        gradients = honest(*arguments)
        return gradients._replace(dk=gradients.dk * 2) if fault else gradients

    monkeypatch.setattr(hopper, "backward", backward)
    monkeypatch.setattr(self_check, "TRIED_TRITONS", ())
    self_check._outcome.cache_clear()
    if fault:
        with pytest.warns(UserWarning, match="steps aside"):
            assert "self-check" in hopper.declines(problem, Sizes(1, 9, 9), GPU)[0]
    assert bool(hopper.declines(problem, Sizes(3, 50, 50), GPU)) == bool(fault)
    assert len(runs) == 1
    self_check._outcome.cache_clear()


@pytest.mark.parametrize("sequences", [1, 5, 150])
def test_the_plan_lists_each_sequence_once_within_bounds(kernel_device, sequences):
    rng, rows = random.Random(sequences), 700
    choices = [-(2**31), -4, 2**31 - 1, *range(0, 900, 50)]
    cu, starts = (rng.choices(choices, k=sequences + 1) for _ in range(2))
    offsets = (integers(cu, kernel_device), integers(starts, kernel_device))
    (table,) = launch(plan.plan_spec(sequences, rows, rows, 3, 400, 128), *offsets, *offsets)
    begins = [min(max(start, 0), rows) for start in starts]
    lengths = [min(max(cu[n + 1] - cu[n], 0), rows - begins[n]) for n in range(sequences)]
    extents = [[begins[n] + length, length] * 2 for n, length in enumerate(lengths)]
    assert sorted(table[:, 2:].tolist()) == sorted([*e, n] for n, e in enumerate(extents))
    units = (table[:, 3] / torch.where(table[:, 5] > 400, 256, 128)).ceil()
    assert torch.equal(table[:, 0], (3 * units).cumsum(0).int())
    assert (table[:64, 5].diff() <= 0).all()


def test_only_padding_is_cleared(kernel_device):
    cu, starts = [0, 40, 40, 41, 70], [2, 45, 45, 50, 90]
    values = torch.ones(100, 2, 64, dtype=torch.float16, device=kernel_device)
    lse = torch.ones(2, 100, device=kernel_device)
    offsets = (integers(cu, kernel_device), integers(starts, kernel_device))
    launch(plan.clear_spec("thd", 4, 100, 2, 64), values, None, lse, *offsets)
    real = torch.zeros(100, dtype=torch.bool, device=kernel_device)
    real[[*range(2, 42), 45, *range(50, 79)]] = True
    assert torch.equal(values, real[:, None, None].expand_as(values).half())
    assert torch.equal(lse, torch.where(real, 1, -torch.inf).expand_as(lse))


@pytest.mark.parametrize(("batch", "kv_heads", "is_split"), [(4, 8, False), (1, 1, True)])
def test_a_group_is_split_only_when_the_gpu_would_idle(batch, kv_heads, is_split):
    problem = DENSE._replace(heads=32, kv_heads=kv_heads)
    layouts = specs.Layouts(*((2**24, 2**12, 128, 1),) * 3)
    main = specs.backward_specs(problem, Sizes(batch, 4096, 4096), layouts, 132)[0].main
    assert main.grid[0] >= 128
    assert (main.outputs[0].shape[-2] > kv_heads) == is_split


@pytest.mark.parametrize(
    ("changes", "sizes", "reason"),
    [
        ({"dtype": "float32"}, Sizes(1, 9, 9), "not float32"),
        ({"qk_size": 264, "v_size": 264}, Sizes(1, 9, 9), "not 264"),
        ({"v_size": 36}, Sizes(1, 9, 9), "not 36"),
        ({"bias": "post_scale_bias", "qk_size": 192}, Sizes(1, 9, 9), "up to 128"),
        ({"alibi": True, "softcap": 3.0}, Sizes(1, 9, 9), "only one of"),
        ({}, Sizes(1, 9, 2**30), "at most"),
        ({}, Sizes(0, 9, 9), "at least one sequence"),
    ],
)
def test_what_is_declined(changes, sizes, reason):
    (given,) = calls.declines(PACKED._replace(**changes), sizes)
    assert reason in given


def test_every_problem_that_is_taken_has_its_forms():
    sizes, chances = forms.WIDTHS, (0.0, 0.1)
    for qk, v, dropout, bias_bytes in itertools.product(sizes, sizes, chances, (0, 2, 4)):
        problem = DENSE._replace(qk_size=qk, v_size=v, dropout=dropout)
        if bias_bytes:
            problem = problem._replace(bias="post_scale_bias", needs_bias_grad=True)
        if not calls.declines(problem, Sizes(1, 9, 9)):
            assert forms.forward_form(problem, bias_bytes).qk == qk
            parts = forms.backward_forms(problem, bias_bytes)
            assert [sum(getattr(f, name) for f in parts) for name in ("dq", "dkv")] == [1, 1]


@pytest.mark.parametrize("sizes", [(72, 40), (192, 128)])
def test_the_passes_take_any_head_sizes(kernel_device, sizes):
    problem = DENSE._replace(dtype="float16", qk_size=sizes[0], v_size=sizes[1], dropout=0.5)
    out, dout = torch.randn(2, 2, 37, 4, sizes[1], device=kernel_device).half()
    delta, sums, counters = launch(passes.before_spec(problem, Sizes(2, 37, 37)), out, dout)
    assert error(delta, (out.double() * dout).sum(-1).transpose(1, 2) / 2) < 1e-5
    assert sums.shape == (2, 4, 37, sizes[0]) and not sums.any() and not counters.any()

    exact = torch.randn(2, 37, 4, sizes[0], device=kernel_device)
    sums.copy_(exact.transpose(1, 2).unflatten(-1, (-1, 4, 2)).mT.flatten(-3))
    (dq,) = launch(passes.after_spec(problem, Sizes(2, 37, 37), exact.shape), sums)
    assert error(dq, exact * 0.2) < 1e-3

    adder = passes.add_shares_spec((2, 37, 2, sizes[0]), "float16", 4, sizes[1])
    for total, shares in zip(launch(adder, dq, out), (dq, out), strict=True):
        assert error(total, shares.double().unflatten(2, (2, 2)).sum(3)) < 1e-3


@pytest.mark.compiles
@pytest.mark.parametrize("size", [64, 128])
def test_one_binary_a_direction_serves_every_length_and_mask(monkeypatch, tmp_path, size):
    binaries = pretend.compile_only(monkeypatch, (9, 0), metadata_in=tmp_path)
    for rows, batch, heads, left in [(1, 1, 1, -1), (1024, 16, 16, 1), (333, 7, 6, 16)]:
        problem = PACKED._replace(heads=heads, kv_heads=1, qk_size=size, v_size=size, left=left)
        q = torch.zeros(rows, heads, size, dtype=torch.bfloat16)
        cu = torch.zeros(2 * batch + 1, dtype=torch.int32)[batch:]
        inputs = AttentionInputs(q, q[:, :1], q[:, :1], None, None, None, None, cu, cu, cu, cu)
        both_ways(hopper, problem, inputs)
    distinct = {id(binary): binary for binary in binaries}.values()
    names = [binary.name for binary in distinct]
    # Padding is cleared by one binary in each direction.
    assert len(names) == len(set(names)) + 1
    assert all(binary.metadata.shared <= 227 << 10 for binary in distinct)
