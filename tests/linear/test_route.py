"""Every module takes one route: a cached plan, one autograd node, and replay with the same bits."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.pytorch.runtime import replay
from tests.support import oracle
from tests.support.measure import error
from tests.support.training import assert_same, region, train

BF16, SHAPE = torch.bfloat16, (3, 2, 32)
MODULES = {
    "linear": partial(te.Linear, 32, 32),
    "pieces": partial(te.LayerNormLinear, 32, 48, parameters_split={"q": 24, "k": 8, "v": 16}),
    "mlp": partial(te.LayerNormMLP, 32, 16, activation="swiglu"),
    "recomputed": partial(te.LayerNormMLP, 32, 16, checkpoint=True),
    "norm": partial(te.LayerNorm, 32),
}


def build(kind, device, dtype=BF16, **options):
    return oracle.randomize(MODULES[kind](device=device, params_dtype=dtype, **options))


def assert_replays_like_plain(monkeypatch, module, run):
    other = copy.deepcopy(module)
    results = run(module)
    monkeypatch.setattr(replay, "_on_current_gpu", lambda tensor: False)
    assert_same(results, run(other))
    assert_same(module.state_dict(), other.state_dict())


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *((kind, "off") for kind in MODULES),
        ("pieces", "current"),
        ("mlp", "delayed"),
        ("recomputed", "current"),
    ],
)
@pytest.mark.sampled
@pytest.mark.versions
def test_one_node_that_replays(kernel_device, replays, monkeypatch, kind, recipe):
    module = build(kind, kernel_device)
    run = lambda m: train(m, m, recipe, SHAPE, range(4), BF16)  # noqa: E731
    assert_replays_like_plain(monkeypatch, module, run)
    assert list(replays.values()) == [2, 2]
    y = module(torch.randn(SHAPE).to(kernel_device, BF16).requires_grad_())
    assert all(n is None or "AccumulateGrad" in n.name() for n, _ in y.grad_fn.next_functions)


@pytest.mark.slow
def test_torch_autocast_and_dropout_replay(kernel_device, replays, monkeypatch):
    def run(module):
        call = lambda x: module._run(x, None, add_input=True, dropout=0.25).output  # noqa: E731
        return train(module, torch.autocast(kernel_device.type, BF16)(call), "off", SHAPE, range(3))

    assert_replays_like_plain(monkeypatch, build("mlp", kernel_device, torch.float32), run)
    assert list(replays.values()) == [1, 1]


def test_main_grad_replays(kernel_device, replays, monkeypatch):
    def run(module):
        module.weight.main_grad = torch.full_like(module.weight, torch.nan, dtype=torch.float32)
        torch.manual_seed(0)
        for first in (True, False, False, False):
            x = torch.randn(SHAPE).to(kernel_device, BF16)
            module(x, is_first_microbatch=first).backward(x)
        return module.weight.main_grad

    module = build("linear", kernel_device, fuse_wgrad_accumulation=True)
    assert_replays_like_plain(monkeypatch, module, run)
    assert list(replays.values()) == [2, 1]


def test_changes_between_replays_take_effect(kernel_device, replays):
    module, x = build("pieces", kernel_device), torch.randn(SHAPE).to(kernel_device, BF16)

    def assert_right():
        p = oracle.parameters_of(module)
        normed = oracle.norm(
            x.double().cpu(), p["layer_norm_weight"], p["layer_norm_bias"], module.eps
        )
        weight, bias = (torch.cat([p[f"{n}_{kind}"] for n in "qkv"]) for kind in ("weight", "bias"))
        assert error(module(x).mul_(2), 2 * F.linear(normed, weight, bias)) < 0.01

    for _ in range(3):
        assert_right()
    module.k_weight = torch.nn.Parameter(3 * module.k_weight.detach())
    assert_right()
    module.eps = 0.5
    assert_right()
    assert list(replays.values()) == [2]
    module.v_bias = torch.nn.Parameter(module.k_bias.detach())
    with pytest.raises(ValueError, match="v_bias has shape"):
        module(x)


@pytest.mark.versions
def test_an_input_changed_before_backward_is_noticed(kernel_device, replays):
    module = build("linear", kernel_device)
    for _ in range(3):
        x = torch.randn(SHAPE, requires_grad=True).to(kernel_device, BF16)
        y = module(x)
        x += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    assert list(replays.values()) == [1]


def test_a_graph_that_is_dropped_is_freed_at_once(kernel_device, replays):
    module = build("pieces", kernel_device, return_layernorm_output=True)
    gc.disable()
    try:
        for _ in range(3):
            outputs = module(torch.randn(SHAPE).to(kernel_device, BF16))
            alive = [weakref.ref(output) for output in outputs]
            del outputs
            assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("recipe", ["off", "current"])
def test_a_float32_residual_stream_stays_float32(device, recipe):
    module, x = build("mlp", device), torch.randn(SHAPE, device=device, requires_grad=True)
    with region(recipe):
        y = module._run(1000 + x, None, add_input=True).output
    p, x64 = oracle.parameters_of(module), oracle.doubled(x)
    normed = oracle.norm(x64, p["layer_norm_weight"], p["layer_norm_bias"])
    gate, up = F.linear(normed, p["fc1_weight"], p["fc1_bias"]).chunk(2, -1)
    expected = x64 + F.linear(F.silu(gate) * up, p["fc2_weight"], p["fc2_bias"])
    grad, bound = torch.randn(SHAPE), 0.01 if recipe == "off" else 0.12
    y.backward(grad.to(device))
    expected.backward(grad.double())
    assert y.dtype is torch.float32
    assert error(y - 1000, expected) < bound
    assert error(x.grad, x64.grad) < bound
    assert error(module.fc1_weight.grad, p["fc1_weight"].grad) < bound


def test_a_refused_call_leaves_the_precision_alone():
    module = te.Linear(32, 8, device="cpu")
    with region("current"), pytest.raises(TypeError, match="dtype"):
        module(torch.randn(SHAPE, dtype=torch.float64))
    assert not module.fp8


def test_a_step_on_the_meta_device_leaves_no_scales():
    module = te.LayerNormMLP(32, 48, device="meta")
    train(module, module, "delayed", SHAPE)
    assert not module.fp8_meta["fp8_checkpoint"]
