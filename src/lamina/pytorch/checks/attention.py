"""The general attention kernels against the reference back end: one check for each kind."""

from functools import partial
from typing import Any

import torch

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.checks.check import Check, Results
from lamina.pytorch.primitives.backends import reference, triton
from lamina.pytorch.primitives.backends.protocol import AttentionInputs
from lamina.pytorch.runtime.device import DTYPES


def _packed_inputs(problem: AttentionProblem, device: torch.device) -> AttentionInputs:
    """Three sequences with gaps after them, one longer than any tile."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, DTYPES[problem.dtype])

    cu = torch.tensor([0, 150, 151, 190], dtype=torch.int32, device=device)
    starts = torch.tensor([0, 155, 156, 200], dtype=torch.int32, device=device)
    return AttentionInputs(
        normal(200, problem.heads, problem.qk_size),
        normal(200, problem.kv_heads, problem.qk_size),
        normal(200, problem.kv_heads, problem.v_size),
        bias=normal(1, problem.heads, 150, 150) if problem.bias else None,
        sinks=normal(problem.heads).float() if problem.sinks else None,
        cu_q=cu,
        cu_kv=cu,
        starts_q=starts,
        starts_kv=starts,
        seed=torch.tensor([7], device=device) if problem.dropout else None,
    )


def _compare(problem: AttentionProblem, device: torch.device) -> tuple[Results, Results]:
    inputs = _packed_inputs(problem, device)
    actual, expected = triton.forward(problem, inputs), reference.forward(problem, inputs)
    given = (expected.out, expected.lse, expected.out.flip(0))
    return (
        [actual.out, actual.lse.exp(), *triton.backward(problem, inputs, *given)],
        [expected.out, expected.lse.exp(), *reference.backward(problem, inputs, *given)],
    )


def _check(name: str, dtype: str, size: int, **options: Any) -> Check:
    problem = AttentionProblem(
        dtype, 2, 1, size, size, size**-0.5, "thd", "thd", 100, 0, padded=True, needs_grad=True
    )._replace(**options)
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    return Check(f"attention, {name}", partial(_compare, problem), tolerance)


_RICH: dict[str, Any] = {
    "bias": "post_scale_bias",
    "needs_bias_grad": True,
    "softcap": 5.0,
    "dropout": 0.1,
}

CHECKS = [
    *(_check(f"head size {size}", "bfloat16", size) for size in (64, 128, 256)),
    _check("bias, softcap and dropout", "bfloat16", 128, **_RICH),
    _check("head size 512", "bfloat16", 512),
    _check("float32 with sinks", "float32", 64, sinks=True),
]
