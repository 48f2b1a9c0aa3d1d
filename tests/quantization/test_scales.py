"""Delayed scaling follows the documented order of events, whatever the schedule."""

import copy
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling, Format
from lamina.pytorch.quantization.delayed.state import ScaleState
from lamina.pytorch.quantization.recompute import active_key
from lamina.pytorch.runtime.autocast_state import SETTINGS
from tests.support.measure import error, qdq
from tests.support.oracle import FP8, randomize
from tests.support.training import assert_same, region, train

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2


class Slot:
    """One tensor's scale, straight from the definition. Without history it is the tensor's own."""

    def __init__(self, dtype, recipe):
        self.dtype, self.recipe, self.scale, self.amax, self.past = dtype, recipe, None, 0.0, []

    def round(self, x):
        self.amax = max(self.amax, x.abs().max().item())
        return qdq(x, self.dtype, self.scale)

    def update(self):
        if self.amax:
            self.past.append(self.amax)
            recent = (
                1
                if self.recipe.amax_compute_algo == "most_recent"
                else self.recipe.amax_history_len
            )
            top = torch.tensor(torch.finfo(self.dtype).max)
            self.scale = (top / max(self.past[-recent:])).item() / 2**self.recipe.margin
            self.amax = 0.0


@pytest.mark.parametrize("seed", range(4))
def test_random_schedules(device, seed):
    """Micro-batches in flight, shared and skipped modules, evaluation, and second backwards."""
    draw = random.Random(seed)
    recipe = DelayedScaling(
        seed % 2, amax_history_len=3, amax_compute_algo=["max", "most_recent"][seed // 2]
    )
    layers = [randomize(te.Linear(32, 32, bias=False, device=device)) for _ in range(3)]
    slots = [(Slot(E4, recipe), Slot(E5, recipe)) for _ in layers]
    pending = []

    def noise():
        return (torch.randn(16, 32) * 10 ** draw.uniform(-2, 2)).to(device)

    for _ in range(30):
        if pending and draw.random() < 0.5:
            calls = pending.pop(draw.randrange(len(pending)))
            if draw.random() < 0.3:
                pending.append(calls)
            grads = [noise() for _ in calls]
            got = torch.autograd.grad([c[2] for c in calls], [c[1] for c in calls], grads, True)
            for (n, _, _, weight), grad, actual in zip(calls, grads, got, strict=True):
                assert error(actual, slots[n][1].round(grad) @ weight) < 1e-3
            for slot in slots:
                slot[0].update()
                slot[1].update()
            continue
        calls, training = [], draw.random() < 0.8
        with torch.set_grad_enabled(training), te.autocast(recipe=copy.copy(recipe)):
            for n in draw.choices(range(3), k=draw.randint(1, 3)):
                x = noise().requires_grad_()
                y, weight = layers[n](x), qdq(layers[n].weight)
                assert error(y, (slots[n][0].round(x) if training else qdq(x)) @ weight.T) < 1e-3
                calls.append((n, x, y, weight))
        if training:
            pending.append(calls)
            for slot in slots:
                slot[0].update()


@pytest.mark.parametrize("recipe", FP8)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_gradient_is_visible_and_leaves_no_trace(device, recipe, poison):
    mlp = randomize(te.LayerNormMLP(32, 48, activation="relu", device=device))
    x, grad = torch.randn(16, 32).to(device).requires_grad_(), torch.randn(16, 32).to(device)
    bad = grad * 1e30
    bad[3, 5] = poison
    results = []
    for upstream in (grad, grad, grad, bad, grad):
        with region(recipe):
            results.append(torch.autograd.grad(mlp(x), [x, *mlp.parameters()], upstream))
    assert not any(t.isfinite().all() for t in results[3])
    assert_same(results[4], results[2])


@pytest.mark.parametrize("recipe", [DelayedScaling(amax_history_len=1), Float8CurrentScaling()])
def test_a_tiny_maximum_keeps_the_scale_finite(device, recipe):
    layer, tiny = te.Linear(32, 32, bias=False, device=device), torch.full((16, 32), 1e-37)
    for x in (tiny, tiny, tiny * 0, torch.randn(16, 32), torch.randn(16, 32)):
        with te.autocast(recipe=recipe):
            y = layer(x.to(device))
        assert y.isfinite().all()
        assert x.any() or not y.any()
    assert error(y, x @ layer.weight.cpu().T) < 0.06


def test_calibration_computes_in_high_precision_and_sets_the_scales(device):
    layer, x = te.Linear(32, 32, device=device), torch.randn(16, 32).to(device) * 1e4
    with torch.no_grad(), te.fp8_autocast(enabled=False, calibrating=True):
        assert torch.equal(layer(x), torch.addmm(layer.bias, x, layer.weight.T))
        assert (layer.fp8, layer.fp8_calibration) == (False, True)
    with region("delayed"):
        assert error(layer(x / 3), qdq(x / 3, E4, 448 / x.abs().max()) @ qdq(layer.weight).T) < 1e-3


def test_user_functions_choose_amax_and_scale(device):
    recipe = DelayedScaling(
        margin=3,
        amax_history_len=2,
        amax_compute_algo=lambda history: history.sum(0),
        scaling_factor_compute_algo=lambda amax, scale, top, recipe: top / amax / recipe.margin,
    )
    layer = te.Linear(16, 16, device=device)
    for size in (1.0, 2.0, 5.0):
        with te.autocast(recipe=recipe):
            layer(torch.full((16, 16), size, device=device))
    assert layer.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(448 / 7 / 3)


def test_state_survives_conversion_copying_and_a_new_history_length(device):
    layer = te.Linear(16, 16, device="cpu")
    with region("delayed"):
        layer(torch.full((4, 16), 448 / 123.456))
    other = copy.deepcopy(layer.to(device, torch.bfloat16))
    with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
        other(torch.full((4, 16), 448.0, dtype=torch.bfloat16, device=device))
    assert layer.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(123.456)
    history = other.fp8_meta["scaling_fwd"].amax_history[:, 0]
    assert history.tolist() == pytest.approx([0, 0, 448 / 123.456, 448])


def test_backward_outlives_its_module(device):
    x = torch.randn(16, 16, device=device, requires_grad=True)
    with region("delayed"):
        y = te.Linear(16, 16, device=device)(x)
    gc.collect()
    y.sum().backward()
    assert x.grad.abs().sum() > 0


def test_inference_mode_first_then_training(device):
    layer, x = te.Linear(16, 16, device=device), torch.randn(4, 16, device=device)
    for inference in (True, False, True, False):
        with torch.inference_mode(inference), te.autocast(True, inference, DelayedScaling()):
            y = layer(x)
    assert error(y, qdq(x) @ qdq(layer.weight).T) < 1e-3


def test_regions_nest_belong_to_their_thread_and_close_on_errors():
    layer, x = te.Linear(16, 16, device="cpu"), torch.randn(4, 16)
    plain, seen = layer(x), []
    with pytest.raises(KeyError), te.autocast(recipe=Float8CurrentScaling()):
        with te.autocast(enabled=False):
            assert torch.equal(layer(x), plain)
        thread = threading.Thread(target=lambda: seen.append(layer(x)))
        thread.start()
        thread.join()
        assert not torch.equal(layer(x), plain)
        raise KeyError
    assert torch.equal(seen[0], plain)
    assert torch.equal(layer(x), plain)


@pytest.mark.parametrize("recipe", FP8)
def test_first_microbatch_caches_the_weight(device, recipe):
    layer, x = te.Linear(32, 32, bias=False, device=device), torch.randn(16, 32).to(device)
    with region(recipe):
        fresh, first = layer(x), layer(x, is_first_microbatch=True)
        layer.weight.data.neg_()
        assert_same([first, layer(x, is_first_microbatch=False)], [fresh, fresh])
        assert_same([layer(x), layer(x, is_first_microbatch=True)], [-fresh, -fresh])


@pytest.mark.parametrize("recipe", ["off", "current", "block"])
def test_main_grad(device, recipe):
    dtype = torch.bfloat16
    fused = te.LayerNormMLP(32, 48, fuse_wgrad_accumulation=True, params_dtype=dtype, device=device)
    plain = te.LayerNormMLP(32, 48, params_dtype=dtype, device=device)
    plain.load_state_dict(fused.state_dict())
    for weight in (fused.fc1_weight, fused.fc2_weight):
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=torch.float32)
    fused.fc2_weight.grad_added_to_main_grad, fused.fc2_weight.zero_out_wgrad = False, True
    for first in (True, False, None):
        x = torch.randn(16, 32).to(device, dtype)
        with region(recipe):
            loss = fused(x, is_first_microbatch=first).square().sum() + plain(x).square().sum()
        loss.backward()
    for name in ("fc1_weight", "fc2_weight"):
        assert error(getattr(fused, name).main_grad, getattr(plain, name).grad) < 2**-7
    assert fused.fc1_weight.grad is None
    assert fused.fc2_weight.grad_added_to_main_grad
    assert not fused.fc2_weight.grad.any()
    assert_same(fused.fc1_bias.grad, plain.fc1_bias.grad)


