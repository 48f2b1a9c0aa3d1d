"""The RoPE kernel and the scale update against their references, on seeded random problems."""

import random

import pytest
import torch

from lamina.common.precision import ScaleRule
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.checks.check import SIDES
from lamina.pytorch.fused.rope import rope_pack, rope_split
from lamina.pytorch.quantization.delayed.update import KernelUpdate, ReferenceUpdate

pytest.importorskip("triton")


@pytest.mark.parametrize("seed", range(11))
@pytest.mark.sampled
def test_rope(kernel_device, seed):
    draw = random.Random(seed)
    groups, kv_heads = [(1, 0), (3, 1), (1, 3), (1, 2)][seed % 4]
    problem = RopeProblem(groups, kv_heads, draw.random() < 0.5, seed >= 4)
    size = draw.choice([6, 40, 128])
    heads = groups * (draw.randint(1, 11) + 2 * kv_heads)
    packed = torch.randn(2, 3, heads + 1, size + 2, device=kernel_device)[:, :, 1:, 1:-1]

    def table():
        rotary = draw.choice([size, size // 4 * 2])
        return torch.randn(7, rotary, device=kernel_device) * 1e5

    positions = torch.randint(-1, 8, (6,), device=kernel_device) if seed % 3 == 0 else None
    tables = (table(), table() if kv_heads and seed % 2 else None, positions)
    tables = (None, None, None) if seed >= 8 else tables
    results = []
    for pick in SIDES:
        parts = pick(rope_split)(packed, tables, problem)
        results.append([*parts, pick(rope_pack)(parts[0], parts[1:], tables, problem)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("length", [1, 2, 5, 1024])
@pytest.mark.parametrize("choose", ["max", "most_recent"])
@pytest.mark.sampled
def test_scale_update(kernel_device, choose, length):
    rule = ScaleRule(length, 2, 448.0, 57344.0, choose, None, False)
    states, updates = [], []
    for update in (KernelUpdate, ReferenceUpdate):
        scales = torch.ones(5, device=kernel_device)
        history = torch.zeros(length, 5, device=kernel_device)
        slots = [(scales[:3], history[:, :3], False), (scales[3:], history[:, 3:], True)]
        states.append((scales, history))
        updates.append(update(slots, rule, None))
    unusual = torch.tensor([0, 1e-37, torch.inf, torch.nan])
    for step in range(9):
        amax = torch.where(torch.rand(5) < 0.3, unusual[torch.randint(4, (5,))], torch.rand(5) * 9)
        for (_, history), update in zip(states, updates, strict=True):
            history[0] = amax
            update(forward=step % 3 != 1, backward=step % 3 != 2)
        torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
