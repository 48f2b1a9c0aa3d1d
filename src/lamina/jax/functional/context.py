"""One shard's part of attention on sequences that are split among devices.

A shard holds one chunk of each row, or two under load balancing. Each chunk of queries attends to
blocks of keys: all of them at once after an all-gather, or a chunk at a time as they go round a
ring. The spans, cut to each block, tell the kernels which pairs to skip.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lamina.common.attention_problem import AttentionProblem
from lamina.jax.placement import Placement
from lamina.jax.primitives.attention_choice import attend
from lamina.jax.primitives.attention_inputs import AttentionInputs, unpacked
from lamina.jax.primitives.ordering import pair_chunks
from lamina.jax.primitives.reference import widen
from lamina.jax.primitives.sequences import Spans, Tokens, hidden_pairs


class _Chunk(NamedTuple):
    """Consecutive tokens of every row."""

    here: slice
    """Where they lie in this shard's array."""
    first: Any
    """The first one's place in the whole row."""

    @property
    def size(self) -> int:
        return int(self.here.stop - self.here.start)


class _Block(NamedTuple):
    """One call of a back end."""

    queries: slice
    keys: slice
    problem: AttentionProblem
    inputs: AttentionInputs
    seeing: Array
    """``[b, 1, queries]``: which of them see a key."""


class _Shard:
    """One device's queries, and the blocks in which they meet the keys."""

    def __init__(
        self, problem: AttentionProblem, place: Placement, inputs: AttentionInputs
    ) -> None:
        self.problem, self.inputs, self.exchange = problem, inputs, place.exchange
        self.axes, self.count = place.context, place.size(place.context)
        self.rank = jax.lax.axis_index(self.axes)
        self.q, k, v = unpacked(inputs.qkv)
        self.kv, self.rows = (k, v), (self.q.shape[1] * self.count, k.shape[1] * self.count)
        self.spans = [
            spans or Spans(jnp.full((len(k), 1), rows, jnp.int32))
            for spans, rows in zip((inputs.q_spans, inputs.kv_spans), self.rows, strict=True)
        ]
        self.causal = problem.right == 0
        # Spans can place one diagonal, at the bottom right, and in a ring no window beside it.
        diagonal = self.causal and self.exchange.same_spans
        diagonal = diagonal and (problem.left < 0 or not self.exchange.ring)
        self.masked = self.exchange.masked or not (diagonal or max(problem.left, problem.right) < 0)

    def gathered(self) -> tuple[Array, ...]:
        """All keys and values, in the order of their tokens."""
        whole = jax.lax.all_gather(self.kv, self.axes, axis=1, tiled=True)
        return tuple(
            pair_chunks(x, self.count, undo=True) if self.exchange.paired else x for x in whole
        )

    def scattered(self, grad: Array) -> Array:
        """The transpose of :meth:`gathered`."""
        grad = pair_chunks(grad, self.count) if self.exchange.paired else grad
        own: Array = jax.lax.psum_scatter(grad, self.axes, scatter_dimension=1, tiled=True)
        return own

    def passed_on(self, arrays: Any) -> Any:
        """The previous shard's ``arrays``."""
        ring = [(rank, (rank + 1) % self.count) for rank in range(self.count)]
        return jax.lax.ppermute(arrays, self.axes, ring)

    def blocks(self, kv: tuple[Array, ...], step: Array | None) -> Iterator[_Block]:
        """For keys that have come ``step`` shards round the ring; ``None`` is the first round."""
        keys = [_Chunk(slice(0, self.rows[1]), 0)]
        if self.exchange.ring:
            source = self.rank if step is None else (self.rank - step) % self.count
            keys = self._chunks(source, self.rows[1])
        for i, queries in enumerate(self._chunks(self.rank, self.rows[0])):
            for j, chunk in enumerate(keys):
                if self.masked or not self.causal or j <= i:  # second chunks follow all first ones
                    diagonal = not self.exchange.ring or (step is None and i == j)
                    yield self._block(queries, chunk, kv, self.causal and diagonal)

    def _chunks(self, rank: Array, rows: int) -> list[_Chunk]:
        numbers = [rank, 2 * self.count - 1 - rank] if self.exchange.paired else [rank]
        size = rows // (self.count * len(numbers))
        return [_Chunk(slice(n * size, (n + 1) * size), at * size) for n, at in enumerate(numbers)]

    def _block(
        self, queries: _Chunk, keys: _Chunk, kv: tuple[Array, ...], diagonal: bool
    ) -> _Block:
        qkv, seed = (self.q[:, queries.here], *(x[:, keys.here] for x in kv)), self.inputs.seed
        if seed is not None:  # each block drops other probabilities
            number = (queries.first // queries.size << 16) + keys.first // keys.size
            seed = seed.at[0].add(number.astype(jnp.uint32))
        plain = self.problem._replace(left=-1, right=-1, bottom_right=False)
        if self.masked:
            own, others = self._tokens(0, queries), self._tokens(1, keys)
            hidden = hidden_pairs(self.problem, own, others)
            qkv = tuple(map(Tokens.cleared, (own, others, others), qkv))
            problem = plain._replace(mask=True, padded=False, q_format="bshd", kv_format="bshd")
            inputs = AttentionInputs(qkv, mask=hidden, seed=seed)
            return _Block(queries.here, keys.here, problem, inputs, ~hidden.all(3))
        visible: Any = keys.size
        if self.causal:  # no key after the last query
            visible = jnp.clip(queries.first + queries.size - keys.first, 0, keys.size)
        q_spans = self.spans[0].cut(queries.first, queries.size)
        kv_spans = self.spans[1].cut(keys.first, visible)
        met = (q_spans.lengths > 0) & (kv_spans.lengths > 0)
        q_spans, kv_spans = (x._replace(lengths=x.lengths * met) for x in (q_spans, kv_spans))
        problem = (self.problem._replace(bottom_right=True) if diagonal else plain)._replace(
            padded=True
        )
        inputs = AttentionInputs(qkv, q_spans=q_spans, kv_spans=kv_spans, seed=seed)
        seeing = Tokens.within(q_spans, len(self.q), queries.size).real[:, None]
        return _Block(queries.here, keys.here, problem, inputs, seeing)

    def _tokens(self, side: int, chunk: _Chunk) -> Tokens:
        whole = Tokens.within(self.spans[side], len(self.q), self.rows[side])
        return Tokens(*(jax.lax.dynamic_slice_in_dim(x, chunk.first, chunk.size, 1) for x in whole))


def forward(
    problem: AttentionProblem, place: Placement, inputs: AttentionInputs
) -> tuple[Array, Array]:
    """This shard's output, and each of its rows' log-sum-exp."""
    shard = _Shard(problem, place, inputs)
    batch, rows, heads, _ = shard.q.shape

    def visit(results: Any, kv: Any, step: Array | None) -> Any:
        out, lse = results
        for block in shard.blocks(kv, step):
            part, own = attend("forward", block.problem, block.inputs)
            own, before = jnp.where(block.seeing, own, -jnp.inf), lse[..., block.queries]
            both = jnp.logaddexp(before, own)
            merged = out[:, block.queries] * _share(before, both) + part * _share(own, both)
            out, lse = _put(out, merged, block.queries), _put(lse, both, block.queries, axis=2)
        return out, lse

    def turn(step: Array, state: Any) -> Any:
        results, kv = state
        return visit(results, kv, step), shard.passed_on(kv)  # the two can overlap

    out = widen(jnp.zeros((batch, rows, heads, problem.v_size), problem.dtype))
    results = out, jnp.full((batch, heads, rows), -jnp.inf, out.dtype)
    if place.exchange.ring:
        state = visit(results, shard.kv, None), shard.passed_on(shard.kv)
        out, lse = jax.lax.fori_loop(1, shard.count, turn, state)[0]
    else:
        out, lse = visit(results, shard.gathered(), None)
    return out.astype(problem.dtype), lse


def _put(whole: Array, part: Array, place: slice, axis: int = 1) -> Array:
    """Over a whole axis, ``.at[place]`` has an empty index, on which JAX 0.11.2's XLA crashes."""
    return jax.lax.dynamic_update_slice_in_dim(whole, part, place.start, axis)


def _share(lse: Array, whole: Array) -> Array:
    return jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - whole)).swapaxes(1, 2)[..., None]


