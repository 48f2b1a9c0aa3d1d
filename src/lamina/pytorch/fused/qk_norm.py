"""The launches for the usual QK norm: an RMSNorm on both sides, and then RoPE on whole heads.

The reference is the separate steps in ``heads``, which keep the same tensors for backward.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lamina import kernels
from lamina.common.prologue import Norm
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.quantization.cast import cast_vector
from lamina.pytorch.quantization.quantizer import add_rows
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.operator import Tensors

LARGEST_HEAD = 512


def norm_rope_split(
    packed: Tensor, problem: RopeProblem, norm: Norm, given: Tensors, keeps: bool
) -> tuple[Tensors, Tensors]:
    """q, k and v, and what backward needs. ``given`` is the three tables and the two gammas."""
    pointers, sizes = _read(problem, given, packed)
    layout = tuple(packed.shape), DTYPE_NAMES[packed.dtype]
    spec = kernels.qk_norm.forward_spec(problem, *layout, keeps, norm, *sizes)
    *qkv, q_rows, q_rstd, k_rows, k_rstd = launch(spec, packed.contiguous(), *pointers)
    return qkv, (q_rows, None, q_rstd, k_rows, None, k_rstd) if keeps else ()


def norm_rope_pack(
    grads: Sequence[Tensor], problem: RopeProblem, norm: Norm, given: Tensors, kept: Tensors
) -> tuple[Tensor, ...]:
    """The gradients of the packed tensor and of the two gammas."""
    first, (q_rows, _, q_rstd, k_rows, _, k_rstd) = grads[0], kept
    (outer, inner, _, size), dtype = first.shape, DTYPE_NAMES[first.dtype]
    pointers, sizes = _read(problem, given, first)
    shape = outer, inner, sum([grad.shape[2] for grad in grads]), size
    processors = capabilities(first.device).processors
    spec = kernels.qk_norm.backward_spec(problem, shape, dtype, processors, norm, *sizes)
    parts = [grad.contiguous() for grad in grads]
    packed, *shares = launch(spec, *parts, *pointers, q_rows, q_rstd, k_rows, k_rstd)
    return packed, *[add_rows(share, dtype) for share in shares]


def _read(problem: RopeProblem, given: Tensors, like: Tensor) -> tuple[list[Any], tuple[int, int]]:
    table, _, positions, *gammas = given
    entries = positions.shape[0] if positions is not None and problem.offsets else 0
    pointers = table, positions, *[cast_vector([gamma], like.dtype) for gamma in gammas]
    return [t if t is None else t.contiguous() for t in pointers], (table.shape[0], entries)
