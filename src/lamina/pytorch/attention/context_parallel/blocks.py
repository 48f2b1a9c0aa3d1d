"""One rank's attention as a sum of blocks, each of which any back end can compute."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, lse_shape
from lamina.planning.context_schedule import Block, Span, Turn
from lamina.pytorch.attention.backends.protocol import Attended, AttentionInputs, like_rows
from lamina.pytorch.attention.backends.selection import select
from lamina.pytorch.attention.context_parallel.order import Side
from lamina.pytorch.attention.operator import dense, readable
from lamina.pytorch.comm.collectives import Group


def token_axis(problem: AttentionProblem) -> int:
    """The dimension of q, k and v that ranks share out."""
    return int(problem.q_format == "bshd")


class _Blocks:
    """Keys and values come as one tensor ``kv``, side by side, so that they travel together."""

    def __init__(self, problem: AttentionProblem, inputs: AttentionInputs, group: Group) -> None:
        self.problem, self.inputs, self.group = problem, inputs, group
        self.wide = torch.promote_types(inputs.q.dtype, torch.float32)
        axis, size = token_axis(problem), group.size
        self.queries = Side(axis, inputs.q.shape[axis], size, inputs.cu_q, inputs.starts_q)
        self.keys = Side(axis, inputs.k.shape[axis], size, inputs.cu_kv, inputs.starts_kv)
        self._count = 0

    def _each(self, turn: Turn, kv: Tensor) -> Iterator[tuple[Block, Any, Any, AttentionInputs]]:
        """Each block, its back end, and its problem and inputs."""
        given = self.inputs
        for block in turn.blocks:
            q, keys = self.queries.rows(given.q, block.queries), self.keys.rows(kv, block.keys)
            if not keys.numel():
                continue
            cu_q, starts_q = self.queries.offsets(block.queries)
            cu_kv, starts_kv = self.keys.offsets(block.keys)
            bias = None
            if given.bias is not None:
                runs = self._bias_runs(given.bias, block)
                bias = runs[0] if len(runs) == 1 else torch.cat(runs, 3)
            # A back end numbers the tokens of each block from 0, so blocks must not share a seed.
            self._count += 1
            number = self._count * self.group.size + self.group.rank
            seed = None if given.seed is None else given.seed + number
            offsets = cu_q, cu_kv, starts_q, starts_kv
            k, v = keys.split([self.problem.qk_size, self.problem.v_size], -1)
            inputs = readable((q, k, v, bias, None, given.slopes, None, *offsets, None, seed))
            left, right = block.window
            problem = self.problem._replace(
                left=left, right=right, bottom_right=block.bottom_right, sinks=False
            )
            yield block, select(problem, inputs.sizes(problem), q.device), problem, inputs

    def _bias_runs(self, bias: Tensor, block: Block) -> list[Tensor]:
        """The block's views of a bias, which has all keys in their natural order."""
        if bias.shape[2] > 1:
            bias = self.queries.rows(bias, block.queries, 2)
        chunks, skip = block.keys.chunks, block.keys.skip
        adjacent = chunks[-1] - chunks[0] < len(chunks)
        runs = [chunks] if adjacent else [(chunk,) for chunk in chunks]
        return [self.keys.rows(bias, Span(run, run[0], 0, skip), 3) for run in runs]


class Forward(_Blocks):
    """The running output and log-sum-exp, in float32."""

    def __init__(self, problem: AttentionProblem, inputs: AttentionInputs, group: Group) -> None:
        super().__init__(problem, inputs, group)
        q = inputs.q
        self._out = q.new_zeros((*q.shape[:-1], problem.v_size), dtype=self.wide)
        shape = lse_shape(problem, inputs.sizes(problem))
        self._lse = q.new_full(shape, -torch.inf, dtype=self.wide)
        if inputs.sinks is not None:  # a sink is one more block, whose output is zero
            self._lse.copy_(inputs.sinks[:, None])
        self._top = self._lse.new_full((problem.heads,), -torch.inf) if problem.max_logit else None
        self._mass = torch.ones_like(self._lse) if problem.bias else None
        """Each row's true sum over ``exp(lse)``, which a huge bias makes ``lse`` round away."""

    def add(self, turn: Turn, kv: Tensor) -> None:
        """Attend to the turn's keys."""
        for block, backend, problem, inputs in self._each(turn, kv):
            new = backend.forward(problem, inputs)
            out = self.queries.rows(self._out, block.queries)
            lse = self.queries.rows(self._lse, block.queries, -1)
            total = torch.logaddexp(lse, new.lse)
            finite = total.clamp(min=torch.finfo(total.dtype).min)  # for rows that saw no key yet
            kept, added = (lse - finite).exp_(), (new.lse - finite).exp_()
            if self._mass is not None:
                added = (added / new.correction).where(added > 0, 0)
                self.queries.rows(self._mass, block.queries, -1).mul_(kept).add_(added)
            out.mul_(like_rows(problem, kept)).addcmul_(new.out, like_rows(problem, added))
            lse.copy_(total)
            if self._top is not None:
                torch.maximum(self._top, new.max_logit, out=self._top)

    def result(self) -> Attended:
        """What one device would give for this rank's queries, but this rank's own top scores."""
        correction = None
        if self._mass is not None:
            correction = self._mass.reciprocal().where(self._mass > 0, 1)
            self._out.mul_(like_rows(self.problem, correction))
        return Attended(self._out.to(self.inputs.q.dtype), self._lse, self._top, correction)


class Backward(_Blocks):
    """The running gradients of the queries and the bias, in float32."""

    def __init__(
        self, problem: AttentionProblem, inputs: AttentionInputs, group: Group, *results: Tensor
    ) -> None:
        """``results`` are the merged output and log-sum-exp, and the output's gradient."""
        super().__init__(problem, inputs, group)
        self._results, self._cut = results, dict[Span, Any]()
        self.dq = inputs.q.new_zeros(inputs.q.shape, dtype=self.wide)
        bias = inputs.bias if problem.needs_bias_grad else None
        self.dbias = None if bias is None else self.dq.new_zeros(bias.shape)

    def compute(self, turn: Turn, kv: Tensor) -> list[tuple[Span, Tensor, Tensor]]:
        """Work through the turn's blocks, and return their gradients for :meth:`add_keys`."""
        parts = []
        for block, backend, problem, inputs in self._each(turn, kv):
            dq, dk, dv, dbias = backend.backward(problem, inputs, *self._results_of(block.queries))
            self.queries.rows(self.dq, block.queries).add_(dq)
            if self.dbias is not None:
                runs = self._bias_runs(self.dbias, block)
                for run, part in zip(runs, dbias.chunk(len(runs), 3), strict=True):
                    run.add_(part)
            parts.append((block.keys, dk, dv))
        return parts

    def add_keys(self, dkv: Tensor, parts: list[tuple[Span, Tensor, Tensor]]) -> None:
        """Add to the gradient of a turn's ``kv``."""
        for span, dk, dv in parts:
            rows = self.keys.rows(dkv, span)
            rows[..., : self.problem.qk_size].add_(dk)
            rows[..., self.problem.qk_size :].add_(dv)

    def _results_of(self, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        if span not in self._cut:
            (out, lse, dout), rows = self._results, self.queries.rows
            cut_lse = rows(lse, span, -1).clone(memory_format=torch.contiguous_format)
            self._cut[span] = dense(rows(out, span)), cut_lse, dense(rows(dout, span))
        return self._cut[span]
