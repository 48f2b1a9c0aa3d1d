"""Recompute on equals recompute off, bit for bit."""

import copy
from functools import partial

import pytest
import torch
import torch.utils.checkpoint

import lamina.pytorch as te
from tests.support.measure import error
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, region, small_layer, train

CHECKPOINTS = {
    "ours": te.checkpoint,
    "ours, not reentrant": partial(te.checkpoint, use_reentrant=False),
    "nested": lambda f, x: te.checkpoint(lambda x: te.checkpoint(f, x), x),
    "torch": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "torch, reentrant": partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_layers_with_dropout(recipe, kind):
    layers = torch.nn.Sequential(
        *(small_layer(hidden_dropout=0.2, attention_dropout=0.1) for _ in "ab")
    )
    twins, checkpoint = copy.deepcopy(layers), CHECKPOINTS[kind]
    actual = train(
        twins, lambda x: checkpoint(twins[1], checkpoint(twins[0], x)), recipe, (6, 2, 32)
    )
    assert_same(actual, train(layers, layers, recipe, (6, 2, 32)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_mlp_recomputes_itself(device, recipe):
    mlp, twin = (te.LayerNormMLP(32, 48, checkpoint=on, device=device) for on in (False, True))
    twin.load_state_dict(mlp.state_dict())
    assert_same(train(twin, twin, recipe, (9, 32)), train(mlp, mlp, recipe, (9, 32)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_scales_follow_tiny_gradients(device, reentrant):
    layer = te.Linear(64, 64, device=device)
    twin = copy.deepcopy(layer)
    for step in range(3):
        x, grad = (
            torch.randn(64, 64).to(device).requires_grad_(),
            torch.randn(64, 64).to(device) * 1e-7,
        )
        with region("delayed"):
            outputs = layer(x), te.checkpoint(twin, inp=x, use_reentrant=reentrant)
        plain, recomputed = (torch.autograd.grad(y, x, grad)[0] for y in outputs)
        assert_same(recomputed, plain)
        assert step == 0 or error(plain, grad @ layer.weight) < 0.09


def in_flight(layer, call):
    inputs, outputs = [], []
    for size in (1, 30, 0.01):
        torch.manual_seed(0)
        inputs.append((torch.randn(9, 32) * size).to(layer.weight.device).requires_grad_())
        with region("delayed"):
            outputs.append(call(inputs[-1]))
    for y in outputs:
        y.square().sum().backward()
    return [layer.weight.grad, *(x.grad for x in inputs), layer.get_extra_state()]


def test_micro_batches_in_flight_keep_their_own_scales(device):
    layer = te.Linear(32, 32, device=device)
    twin, third = copy.deepcopy(layer), copy.deepcopy(layer)
    expected = in_flight(layer, lambda x: layer(layer(x)))
    assert_same(in_flight(twin, partial(te.checkpoint, lambda x: twin(twin(x)))), expected)
    with pytest.raises(RuntimeError, match=r"use lamina\.pytorch\.checkpoint"):
        in_flight(third, partial(CHECKPOINTS["torch"], third))


def test_a_region_inside_the_checkpoint():
    layer = te.Linear(32, 32, device="cpu")
    twin = copy.deepcopy(layer)
    actual = train(twin, partial(te.checkpoint, te.autocast()(twin.forward)), "off", (9, 32))
    assert_same(actual, train(layer, layer, "delayed", (9, 32)))


def test_the_tracker_is_rewound_and_then_goes_on():
    tracker = te.CudaRNGStatesTracker()
    x = torch.ones(50, device=te.Linear(1, 1).weight.device, requires_grad=True)

    def noisy(x):
        with tracker.fork():
            return x * torch.rand_like(x)

    results = []
    for call in (noisy, partial(te.checkpoint, noisy, get_rng_state_tracker=lambda: tracker)):
        tracker.reset()
        tracker.add("model-parallel-rng", 7)
        first, second = call(x), call(x)
        results.append([first, second, *torch.autograd.grad(first.sum(), x), noisy(x)])
    assert_same(*results)
    assert not torch.equal(first, second)


def test_the_tracker_refuses_repeats_and_leaves_the_default_stream_alone():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("a", 1)
    for name, seed in (("a", 2), ("b", 1)):
        with pytest.raises(RuntimeError, match="already"):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="'b'"), tracker.fork("b"):
        pass
    weights = []
    for forked in (True, False):
        torch.manual_seed(0)
        if forked:
            weights.append(
                te.Linear(4, 4, get_rng_state_tracker=lambda: tracker, rng_tracker_name="a").weight
            )
        weights.append(te.Linear(4, 4).weight)
    assert torch.equal(weights[1], weights[2])
    assert not torch.equal(weights[0], weights[1])


def test_checkpoint_mlp_keeps_less_and_changes_nothing():
    layer, twin = small_layer(), small_layer(checkpoint_mlp=True)
    twin.load_state_dict(layer.state_dict())
    assert_same(*(train(m, m, "delayed", (6, 2, 32)) for m in (twin, layer)))
    for module, keeps in ((layer, True), (twin, False)):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=shapes: s.append(t.shape), id):
            module(torch.randn(7, 1, 32))
        assert ((7, 2 * 48) in shapes) == keeps


@pytest.mark.parametrize("kind", ["torch", "torch, reentrant"])
def test_an_evaluation_between_forward_and_backward(kind):
    layer = te.Linear(32, 32, device="cpu")
    twin = copy.deepcopy(layer)

    def call(x):
        y = CHECKPOINTS[kind](twin, x)
        with torch.no_grad(), te.autocast(enabled=False):
            twin(x)
        return y

    assert_same(train(twin, call, "delayed", (9, 32)), train(layer, layer, "delayed", (9, 32)))
