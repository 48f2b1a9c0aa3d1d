"""Kinds of fault that attention back ends are prone to."""

from dataclasses import replace

import pytest
import torch

import lamina.pytorch as te
from tests.attention.scenario import Call
from tests.attention.variants import VARIANTS
from tests.support.measure import error


def prepared(target, name, lengths=(130, 70), kv_lengths=None, **changes):
    scenario = replace(VARIANTS[name], **changes)
    if not scenario.padded:
        lengths = (lengths[0],) * len(lengths)
    scenario = replace(scenario, q_lengths=lengths, kv_lengths=kv_lengths or lengths)
    call = Call(scenario, target.device)
    target.require(call.module, *call.qkv, **call.arguments)
    return call


def assert_alike(actual, expected):
    """Equal, but for the order in which a GPU adds gradients up."""
    assert actual.keys() == expected.keys()
    assert torch.equal(actual["out"], expected["out"])
    for name, result in actual.items():
        assert error(result, expected[name]) < 2e-3, name


@pytest.mark.parametrize("name", ["causal", "gaps"])
@pytest.mark.parametrize("form", ["zero strides", "transposed", "unaligned"])
def test_output_gradient_of_any_strides(target, name, form):
    call = prepared(target, name, (128, 70))
    dout = call.dout
    call.dout = {
        "zero strides": dout.new_ones(()).expand_as(dout),
        "transposed": dout.movedim(0, -1).contiguous().movedim(-1, 0),
        "unaligned": torch.cat((dout.new_zeros(1), dout.flatten()))[1:].view_as(dout),
    }[form]
    assert not call.faults(target.backend)


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize(
    ("packing", "kv_heads"), [("3hd", 4), ("h3d", 4), ("2hd", 4), ("h2d", 2), ("hsd", 2)]
)
def test_gradients_of_inputs_that_are_views(target, layout, packing, kv_heads):
    """At whole tiles, which the sweep seldom draws, and where cuDNN takes another path."""
    name = "gaps" if layout == "thd" else "causal"
    options = {"layout": layout, "packing": packing, "heads": (4, kv_heads)}
    lengths = (16, 16) if target.device.type == "cpu" else (128, 128)
    assert not prepared(target, name, lengths, **options).faults(target.backend)


@pytest.mark.parametrize("name", ["causal", "gaps", "gaps_bottom_right", "packed_band"])
def test_huge_scores_give_no_nan(target, name):
    call = prepared(
        target, name, (192, 1, 70), (192, 1, 70) if name != "packed_band" else (1, 9, 0)
    )
    call.leaves["q"].detach().mul_(30)
    call.leaves["k"].detach().mul_(3).sub_(9)
    for result in call.run(target.backend).values():
        assert result.isfinite().all()


@pytest.mark.parametrize("leaf", ["q", "k", "v", "dout"])
def test_a_nan_in_a_real_row_stays_visible(target, leaf):
    call = prepared(target, "gaps")
    (call.leaves | {"dout": call.dout})[leaf].detach()[3, 0, 0] = torch.nan
    results = call.run(target.backend)
    assert results["dq"].isnan().any()
    assert leaf == "dout" or results["out"].isnan().any()


@pytest.mark.parametrize("lengths", [((0, 0), (5, 3)), ((5, 3), (0, 0)), ((0, 4), (4, 0))])
def test_sequences_with_nothing_to_attend_to(target, lengths):
    for seed in range(3):  # The seed decides whether a side has spare rows, or none at all.
        call = prepared(target, "packed_band", *lengths, seed=seed)
        assert not any(result.any() for result in call.run(target.backend).values())


def test_packed_rows_without_any_sequence(target):
    call = prepared(target, "gaps")
    call.arguments = target.offsets([0])
    assert not any(result.any() for result in call.run(target.backend).values())


def test_offsets_sized_for_a_larger_batch_are_cut(target):
    call = prepared(target, "padded_interleaved")
    expected = call.run(target.backend)
    call.arguments |= target.offsets([0, 130, 200, 200, 200])
    assert_alike(call.run(target.backend), expected)


