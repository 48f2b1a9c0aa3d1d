"""A backward pass that names its inputs sends no other gradient around autograd."""

from functools import partial

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch import ops
from lamina.pytorch.capture import differentiate
from tests.support.measure import error

MODULES = {
    "linear": partial(te.Linear, 16, 16),
    "mlp": partial(te.LayerNormMLP, 16, 32),
    "grouped": partial(te.GroupedLinear, 2, 16, 16),
}
FUSED, DELAYED = {"fuse_wgrad_accumulation": True}, {"delay_wgrad_compute": True}


def with_buffers(module):
    weights = [p for p in module.parameters() if p.dim() == 2]
    for weight in weights:
        weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
    return weights


def loss(module, x):
    splits = ([5, 3],) if isinstance(module, te.GroupedLinear) else ()
    return module(x, *splits).square().sum()


@pytest.mark.parametrize("options", [FUSED, DELAYED, FUSED | DELAYED], ids=" ".join)
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("named", [0, 1, 2])
@pytest.mark.versions
def test_only_named_weights_get_gradients(device, kind, options, named):
    module = MODULES[kind](device=device, **options)
    exact = MODULES[kind](device="cpu", params_dtype=torch.float64)
    exact.load_state_dict(module.state_dict())
    weights, x = with_buffers(module), torch.randn(8, 16, device=device, requires_grad=True)
    wide = x.detach().cpu().double().requires_grad_()
    expected = torch.autograd.grad(loss(exact, wide), [wide, *with_buffers(exact)])
    grad, *_ = torch.autograd.grad(loss(module, x), [x, *weights[:named]], allow_unused=True)
    assert error(grad.cpu(), expected[0]) < 1e-5
    loss(module, x).backward()
    module.backward_dw()
    named *= not module.delay_wgrad_compute
    for n, (weight, once) in enumerate(zip(weights, expected[1:], strict=True)):
        total = weight.main_grad if module.fuse_wgrad_accumulation else weight.grad
        assert error(total.cpu(), once * (1 + (n < named))) < 1e-5


@pytest.mark.parametrize("options", [FUSED, FUSED | DELAYED], ids=" ".join)
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("stored", [False, True])
def test_the_pass_that_a_graph_captures_is_whole(device, kind, options, stored):
    with te.quantized_model_init(stored):
        module = MODULES[kind](device=device, **options)
    x, found = torch.randn(8, 16, device=device, requires_grad=True), []
    for captured in (False, True):
        weights = with_buffers(module)
        with te.autocast():
            total = loss(module, x)
        if captured:
            differentiate([total], [x, *module.parameters()], [torch.ones_like(total)])
        else:
            total.backward()
        module.backward_dw()
        found.append([weight.main_grad for weight in weights])
    assert all(
        ours.any() and torch.equal(ours, theirs) for ours, theirs in zip(*found, strict=True)
    )


def test_backward_dw_after_a_pass_without_weights_raises(device):
    module, x = te.Linear(16, 16, device=device, **DELAYED), torch.randn(8, 16, device=device)
    torch.autograd.grad(module(x.requires_grad_()).sum(), x)
    with pytest.raises(RuntimeError, match="nothing to serve"):
        module.backward_dw()


def check_one_of_two_passes_adds(call, weight):
    x = torch.randn(8, 16, device=weight.device, requires_grad=True)
    torch.autograd.grad(call(x).sum(), x)
    assert not weight.main_grad.any()
    torch.autograd.grad(call(x).sum(), [x, weight], allow_unused=True)
    assert error(weight.main_grad, x.detach().double().sum(0).expand(16, -1)) < 1e-5


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.versions
def test_compiled(device, backend):
    torch.compiler.reset()
    module = te.Linear(16, 16, device=device, **FUSED)
    (weight,) = with_buffers(module)
    check_one_of_two_passes_adds(torch.compile(module, backend=backend, fullgraph=True), weight)


def test_inside_a_users_fusion(device):
    linear = ops.BasicLinear(16, 16, device=device, accumulate_into_main_grad=True)
    fused = ops.FusedOperation([linear, ops.Identity()])
    check_one_of_two_passes_adds(fused, *with_buffers(linear))


def test_a_users_fusion_keeps_delayed_gradients(device):
    linear = ops.GroupedLinear(1, 16, 16, bias=False, device=device, **DELAYED)
    x = torch.randn(8, 16, device=device, requires_grad=True)
    ops.FusedOperation([linear, ops.Identity()])(x, torch.tensor([8])).sum().backward()
    linear.backward_dw()
    assert error(linear.weight0.grad, x.detach().double().sum(0).expand(16, -1)) < 1e-5


@pytest.mark.gpu
def test_a_graph_refuses():
    module, x = te.Linear(16, 16, **FUSED), torch.randn(8, 16, device="cuda", requires_grad=True)
    (weight,) = with_buffers(module)
    te.make_graphed_callables(module, (x,))
    with pytest.raises(NotImplementedError, match="every weight's gradient"):
        torch.autograd.grad(module(x).sum(), x)
    assert not weight.main_grad.any()
