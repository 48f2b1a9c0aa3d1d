"""RoPE on a step's queries and keys, and the writing of its keys and values into a cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.append_problem import LEAST_SCALE, SCALE_TRIES, AppendProblem
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.fused.rope import rope_split
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, rows_of
from lamina.pytorch.runtime.operator import NoOptions, Operator, Tensors, define, is_traced


class AppendInputs(NamedTuple):
    """The tensors of one append. Rows of q, k and v that belong to no sequence are not read."""

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    """``[pages, page_size, g, d]``, updated in place: contiguous, but in FP8 head by head."""
    page_table: Tensor
    cu_q: Tensor
    cu_kv: Tensor
    q: Tensor | None = None
    q_angles: Tensor | None = None
    k_angles: Tensor | None = None
    """Contiguous ``[positions, rotary]``. These three come together, if there is RoPE."""
    scales: Tensor | None = None
    """Those of FP8 caches, as in ``AttentionInputs.kv_scales``; updated in place."""
    centers: Tensor | None = None
    """Contiguous float32 ``[g, d]``, which an FP8 cache takes from each rotated key."""


def decoded(cache: Tensor, scales: Tensor, centers: Tensor | None, dtype: torch.dtype) -> Tensor:
    """FP8 ``[..., tokens, g, d]`` times its ``[..., g, tokens]`` scales, plus its centers."""
    values = cache.float() * scales.transpose(-1, -2)[..., None]
    return (values if centers is None else values.add_(centers)).to(dtype).contiguous()


def _encoded(scaled: Tensor) -> Tensor:
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn)


def _best_scale(heads: Tensor) -> Tensor:
    least = (heads.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=LEAST_SCALE)
    steps = least.new_tensor([2 ** (attempt / SCALE_TRIES) for attempt in range(SCALE_TRIES)])
    scales = (least * steps).bfloat16()
    scaled = heads[..., None, :] / scales[..., None]
    errors = (scaled - _encoded(scaled).float()).square().sum(-1) * steps**2
    return scales.gather(-1, errors.argmin(-1, keepdim=True))


def _append_tokens(k: Tensor, problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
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
        return rope_split.reference(heads[:, None], (angles, None, position), rope)[0][:, 0]

    page_size = inputs.k_cache.shape[1]
    slots = inputs.page_table[number, position // page_size], position % page_size
    keys = rotated(k[rows] if inputs.scales is None else k[rows].float(), inputs.k_angles)
    keys = keys if inputs.centers is None else keys - inputs.centers
    sides = (inputs.k_cache, keys), (inputs.v_cache, inputs.v[rows])
    for side, (cache, new) in enumerate(sides):
        if inputs.scales is not None:
            scale = _best_scale(new.float())
            inputs.scales[slots[0], :, slots[1], side] = scale[..., 0]
            new = _encoded(new.float() / scale)
        cache[slots] = new
    if inputs.q is None:
        return None
    q = inputs.q.new_zeros(inputs.q.shape)
    q[rows] = rotated(inputs.q[rows], inputs.q_angles)
    return q


@kernel_for(_append_tokens)
def append_tokens(k: Tensor, problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
    k, v = rows_of(k), rows_of(inputs.v)
    q = None if inputs.q is None else rows_of(inputs.q)
    spec = kernels.kv_cache.append_spec(
        problem,
        (_operand(k, inputs.k_angles), _operand(v, None), _operand(q, inputs.q_angles)),
        inputs.k_cache.shape[:2],
        inputs.page_table.shape,
        not inputs.k_cache.is_contiguous(),
        DTYPE_NAMES[k.dtype],
        capabilities(k.device).capability,
    )
    return launch(spec, *inputs._replace(k=k, v=v, q=q))[0]


def _operand(heads: Tensor | None, angles: Tensor | None) -> "kernels.kv_cache.Operand":
    if heads is None:
        return kernels.kv_cache.Operand((0, 0, 0, 0), (0, 0, 0, 0), (0, 0))
    return kernels.kv_cache.Operand(
        heads.shape, heads.stride(), (0, 0) if angles is None else angles.shape
    )


def append(problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
    """Write new keys and values to their cache, and return the rotated queries if there is RoPE.

    No input may require a gradient.
    """
    if not is_traced(inputs.k):
        return append_tokens(inputs.k, problem, inputs)
    rotated = _append(*problem, *inputs)
    return None if inputs.q is None else rotated


def _real(layout: str, interleaved: bool, *tensors: Any) -> Tensor:
    inputs = AppendInputs(*tensors)
    rotated = append_tokens(inputs.k, AppendProblem(layout, interleaved), inputs)
    return inputs.k.new_empty(0) if rotated is None else rotated


def _fake(layout: str, interleaved: bool, *tensors: Any) -> Tensor:
    inputs = AppendInputs(*tensors)
    return inputs.k.new_empty(0 if inputs.q is None else inputs.q.shape)


_append = define(
    "kv_append(str layout, bool interleaved, Tensor k, Tensor v, Tensor(a!) k_cache, "
    "Tensor(b!) v_cache, Tensor page_table, Tensor cu_q, Tensor cu_kv, Tensor? q, "
    "Tensor? q_angles, Tensor? k_angles, Tensor(c!)? scales, Tensor? centers) -> Tensor",
    _real,
    _fake,
)


def refuse_backward(out: Tensor, *sources: Tensor) -> Tensor:
    """``out``, tied to ``sources`` so that a backward pass raises instead of passing them by."""
    return _forward_only(NoOptions(), out, *sources)[0]


def _copy(options: Any, inputs: Tensors, needs: Sequence[bool], local: Any) -> Any:
    return (inputs[0].clone(),), inputs[1:]


def _refuse(options: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any) -> Any:
    raise NotImplementedError("attention with inference_params has no backward; train without it")


def _blank(options: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any) -> Any:
    return [None, *(source.new_empty(source.shape) for source in saved)]


_forward_only = Operator("forward_only", NoOptions, _copy, _refuse, fakes=(_copy, _blank))
