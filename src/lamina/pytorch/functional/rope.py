"""RoPE on one tensor, or on a packed QKV tensor while it is split."""

from collections.abc import Sequence

import torch

from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.primitives import twins
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.twins.rope import Tables
from lamina.pytorch.runtime.operator import Operator, Tensors


def rotate(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> Tensors:
    """The rotated queries and, if ``packed`` has them, the rotated keys and the values."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tables):
        return twins.rope_split(packed, tables, problem)  # autograd finds learned angles' gradient
    return _rope(problem, packed, *tables)[: 3 if problem.kv_heads else 1]


def _forward(
    problem: RopeProblem, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    packed, *tables = inputs
    parts = engine_for(packed).rope_split(packed, tables, problem)
    # An empty tensor carries the packed shape, for the parts whose gradients go missing.
    return [*parts, None, None][:3], (packed.new_empty((0, packed.shape[2])), *tables)


def _backward(
    problem: RopeProblem, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    heads, *tables = saved
    some = next(grad for grad in grads if grad is not None)
    kv_heads = problem.groups * problem.kv_heads
    counts = [heads.shape[1] - 2 * kv_heads] + [kv_heads] * (2 if kv_heads else 0)
    parts = [
        some.new_zeros((*some.shape[:2], count, some.shape[3])) if grad is None else grad
        for grad, count in zip(grads, counts, strict=False)
    ]
    return engine_for(some).rope_pack(parts, tables, problem), None, None, None


_rope = Operator("rope", RopeProblem, _forward, _backward, outputs=3)
