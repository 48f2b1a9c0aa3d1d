"""linear_cross_entropy on one rank."""

import random

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.pytorch.loss import head, vocabulary
from tests.support.measure import error
from tests.support.oracle import doubled

pytestmark = pytest.mark.filterwarnings("ignore:FP8 is emulated")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(head, "CPU_LOGITS", 800)
    monkeypatch.setattr(head, "GPU_LOGITS", 800)


def problem(device, dtype=torch.float32, rows=(3, 7), features=24, classes=101):
    x, weight = torch.randn(*rows, features), torch.randn(classes, features) / features**0.5
    target = torch.randint(classes, rows)
    target.view(-1)[1::5], target.view(-1)[:1] = -100, classes - 1
    tensors = x, 2 * weight, torch.randn(classes)
    return [t.to(device, dtype).requires_grad_() for t in tensors], target.to(device)


def oracle(x, weight, target, bias=None, softcap=None, logit_scale=1.0, **options):
    logits = F.linear(x, weight, bias) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), target.cpu().flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def errors(tensors, target, function=te.linear_cross_entropy, upstream=1.0, **options):
    """Of the loss and of each gradient."""
    wide = [doubled(t) for t in tensors]
    loss = function(*tensors[:2], target, *tensors[2:], **options)
    options.pop("fp8", None)
    expected = oracle(*wide[:2], target, *wide[2:], **options)
    grad = upstream * (torch.rand(loss.shape) + 0.5)
    loss.backward(grad.to(loss))
    expected.backward(grad.double())
    pairs = [(t.grad, w.grad) for t, w in zip(tensors, wide, strict=True) if t.requires_grad]
    return torch.tensor([error(*pair) for pair in [(loss, expected), *pairs]])


def random_case(seed, device):
    pick = random.Random(seed).choice
    sizes = pick([(1,), (19,), (3, 7)]), pick([1, 16, 21]), pick([2, 64, 101])
    tensors, target = problem(device, torch.float32, *sizes)
    tensors[pick([0, 1, 2, 2])].requires_grad_(pick([False, True]))
    options = {
        "reduction": pick(["mean", "sum", "none"]),
        "label_smoothing": pick([0.0, 0.1]),
        "softcap": pick([None, 3.0]),
        "logit_scale": pick([1.0, 0.25]),
    }
    return errors(tensors[: pick([2, 3])], target, **options)


@pytest.mark.parametrize("seed", range(24))
def test_it_follows_the_oracle(device, seed):
    assert random_case(seed, device).max() < 1e-5


@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_follow_the_oracle(kernel_device, seed):
    assert random_case(seed, kernel_device).max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("classes", [50257, 128256])
def test_a_real_vocabulary(classes, fp8, monkeypatch):
    monkeypatch.setattr(head, "GPU_LOGITS", 256 * classes)
    tensors, target = problem("cuda", torch.bfloat16, (601,), 128, classes)
    with te.autocast(enabled=fp8):
        assert errors(tensors[:2], target, fp8=True).max() < (2e-2 if fp8 else 5e-3)


def test_round_off_does_not_grow_with_the_chunks(device, monkeypatch):
    monkeypatch.setattr(head, "CPU_LOGITS", 1)
    monkeypatch.setattr(head, "GPU_LOGITS", 1)
    tensors, target = problem(device, torch.bfloat16, (300,), 16, 16)
    assert errors(tensors, target).max() < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_float32_weights(device, dtype):
    def mixed(*args):
        with torch.autocast(device.type, dtype):
            return te.linear_cross_entropy(*args)

    tensors, target = problem(device)
    assert 1e-5 < errors(tensors, target, mixed).max() < 1.5 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_keeps_small_probabilities_until_the_loss_scale_is_known(device, reduction):
    (x, weight, bias), target = problem(device, torch.float16)
    with torch.no_grad():
        weight *= 0.05
        bias[50:] = -13  # probabilities of 3e-8, half of float16's smallest number
    target, wide = target.clamp(max=49), doubled(weight)
    loss = te.linear_cross_entropy(x, weight, target, bias, reduction=reduction)
    (loss.sum() * 2048).backward()
    (oracle(doubled(x), wide, target, doubled(bias), reduction=reduction).sum() * 2048).backward()
    assert error(weight.grad[50:], wide.grad[50:]) < 1e-2


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "softcap": 4.0}])
def test_fp8_changes_only_the_gradients(kernel_device, options):
    tensors, target = problem(kernel_device)
    with te.autocast():
        loss, *grads = errors(tensors[:2], target, fp8=True, upstream=1e-9, **options)
    assert loss < 1e-6 and all(1e-4 < grad < 3e-2 for grad in grads)


def test_fp8_needs_a_region(device):
    tensors, target = problem(device)
    assert errors(tensors[:2], target, fp8=True).max() < 1e-5


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [0, 4])
def test_nothing_to_learn_from(device, rows, reduction):
    tensors, target = problem(device, rows=(rows,))
    loss = te.linear_cross_entropy(*tensors[:2], target * 0 - 100, tensors[2], reduction=reduction)
    loss.sum().backward()
    assert not loss.any() and not any(t.grad.any() for t in tensors)


def test_backward_may_run_twice_and_no_grad_gives_the_same_loss(device):
    (x, weight, _), target = problem(device)
    loss = te.linear_cross_entropy(x, weight, target)
    first, second = (torch.autograd.grad(3 * loss, weight, retain_graph=True)[0] for _ in range(2))
    with torch.no_grad():
        assert torch.equal(first, second) and te.linear_cross_entropy(x, weight, target) == loss


@pytest.mark.slow
def test_only_a_chunk_of_the_logits_is_held():
    (x, weight, _), target = problem("cpu", rows=(200,), features=16, classes=400)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        te.linear_cross_entropy(x, weight, target).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == weight.nbytes


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_value_is_read_on_the_host(reduction):
    (x, weight, bias), target = problem("meta")  # where reading one raises
    te.linear_cross_entropy(x, weight, target, bias, reduction=reduction).sum().backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(device, reduction):
    compiled = torch.compile(te.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    for rows in (9, 20):
        tensors, target = problem(device, rows=(rows,))
        assert errors(tensors, target, compiled, reduction=reduction, softcap=5.0).max() < 1e-5


def test_a_target_outside_the_vocabulary(monkeypatch):
    (x, weight, _), target = problem("cpu")
    target[1, 1] = 101  # inside the padding
    with pytest.raises(ValueError, match="target holds 101; it must be from 0 to 100"):
        te.linear_cross_entropy(x, weight, target)
    monkeypatch.setattr(vocabulary, "may_inspect", lambda _: False)  # as on a GPU
    assert te.linear_cross_entropy(x, weight, target).isnan()


def test_bad_arguments():
    (x, weight, bias), target = problem("cpu")
    good = {"x": x, "weight": weight, "target": target}
    for change, message in [
        ({"target": target.t()}, "target has shape"),
        ({"weight": weight.t()}, "x has shape"),
        ({"bias": bias[1:]}, "bias has shape"),
        ({"weight": weight.bfloat16()}, "use torch.autocast"),
        ({"reduction": "max"}, "reduction"),
        ({"softcap": 0.0}, "softcap is 0.0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            te.linear_cross_entropy(**good | change)
