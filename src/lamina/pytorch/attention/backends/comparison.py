"""Run a small call on a back end and on the reference, for checks of the kernels."""

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention import backends
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.runtime.device import DTYPES

Results = list[Tensor | None]


def compare(name: str, problem: AttentionProblem, device: torch.device) -> tuple[Results, Results]:
    """The results of the back end called ``name``, and the reference's in the same order.

    A ``problem`` that is padded must be in the "thd" format.
    """
    backend, reference = backends.load(name), backends.load("reference")
    inputs = sample(problem, device)
    got, wanted = backend.forward(problem, inputs), reference.forward(problem, inputs)
    actual: Results = [got.out, got.lse.exp()]
    expected: Results = [wanted.out, wanted.lse.exp()]
    if problem.needs_grad:
        given = (wanted.out, wanted.lse, wanted.out.flip(0))
        problem, inputs = problem._replace(sinks=False), inputs._replace(sinks=None)
        actual += backend.backward(problem, inputs, *given)
        expected += reference.backward(problem, inputs, *given)
    return actual, expected


def sample(problem: AttentionProblem, device: torch.device) -> AttentionInputs:
    """Sequences longer than any tile. Packed ones have gaps and short neighbours."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(device, DTYPES[problem.dtype])

    def offsets(*values: int) -> Tensor | None:
        return torch.tensor(values, dtype=torch.int32, device=device) if problem.padded else None

    tokens = {"thd": (200,), "bshd": (2, 150), "sbhd": (150, 2)}[problem.q_format]
    cu, starts = offsets(0, 150, 151, 190), offsets(0, 155, 156, 200)
    return AttentionInputs(
        normal(*tokens, problem.heads, problem.qk_size),
        normal(*tokens, problem.kv_heads, problem.qk_size),
        normal(*tokens, problem.kv_heads, problem.v_size),
        bias=normal(1, problem.heads, 150, 150) if problem.bias else None,
        sinks=normal(problem.heads).float() if problem.sinks else None,
        slopes=normal(1, problem.heads).float().abs() / 8 if problem.alibi else None,
        cu_q=cu,
        cu_kv=cu,
        starts_q=starts,
        starts_kv=starts,
        seed=torch.tensor([7], device=device) if problem.dropout else None,
    )
