"""Whether a mask hides anything that the mask type, the window and the lengths leave visible."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.arguments import Arguments, check_broadcast, mask_sides
from lamina.pytorch.attention.context_parallel.order import token_order
from lamina.pytorch.runtime.readback import read_once, refuse_if

_REFUSAL = (
    "attention_mask hides more than attn_mask_type and cu_seqlens do. Packed input, context "
    "parallelism, and a padding mask beside cu_seqlens allow only a mask that repeats them"
)


def adds_nothing(
    problem: AttentionProblem,
    given: Arguments,
    shapes: Any,
    place: tuple[int, int],
    must: bool,
    module: object,
) -> bool:
    """Whether the mask may be left out. If it ``must`` be, this raises where it may not.

    ``shapes`` are q's and k's, and ``place`` the number of context-parallel ranks and this one's.
    """
    masks = mask_sides(given.attention_mask)
    compute = partial(_hides_more, problem, given, shapes, place)
    rule = problem.q_format, problem.left, problem.right, problem.bottom_right
    offsets = given.cu_seqlens_q, given.cu_seqlens_kv
    slots = given.cu_seqlens_q_padded, given.cu_seqlens_kv_padded
    key: Any = (rule, shapes, place), *masks, *offsets, *slots
    if must:
        refuse_if(compute, _REFUSAL, *key, reader=module)
    return must or read_once(compute, *key, reader=module) is False


def _hides_more(problem: AttentionProblem, given: Arguments, shapes: Any, place: Any) -> Tensor:
    masks, axis = mask_sides(given.attention_mask), int(problem.q_format == "bshd")
    masks = [torch.atleast_2d(m) for m in ((masks[0].mT, masks[1]) if masks[1:] else masks)]
    rows, extents = [shape[axis] for shape in shapes], [masks[0].shape[-2], masks[-1].shape[-1]]
    batch, starts = shapes[0][1 - axis], [None, None]
    offsets = given.cu_seqlens_q, given.cu_seqlens_kv
    if problem.q_format == "thd" and extents[1] in (rows[1], rows[1] * place[0]):
        slots = given.cu_seqlens_q_padded, given.cu_seqlens_kv_padded
        batch, starts = 1, [cu if s is None else s for cu, s in zip(offsets, slots, strict=True)]
    elif problem.q_format == "thd":  # a mask for the batch as it was before packing
        batch, place = offsets[0].shape[0] - 1, (1, 0)
        rows = [extents[1] if extents[0] == 1 else extents[0], extents[1]]
    sides = []
    for side, (cu, first) in enumerate(zip(offsets, starts, strict=True)):
        index = torch.arange(rows[side] * place[0], device=masks[0].device)
        if place[0] > 1 and extents[side] == rows[side]:
            index = token_order(rows[side], place[0], first, index.device)[place[1]]
        index, number = index if side else index[:, None], 0
        length = rows[side] * place[0] if cu is None else cu.diff()[:batch, None, None, None]
        if first is not None:
            number = torch.searchsorted(first[1:-1].contiguous(), index, right=True)
            index, length = index - first[number], cu.diff()[number]
        sides.append((number, index, length))
    (q_number, i, q_length), (kv_number, j, kv_length) = sides
    visible = (i < q_length) & (j < kv_length) & (q_number == kv_number)
    diagonal = i - q_length if problem.bottom_right else i
    j = j - kv_length if problem.bottom_right else j
    if problem.left >= 0:
        visible = visible & (j >= diagonal - problem.left)
    if problem.right >= 0:
        visible = visible & (j <= diagonal + problem.right)
    scores = max(batch, masks[0].shape[0] * (problem.q_format == "thd")), problem.heads
    for mask in masks:
        check_broadcast("attention_mask", mask, (*scores, *visible.shape[-2:]))
    return torch.stack([(mask & visible).any() for mask in masks]).any()