def backward(
    problem: AttentionProblem, place: Placement, inputs: AttentionInputs, *saved: Array
) -> tuple[Array | None, ...]:
    """The gradients of this shard's q, k and v, and ``None`` for the bias."""
    shard, (out, lse, dout) = _Shard(problem, place, inputs), saved

    def visit(dq: Array, dkv: Any, kv: Any, step: Array | None) -> tuple[Array, Any]:
        for block in shard.blocks(kv, step):
            at, seeing = block.queries, block.seeing[:, 0, :, None, None]
            own = out[:, at], lse[..., at], jnp.where(seeing, dout[:, at], 0)
            grads = attend("backward", block.problem, block.inputs, *own)
            dq, pairs = _put(dq, dq[:, at] + grads[0], at), zip(dkv, grads[1:3], strict=True)
            dkv = [_put(x, x[:, block.keys] + grad, block.keys) for x, grad in pairs]
        return dq, dkv

    def turn(step: Any, state: Any) -> Any:
        dq, dkv, kv = state
        dq, dkv = visit(dq, dkv, kv, step)
        return dq, shard.passed_on(dkv), shard.passed_on(kv)  # the last turn brings dkv home

    kv = shard.kv if place.exchange.ring else shard.gathered()
    dq, *dkv = (widen(jnp.zeros_like(x)) for x in (shard.q, *kv))
    if place.exchange.ring:
        dq, dkv, _ = jax.lax.fori_loop(1, shard.count, turn, turn(None, (dq, dkv, kv)))
    else:
        dq, dkv = visit(dq, dkv, kv, None)
        dkv = list(map(shard.scattered, dkv))
    return *(grad.astype(problem.dtype) for grad in (dq, *dkv)), None
