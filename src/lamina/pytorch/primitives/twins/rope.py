"""RoPE on the heads of a packed tensor."""

from collections.abc import Sequence

import torch

from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.primitives.twins.sink import widen

Tables = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""The queries' angles ``[rows, rotary]``, the keys' if they differ, and each token's position.

Without the first, heads are only moved.
"""


def rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    """The rotated queries and, if there are any, the rotated keys and the values: all new."""
    grouped = packed.unflatten(2, (problem.groups, packed.shape[2] // problem.groups))
    counts = [problem.kv_heads] * 2 if problem.kv_heads else []
    parts = [t.flatten(2, 3) for t in grouped.split([grouped.shape[3] - sum(counts), *counts], 3)]
    return _rotate_parts(parts, tables, problem, inverse=False)


def rope_pack(grads: Sequence[torch.Tensor], tables: Tables, problem: RopeProblem) -> torch.Tensor:
    """The packed tensor's gradient, from those of :func:`rope_split`'s results."""
    parts = _rotate_parts(grads, tables, problem, inverse=True)
    grouped = [t.unflatten(2, (problem.groups, t.shape[2] // problem.groups)) for t in parts]
    return torch.cat(grouped, 3).flatten(2, 3)


def _rotate_parts(
    parts: Sequence[torch.Tensor], tables: Tables, problem: RopeProblem, inverse: bool
) -> list[torch.Tensor]:
    q_table, k_table, positions = tables
    if q_table is None:
        return [t.clone(memory_format=torch.contiguous_format) for t in parts]
    outer, inner = parts[0].shape[:2]
    rotated = []
    for part, table in zip(parts, (q_table, q_table if k_table is None else k_table), strict=False):
        if positions is not None:
            known = ((positions >= 0) & (positions < table.shape[0]))[:, None]
            angles = torch.where(known, table[positions.clamp(0, table.shape[0] - 1)], torch.nan)
            angles = angles.view(outer, inner, 1, table.shape[1])
        else:
            angles = table[:outer, None, None] if problem.sequence_first else table[:inner, None]
        rotated.append(_rotate(part, angles, problem.interleaved, inverse))
    return rotated + [t.clone(memory_format=torch.contiguous_format) for t in parts[2:]]


def _rotate(
    x: torch.Tensor, angles: torch.Tensor, interleaved: bool, inverse: bool
) -> torch.Tensor:
    rotary = angles.shape[-1]
    shape, axis = ((rotary // 2, 2), -1) if interleaved else ((2, rotary // 2), -2)
    a, b = widen(x[..., :rotary]).unflatten(-1, shape).unbind(axis)
    first, second = angles.to(a.dtype).unflatten(-1, shape).unbind(axis)
    upper, lower = -first.sin(), second.sin()
    if inverse:
        upper, lower = lower, upper
    pairs = torch.stack([a * first.cos() + b * upper, a * lower + b * second.cos()], axis)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., rotary:]], -1).contiguous()
