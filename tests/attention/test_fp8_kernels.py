"""What is particular to the FP8 kernels: the copies' bytes, long schedules and compiling once."""

import itertools
import math
import random

import pytest
import torch

pytest.importorskip("triton")

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.fp8 import calls, specs, units
from lamina.planning.fp8_attention import loses
from lamina.pytorch.attention import centring
from lamina.pytorch.attention.backends import fp8, reference
from lamina.pytorch.attention.backends.fp8_batch import Fp8Batch
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.runtime import device as devices
from lamina.pytorch.runtime.launch import launch
from tests.support import pretend
from tests.support.measure import error

GPU = torch.device("cuda", 0)
DENSE = AttentionProblem("bfloat16", 4, 2, 128, 128, 0.1, right=0, needs_grad=True, fp8="both")
PACKED = DENSE._replace(q_format="thd", kv_format="thd", padded=True)


def packed(lengths, device, size=128, dtype=torch.bfloat16):
    torch.manual_seed(0)
    cu = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    q, k, v = (torch.randn(sum(lengths), n, size, device=device).to(dtype) for n in (4, 2, 2))
    k[..., 7] += 9
    k[..., 8] *= 4
    k[500::700] *= 8  # a block with such a key has a step for each
    return AttentionInputs(q, k, v, cu_q=cu, cu_kv=cu, starts_q=cu, starts_kv=cu)


def both_ways(problem, inputs):
    out, lse, *_ = fp8.forward(problem, inputs)
    return out, lse, *fp8.backward(problem, inputs, out, lse, inputs.q.flip(0).contiguous())[:3]


def assert_matches_the_emulation(problem, inputs):
    out, lse, *_ = results = both_ways(problem, inputs)
    dout = inputs.q.flip(0).contiguous()
    expected = (
        *reference.forward(problem, inputs, Fp8Batch)[:2],
        *reference.backward(problem, inputs, out, lse, dout, Fp8Batch)[:3],
    )
    errors = [error(*pair) for pair in zip(results, expected, strict=True)]
    assert all(e < 2e-2 for e in errors), errors
    return results


