"""The kernels that read a padding mask or offsets, against their references."""

import torch

from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.checks.check import SIDES, Check, Results
from lamina.pytorch.fused.compaction import move_tokens, read_padding
from lamina.pytorch.fused.rope import rope_split


def _run(device: torch.device) -> tuple[Results, Results]:
    values = torch.randn(9, 5, 4, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    x, mask = values.to(device, torch.bfloat16), (values[:, None, None, :, 0, 0] > 0).to(device)
    found: list[Results] = []
    for pick in SIDES:
        offsets, places = pick(read_padding)(mask)
        moved = pick(move_tokens)(places, x.split([2, 1, 1], 2), False, False)
        tables, rope = (x[0, :, 0], None, offsets), RopeProblem(1, 1, True, False, True)
        rotated = pick(rope_split)(x.view(45, 1, 4, 64), tables, rope)
        found.append(
            [offsets, places, *moved, *pick(move_tokens)(places, [x], False, True), *rotated]
        )
    return found[0], found[1]


CHECKS = [Check("padding masks and packed RoPE", _run, 1e-2)]
