"""A write to a weight's bytes reaches its master copy, which otherwise keeps its small updates."""

import copy

import pytest
import torch

import lamina.pytorch as te
from lamina.common import recipe

RECIPES = {
    "current": recipe.Float8CurrentScaling(),
    "blocks": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
STEP = 2.0**-16  # far below the formats' spacing


def stored(name):
    with te.quantized_model_init(recipe=RECIPES[name]):
        return te.Linear(128, 128, bias=False, device="cpu")


def nudge(*weights):
    for weight in weights:
        weight.grad = torch.ones(weight.shape, dtype=weight.dtype)
    torch.optim.SGD(weights, STEP).step()


def saved(layer):
    return layer.state_dict()["weight"].clone()


@pytest.mark.parametrize("taken", ["before the first step", "after it"])
@pytest.mark.parametrize("name", RECIPES)
def test_written_rows_are_saved_and_trained_and_the_others_keep_their_updates(name, taken):
    layer = stored(name)
    early = layer.weight._rowwise_data if taken.startswith("before") else None
    expected = saved(layer)
    for _ in range(2):
        nudge(layer.weight)
        expected -= STEP
    assert torch.equal(saved(layer), expected)
    was_zero = layer.weight.dequantize()[:8] == 0
    (layer.weight._rowwise_data if early is None else early)[:8].zero_()
    expected[:8] *= was_zero
    assert torch.equal(saved(copy.deepcopy(layer)), expected)
    assert torch.equal(saved(layer), expected)
    nudge(layer.weight)
    assert torch.equal(saved(layer), expected - STEP)


@pytest.mark.parametrize(("name", "field"), [("current", "_scale_inv"), ("nvfp4", "_amax_rowwise")])
def test_a_written_scale_is_saved(name, field):
    layer = stored(name)
    nudge(layer.weight)
    before = layer.weight.dequantize().detach()
    getattr(layer.weight, field).mul_(2)
    assert torch.equal(saved(layer)[before != 0], 2 * before[before != 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_in_one_buffer_of_the_callers(dtype):
    buffer = torch.randn(2, 64, 64).to(torch.float8_e4m3fn).view(torch.uint8)
    layers = [te.Linear(64, 64, device="cpu") for _ in buffer]
    for layer, data in zip(layers, buffer.unbind(), strict=True):
        options = {"fp8_scale_inv": torch.ones(1), "fp8_dtype": te.DType.kFloat8E4M3}
        layer.weight = torch.nn.Parameter(
            te.Float8Tensor(data.shape, torch.float32, data=data, **options)
        )
    expected = saved(layers[0].to(dtype))
    layers[1].to(dtype)
    for _ in range(3):
        nudge(*(layer.weight for layer in layers))
        expected -= STEP
    buffer[1].fill_(0x38)  # 1.0 in E4M3
    assert torch.equal(saved(layers[0]), expected)
    scale = layers[1].weight._scale_inv.item()
    assert (saved(layers[1]) / scale - 1).abs().max() < 2**-4
    assert (saved(layers[1]) == scale).float().mean() > 0.99  # the rest had that byte already


@pytest.mark.parametrize("through", ["the stack", "a member"])
def test_a_stack_of_experts(through):
    with te.quantized_model_init(recipe=RECIPES["current"]):
        weight = te.GroupedLinear(2, 64, 64, single_grouped_weight=True, device="cpu").weight
    expected = weight.dequantize().detach() - STEP
    nudge(weight)
    expected[1] *= weight.dequantize()[1] == 0
    if through == "the stack":
        weight.rowwise_data.view(2, -1)[1].zero_()
    else:
        weight.quantized_tensors[1]._data.zero_()
    assert torch.equal(weight.quantized_tensors[1] + 0, expected[1])
    nudge(weight)
    assert torch.equal(weight.detach() + 0, expected - STEP)
