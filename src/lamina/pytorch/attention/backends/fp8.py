"""The ``fp8`` back end: Gluon kernels on a Hopper GPU, and their rounding emulated on a CPU."""

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.planning import fp8_attention
from lamina.pytorch.attention import backends
from lamina.pytorch.attention.backends import reference
from lamina.pytorch.attention.backends.comparison import compare
from lamina.pytorch.attention.backends.fp8_batch import Fp8Batch
from lamina.pytorch.attention.backends.protocol import (
    Attended,
    AttentionInputs,
    Gradients,
    Sums,
    like_q,
    like_rows,
)
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.self_check import require_near, self_check

FEATURES, GIVES_SUMS = fp8_attention.FEATURES, True


def emulates(device: torch.device) -> bool:
    """Whether plain PyTorch stands in for the kernels."""
    return device.type == "cpu" and capabilities(device).capability != (9, 0)


def unavailable(device: torch.device) -> str:
    """A GPU needs what ``hopper`` needs."""
    return "" if emulates(device) else backends.unavailable("hopper", device)


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """What the kernels lack, and on a GPU the calls for which they are slower, unless forced."""
    if not problem.fp8:
        return ["it needs an autocast region whose recipe has fp8_dpa or fp8_mha"]
    reasons = fp8_attention.lacks(problem, sizes, emulates(device))
    if reasons or emulates(device):
        return reasons
    if not problem.forced and (reasons := fp8_attention.loses(problem, sizes)):
        return reasons
    specimen = fp8_attention.specimen(problem, "thd" if problem.padded else "bshd")
    return self_check("fp8 attention back end", _try, specimen, device)


def _try(problem: AttentionProblem, device: torch.device) -> None:
    require_near(*compare("fp8", problem, device), fp8_attention.TOLERANCE)


def forward(problem: AttentionProblem, inputs: AttentionInputs, keeps: bool = False) -> Attended:
    """Attend. If it ``keeps``, the kernels also give the copies that their backward reads."""
    if emulates(inputs.q.device):
        return reference.forward(problem, inputs, Fp8Batch)
    from lamina.kernels.attention.fp8 import calls

    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    out, lse, records, *copies = calls.forward(launch, problem, sizes, processors, inputs, keeps)
    return Attended(out, lse, records=records, copies=copies or None)


def backward(
    problem: AttentionProblem,
    inputs: AttentionInputs,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    records: Tensor | None = None,
    *copies: Tensor,
    sums: bool = False,
) -> Gradients:
    """The gradients of q, k and v. ``out`` and ``lse`` must cover these keys and no others.

    Without forward's ``records``, forward runs again. With its ``copies``, only the shapes of q, k
    and v count.
    """
    if emulates(inputs.q.device):
        return reference.backward(problem, inputs, out, lse, dout, Fp8Batch)
    from lamina.kernels.attention.fp8 import calls

    sizes, processors = inputs.sizes(problem), capabilities(inputs.q.device).processors
    records = forward(problem, inputs).records if records is None else records
    results = out, lse, records, *copies
    sums = sums and not problem.padded
    dq, dk, dv = calls.backward(launch, problem, sizes, processors, inputs, results, dout, sums)
    if sums:
        values = dq[0].view(problem.heads, sizes.batch, -1, problem.qk_size).transpose(0, 1)
        gains = dq[1].view(sizes.batch, -1, 1).expand(-1, -1, sizes.q_rows)
        dq = Sums(like_q(problem, values[:, :, : sizes.q_rows]), like_rows(problem, gains)[..., 0])
    return Gradients(dq, dk, dv)
