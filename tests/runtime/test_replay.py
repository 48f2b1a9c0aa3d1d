"""A small layer runs as one operator, and from tapes, with the bits that its parts give."""

import copy
import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from lamina.pytorch import small_layer as short_way
from lamina.pytorch.runtime import replay as tape
from tests.support import addresses
from tests.support.oracle import RECIPES, randomize
from tests.support.training import assert_same, region, small_layer, train

SHAPE, STEPS = (6, 2, 32), range(5)


@pytest.fixture
def replays(kernel_device, monkeypatch):
    """Counts the replays of each replay, from none on."""
    if kernel_device.type == "cpu":
        addresses.tape_on_the_cpu(monkeypatch)
    monkeypatch.setattr(tape, "_thread", tape._Thread())
    counts, replay = Counter(), tape._Tape.replay

    def counted(self, *arguments):
        counts[id(self)] += 1
        return replay(self, *arguments)

    monkeypatch.setattr(tape._Tape, "replay", counted)
    return counts


def by_parts(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(short_way, "LARGEST", 0)
        return run()


def both_ways(monkeypatch, layer, run):
    twin = copy.deepcopy(layer)
    assert_same(run(layer), by_parts(monkeypatch, partial(run, twin)))
    assert_same(layer.state_dict(), twin.state_dict())


def trained(layer, recipe, wrap=lambda call, x: call(x), **keywords):
    with te.attention_backend("triton"):  # repeatable
        call = partial(wrap, partial(layer, **keywords))
        return train(layer, call, recipe, SHAPE, STEPS, torch.bfloat16)


def bf16_layer(device, **options):
    return randomize(small_layer(device, params_dtype=torch.bfloat16, **options))


@pytest.mark.parametrize("seed", range(12))
def test_one_operator_equals_its_parts(device, monkeypatch, seed):
    draw, recipe = random.Random(seed), list(RECIPES)[seed % len(RECIPES)]
    switches = "fuse_qkv_params qkv_weight_interleaved rotary_pos_interleaved bias checkpoint_mlp"
    layer = small_layer(
        device,
        **{name: draw.random() < 0.5 for name in switches.split()},
        num_gqa_groups=draw.choice([1, 2]),
        attention_dropout=draw.choice([0.0, 0.2]),
        attn_input_format=draw.choice(["sbhd", "bshd"]),
        normalization=draw.choice(["LayerNorm", "RMSNorm"]),
        self_attn_mask_type=draw.choice(["causal", "no_mask"]),
    )
    table = te.RotaryPositionEmbedding(16)(16).to(device)
    keywords = {"rotary_pos_emb": draw.choice([None, table, (table, 2 * table)])}
    keywords["is_first_microbatch"] = draw.choice([None, True])
    cast = partial(torch.autocast, device.type, torch.bfloat16, enabled=draw.random() < 0.5)

    def run(layer):
        return train(layer, cast()(partial(layer, **keywords)), recipe, SHAPE, STEPS)

    with te.attention_backend("triton" if device.type == "cuda" else "reference"):
        both_ways(monkeypatch, randomize(layer), run)
    assert "whole_layer" in layer(torch.randn(SHAPE).to(device).requires_grad_()).grad_fn.name()


@pytest.mark.parametrize("recipe", RECIPES)
def test_tapes_give_the_same_bits(kernel_device, replays, monkeypatch, recipe):
    table = te.RotaryPositionEmbedding(16)(16).to(kernel_device) if recipe != "current" else None
    layer = bf16_layer(kernel_device, fuse_qkv_params=True, checkpoint_mlp=recipe == "current")
    both_ways(monkeypatch, layer, partial(trained, recipe=recipe, rotary_pos_emb=table))
    if recipe != "block":  # whose padded GEMMs end in PyTorch's own operators, on a GPU
        assert list(replays.values()) == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_share_tapes_with_the_default_back_end(monkeypatch, recipe):
    """One tile of keys, so that even this backward adds in a fixed order."""
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": torch.bfloat16}
    layers = [te.TransformerLayer(256, 512, 4, 2, **options) for _ in range(3)]
    counts, replay = [], tape._Tape.replay
    monkeypatch.setattr(tape._Tape, "replay", lambda *a: counts.append(id(a[0])) or replay(*a))

    def run(stack):
        return train(stack, stack, recipe, (64, 2, 256), STEPS, torch.bfloat16)

    both_ways(monkeypatch, torch.nn.Sequential(*layers), run)
    assert list(Counter(counts).values()) == [12, 12]


def test_a_recompute_records_no_amax(kernel_device, replays, monkeypatch):
    wrap = partial(checkpoint, use_reentrant=True)
    both_ways(monkeypatch, bf16_layer(kernel_device), partial(trained, recipe="delayed", wrap=wrap))
    assert list(replays.values()) == [2, 2, 2]


def test_changes_between_replays_take_effect(kernel_device, replays, monkeypatch):
    def run(layer):
        qkv, mlp = layer.self_attention.layernorm_qkv, layer.layernorm_mlp
        mlp.layer_norm_weight = qkv.layer_norm_weight
        results = trained(layer, "off")
        x = torch.randn(SHAPE).to(results[0]).requires_grad_()
        for change in (
            lambda: setattr(mlp, "layer_norm_weight", torch.nn.Parameter(2 * x[0, 0].detach())),
            lambda: setattr(mlp, "eps", 0.5),
            lambda: setattr(layer.self_attention.core_attention, "window_size", (3, 0)),
            lambda: mlp.register_forward_hook(lambda _, __, out: (2 * out[0], out[1])),
        ):
            change()
            with te.attention_backend("triton"), region("off"):
                results.append(layer(x).mul_(2).detach())
        return results

    both_ways(monkeypatch, bf16_layer(kernel_device), run)
    assert list(replays.values()) == [3, 2]


def test_an_input_changed_before_backward_is_noticed(kernel_device, replays):
    layer = bf16_layer(kernel_device)
    trained(layer, "off")
    x = torch.randn(SHAPE, requires_grad=True).to(kernel_device, torch.bfloat16)
    with te.attention_backend("triton"):
        y = layer(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert list(replays.values()) == [3, 2]


def test_a_hook_may_leave_before_a_recompute(device, monkeypatch):
    def run(layer):
        def call(x):
            with layer.layernorm_mlp.register_forward_hook(lambda *_: None):
                return checkpoint(layer, x, use_reentrant=False)

        return train(layer, call, "off", SHAPE, range(1))

    both_ways(monkeypatch, small_layer(device), run)


def test_a_core_with_other_heads_is_refused(device):
    layer = small_layer(device)
    layer.self_attention.core_attention = te.DotProductAttention(4, 8)
    with pytest.raises(ValueError, match="query_layer has shape"):
        train(layer, layer, "off", SHAPE)


@pytest.mark.parametrize("make", [small_layer, lambda: te.Linear(32, 8, device="cpu")])
def test_a_refused_call_leaves_the_precision_alone(make):
    module = make()
    with region("current"), pytest.raises(TypeError, match="dtype"):
        module(torch.randn(SHAPE, dtype=torch.float64, requires_grad=True))
    assert not any(getattr(child, "fp8", False) for child in module.modules())


def test_a_patched_class_is_still_called(monkeypatch):
    layer, calls, forward = small_layer(), [], te.DotProductAttention.forward
    monkeypatch.setattr(
        te.DotProductAttention, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k)
    )
    train(layer, layer, "off", SHAPE)
    assert len(calls) == 3


def test_a_step_on_the_meta_device_leaves_no_scales():
    layer = small_layer("meta")
    train(layer, layer, "delayed", SHAPE)
    assert not layer.layernorm_mlp.fp8_meta["fp8_checkpoint"]


def doubled(scale, tensors, then):
    (x,) = tensors
    out = tape.allocate(tuple(x.shape), x.stride(), x.dtype)
    addresses.by_address(lambda source, target: target.copy_(scale * source), (x, out))
    return [then(out)]


@pytest.mark.parametrize(
    ("then", "recorded"),
    [
        (lambda out: out.t(), True),
        (lambda out: out.t().contiguous(), False),
        (lambda out: out.add_(1), False),
        (lambda out: out.zero_(), False),
        (lambda out: out if out.tolist() else None, False),
        (lambda out: torch.ones(2), False),
    ],
)
def test_only_launches_and_views_are_recorded(monkeypatch, then, recorded):
    addresses.tape_on_the_cpu(monkeypatch)
    calls = []
    function = partial(doubled, then=lambda out: calls.append(1) or then(out))
    for _ in range(6):
        x = torch.randn(3, 4)
        assert_same(tape.taped(function, 2, [x]), [then(2 * x)])
    assert len(calls) == (3 if recorded else 6)


def test_a_call_that_allocates_much_is_not_recorded(monkeypatch):
    addresses.tape_on_the_cpu(monkeypatch)
    monkeypatch.setattr(tape, "MOST_BYTES", 47)
    calls = []
    function = partial(doubled, then=lambda out: calls.append(1) or out)
    for x in torch.randn(6, 3, 4):
        assert_same(tape.taped(function, 2, [x]), [2 * x])
    assert len(calls) == 6
