"""PyTorch's checkpoint around compiled code that runs no Python, as a CUDA graph's replay."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from lamina.pytorch.quantization.delayed import state
from tests.support.measure import error

pytestmark = pytest.mark.versions


def compare(device, reentrant, steps, **options):
    torch._dynamo.reset()
    module = te.LayerNormMLP(32, 64, device=device)
    plain, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, **options)
    for _ in steps:
        x, grad = torch.randn(2, 16, 32, device=device)
        for each in (module, plain):
            each.zero_grad()
        with te.autocast():
            y = checkpoint(compiled, x.requires_grad_(), use_reentrant=reentrant), plain(x)
        torch.autograd.backward(y, [grad, grad])
        assert error(module.fc1_weight.grad, plain.fc1_weight.grad) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_checkpoint_keeps_its_region_without_the_operators_help(reentrant, monkeypatch):
    def steps():
        yield
        monkeypatch.setattr(state, "watch_checkpoints", lambda: None)
        yield

    compare("cpu", reentrant, steps(), backend="aot_eager")


@pytest.mark.gpu
def test_reduce_overhead():
    def steps():
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            yield

    compare("cuda", True, steps(), mode="reduce-overhead")
