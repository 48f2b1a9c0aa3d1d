"""RoPE on a step's queries and keys, and the writing of its keys and values into a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.primitives.twins.rope import rope_split


class AppendInputs(NamedTuple):
    """The tensors of one append. Rows of q, k and v that belong to no sequence are not read."""

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    """Contiguous ``[pages, page_size, g, d]``, updated in place."""
    page_table: Tensor
    cu_q: Tensor
    cu_kv: Tensor
    q: Tensor | None = None
    q_angles: Tensor | None = None
    k_angles: Tensor | None = None
    """Contiguous ``[positions, rotary]``. These three come together, if there is RoPE."""


def append_tokens(problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
    """Fill the caches, and return the rotated queries: contiguous, with any values in padding."""
    counts = inputs.cu_q.diff()
    number = torch.repeat_interleave(counts.long())
    token = torch.arange(len(number), device=number.device)
    index = token - inputs.cu_q[number]
    position = index + (inputs.cu_kv.diff() - counts)[number]
    rows = {"thd": (token,), "bshd": (number, index), "sbhd": (index, number)}[problem.layout]

    def rotated(heads: Tensor, angles: Tensor | None) -> Tensor:
        if angles is None or not len(heads):
            return heads
        rope = RopeProblem(1, 0, True, problem.interleaved)
        return rope_split(heads[:, None], (angles, None, position), rope)[0][:, 0]

    page_size = inputs.k_cache.shape[1]
    slots = inputs.page_table[number, position // page_size], position % page_size
    inputs.k_cache[slots] = rotated(inputs.k[rows], inputs.k_angles)
    inputs.v_cache[slots] = inputs.v[rows]
    if inputs.q is None:
        return None
    q = inputs.q.new_zeros(inputs.q.shape)
    q[rows] = rotated(inputs.q[rows], inputs.q_angles)
    return q
