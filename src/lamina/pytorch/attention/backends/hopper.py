"""Lamina's Gluon kernels for Hopper GPUs."""

import warnings
from functools import cache

import torch
import triton
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper import calls
from lamina.pytorch.attention.backends.comparison import compare
from lamina.pytorch.attention.backends.protocol import Attended, AttentionInputs, Gradients
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.launch import launch

FEATURES = calls.FEATURES


def unavailable(device: torch.device) -> str:
    """Why the kernels cannot run on ``device``; empty if they can."""
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot run Gluon"
    return ""


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """The types and sizes that the kernels lack, or a failed self-check."""
    reasons = calls.declines(problem, sizes)
    if reasons or device.type != "cuda" or triton.__version__ in calls.TRIED_TRITONS:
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
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernels
    except Exception as error:  # a compiler can fail in any way
        reason = f"it failed its self-check on Triton {triton.__version__}"
        warnings.warn(f"The hopper attention back end steps aside: {reason}: {error}", stacklevel=1)
        return [reason]
    return []


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """Attend."""
    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    return Attended(*calls.forward(launch, problem, sizes, processors, _addressable(inputs)))


def backward(
    problem: AttentionProblem, inputs: AttentionInputs, out: Tensor, lse: Tensor, dout: Tensor
) -> Gradients:
    """The gradients of q, k and v."""
    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    inputs = _addressable(inputs)
    return Gradients(*calls.backward(launch, problem, sizes, processors, inputs, out, lse, dout))


def _addressable(inputs: AttentionInputs) -> AttentionInputs:
    """``inputs``, with copies of tensors whose heads lie too far apart to be read in place."""
    for name, x in zip("qkv", inputs[:3], strict=True):
        if x.stride(-2) * x.shape[-2] > calls.MOST_COLUMNS:
            inputs = inputs._replace(**{name: x.clone(memory_format=torch.contiguous_format)})
    return inputs
