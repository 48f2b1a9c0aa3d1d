"""Cross entropy over a split vocabulary, and the operations that sum over ranks."""

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.pytorch import ops
from tests.support.measure import error
from tests.support.oracle import doubled


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_every_rank_has_the_whole_vocabularys_loss(ranks, smoothing):
    torch.manual_seed(0)
    logits, target = 3 * torch.randn(9, 2, 44), torch.randint(44, (9, 2))
    target[0] = -100
    if not smoothing:  # some rank's whole slice is masked
        logits[1, :, 22:], target[1] = -torch.inf, 3
    wide, own = doubled(logits), ranks.own(logits, 2).to(ranks.device).requires_grad_()
    loss = te.parallel_cross_entropy(own, target.to(ranks.device), smoothing, True, ranks.group)
    expected = F.cross_entropy(wide.transpose(1, 2), target, label_smoothing=smoothing)
    torch.autograd.backward([loss, expected])
    assert error(loss, expected) < 1e-6 and error(own.grad, ranks.own(wide.grad, 2)) < 1e-6


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_head_split_into_unequal_slices(ranks, reduction):
    torch.manual_seed(0)
    x, weight, bias, target = (
        torch.randn(9, 8),
        torch.randn(45, 8),
        torch.randn(45),
        torch.arange(9),
    )
    target = (5 * target + 4).where(target != 2, -100)
    wide, options = [doubled(t) for t in (x, weight, bias)], {"label_smoothing": 0.1}

    def rows(tensor):
        return tensor.tensor_split(ranks.size)[ranks.group.rank()]

    own = [t.to(ranks.device).requires_grad_() for t in (x, rows(weight), rows(bias))]
    options["reduction"] = reduction
    loss = te.linear_cross_entropy(
        *own[:2], target.to(ranks.device), own[2], softcap=9.0, process_group=ranks.group, **options
    )
    expected = F.cross_entropy(9 * torch.tanh(F.linear(*wide) / 9), target, **options)
    torch.autograd.backward([loss.sum(), expected.sum()])
    assert error(loss, expected) < 1e-6 and error(own[0].grad, wide[0].grad) < 1e-5
    assert all(error(own[n].grad, rows(wide[n].grad)) < 1e-5 for n in (1, 2))


@pytest.mark.parametrize("sequence", [False, True])
def test_a_split_mlp_of_operations(ranks, sequence):
    torch.manual_seed(0)
    x, first, second, grad = (torch.randn(s) for s in [(8, 12), (16, 12), (12, 16), (8, 12)])
    wide = [doubled(t) for t in (x, first, second)]
    expected = (wide[0] @ wide[1].T).relu() @ wide[2].T
    expected.backward(grad.double())
    rows = ranks.own if sequence else lambda tensor: tensor
    chain = ops.Sequential(
        ops.BasicLinear(12, 16, tensor_parallel_mode="column", sequence_parallel=sequence),
        ops.ReLU(),
        ops.BasicLinear(16 // ranks.size, 12),
        ops.ReduceScatter(ranks.group) if sequence else ops.AllReduce(),
    ).to(ranks.device)
    chain.load_state_dict({"0.weight": ranks.own(first), "2.weight": ranks.own(second, 1)})
    own = rows(x).to(ranks.device).requires_grad_()
    y = chain(own)
    y.backward(rows(grad).to(ranks.device))
    assert error(y, rows(expected)) < 1e-5 and error(own.grad, rows(wide[0].grad)) < 1e-5
    assert error(chain[0].weight.grad, ranks.own(wide[1].grad)) < 1e-5
    assert error(chain[2].weight.grad, ranks.own(wide[2].grad, 1)) < 1e-5
