"""Short training runs whose every result can be compared."""

from contextlib import nullcontext

import torch

import lamina.pytorch as te
from tests.support.oracle import RECIPES


def region(name):
    """An autocast region with a new recipe of the kind ``name``; or none, for ``None``."""
    if name is None:
        return nullcontext()
    return te.autocast(enabled=name != "off", recipe=RECIPES[name]())


def train(module, call, recipe, shape, steps=range(3), dtype=torch.float32):
    """Each step's output and gradients. Inputs grow from step to step, so stale scales show."""
    device, results = next(module.parameters()).device, []
    for step in steps:
        torch.manual_seed(step)
        x = (torch.randn(shape) * (1 + step)).to(device, dtype).requires_grad_()
        with region(recipe):
            y = call(x)
        y.backward((torch.randn(y.shape) * 1e-3).to(y))
        results += [y.detach(), x.grad, *(p.grad for p in module.parameters())]
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= parameter.grad
        module.zero_grad()
    return results


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def small_layer(device="cpu", **options):
    defaults = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "activation": "swiglu"}
    return te.TransformerLayer(32, 48, 2, device=device, **defaults | options)
