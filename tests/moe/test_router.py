"""The router, against a loop over tokens in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from lamina.pytorch import router
from tests.support.measure import error
from tests.support.oracle import doubled

SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}
CASES = [  # experts, topk, use_pre_softmax, num_groups, group_topk, scale, function, a bias
    (24, 4, False, 3, 2, 2.5, "sigmoid", True),
    (128, 8, False, None, None, None, "softmax", False),
    (12, 3, True, 6, 3, None, "softmax", False),
    (5, 1, False, None, None, 0.5, "sigmoid", False),
    (16, 2, False, 4, 1, None, "sqrtsoftplus", True),
]


def expected(logits, topk, pre_softmax, groups, group_topk, scale, function, bias):
    rows, lists = [], []
    for row in logits:
        scores = row if function == "softmax" and not pre_softmax else SCORES[function](row)
        merit = (scores if bias is None else scores + bias.double().cpu()).tolist()
        size = len(row) // (groups or 1)
        runs = [range(first, first + size) for first in range(0, len(row), size)]
        leaders = topk // (group_topk or 1)
        runs.sort(key=lambda run: -sum(sorted(merit[e] for e in run)[-leaders:]))
        rivals = sorted(e for run in runs[: group_topk or 1] for e in run)
        best = sorted(rivals, key=lambda e: -merit[e])[:topk]
        picked = scores[best]
        if function == "softmax":
            picked = picked if pre_softmax else picked.softmax(0)
        elif topk > 1:
            picked = picked / picked.sum()
        rows.append(torch.zeros_like(row).index_put((torch.tensor(best),), picked * (scale or 1)))
        lists.append(best)
    return torch.stack(rows), torch.tensor(lists)


def assert_follows(case, device, dtype, tolerance):
    experts, *options, biased = case
    logits = (2 * torch.randn(11, experts)).to(device, dtype).requires_grad_()
    bias, wide = torch.randn(experts, device=device) / 4 if biased else None, doubled(logits)
    probs, mask = router.fused_topk_with_score_function(logits, *options, bias)
    wanted, listed = expected(wide, *options, bias)
    assert probs.dtype is dtype and torch.equal(mask.cpu(), wanted != 0)
    assert error(probs, wanted) < tolerance
    grad = torch.randn_like(probs)
    (found,) = torch.autograd.grad(probs, logits, grad)
    assert error(found, torch.autograd.grad(wanted, wide, grad.double().cpu())[0]) < tolerance
    buffer = torch.empty(listed.shape, dtype=torch.int16, device=device)
    _, filled = router.fused_topk_with_score_function(logits, *options, bias, topk_indices=buffer)
    assert filled is buffer and buffer.tolist() == listed.tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    assert_follows(case, "cpu", torch.float32, 1e-6)
    assert_follows(case, "cpu", torch.bfloat16, 4e-3)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled
def test_the_kernel(kernel_device, case):
    assert_follows(case, kernel_device, torch.float32, 2e-6)


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(seed):
    draw = random.Random(seed)
    groups, members, function = draw.randint(1, 5), draw.randint(2, 7), draw.choice([*SCORES])
    group_topk = draw.randint(1, groups)
    options = draw.randint(max(2, group_topk), group_topk * members), seed % 2, groups, group_topk
    case = groups * members, *options, 1.5, function, function != "softmax"
    assert_follows(case, "cpu", torch.float32, 2e-6)


def test_ties_and_values_that_are_not_finite(kernel_device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[1.0] * 5, [-inf, 0, -inf, -inf, -inf], [0, 1, 2, nan, 0]])
    arguments = 2, False, None, None, None, "softmax", None
    probs, mask = router.fused_topk_with_score_function(logits.to(kernel_device), *arguments)
    assert mask.nonzero()[:, 1].tolist() == [0, 1, 0, 1, 2, 3]
    assert probs[:2].tolist() == [[0.5, 0.5, 0, 0, 0], [0, 1, 0, 0, 0]] and probs[2, 3].isnan()


@pytest.mark.parametrize("function", SCORES)
@pytest.mark.sampled
def test_the_auxiliary_loss(kernel_device, function):
    logits = (4 * torch.randn(9, 12, device=kernel_device)).requires_grad_()
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 3, function)
    loss, wide = router.fused_moe_aux_loss(scores, mask.sum(0), 9, 12, 3, 0.1), doubled(logits)
    shares = F.normalize(SCORES[function](wide), 1)
    counts = F.one_hot(shares.topk(3).indices, 12).sum((0, 1))
    wanted = 0.1 * 12 / (3 * 81) * (shares * counts).sum()
    assert error(scores, shares) < 2e-6 and error(loss, wanted) < 2e-6
    assert (
        error(*(torch.autograd.grad(*pair)[0] for pair in ((loss, logits), (wanted, wide)))) < 1e-5
    )


def test_a_bitmap_of_a_batch():
    arguments = torch.randn(2, 3, 11), 4, True, None, None, None, "softmax", None
    _, mask = router.fused_topk_with_score_function(*arguments)
    _, bitmap = router.fused_topk_with_score_function(*arguments, "bitmap_u8")
    assert bitmap.shape == (2, 3, 2) and bitmap.dtype is torch.uint8
    assert all(torch.equal(bitmap[..., e // 8] >> e % 8 & 1 == 1, mask[..., e]) for e in range(11))


@pytest.mark.slow
def test_compiled_equals_eager():
    def run(logits, bias):
        probs, mask = router.fused_topk_with_score_function(logits, *CASES[0][1:-1], bias)
        _, scores = router.fused_compute_score_for_moe_aux_loss(logits, 4, "sigmoid")
        return probs.square().sum() + router.fused_moe_aux_loss(scores, mask.sum(0), 7, 24, 4, 1.0)

    logits, bias = torch.randn(7, 24, requires_grad=True), torch.randn(24)
    losses = [
        f(logits, bias) for f in (run, torch.compile(run, backend="aot_eager", fullgraph=True))
    ]
    assert torch.equal(*losses) and torch.equal(
        *(torch.autograd.grad(y, logits)[0] for y in losses)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(2, 8).double()}, "float64"),
        ({"topk": 9}, "topk is 9"),
        ({"num_groups": 3, "group_topk": 1}, "number of experts"),
        ({"num_groups": 2, "group_topk": 3}, "group_topk is 3"),
        ({"score_function": "tanh"}, "score_function"),
        ({"expert_bias": torch.zeros(8)}, "expert_bias"),
        ({"topk_indices": torch.zeros(2, 3).int()}, "topk_indices has shape"),
    ],
)
def test_bad_arguments(changes, message):
    good = dict.fromkeys(("num_groups", "group_topk", "scaling_factor", "expert_bias"))
    good |= {"logits": torch.zeros(2, 8), "topk": 2, "use_pre_softmax": False}
    with pytest.raises(ValueError, match=message):
        router.fused_topk_with_score_function(**good | {"score_function": "softmax"} | changes)


@pytest.mark.parametrize("tokens", [(9,), (2, 3)])
def test_probabilities_may_be_changed_in_place(kernel_device, tokens):
    def step(logits, grad, scale):
        logits = logits.clone().requires_grad_()
        options = 2, False, None, None, None, "softmax", None
        probs, mask = router.fused_topk_with_score_function(logits, *options)
        return probs, mask, *torch.autograd.grad(scale(probs, 2), logits, grad)

    inputs = torch.randn(2, *tokens, 8, device=kernel_device)
    found, expected = step(*inputs, torch.Tensor.mul_), step(*inputs, torch.mul)
    assert all(map(torch.equal, found, (2 * expected[0], *expected[1:])))
