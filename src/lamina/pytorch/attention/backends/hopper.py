"""Lamina's Gluon kernels for Hopper GPUs."""

import torch
import triton
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, Sizes, row_strides
from lamina.kernels.attention.hopper import calls
from lamina.kernels.attention.hopper.passes import add_shares_spec
from lamina.kernels.spec import round_up
from lamina.pytorch.attention.backends.comparison import compare
from lamina.pytorch.attention.backends.protocol import (
    Attended,
    AttentionInputs,
    Gradients,
    Sums,
    like_q,
)
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.dry_run import DRY_RUN, for_other_lengths
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.self_check import self_check

FEATURES, GIVES_SUMS = calls.FEATURES, True


def unavailable(device: torch.device) -> str:
    """Why the kernels cannot run on ``device``; empty if they can."""
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot run Gluon"
    return ""


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """The types and sizes that the kernels lack, or a failed self-check."""
    reasons = calls.declines(problem, sizes)
    return reasons or self_check("hopper attention back end", _try, calls.specimen(problem), device)


def _try(problem: AttentionProblem, device: torch.device) -> None:
    torch.testing.assert_close(*compare("hopper", problem, device), rtol=0.03, atol=0.03)


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """Attend."""
    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    readable, bias_type = _readable(problem, inputs)
    out, lse, correction = calls.forward(launch, problem, sizes, processors, readable, bias_type)
    return Attended(out, lse, correction=correction)


def backward(
    problem: AttentionProblem,
    inputs: AttentionInputs,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    sums: bool = False,
) -> Gradients:
    """The gradients of q, k, v and the bias."""
    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    readable, bias_type = _readable(problem, inputs)
    dq, dk, dv, dbias = calls.backward(
        launch, problem, sizes, processors, readable, out, lse, dout, bias_type, sums
    )
    if DRY_RUN.device and problem.heads > problem.kv_heads:  # some lengths split each group
        with for_other_lengths():
            launch(add_shares_spec(dk.shape, problem.dtype, problem.heads, problem.v_size), dk, dv)
    if dq.dtype is not dk.dtype:
        dq = Sums(like_q(problem, dq))
    bias = inputs.bias
    if (
        bias is not None
        and dbias is not None
        and (dbias.shape, dbias.dtype) != (bias.shape, bias.dtype)
    ):
        dbias = bias.new_empty(bias.shape).copy_(dbias[..., : bias.shape[3]])
    return Gradients(dq, dk, dv, dbias)


def _readable(problem: AttentionProblem, inputs: AttentionInputs) -> tuple[AttentionInputs, str]:
    """``inputs``, with copies of what the copy engine cannot address, and the bias's type."""
    for name, x in zip("qkv", inputs[:3], strict=True):
        batch_stride, _, head_stride = row_strides(problem.q_format, x.stride())
        batch = x.shape[problem.q_format == "sbhd"]
        if (batch - 1) * batch_stride + (x.shape[-2] - 1) * head_stride > calls.MOST_ELEMENTS:
            inputs = inputs._replace(**{name: x.clone(memory_format=torch.contiguous_format)})
    if inputs.bias is None:
        return inputs, ""
    bias = _aligned(inputs.bias)
    return inputs._replace(bias=bias), DTYPE_NAMES[bias.dtype]


def _aligned(bias: Tensor) -> Tensor:
    """``bias``, or a copy whose rows are padded with zeros to start at multiples of 16 bytes."""
    (*outer, keys), steps = bias.shape, bias.stride()
    dtype = torch.float32 if bias.dtype is torch.float64 else bias.dtype
    if not bias.numel():  # "thd" allows that
        return bias.new_zeros((1, 1, 1, round_up(keys + 1, 8)), dtype=dtype)
    uneven = any(step % 8 for step, extent in zip(steps, outer, strict=False) if extent > 1)
    if steps[3] == 1 and dtype is bias.dtype and not uneven and not bias.data_ptr() % 16:
        return bias
    distinct = bias[tuple(slice(None if step else 1) for step in steps[:3])]
    padded = bias.new_zeros((*distinct.shape[:3], round_up(keys, 8)), dtype=dtype)
    padded[..., :keys] = distinct
    return padded.expand(*outer, -1)