def test_the_weight_cache_does_not_outlast_a_load_or_inference_mode():
    layer, other, x = (
        te.Linear(32, 32, device="cpu"),
        te.Linear(32, 32, device="cpu"),
        torch.randn(4, 32),
    )
    with region("current"):
        layer(x, is_first_microbatch=True)
        layer.load_state_dict(other.state_dict())
        with torch.inference_mode():
            assert_same(layer(x, is_first_microbatch=False), other(x))
        y = layer(x.requires_grad_(), is_first_microbatch=False)
        assert_same(*(torch.autograd.grad(t.sum(), x) for t in (y, other(x))))


@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_gradient_scales_follow_a_change_of_format(through_a_checkpoint):
    layer, x = te.Linear(64, 64, device="cpu"), torch.randn(64, 64, requires_grad=True)
    grad = torch.randn(64, 64) * 1e-3
    for fp8_format in (Format.HYBRID, Format.HYBRID, Format.E4M3, Format.HYBRID):
        layer = copy.deepcopy(layer) if through_a_checkpoint else layer
        with te.autocast(recipe=DelayedScaling(fp8_format=fp8_format)):
            y = layer(x)
        assert error(torch.autograd.grad(y, x, grad)[0], grad @ layer.weight) < 0.09


def test_a_scale_function_sees_a_subclass_and_fails_alone():
    class Divided(DelayedScaling):
        def __init__(self, divisor):
            super().__init__(scaling_factor_compute_algo=divide)
            self.divisor = divisor

    def divide(amax, scale, top, recipe):
        return top / recipe.divisor / amax

    layers, x = [te.Linear(16, 16, device="cpu") for _ in range(3)], torch.ones(4, 16)
    for layer, divisor in zip(layers, (2, 4, 0), strict=True):
        with te.autocast(recipe=Divided(divisor)):
            layer(x)
    with te.autocast(recipe=Divided(2)):
        with pytest.raises(ZeroDivisionError):
            layers[0](x)
        layers[0](x)
    assert [m.fp8_meta["scaling_fwd"].scale[0].item() for m in layers[:2]] == [224, 112]


