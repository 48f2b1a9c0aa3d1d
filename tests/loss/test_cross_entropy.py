"""parallel_cross_entropy on one rank."""

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.pytorch.loss import softmax, vocabulary
from tests.support.measure import error
from tests.support.oracle import doubled


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(softmax, "CHUNK_ELEMENTS", 500)


def problem(device, dtype=torch.float32, offset=0.0):
    logits = (3 * torch.randn(3, 7, 101) + offset).to(device, dtype).transpose(0, 1)
    target = torch.randint(101, (7, 3))
    target[0, 0], target[1, 0], target[2] = 0, 100, -100
    return logits.requires_grad_(), target.to(device)


@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"), [(torch.float32, 1e4, 1e-6), (torch.bfloat16, 0.0, 3e-3)]
)
def test_it_follows_the_oracle(device, dtype, offset, tolerance, smoothing, reduce):
    logits, target = problem(device, dtype, offset)
    wide, before = doubled(logits), logits.detach().clone()
    loss = te.parallel_cross_entropy(logits, target, smoothing, reduce)
    options = {"label_smoothing": smoothing, "reduction": "mean" if reduce else "none"}
    expected = F.cross_entropy(wide.transpose(1, 2), target.cpu(), **options)
    assert loss.dtype is torch.float32 and error(loss, expected) < 1e-6
    grad = torch.randn(loss.shape)
    loss.backward(grad.to(device))
    expected.backward(grad.double())
    assert error(logits.grad, wide.grad) < tolerance and torch.equal(logits, before)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("width", [1, 4096, 9001])
def test_the_kernels_follow_the_oracle(kernel_device, width, smoothing):
    rising = 3 * torch.randn(1, 5, width + 3) + torch.linspace(1e3, 1e3 + 20, width + 3)
    logits = rising.to(kernel_device)[..., 3:].requires_grad_()
    target, grad = torch.tensor([[0, width - 1, -100, width // 2, 0]]), torch.randn(1, 5)
    with torch.no_grad():
        logits[0, 2] = torch.nan
        if not smoothing:
            logits[0, 1, :-1] = -torch.inf
    wide = doubled(logits.nan_to_num(0, neginf=-torch.inf))
    loss = te.parallel_cross_entropy(logits, target.to(kernel_device), smoothing)
    options = {"label_smoothing": smoothing, "reduction": "none"}
    expected = F.cross_entropy(wide.transpose(1, 2), target, **options)
    loss.backward(grad.to(kernel_device))
    expected.backward(grad.double())
    for found, wanted in ((loss, expected), (logits.grad, wide.grad)):
        torch.testing.assert_close(found.double().cpu(), wanted, rtol=1e-6, atol=1e-6)
    with torch.no_grad():
        logits[0, 3, -1] = torch.nan
    assert te.parallel_cross_entropy(logits, target.to(kernel_device))[0, 3].isnan()


@pytest.mark.parametrize("ignored", [-100, 1, 2**40])
def test_many_rows_with_ignored_and_unknown_targets(kernel_device, monkeypatch, ignored):
    monkeypatch.setattr(vocabulary, "may_inspect", lambda _: False)
    logits = torch.randn(1, 515, 7).to(kernel_device).requires_grad_()
    wide, target = doubled(logits), torch.randint(7, (1, 515))
    target[0, -1] = ignored
    expected = F.cross_entropy(wide.transpose(1, 2), target, ignore_index=ignored, reduction="none")
    target = torch.cat([torch.tensor([[-1, 7]]), target[:, 2:]], 1)
    loss = te.parallel_cross_entropy(logits, target.to(kernel_device), ignore_idx=ignored)
    for each in (loss, expected):
        each.sum().backward()  # a gradient whose stride is zero
    for found, wanted in ((loss, expected), (logits.grad, wide.grad)):
        assert found[0, :2].isnan().all() and error(found[0, 2:], wanted[0, 2:]) < 1e-6


def test_masked_logits_and_ignored_rows(device):
    logits, target = problem(device)
    with torch.no_grad():
        logits[2], logits[0, 0, 1:] = torch.nan, -torch.inf
    loss = te.parallel_cross_entropy(logits, target)
    loss.sum().backward()
    assert loss.isfinite().all() and logits.grad.isfinite().all()
    assert loss[0, 0] == 0 and not loss[2].any() and not logits.grad[2].any()
    assert te.parallel_cross_entropy(logits, target * 0 + 5, 0.0, True, None, 5) == 0
    assert te.parallel_cross_entropy(logits[:0], target[:0], reduce_loss=True) == 0


def test_only_a_chunk_is_ever_in_float32():
    logits, target = torch.randn(64, 2, 101).bfloat16().requires_grad_(), torch.ones(64, 2).long()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        te.parallel_cross_entropy(logits, target, 0.1).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest == logits.nbytes  # their gradient


def test_no_value_is_read_on_the_host():
    logits, target = problem("meta")  # where reading one raises
    te.parallel_cross_entropy(logits, target, 0.1, True).backward()
    assert logits.grad.shape == logits.shape


def test_compiled_equals_eager(device):
    logits, target = problem(device)
    compiled = torch.compile(te.parallel_cross_entropy, backend="aot_eager", fullgraph=True)
    losses = [f(logits, target, 0.1, True) for f in (te.parallel_cross_entropy, compiled)]
    assert torch.equal(*losses)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


@pytest.mark.parametrize("bad", [101, -1])
def test_a_target_outside_the_vocabulary(bad, monkeypatch):
    logits, target = problem("cpu")
    target[4, 1] = bad
    with pytest.raises(ValueError, match=f"target holds {bad}; it must be from 0 to 100"):
        te.parallel_cross_entropy(logits, target)
    monkeypatch.setattr(vocabulary, "may_inspect", lambda _: False)  # as on a GPU
    assert te.parallel_cross_entropy(logits, target).isnan().nonzero().tolist() == [[4, 1]]


def test_bad_arguments():
    logits, target = problem("cpu")
    with pytest.raises(ValueError, match=r"target has shape \(3, 7\)"):
        te.parallel_cross_entropy(logits, target.t())
    with pytest.raises(TypeError, match="target has dtype"):
        te.parallel_cross_entropy(logits, target.float())
    with pytest.raises(ValueError, match="label_smoothing"):
        te.parallel_cross_entropy(logits, target, 1.5)
