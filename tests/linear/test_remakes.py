"""Matrices that backward makes again, and not keeps, give the same gradients in less memory."""

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from lamina.pytorch.module import gemm_module

RECIPES = [None, Float8CurrentScaling(), DelayedScaling(), Float8BlockScaling()]


def gradients_and_bytes(device, recipe):
    torch.manual_seed(0)
    layer = te.LayerNormMLP(32, 48, normalization="RMSNorm", activation="swiglu", device=device)
    x, kept = torch.randn(40, 32, device=device, requires_grad=True), []

    def pack(tensor):
        kept.append(tensor.nbytes)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with hooks, te.autocast(recipe is not None, recipe=recipe):
        y = layer(x)
    return torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y)), sum(kept)


@pytest.mark.filterwarnings("ignore:FP8 is emulated")
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_the_gradients_stay(kernel_device, monkeypatch, recipe):
    expected, before = gradients_and_bytes(kernel_device, recipe)
    linear = gemm_module.linear
    changes = {"remakes": 2, "recast": True}
    monkeypatch.setattr(
        gemm_module, "linear", lambda own, *rest: linear(own._replace(**changes), *rest)
    )
    actual, after = gradients_and_bytes(kernel_device, recipe)
    torch.testing.assert_close(actual, expected)
    weights = 3 * 32 * 48 * 4  # which are now saved themselves
    assert after - (weights if recipe else 0) < before