def test_the_default_recipe_has_no_state():
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(16, 32)
    for size in (1e-3, 1e3):
        with te.autocast():
            assert error(layer(size * x), qdq(size * x) @ qdq(layer.weight).T) < 1e-3
    assert te.get_default_recipe() == layer.fp8_meta["recipe"] == Float8CurrentScaling()
    assert not layer.fp8_meta["fp8_checkpoint"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["plain", "checkpoint", "compiled"])
@pytest.mark.sampled
def test_an_evaluation_neither_clips_nor_leaves_a_trace(device, mode, kind):
    layer, x = te.Linear(32, 32, bias=False, device=device), 1e6 * torch.randn(16, 32).to(device)
    train(layer, layer, "delayed", (16, 32), range(2))
    before, call = layer.get_extra_state(), layer
    if kind == "compiled":
        call = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with mode(), region("delayed"):
        x = x.clone().requires_grad_()
        y = checkpoint(call, x, use_reentrant=True) if kind == "checkpoint" else call(x)
    assert error(y, qdq(x) @ qdq(layer.weight).T) < 1e-3
    assert_same(layer.get_extra_state(), before)


def test_reset_forgets_the_history_in_place():
    layer, x = te.Linear(32, 32, bias=False, device="cpu"), 1e4 * torch.randn(16, 32)
    train(layer, layer, "delayed", (16, 32), range(2))
    state = layer._linear_state.scales
    address = state.scales.data_ptr()
    state.reset()
    with region("delayed"):
        assert error(layer(x), qdq(x) @ qdq(layer.weight).T) < 1e-3
    assert state.scales.data_ptr() == address


def test_one_region_around_the_loop_equals_one_for_each_step(device):
    layer = te.LayerNormMLP(32, 48, device=device)
    other = copy.deepcopy(layer)
    with region("delayed"):
        actual = train(other, other, None, (9, 32))
    assert_same(actual, train(layer, layer, "delayed", (9, 32)))
    assert_same(other.state_dict(), layer.state_dict())


def test_a_dropped_module_frees_its_history():
    layer = te.Linear(16, 16, device="cpu")
    train(layer, layer, "delayed", (4, 16), range(2))
    history = weakref.ref(layer._linear_state.scales.history)
    del layer
    gc.collect()
    assert history() is None


def test_another_threads_steps_change_nothing(device):
    """They come between two calls in one region, where an update would change the second."""
    layer, other = (te.Linear(32, 32, device=device) for _ in "ab")
    alone = copy.deepcopy(layer)

    def disturbed(x):
        y = layer(x)
        with torch.random.fork_rng([]), ThreadPoolExecutor(1) as pool:
            pool.submit(train, other, other, "delayed", (4, 32), range(2)).result()
        return layer(y)

    expected = train(alone, lambda x: alone(alone(x)), "delayed", (9, 32))
    assert_same(train(layer, disturbed, "delayed", (9, 32)), expected)


def test_a_module_may_take_each_step_on_a_new_thread(device):
    layer, actual = te.Linear(32, 32, device=device), []
    other = copy.deepcopy(layer)
    for step in range(3):
        with ThreadPoolExecutor(1) as pool:
            actual += pool.submit(train, other, other, "delayed", (9, 32), [step]).result()
    assert_same(actual, train(layer, layer, "delayed", (9, 32)))


def test_a_call_in_which_nothing_requires_a_gradient_gets_current_scaling():
    state, x = ScaleState(1), torch.ones(1)
    with te.autocast(recipe=DelayedScaling(fp8_format=Format.E4M3)):
        keys = [active_key(state, (None, t)) for t in (x, x.clone().requires_grad_())]
    frozen, training = (SETTINGS[key].precision for key in keys)
    assert training.rule is not None and frozen == training._replace(rule=None)
