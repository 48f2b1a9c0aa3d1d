"""The MLP's backward overwrites what it no longer needs, and a wide one keeps slopes in FP8."""

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.common.prologue import ACTIVATIONS, activation_of
from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from lamina.pytorch.fused.activation import activate
from lamina.pytorch.fused.slopes import activate_with_slopes
from lamina.pytorch.linear import call
from lamina.pytorch.quantization.quantizer import plain

pytestmark = pytest.mark.filterwarnings("ignore:FP8 is emulated")
RECIPES = [DelayedScaling(), Float8CurrentScaling(), Float8BlockScaling()]


@pytest.fixture
def wide(monkeypatch):
    """Sets the narrowest activation that keeps slopes."""

    def choose(width):
        monkeypatch.setattr("lamina.planning.mlp.WIDE", width)
        monkeypatch.setattr(call, "_PLANS", {})

    return choose


def build(device, activation, sizes=(70, 64, 128), dtype=torch.float32, **options):
    torch.manual_seed(1)
    layer = te.LayerNormMLP(
        *sizes[1:], activation=activation, device=device, params_dtype=dtype, **options
    )
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += torch.randn_like(parameter) * sizes[1] ** -0.5
    x, grad = torch.randn(2, *sizes[:2], device=device, dtype=dtype)
    return layer, x.requires_grad_(), grad


def exact(layer, x, grad):
    leaves = [t.detach().double().requires_grad_() for t in (x, *layer.parameters())]
    x, gamma, beta, w1, b1, w2, b2 = leaves
    h = F.linear(F.layer_norm(x, gamma.shape, gamma, beta), w1, b1)
    if layer.activation == "gelu":
        h = F.gelu(h, approximate="tanh")
    else:
        h = F.silu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1]
    return torch.autograd.grad(F.linear(h, w2, b2), leaves, grad.double())


def errors(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(a.double() - e).norm() / e.norm() for a, e in pairs])


def run(layer, x, grad, recipe=None, **options):
    with te.autocast(recipe is not None, recipe=recipe):
        y = layer(x)
    return torch.autograd.grad(y, [x, *layer.parameters()], grad, **options)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_retained_graph_is_left_whole_and_the_last_pass_overwrites(kernel_device, activation):
    layer, x, grad = build(kernel_device, activation, (70, 32, 40))
    y, leaves = layer(x), [x, *layer.parameters()]
    saved = torch._C._FunctionBase.saved_tensors.__get__(y.grad_fn)  # unnoticed by the node
    widest = [t for t in saved if t is not None and t.shape[-1] in (40, 80)]
    hidden = [t for t in widest if len(t) == 70]
    copies = [t.clone() for t in hidden]
    first = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    assert len(hidden) == 2 and all(map(torch.equal, hidden, copies))
    last = torch.autograd.grad(y, leaves, grad)
    assert not any(map(torch.equal, hidden, copies))
    torch.testing.assert_close(last, first)
    assert errors(last, exact(layer, x, grad)).max() < 1e-5


def test_what_a_hook_holds_is_not_overwritten():
    (layer, x, grad), held = build("cpu", "swiglu"), []

    def pack(tensor):
        held.append((tensor, tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert errors(run(layer, x, grad), exact(layer, x, grad)).max() < 1e-5
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.versions
def test_what_was_read_from_the_node_is_not_overwritten():
    layer, x, grad = build("cpu", "swiglu")
    y = layer(x)
    held = [(t, t.clone()) for t in y.grad_fn.saved_tensors if t is not None]
    y.backward(grad)
    assert all(torch.equal(*pair) for pair in held)


@pytest.mark.versions
def test_hooks_that_come_after_forward_may_keep_tensors_and_change_their_strides(kernel_device):
    (layer, x, grad), held = build(kernel_device, "swiglu", (20, 32, 40)), []
    y = layer(x)

    def pack(tensor):
        held.append((tensor.t().contiguous().t(), tensor.clone()))
        return held[-1][0]

    for saved in y.grad_fn._raw_saved_tensors:
        if saved.data is not None:
            saved.register_hooks(pack, lambda tensor: tensor)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    assert errors(grads, exact(layer, x, grad)).max() < 1e-5
    assert all(torch.equal(*pair) for pair in held)


def test_a_pass_that_failed_after_overwriting_cannot_be_tried_again(monkeypatch):
    layer, x, grad = build("cpu", "swiglu")
    y = layer(x)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("lamina.pytorch.linear.backward.normalize_backward", None)
        y.backward(grad)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(grad)


def kept_bytes(layer, x, recipe):
    with te.autocast(recipe=recipe):
        y = layer(x)
    return sum(t.nbytes for t in y.grad_fn.saved_tensors if t is not None)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_slopes_save_memory_and_add_little_error(device, wide, recipe, activation):
    found = []
    for width in (4096, 128):
        wide(width)
        layer, x, grad = build(device, activation, (200, 128, 256), torch.bfloat16)
        error = errors(run(layer, x, grad, recipe), exact(layer, x, grad))
        found.append((error, kept_bytes(layer, x, recipe)))
    (before, more), (after, less) = found
    assert after.norm() < 1.12 * before.norm()
    assert more - less > 200 * len(layer.fc1_weight)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_slope_is_rounded_once_whatever_its_rows_magnitude(activation):
    kind = activation_of(activation, None)
    x = (torch.randn(30, 256) * torch.logspace(-6, 0.7, 30)[:, None]).double().requires_grad_()
    (expected,) = torch.autograd.grad(activate(x, kind, plain(x.dtype)).plain.sum(), x)
    slopes = activate_with_slopes(x.detach(), kind, plain(x.dtype))[1].decoded()
    smallest = expected.abs().amax(1, keepdim=True) * 2**-17
    assert ((slopes - expected).abs() <= expected.abs() / 16 + smallest).all()


@pytest.mark.slow
def test_slopes_are_the_same_compiled_or_recomputed(wide):
    wide(128)
    expected = run(*build("cpu", "swiglu"), RECIPES[1])
    torch.testing.assert_close(run(*build("cpu", "swiglu", checkpoint=True), RECIPES[1]), expected)
    layer, x, grad = build("cpu", "swiglu")
    layer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(layer, x, grad, RECIPES[1]), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", RECIPES[:2], ids=["delayed", "current"])
def test_fused_gemms_are_as_exact_as_separate_kernels(monkeypatch, recipe):
    found = []
    for waves in (1000, 1):
        monkeypatch.setattr("lamina.planning.mlp.FEWEST_WAVES", waves)
        layer, x, grad = build("cuda", "gelu", (1203, 1024, 4096), torch.bfloat16)
        for _ in range(12 if waves == 1 else 2):  # the last are replays
            grads = run(layer, x, grad, recipe)
        found.append(errors(grads, exact(layer, x, grad)))
    assert (found[1] < 1.05 * found[0]).all() and found[1].max() < 0.12
