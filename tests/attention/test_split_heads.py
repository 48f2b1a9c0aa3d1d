"""The operator for split, QK norm and RoPE against float64 autograd, on seeded random problems."""

import random

import pytest
import torch

from lamina.common.prologue import Norm
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.fused.heads import Split, split_heads

SIZE, OFFSETS = 8, [0, 0, 3, 3, 5]


def rotated(x, angles):
    turned, rest = x.split([angles.shape[-1], SIZE - angles.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    return torch.cat(
        [turned * angles.cos() + torch.cat([-second, first], -1) * angles.sin(), rest], -1
    )


def normed(x, gamma, beta):
    if beta is None:
        return torch.nn.functional.rms_norm(x, (SIZE,), gamma, 1e-3)
    return torch.nn.functional.layer_norm(x, (SIZE,), gamma, beta, 1e-3)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.sampled
def test_against_autograd(kernel_device, seed):
    draw = random.Random(seed)
    groups, queries, keys = [(1, 3, 2), (2, 2, 1), (2, 1, 1), (1, 3, 0), (2, 0, 1)][seed % 5]
    ragged, first, rotates = seed % 2 == 0, draw.random() < 0.5, seed % 3 > 0
    norm = draw.choice([None, Norm(False, 1e-3, 0.0), Norm(True, 1e-3, 0.0)])
    x = torch.randn(*((6,) if ragged else (3, 2)), groups * (queries + 2 * keys) * SIZE)
    table = torch.randn(3, 1, 1, draw.choice([4, SIZE])).requires_grad_(seed % 7 == 0)
    weights = [
        torch.randn(SIZE) if norm and (norm.centered or n % 2 == 0) else None for n in range(4)
    ]
    given = [x, table, *weights]

    def leaves(*to):
        copies = [t if t is None else t.detach().to(*to) for t in given]
        return [
            t if t is None else t.requires_grad_(n != 1 or seed % 7 == 0)
            for n, t in enumerate(copies)
        ]

    ours, exact = leaves(kernel_device), leaves(torch.float64)
    rope = RopeProblem(groups, keys, True, False, ragged)
    split = Split(SIZE, groups * queries, rope, *((norm, norm, first) if norm else ()))
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=kernel_device) if ragged else None
    tables = (ours[1], None, offsets) if rotates else (None, None, None)
    actual = split_heads(ours[0], split, tables, ours[2:])
    grouped = exact[0].unflatten(-1, (groups, -1, SIZE))
    expected = [t.flatten(-3, -2) for t in grouped.split([queries, keys, keys], -2)]
    angles = exact[1][[0, 1, 2, 0, 1, 0], 0] if ragged else exact[1]
    for side in range(2):
        steps = [lambda t: rotated(t, angles) if rotates else t]
        if norm:
            steps.insert(not first, lambda t, n=2 + 2 * side: normed(t, *exact[n : n + 2]))
        for step in steps:
            expected[side] = step(expected[side])
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if e.numel()]
    assert sum(a is not None for a in actual) == len(pairs)
    for a, e in pairs:
        torch.testing.assert_close(a.double().cpu(), e, rtol=1e-4, atol=1e-5)
    pairs = pairs[:-1] if seed % 4 == 1 and len(pairs) > 1 else pairs  # v gets no gradient
    grads = [torch.randn(e.shape) for _, e in pairs]
    torch.autograd.backward([a for a, _ in pairs], [g.to(kernel_device) for g in grads])
    torch.autograd.backward([e for _, e in pairs], [g.double() for g in grads])
    for a, e in zip(ours, exact, strict=True):
        if e is not None and e.grad is not None:
            torch.testing.assert_close(a.grad.double().cpu(), e.grad, rtol=1e-4, atol=1e-4)


def test_a_plain_split_copies_nothing_and_is_one_node(device):
    x = torch.randn(3, 2, 6 * SIZE, device=device, requires_grad=True)
    parts = split_heads(x, Split(SIZE, 2, RopeProblem(1, 2, True, False)))
    assert {t.untyped_storage().data_ptr() for t in parts} == {x.data_ptr()}
    assert {t.grad_fn for t in parts} == {parts[0].grad_fn}
    assert parts[0].grad_fn.next_functions[0][0].variable is x
