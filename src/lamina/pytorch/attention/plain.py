"""Attention as one expression in plain PyTorch, which autograd and exporters can follow.

It holds all scores at once, and reads nothing on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.runtime.device import widen


class Tokens(NamedTuple):
    """For each row of the queries or the keys, as ``[b, s]``. Packed rows are one batch entry."""

    sequence: Tensor
    position: Tensor
    length: Tensor
    """Of its sequence."""
    real: Tensor


def by_heads(problem: AttentionProblem, x: Tensor) -> Tensor:
    """A view of q, k or v as ``[b, h, s, d]``."""
    order = (1, 2, 0, 3) if problem.q_format == "sbhd" else (0, 2, 1, 3)
    return (x[None] if x.dim() == 3 else x).permute(order)


def tokens_of(x: Tensor, cu: Any, starts: Any, padding: Any) -> Tokens:
    """Those of ``x [b, h, s, d]``, from a padding mask or else from the offsets."""
    batch, _, rows, _ = x.shape
    sequence = torch.arange(batch, device=x.device)[:, None]
    position = torch.arange(rows, device=x.device)[None]
    if padding is not None:
        real = ~padding[:, 0, 0]
        position, length = real.long().cumsum(1) - 1, real.long().sum(1, keepdim=True)
    else:
        if starts is not None:
            begun = (position[..., None] >= starts).sum(-1)  # an export would bound a slice's size
            sequence = (begun.clamp(max=starts.shape[0] - 1) - 1).clamp(min=0)
            position = position - starts[sequence]
        length = torch.full_like(sequence, rows) if cu is None else cu[sequence + 1] - cu[sequence]
        real = position < length
    fields = sequence, position.clamp(min=0), length, real
    return Tokens(*[field.expand(batch, rows) for field in fields])


class Call(NamedTuple):
    """q, k and v as ``[b, h, s, d]``, with zeros for their padding."""

    problem: AttentionProblem
    q: Tensor
    k: Tensor
    v: Tensor
    queries: Tokens
    keys: Tokens
    mask: Tensor | None

    @classmethod
    def of(cls, problem: AttentionProblem, inputs: AttentionInputs, padding: Any = None) -> "Call":
        """``padding`` is a padding mask, or the queries' and the keys'."""
        q, k, v = [by_heads(problem, t) for t in inputs[:3]]
        sides = padding if isinstance(padding, tuple | list) else (padding, padding)
        queries = tokens_of(q, inputs.cu_q, inputs.starts_q, sides[0])
        keys = tokens_of(k, inputs.cu_kv, inputs.starts_kv, sides[1])
        if problem.padded:
            q = q.masked_fill(~queries.real[:, None, :, None], 0)
            k, v = [t.masked_fill(~keys.real[:, None, :, None], 0) for t in (k, v)]
        return cls(problem, q, k, v, queries, keys, inputs.mask)

    def distance(self, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """How far key ``j`` lies beyond the diagonal of query ``i``."""
        distance = self.keys.position[b, j] - self.queries.position[b, i]
        if self.problem.bottom_right:
            return distance - self.keys.length[b, j] + self.queries.length[b, i]
        return distance

    def sees(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """Whether query ``i`` sees key ``j``. The indices broadcast."""
        problem, queries, keys = self.problem, self.queries, self.keys
        seen = (i >= 0) & (j >= 0)
        if problem.padded:
            same = queries.sequence[b, i] == keys.sequence[b, j]
            seen = queries.real[b, i] & keys.real[b, j] & same
        if problem.left >= 0:  # not `-left`: torch 2.11's FlexAttention takes only plain symbols
            seen = seen & (self.distance(b, i, j) + problem.left >= 0)
        if problem.right >= 0:
            seen = seen & (self.distance(b, i, j) <= problem.right)
        return seen if self.mask is None else seen & ~self.mask[b, h, i, j]

    def indices(self) -> list[Tensor]:
        """``b``, ``h``, ``i`` and ``j``, which broadcast to the shape of the scores."""
        sizes, device = (*self.q.shape[:3], self.k.shape[2]), self.q.device
        return [
            torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate(sizes)
        ]

    def attend(
        self, score: Callable[[Tensor], Tensor], sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the visible scores. ``score`` makes the scores from ``q @ k.T``."""
        share = self.problem.heads // self.problem.kv_heads
        k, v = [
            widen(t)[:, :, None].expand(-1, -1, share, -1, -1).flatten(1, 2)
            for t in (self.k, self.v)
        ]
        scores = score(widen(self.q) @ k.mT).masked_fill(~self.sees(*self.indices()), -torch.inf)
        every = scores
        if sinks is not None:
            every = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        blind = every.amax(-1, keepdim=True) == -torch.inf
        shares = every.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return self.laid_out((shares if sinks is None else shares[..., :-1]) @ v), scores

    def laid_out(self, out: Tensor) -> Tensor:
        """``[b, h, s, d]`` in the format of the call, with its heads flattened."""
        layout = self.problem.q_format
        out = out.to(self.q.dtype).permute((2, 0, 1, 3) if layout == "sbhd" else (0, 2, 1, 3))
        return (out[0] if layout == "thd" else out).flatten(-2)