def test_other_overlong_offsets_point_to_thd(target, monkeypatch):
    monkeypatch.setenv("NVTE_DEBUG", str(int(target.device.type == "cuda")))
    call = prepared(target, "padded_interleaved")
    call.arguments |= target.offsets([0, 20, 61, 96])
    with pytest.raises(ValueError, match=r"cu_seqlens_q.*thd"):
        call.run(target.backend)


@pytest.mark.parametrize("name", ["gaps", "padded_interleaved"])
def test_hostile_offsets_stay_in_bounds(target, name):
    """``test_memcheck`` runs this too. Here a stray access shows as a fault, or in the next run."""
    if target.device.type == "cpu":
        pytest.skip("bad offsets raise on the CPU")
    call = prepared(target, name)
    expected, good, top = call.run(target.backend), call.arguments, 2**31 - 1
    for values in ([0, 9999, 99999], [-500, 3, -top], [150, 100, 0], [top, -top, top], [9, 9, top]):
        if name != "gaps":  # only packed input has slots
            call.arguments = good | target.offsets(values)
            call.run(target.backend)
            continue
        for padded in (values, [0, 131, 200], [0, 0, 0]):
            call.arguments = good | target.offsets(values, padded)
            call.run(target.backend)
        call.arguments = good | target.offsets([0, 130, 200], values)
        call.run(target.backend)
    call.arguments = good
    assert_alike(call.run(target.backend), expected)


@pytest.mark.parametrize("name", ["causal", "left_padding", "alibi"])
def test_nothing_from_inference_mode_reaches_training(target, name):
    call = prepared(target, name, (77, 31, 5))
    with te.attention_backend(target.backend), torch.inference_mode():
        inferred = call.module(*call.qkv, **call.arguments)
    assert not call.faults(target.backend)
    assert torch.equal(inferred, call.run(target.backend)["out"].flatten(-2))


def test_a_deterministic_backward_repeats_its_bits(target, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    call = prepared(target, "gaps", (700, 300))
    first = call.run(target.backend)
    for _ in range(3):
        assert all(torch.equal(t, first[name]) for name, t in call.run(target.backend).items())


@pytest.mark.gpu
def test_every_spelling_of_a_device_is_one():
    module = te.DotProductAttention(4, 128, qkv_format="bshd")
    x = torch.randn(2, 128, 4, 128, dtype=torch.bfloat16)
    outs = []
    for device in ("cuda", torch.device("cuda"), "cuda:0"):
        with torch.device(device):
            outs.append(module(*[x.to(device)] * 3))
    assert all(torch.equal(out, outs[0]) for out in outs)


def on_a_fast_back_end(target):
    if target.backend == "reference":
        pytest.skip("the reference back end reads lengths on the host")


def step(call, backend):
    with te.attention_backend(backend):
        out = call.module(*call.qkv, **call.arguments)
    grads = torch.autograd.grad(out, call.qkv, call.dout.flatten(-2))
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *grads), strict=True))


@pytest.mark.parametrize("name", ["causal", "gaps", "left_padding"])
def test_a_step_never_waits_for_the_gpu(target, name):
    on_a_fast_back_end(target)
    call = prepared(target, name)
    expected = step(call, target.backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(call, target.backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_alike(actual, expected)


def test_a_captured_graph_outlives_every_cache_and_follows_new_lengths(target):
    on_a_fast_back_end(target)
    from lamina.vendor.cudnn_attention import recent_plan

    call = prepared(target, "gaps")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(call, target.backend)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(call, target.backend)
    recent_plan.cache_clear()
    for length in range(1, 400, 37):
        prepared(target, "gaps", (length, 2 * length, 3)).run(target.backend)
    call.queries.offsets.copy_(torch.tensor([0, 65, 100]))
    graph.replay()
    assert_alike(replayed, step(call, target.backend))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "gaps", "left_padding", "bias", "dropout"])
def test_compiled_equals_eager(target, name):
    torch.compiler.reset()
    call = prepared(target, name, (13, 7) if target.device.type == "cpu" else (130, 70))
    compiled = torch.compile(call.module, fullgraph=True, backend="aot_eager")
    assert_alike(call.run(target.backend, compiled), call.run(target.backend))
