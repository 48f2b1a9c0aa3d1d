"""Permuted and activated rows that only the cast of a GroupedLinear computes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from lamina.common.recipe import Float8CurrentScaling
from lamina.pytorch.moe import pending
from tests.moe.test_grouped_kernels import RECIPES, experts, place  # noqa: F401
from tests.support.measure import error, qdq

TOKENS, WIDTH = 9, 16


@pytest.fixture(autouse=True)
def _unseen(monkeypatch):
    monkeypatch.setattr(pending, "_CAST", set())


@pytest.fixture
def permute(place):  # noqa: F811
    """Copies each token once, to a GroupedLinear that has taken such rows before."""
    module = experts(place, 1, (WIDTH, 16), bias=False)
    x = torch.randn(TOKENS, WIDTH).to(place, torch.bfloat16).requires_grad_()
    mask = torch.ones(TOKENS, 1, dtype=torch.bool, device=place)

    def run(tokens):
        return te.moe_permute(tokens, mask, TOKENS)[0]

    with te.autocast(recipe=Float8CurrentScaling()):
        yield run, module, x


@pytest.mark.parametrize(
    ("recipe", "name"), [("current", "ScaledSwiGLU"), ("block", "SwiGLU"), ("delayed", "GELU")]
)
@pytest.mark.sampled
def test_the_casts_compute_the_same_rows(place, recipe, name, monkeypatch):  # noqa: F811
    x, probs = torch.randn(TOKENS, WIDTH).to(place, torch.bfloat16), torch.rand(TOKENS, 2).to(place)
    mask, gate = probs > 0.3, getattr(te.ops, name)()

    def step():
        torch.manual_seed(0)
        up = experts(place, 2, (WIDTH, 256), bias=False)
        down = experts(place, 2, (256 if name == "GELU" else 128, 16), bias=False)
        leaves, counts = [x.requires_grad_(), up.weight1, down.weight0], mask.sum(0).tolist()
        with te.autocast(recipe=RECIPES[recipe]):
            rows, shares, _ = te.moe_permute_with_probs(x, probs, mask)
            inner = up(rows, counts)
            active = gate(inner, shares) if "Scaled" in name else gate(inner)
            y = down(active, counts)
        waited = [type(t) is not torch.Tensor for t in (rows, active)]
        if name == "ScaledSwiGLU":
            first, second = inner[: counts[0]].detach().double().chunk(2, 1)
            wanted = (F.silu(first) * second * shares[: counts[0], None]).bfloat16()
            wanted = qdq(wanted, torch.float8_e4m3fn) @ qdq(down.weight0, torch.float8_e4m3fn).T
            assert error(y[: counts[0]], wanted) < 4e-3
        return waited, [y, *torch.autograd.grad(y, leaves, torch.ones_like(y)), rows, active]

    (before, expected), (after, found) = step(), step()
    assert before == [False, False] and after == [True, True]
    assert all(map(torch.equal, found, expected))


class Unchanged(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x)


def test_any_other_reader_gets_an_ordinary_tensor(permute):
    run, module, x = permute
    module(run(x), [TOKENS])
    for read in (
        Unchanged.apply,
        lambda rows: checkpoint(torch.clone, rows, use_reentrant=True),
        lambda rows: rows.mul_(2) / 2,
        lambda rows: torch.cat(tensors=[rows, rows])[:TOKENS],
        lambda rows: rows if rows.data_ptr() else None,
        lambda rows: te.ops.ReLU()(rows) - te.ops.ReLU()(-rows),
    ):
        rows = run(x)
        assert type(rows) is not torch.Tensor
        y = read(rows)
        assert type(rows) is torch.Tensor and rows.is_contiguous() and torch.equal(y, x)
        x.grad = None
        y.backward(x.detach())
        assert torch.equal(x.grad, x)
    rows = run(x)
    with torch.inference_mode():
        assert torch.equal(rows, run(x)) and not rows.is_inference()


def test_rows_do_not_wait_for_a_program_that_changes_their_source(permute):
    run, module, x = permute
    for _ in range(2):
        rows = run(tokens := x.clone())
        tokens.zero_()
        module(rows, [TOKENS])
        assert torch.equal(rows, x)
    module(run(x), [TOKENS])
    for change in (torch.Tensor.zero_, lambda t: t.untyped_storage().resize_(0)):
        rows = run(tokens := x.clone())
        change(tokens)
        with pytest.raises(RuntimeError, match="modified or freed"):
            module(rows, [TOKENS])
