"""RoPE on the heads of a packed tensor."""

from collections.abc import Sequence

import torch

from lamina.common.rope_problem import RopeProblem
from lamina.kernels.rope import rope_spec
from lamina.pytorch.primitives.fused.sink import rows_of
from lamina.pytorch.primitives.twins.rope import Tables
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.launch import launch


def rope_split(packed: torch.Tensor, tables: Tables, problem: RopeProblem) -> list[torch.Tensor]:
    """See :func:`lamina.pytorch.primitives.twins.rope_split`."""
    packed = rows_of(packed)
    dtype = DTYPE_NAMES[packed.dtype]
    spec = rope_spec(problem, tuple(packed.shape), packed.stride(), dtype, *_shapes(tables))
    return [
        t
        for t in launch(spec, *_pointers(tables, packed), packed, None, None, None)
        if t is not None
    ]


def rope_pack(grads: Sequence[torch.Tensor], tables: Tables, problem: RopeProblem) -> torch.Tensor:
    """See :func:`lamina.pytorch.primitives.twins.rope_pack`."""
    outer, inner, heads, size = grads[0].shape
    shape = (outer, inner, heads + 2 * problem.groups * problem.kv_heads, size)
    spec = rope_spec(problem, shape, None, DTYPE_NAMES[grads[0].dtype], *_shapes(tables))
    parts = [*(grad.contiguous() for grad in grads), None, None][:3]
    return launch(spec, *_pointers(tables, grads[0]), None, *parts)[0]


def _pointers(tables: Tables, like: torch.Tensor) -> Tables:
    """A launch's first pointer names the device, even if it is never read."""
    return (like, None, None) if tables[0] is None else tables


def _shapes(tables: Tables) -> tuple[tuple[int, ...], tuple[int, ...]]:
    q_table, k_table, _ = tables
    if q_table is None:
        return (0, 0), (0, 0)
    return q_table.shape, (q_table if k_table is None else k_table).shape
