"""RoPE on the heads of a packed tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.runtime.device import DTYPE_NAMES, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of
from lamina.pytorch.runtime.operator import Operator, Tensors

Tables = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""The queries' angles ``[rows, rotary]``, the keys' if they differ, and each token's position.

Without the first, heads are only moved.
"""


def _rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    """The rotated queries and, if there are any, the rotated keys and the values: all new."""
    grouped = packed.unflatten(2, (problem.groups, packed.shape[2] // problem.groups))
    counts = [problem.kv_heads] * 2 if problem.kv_heads else []
    parts = [t.flatten(2, 3) for t in grouped.split([grouped.shape[3] - sum(counts), *counts], 3)]
    return _rotate_parts(parts, tables, problem, inverse=False)


def _rope_pack(
    dq: Tensor, rest: Sequence[Tensor], tables: Tables, problem: RopeProblem
) -> torch.Tensor:
    """The packed tensor's gradient, from those of :func:`rope_split`'s results."""
    parts = _rotate_parts([dq, *rest], tables, problem, inverse=True)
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


@kernel_for(_rope_split)
def rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    packed = rows_of(packed)
    dtype = DTYPE_NAMES[packed.dtype]
    spec = kernels.rope.rope_spec(
        problem, tuple(packed.shape), packed.stride(), dtype, *_shapes(tables)
    )
    return [
        t
        for t in launch(spec, *_pointers(tables, packed), packed, None, None, None)
        if t is not None
    ]


@kernel_for(_rope_pack)
def rope_pack(
    dq: Tensor, rest: Sequence[Tensor], tables: Tables, problem: RopeProblem
) -> torch.Tensor:
    outer, inner, heads, size = dq.shape
    shape = (outer, inner, heads + 2 * problem.groups * problem.kv_heads, size)
    spec = kernels.rope.rope_spec(problem, shape, None, DTYPE_NAMES[dq.dtype], *_shapes(tables))
    parts = [*(grad.contiguous() for grad in (dq, *rest)), None, None][:3]
    return launch(spec, *_pointers(tables, dq), None, *parts)[0]


def _pointers(tables: Tables, like: torch.Tensor) -> Tables:
    """A launch's first pointer names the device, even if it is never read."""
    return (like, None, None) if tables[0] is None else tables


def _shapes(tables: Tables) -> tuple[tuple[int, ...], tuple[int, ...]]:
    q_table, k_table, _ = tables
    if q_table is None:
        return (0, 0), (0, 0)
    return q_table.shape, (q_table if k_table is None else k_table).shape


def rotate(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> Tensors:
    """The rotated queries and, if ``packed`` has them, the rotated keys and the values."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tables):
        return _rope_split(packed, tables, problem)  # autograd finds learned angles' gradient
    return _rope(problem, packed, *tables)[: 3 if problem.kv_heads else 1]


def _forward(
    problem: RopeProblem, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    packed, q_table, k_table, positions = inputs
    tables = q_table, k_table, positions
    parts = rope_split(packed, tables, problem)
    # An empty tensor carries the packed shape, for the parts whose gradients go missing.
    return [*parts, None, None][:3], (packed.new_empty((0, packed.shape[2])), *tables)


def _backward(
    problem: RopeProblem, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    heads, q_table, k_table, positions = saved
    tables = q_table, k_table, positions
    some = next(grad for grad in grads if grad is not None)
    kv_heads = problem.groups * problem.kv_heads
    counts = [heads.shape[1] - 2 * kv_heads] + [kv_heads] * (2 if kv_heads else 0)
    parts = [
        some.new_zeros((*some.shape[:2], count, some.shape[3])) if grad is None else grad
        for grad, count in zip(grads, counts, strict=False)
    ]
    return rope_pack(parts[0], parts[1:], tables, problem), None, None, None


_rope = Operator("rope", RopeProblem, _forward, _backward, outputs=3)
