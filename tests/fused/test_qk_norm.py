"""The one kernel for split, RMSNorm and RoPE, against float64 autograd."""

import random

import pytest
import torch
import torch.nn.functional as F

from lamina.common.prologue import Norm
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.fused import heads
from tests.support.measure import error


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled
def test_against_autograd(kernel_device, monkeypatch, seed):
    monkeypatch.setattr(heads, "_steps", None)
    draw = random.Random(seed)
    size, offset = [128, 6, 64, 96, 256, 2][seed], draw.choice([0.0, 1.0])
    groups, queries, keys = draw.choice([(1, 9, 3), (3, 3, 1), (1, 1, 1)])
    layout = ["sbhd", "bshd", "positions", "offsets"][seed % 4]
    tokens = (7,) if layout == "offsets" else (3, 2) if kernel_device.type == "cpu" else (3, 700)
    places, passed = torch.randint(3, tokens), None
    if layout == "sbhd":
        places = torch.arange(3)[:, None].expand(tokens)
    elif layout == "bshd":
        places = torch.arange(tokens[1]).expand(tokens)
    elif layout == "positions":
        passed = places.flatten().to(kernel_device)
    else:
        places = torch.tensor([0, 1, 2, 0, 1, 0, 0])
        passed = torch.tensor([0, 0, 3, 5], dtype=torch.int32, device=kernel_device)
    table = torch.randn(700, size)
    given = torch.randn(*tokens, groups * (queries + 2 * keys) * size), *torch.randn(2, size)
    ours = [t.clone().to(kernel_device).requires_grad_() for t in given]
    exact = [t.double().requires_grad_() for t in given]

    norm = Norm(False, 1e-2, offset)
    rope = RopeProblem(groups, keys, layout in ("sbhd", "offsets"), False, layout == "offsets")
    split = heads.Split(size, groups * queries, rope, norm, norm, True)
    arguments = (
        ours[0],
        split,
        (table.to(kernel_device), None, passed),
        (ours[1], None, ours[2], None),
    )
    actual = heads.split_heads(*arguments)
    with torch.no_grad():
        assert all(map(torch.equal, heads.split_heads(*arguments), actual))

    grouped = exact[0].unflatten(-1, (groups, -1, size))
    expected = [t.flatten(-3, -2) for t in grouped.split([queries, keys, keys], -2)]
    angles = table.double()[places].unsqueeze(-2)
    for side in range(2):
        x = F.rms_norm(expected[side], (size,), exact[1 + side] + offset, 1e-2)
        first, second = x.chunk(2, -1)
        expected[side] = x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    grads = [torch.randn(t.shape) for t in expected[: 2 + seed % 2]]
    torch.autograd.backward(actual[: len(grads)], [g.to(kernel_device) for g in grads])
    torch.autograd.backward(expected[: len(grads)], [g.double() for g in grads])
    for a, e in zip(
        [*actual, *(t.grad for t in ours)], [*expected, *(t.grad for t in exact)], strict=True
    ):
        assert (a.double().cpu() - e).norm() <= 1e-5 * e.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_the_bits_are_those_of_separate_steps(size, monkeypatch):
    norm = Norm(False, 1e-6, 0.0)
    split = heads.Split(size, 6, RopeProblem(1, 2, False, False), norm, norm, True)
    x, grad = torch.randn(2, 2, 512, 10 * size, device="cuda", dtype=torch.bfloat16)
    q_gamma, k_gamma = torch.randn(2, size, device="cuda", dtype=torch.bfloat16)
    tables, found = (torch.randn(512, size, device="cuda"), None, None), []
    for largest in (size, 0):
        monkeypatch.setattr(heads, "LARGEST_HEAD", largest)
        qkv = heads.split_heads(x.requires_grad_(), split, tables, (q_gamma, None, k_gamma, None))
        y = torch.cat(qkv, 2).flatten(2)
        found.append((y, *torch.autograd.grad(y, x, grad)))
    assert torch.equal(found[0][0], found[1][0])
    assert (found[0][1] != found[1][1]).float().mean() < 1e-4  # one sum's order may differ


def test_a_hook_may_give_the_saved_rows_back_with_other_strides(kernel_device):
    x, grad = torch.randn(2, 2, 3, 6 * 16, device=kernel_device)
    gammas = torch.randn(2, 16, device=kernel_device)
    angles = torch.randn(3, 16, device=kernel_device)
    norm, rope = Norm(False, 1e-3, 0.0), RopeProblem(1, 2, False, False)
    split, found = heads.Split(16, 2, rope, norm, norm, True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1), lambda t: t
    ):
        for device, dtype in ((kernel_device, torch.float32), ("cpu", torch.float64)):
            leaves = [t.to(device, dtype, copy=True).requires_grad_() for t in (x, *gammas)]
            tables, weights = (angles.to(leaves[0]), None, None), (leaves[1], None, leaves[2], None)
            y = torch.cat(heads.split_heads(leaves[0], split, tables, weights), 2).flatten(2)
            found.append(torch.autograd.grad(y, leaves, grad.to(y)))
    assert max(map(error, *found)) < 1e-5
