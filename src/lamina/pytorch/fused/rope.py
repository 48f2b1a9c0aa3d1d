"""RoPE on the heads of a packed tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.runtime.device import DTYPE_NAMES, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of

Tables = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""The queries' angles, the keys' if they differ, and each token's position or the offsets.

Angles are ``[rows, rotary]`` or ``[rows, 1, 1, rotary]``, of any float type. Without the first,
heads are only moved.
"""


def head_views(packed: Tensor, problem: RopeProblem) -> list[Tensor]:
    """Those of q, k and v that ``packed`` has; views, unless groups have several query heads."""
    grouped = packed.unflatten(-2, (problem.groups, packed.shape[-2] // problem.groups))
    counts = grouped.shape[-2] - 2 * problem.kv_heads, problem.kv_heads, problem.kv_heads
    return [t.flatten(-3, -2) for t in grouped.split([n for n in counts if n], -2)]


def _rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    """The rotated queries, the rotated keys and the values, where there are any: all new."""
    return _rotate_parts(head_views(packed, problem), tables, problem, inverse=False)


def _rope_pack(
    first: Tensor, rest: Sequence[Tensor], tables: Tables, problem: RopeProblem
) -> torch.Tensor:
    """The packed tensor's gradient, from those of :func:`rope_split`'s results."""
    parts = _rotate_parts([first, *rest], tables, problem, inverse=True)
    grouped = [t.unflatten(2, (problem.groups, t.shape[2] // problem.groups)) for t in parts]
    return torch.cat(grouped, 3).flatten(2, 3)


def _rotate_parts(
    parts: Sequence[torch.Tensor], tables: Tables, problem: RopeProblem, inverse: bool
) -> list[torch.Tensor]:
    q_table, k_table, positions = tables
    if q_table is None:
        return [t.clone(memory_format=torch.contiguous_format) for t in parts]
    rotated, sides = [], (q_table, q_table if k_table is None else k_table)
    for part, table in zip(parts, sides[len(parts) == 2 :], strict=False):
        angles = _angles(part, table, positions, problem)
        rotated.append(_rotate(part, angles, problem.interleaved, inverse))
    return rotated + [t.clone(memory_format=torch.contiguous_format) for t in parts[len(rotated) :]]


def _angles(like: Tensor, table: Tensor, positions: Tensor | None, problem: RopeProblem) -> Tensor:
    """Each token's row of ``table``, to be broadcast over the heads of ``like``."""
    (outer, inner), table = like.shape[:2], table.flatten(1)
    if positions is None:
        return table[:outer, None, None] if problem.sequence_first else table[:inner, None]
    if problem.offsets:
        tokens = torch.arange(outer, device=positions.device)
        after = torch.searchsorted(positions[1:].contiguous(), tokens, right=True)
        positions = torch.where(tokens < positions[-1], tokens - positions[after], 0)
    known = ((positions >= 0) & (positions < table.shape[0]))[:, None]
    angles = torch.where(known, table[positions.clamp(0, table.shape[0] - 1)], torch.nan)
    return angles.view(outer, inner, 1, table.shape[1])


def _turns_type(like: Tensor) -> torch.dtype:
    if like.dtype is torch.bfloat16:
        return torch.float16
    return torch.promote_types(like.dtype, torch.float32)


def _turns_back(like: Tensor, table: Tensor, positions: Any, problem: RopeProblem) -> Tensor:
    """``[tokens, 4, size / 2]``: the matrices that undo RoPE on the two halves of ``like``'s heads.

    Every head reads them again, so their type is the narrowest that is finer than ``like``'s.
    """
    angles = _angles(like, table, positions, problem).to(widen(like[:0]).dtype)
    first, second = angles.expand(*like.shape[:2], 1, -1).flatten(0, 1).chunk(2, 2)
    matrices = torch.cat([first.cos(), second.sin(), -first.sin(), second.cos()], 1)
    return matrices.to(_turns_type(like))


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


@kernel_for(_rope_split)
def rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    packed = rows_of(packed)
    pointers, sizes = _read(tables, problem, packed)
    layout = tuple(packed.shape), packed.stride(), DTYPE_NAMES[packed.dtype]
    spec = kernels.rope.rope_spec(problem, *layout, *sizes)
    return [t for t in launch(spec, *pointers, packed, None, None, None) if t is not None]


@kernel_for(_rope_pack)
def rope_pack(
    first: Tensor, rest: Sequence[Tensor], tables: Tables, problem: RopeProblem
) -> torch.Tensor:
    parts = [grad.contiguous() for grad in (first, *rest)]
    outer, inner, _, size = first.shape
    shape = outer, inner, sum([part.shape[2] for part in parts]), size
    pointers, sizes = _read(tables, problem, first)
    spec = kernels.rope.rope_spec(problem, shape, None, DTYPE_NAMES[first.dtype], *sizes)
    return launch(spec, *pointers, None, *as_three(parts))[0]


@kernel_for(_turns_back)
def turns_back(like: Tensor, table: Tensor, positions: Any, problem: RopeProblem) -> Tensor:
    (angles, _, positions), (sizes, _, entries) = _read((table, None, positions), problem, like)
    layout = tuple(like.shape[:2]), sizes, entries, DTYPE_NAMES[_turns_type(like)]
    return launch(kernels.pack_heads.turns_spec(problem, *layout), angles, positions)[0]


def as_three(parts: Sequence[Any]) -> list[Any]:
    """q, k and v, with ``None`` for what a packed tensor lacks."""
    return [None, *parts] if len(parts) == 2 else [*parts, None, None][:3]


def _read(tables: Tables, problem: RopeProblem, like: Tensor) -> tuple[Sequence[Any], Any]:
    """The tables' pointers and sizes. The first names the device, even if it is never read."""
    q_table, k_table, positions = pointers = [t if t is None else t.contiguous() for t in tables]
    if q_table is None:
        return (like, None, None), ((0, 0), (0, 0))
    q, k = q_table.shape, (q_table if k_table is None else k_table).shape
    entries = positions.shape[0] if positions is not None and problem.offsets else 0
    return pointers, ((q[0], q[-1]), (k[0], k[-1]), entries)