@pytest.mark.parametrize(
    ("size", "keeps"),
    [
        (128, True),
        (64, False),
        *[pytest.param(*case, marks=pytest.mark.gpu) for case in ((128, False), (64, True))],
    ],
)
@pytest.mark.slow
def test_every_copy_holds_the_emulated_values(kernel_device, size, keeps):
    """ptxas has corrupted transposed FP8 stores before."""
    problem, inputs = (
        PACKED._replace(qk_size=size, v_size=size),
        packed((0, 140), kernel_device, size),
    )
    inputs.k[100, 1] *= 20  # so that its block cannot share a step
    given = {}

    def spy(spec, *tensors):
        if not spec.maps:
            return launch(spec, *tensors)
        given[spec.kernel.fn.__name__] = dict(zip(spec.kernel.arg_names, tensors, strict=False))
        return [
            torch.zeros(b.shape, dtype=torch.bfloat16, device=kernel_device) for b in spec.outputs
        ]

    results = calls.forward(spy, problem, inputs.sizes(problem), 2, inputs, keeps)
    calls.backward(spy, problem, inputs.sizes(problem), 2, inputs, results, inputs.q)
    forward, backward = given.values()
    q, k, v = (t.float().transpose(0, 1)[None] for t in inputs[:3])
    batch = Fp8Batch(problem, inputs._replace(q=q, k=k, v=v), None)
    units = backward["records"][2:, :4].T[..., None, None]

    def rows(copy, unit, chunk=0, order=(2, 1, 3)):
        x = copy.float()
        if chunk:
            x = x.view(-1, size, chunk).mT.reshape(
                -1, 4 if order[2:] else 8, 2, *[2] * len(order[2:]), size
            )
            x = x.permute(0, *order, -1)
        x = x.reshape(-1, 3 * 128, size)
        assert not x[:, :128].any() and not x[:, 268:].any()
        return x[None, :, 128:268] * unit.repeat_interleave(len(x) // 2, 0)

    q, k = (forward[name] * forward[f"{name}_steps"][:, None] for name in "qk")
    assert error(rows(q, math.log(2) / problem.scale / units[1]), batch.q) < 2e-3
    assert error(rows(k, units[1]), batch.k) < 2e-3
    assert (forward["k_steps"].view(2, 3, 128)[:, 1:, 0] > 0).tolist() == [
        [True] * 2,
        [False, True],
    ]
    for name in ("q", "q_steps", "k", "k_steps"):
        assert torch.equal(forward[name], backward[name])
    assert torch.equal(rows(forward["v"], units[2], 128), batch.v)
    assert torch.equal(rows(backward["v"], units[2]), batch.v)
    assert error(rows(backward["k_transposed"], units[1], 64, (2, 1)), batch.plain_k) < 2e-3
    assert torch.equal(rows(backward["q_transposed"], units[0], 8192 // size), batch.plain_q)
    dout = rows(backward["dout"], units[3])
    assert torch.equal(rows(backward["dout_transposed"], units[3], 8192 // size), dout)
    assert error(dout, batch.plain_q) < 1e-4


def test_centring_leaves_each_row_its_probabilities(kernel_device):
    inputs = packed((0, 70, 9), kernel_device)
    sizes = inputs.sizes(PACKED)
    spec = units.survey_spec(*specs.tokens_of(PACKED, sizes), *[t.stride() for t in inputs[:2]])
    records, _ = launch(spec, *inputs[:2], *[inputs.cu_q] * 4)
    lse = reference.forward(PACKED, inputs).lse
    centred, shifted = centring.centred(PACKED, inputs, lse, records)
    assert centred.k[..., 7].abs().max() < 5 < inputs.k[..., 7].min() + 1
    assert (shifted - reference.forward(PACKED, centred).lse).abs().max() < 0.02


@pytest.mark.hopper
@pytest.mark.parametrize("processors", [1, 7])
def test_programs_that_take_many_tiles(monkeypatch, processors):
    """With few programs every ring laps many times, and the work is divided in other ways."""
    monkeypatch.setitem(
        devices.KNOWN, GPU, devices.capabilities(GPU)._replace(processors=processors)
    )
    inputs = packed(random.Random(0).choices((0, 0, 1, 70, 128, 130, 700), k=90), GPU)
    for left, right in [(-1, 0), (-1, -1), (200, 0)]:
        assert_matches_the_emulation(PACKED._replace(left=left, right=right), inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [128, 64])
def test_a_full_gpu_repeats_its_results(size):
    """A race would show as a change. Only dQ's order of summation is free."""
    problem = DENSE._replace(heads=16, kv_heads=8, qk_size=size, v_size=size)
    inputs = AttentionInputs(
        *(torch.randn(5, 2100, n, size, device=GPU).bfloat16() for n in (16, 8, 8))
    )
    first = assert_matches_the_emulation(problem, inputs)
    for out, lse, dq, dk, dv in [both_ways(problem, inputs) for _ in range(10)]:
        assert all(map(torch.equal, (out, lse, dk, dv), (*first[:2], *first[3:])))
        assert error(dq, first[2]) < 3e-3


@pytest.mark.hopper
@pytest.mark.parametrize("gain", [30, 1e3, 2e3, 1e6])
def test_huge_scores_choose_the_keys_of_the_emulation(gain):
    """Blocks with different steps round their levels differently."""
    q, k, v = (torch.randn(1, 1024, n, 128, device=GPU) for n in (4, 2, 2))
    inputs = AttentionInputs(*(x.bfloat16() for x in (q * gain, k * gain, v)))
    found = fp8.forward(DENSE, inputs).out.float()
    wanted = reference.forward(DENSE, inputs, Fp8Batch).out.float()
    wrong = ~((found - wanted).norm(dim=3) < 0.05 * wanted.norm(dim=3))
    assert found.isfinite().all() and wrong.float().mean() < 0.005  # a tie may round otherwise


@pytest.mark.parametrize(
    ("problem", "sizes", "slower"),
    [
        (DENSE, Sizes(4, 4096, 4096), False),
        (DENSE._replace(right=-1), Sizes(4, 16, 32768), True),
        (DENSE, Sizes(64, 512, 512), True),
        (DENSE._replace(left=128), Sizes(1, 32768, 32768), True),
        (PACKED, Sizes(2, 32768, 32768), False),
        (PACKED, Sizes(256, 32768, 32768), True),
    ],
)
def test_short_sequences_stay_in_high_precision(problem, sizes, slower):
    assert bool(loses(problem, sizes)) == slower


@pytest.mark.compiles
def test_no_length_or_mask_compiles_anything_again(monkeypatch, tmp_path):
    binaries, counts = pretend.compile_only(monkeypatch, (9, 0), metadata_in=tmp_path), []
    for lengths, left in [((1,), -1), ((64,) * 16, 1), ((333, 7, 0), 16)]:
        both_ways(PACKED._replace(left=left), packed(lengths, "cpu"))
        counts.append(len({id(binary) for binary in binaries if binary.name != "_add_shares"}))
    assert len(set(counts)) == 1
    assert all(binary.metadata.shared <= 227 << 10 for binary in binaries)


@pytest.mark.hopper
def test_a_long_sum_of_like_terms_keeps_its_size(monkeypatch):
    """The tensor cores alone lose 2% of it for every thousand terms, here most of it."""
    monkeypatch.setitem(devices.KNOWN, GPU, devices.capabilities(GPU)._replace(processors=1))
    q, k = (torch.ones(1, n, h, 128, device=GPU).bfloat16() for n, h in ((2**15, 4), (128, 2)))
    problem, inputs = DENSE._replace(right=-1), AttentionInputs(q, k, k)
    out, lse, *_ = fp8.forward(problem, inputs)
    dout = 1 + torch.rand_like(q)
    dv = fp8.backward(problem, inputs, out, lse, dout).dv
    assert error(dv, torch.full_like(dv, 2 * 2**15 * 1.5 / 128)) < 0.03
