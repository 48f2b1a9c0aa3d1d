"""Lamina's Gluon kernels for Hopper GPUs."""

import warnings
from functools import cache

import torch
import triton
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper.passes import after_spec, before_spec
from lamina.kernels.attention.hopper.plan import clear_spec
from lamina.kernels.attention.hopper.specs import (
    MOST_COLUMNS,
    MOST_ROWS,
    backward_specs,
    forward_specs,
)
from lamina.pytorch.primitives.backends.comparison import compare
from lamina.pytorch.primitives.backends.protocol import Attended, AttentionInputs, Gradients
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.launch import launch

FEATURES = frozenset({"thd", "padding", "window", "bottom_right"})
_TRIED_TRITONS = ("3.6.0",)
"""The releases on which these kernels have passed their tests on a GPU."""


def unavailable(device: torch.device) -> str:
    """Why the kernels cannot run on ``device``; empty if they can."""
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot run Gluon"
    return ""


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """The types and sizes that the kernels lack."""
    reasons = []
    if problem.dtype not in ("float16", "bfloat16"):
        reasons.append(f"it takes float16 and bfloat16, not {problem.dtype}")
    if problem.qk_size not in (64, 128):
        reasons.append(f"it takes head sizes 64 and 128, not {problem.qk_size}")
    if max(sizes.q_rows, sizes.kv_rows) > MOST_ROWS:
        reasons.append(f"it takes at most {MOST_ROWS} rows")
    if reasons or device.type != "cuda" or triton.__version__ in _TRIED_TRITONS:
        return reasons
    return _self_check(problem.dtype, problem.qk_size, problem.padded, problem.needs_grad, device)


@cache
def _self_check(
    dtype: str, size: int, padded: bool, needs_grad: bool, device: torch.device
) -> list[str]:
    """Try the binaries that such a call would use: they rest on details of Gluon's compiler."""
    layout = "thd" if padded else "bshd"
    problem = AttentionProblem(dtype, 4, 2, size, size, size**-0.5, layout, layout, 100, 0)
    problem = problem._replace(padded=padded, needs_grad=needs_grad)
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            torch.testing.assert_close(*compare("hopper", problem, device), rtol=0.03, atol=0.03)
    except Exception as error:  # a compiler can fail in any way
        reason = f"it failed its self-check on Triton {triton.__version__}"
        warnings.warn(f"The hopper attention back end steps aside: {reason}: {error}", stacklevel=1)
        return [reason]
    return []


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """Attend."""
    sizes = inputs.sizes(problem)
    q, k, v = map(_addressable, inputs[:3])
    strides = (q.stride(), k.stride(), v.stride())
    planner, main = forward_specs(problem, sizes, strides, capabilities(q.device).processors)
    own, other = (inputs.cu_q, inputs.starts_q), (inputs.cu_kv, inputs.starts_kv)
    plan = launch(planner, *own, *other)[0] if planner else None
    out, lse, _ = launch(main, q, k, v, plan)
    if planner:
        shape = (sizes.batch, sizes.q_rows, problem.heads, problem.v_size)
        launch(clear_spec(problem.q_format, *shape), out, None, lse, *own)
    return Attended(out, lse)


def backward(
    problem: AttentionProblem, inputs: AttentionInputs, out: Tensor, lse: Tensor, dout: Tensor
) -> Gradients:
    """The gradients of q, k and v."""
    sizes = inputs.sizes(problem)
    q, k, v = map(_addressable, inputs[:3])
    strides = (q.stride(), k.stride(), v.stride())
    planner, main = backward_specs(problem, sizes, strides, capabilities(q.device).processors)
    own, other = (inputs.cu_kv, inputs.starts_kv), (inputs.cu_q, inputs.starts_q)
    delta, sums, counter = launch(before_spec(problem, sizes), out, dout)
    plan = launch(planner, *own, *other)[0] if planner else None
    dk, dv = launch(main, q, k, v, dout, lse, delta, plan, counter, sums)
    if dk.shape != k.shape:
        dk, dv = (x.unflatten(-2, (problem.kv_heads, -1)).sum(-2) for x in (dk, dv))
    if planner:
        shape = (sizes.batch, sizes.kv_rows, problem.kv_heads, problem.qk_size)
        launch(clear_spec(problem.kv_format, *shape), dk, dv, None, *own)
    (dq,) = launch(after_spec(problem, sizes, q.shape), sums)
    return Gradients(dq, dk, dv)


def _addressable(x: Tensor) -> Tensor:
    """``x``, copied only if its heads are too far apart for the copy engine's coordinates."""
    if x.stride(-2) * x.shape[-2] <= MOST_COLUMNS:
        return x
    return x.clone(memory_format=torch.contiguous_format)
