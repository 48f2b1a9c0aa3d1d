"""FP8 attention's rounding, in jax.numpy. ``kernels.attention.fp8`` has the method.

Every product has rounded factors, and its sum is in full precision. All scores are held at once.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lamina.common.attention_problem import (
    FP8_RECORD,
    INT8_LEAST_STEP,
    INT8_SPREAD,
    AttentionProblem,
)
from lamina.jax.primitives.attention_inputs import AttentionInputs, unpacked
from lamina.jax.primitives.reference import widen
from lamina.jax.primitives.sequences import Spans, Tokens, hidden_pairs
from lamina.kernels.spec import ceil_div

_BLOCK, _TOP, _LEAST_UNIT = 128, 448.0, 2.0**-100
_product = partial(jnp.einsum, precision="highest")


class _Side:
    """The queries or the keys. ``n`` counts the sequences of a row, and ``g`` the key heads."""

    def __init__(self, x: Array, spans: Spans | None, groups: int) -> None:
        batch, rows = x.shape[:2]
        self.tokens, self.groups = Tokens.within(spans, batch, rows), groups
        self.lengths, starts = spans or Spans(jnp.full((batch, 1), rows))
        self.starts = jnp.zeros_like(self.lengths) if starts is None else starts

    def read(self, x: Array) -> Array:
        """``x`` as ``[b, s, g, group, d]``, widened and with zeros for padding."""
        return self.tokens.cleared(widen(x)).reshape(*x.shape[:2], self.groups, -1, x.shape[3])

    def written(self, x: Array, dtype: str) -> Array:
        """The reverse of :meth:`read`."""
        return self.tokens.cleared(jax.lax.collapse(x, 2, 4)).astype(dtype)

    def sample(self, x: Array) -> Array:
        """``[b, n, block, g, d]``: evenly spaced rows, from each head of a group in turn."""
        index, lengths = jnp.arange(_BLOCK), self.lengths[..., None]
        rows = self.starts[..., None] + index * lengths // _BLOCK
        picked = x[jnp.arange(len(x))[:, None, None], rows, :, index % x.shape[3]]
        return jnp.where(lengths[..., None, None] > 0, picked, 0)

    def spread(self, x: Array) -> Array:
        """``x [b, n, 1, g, d]`` for each token, as ``[b, s, g, 1, d]``."""
        return x[jnp.arange(len(x))[:, None], self.tokens.segment].swapaxes(2, 3)

    def unit(self, x: Array, balance: Any = 1) -> Array:
        """``[b, n, 1, g, 1]``: the power of two that fits ``x`` and its balanced norms in E4M3."""
        largest = jnp.maximum(abs(x).max(4, keepdims=True), _LEAST_UNIT)
        norms = jnp.linalg.norm(x / largest * balance, axis=4, keepdims=True)
        bounds = (jnp.maximum(norms, 1) * (largest / _TOP)).astype(jnp.float32)
        bounds = jnp.where(jnp.isfinite(x).all(4, keepdims=True), bounds, jnp.inf).max(3)
        own = self.tokens.segment[:, None] == jnp.arange(self.lengths.shape[1])[:, None]
        bound = jnp.where(own[..., None, None], bounds[:, None], 0).max(2, keepdims=True)
        unit = (jnp.maximum(bound, _LEAST_UNIT).view(jnp.int32) + 0x7FFFFF) & 0x7F800000
        return jnp.where(bound < jnp.inf, unit.view(jnp.float32), jnp.nan).astype(x.dtype)


class Casts:
    """One call's q, k and v as 8-bit numbers, which their sequence's units turn into values.

    The numbers are finite, so a unit that is NaN spoils its own sequence and no other.
    """

    def __init__(self, problem: AttentionProblem, inputs: AttentionInputs) -> None:
        q, k, v = unpacked(inputs.qkv)
        self.queries = queries = _Side(q, inputs.q_spans, problem.kv_heads)
        self.keys = keys = _Side(k, inputs.kv_spans, problem.kv_heads)
        q, k, v = queries.read(q), keys.read(k), keys.read(v)
        centre = _centre(keys.sample(k))
        self.taken = _by_row(q * queries.spread(centre)) * problem.scale
        """What centring the keys takes from each row's scores."""
        k = jnp.where(keys.tokens.real[..., None, None, None], k - keys.spread(centre), 0)
        long = jnp.minimum(queries.lengths, keys.lengths)[..., None, None, None] >= 64
        balance = jnp.where(long, _balance(queries.sample(q), keys.sample(k)), 1)
        q_gain, k_gain = queries.spread(balance), keys.spread(1 / balance)
        self.q_unit, self.k_unit = queries.unit(q, q_gain), keys.unit(k, k_gain)
        self.v_unit = keys.unit(v)
        q, k = q / queries.spread(self.q_unit), k / keys.spread(self.k_unit)
        mantissa = math.frexp(problem.scale * math.log2(math.e))[0]
        self.plain_q, self.plain_k = _rounded(q), _rounded(k)
        q, k = _rotated(q * q_gain), _rotated(k * k_gain)
        q_steps = _step_for(abs(q).max(4, keepdims=True) * mantissa, 1)
        k_steps = jax.vmap(_key_steps)(abs(k).max(4, keepdims=True), keys.tokens.position)
        self.q, self.k = _in_steps(q, q_steps / mantissa) * q_steps, _in_steps(k, k_steps) * k_steps
        self.v = _rounded(v / keys.spread(self.v_unit))
        self.hidden = hidden_pairs(problem, queries.tokens, keys.tokens)[:, None]
        self.score_unit = self.q_unit * self.k_unit * (problem.scale / mantissa)

    def scores(self) -> Array:
        """``[b, g, group, s_q, s_kv]``, with -inf where hidden."""
        scores = _pairs(self.q, self.k) * _by_row(self.queries.spread(self.score_unit))
        return jnp.where(self.hidden, -jnp.inf, scores)


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> tuple[Array, ...]:
    """The output, the lse, and zeros that stand for the records which the kernels keep."""
    casts = Casts(problem, inputs)
    scores, queries = casts.scores(), casts.queries
    lse = jax.nn.logsumexp(scores, 4, keepdims=True)
    level = jax.vmap(_block_maxima)(scores, jnp.maximum(casts.keys.tokens.position, 0) // _BLOCK)
    weights = _rounded(jnp.exp(scores - level) * 256) / 256 * jnp.exp(level - lse)
    out = _for_queries(jnp.where(casts.hidden, 0, weights), casts.v) * queries.spread(casts.v_unit)
    lse = jnp.where(lse == -jnp.inf, lse, lse + casts.taken)
    results = queries.written(out, problem.dtype), jax.lax.collapse(lse[..., 0], 1, 3)
    records = jnp.zeros((queries.lengths.size * problem.kv_heads, FP8_RECORD), jnp.float32)
    return *results, records


def backward(
    problem: AttentionProblem, inputs: AttentionInputs, out: Array, lse: Array, dout: Array, _: Any
) -> tuple[Array, Array, Array, None]:
    """The gradients of q, k and v, and ``None`` for the bias."""
    casts = Casts(problem, inputs)
    queries, keys, lse = casts.queries, casts.keys, lse.reshape(casts.taken.shape)
    unit = queries.unit(dout := queries.read(dout))
    dout = _rounded(dout / queries.spread(unit))
    weights = jnp.exp(jnp.minimum(casts.scores() - (lse - casts.taken), 0))
    row_sums = _by_row(queries.read(out) / queries.spread(casts.v_unit) * dout)
    # Both are NaN in a row that sees no key, which rounds to 0.
    dscores = _rounded(weights * (_pairs(dout, casts.v) - row_sums) / 2, jnp.float8_e5m2)
    dv = _for_keys(_rounded(weights * _TOP), dout) * keys.spread(unit / _TOP)
    ds_unit = 2 * problem.scale * casts.v_unit * unit
    dq = _for_queries(dscores, casts.plain_k) * queries.spread(ds_unit * casts.k_unit)
    dk = _for_keys(dscores, casts.plain_q) * keys.spread(ds_unit * casts.q_unit)
    spoilt = jnp.isnan(casts.score_unit)
    dq, dk, dv = (
        side.written(jnp.where(side.spread(spoilt), jnp.nan, grad), problem.dtype)
        for side, grad in ((queries, dq), (keys, dk), (keys, dv))
    )
    return dq, dk, dv, None


def centred(
    problem: AttentionProblem, inputs: AttentionInputs, lse: Array
) -> tuple[AttentionInputs, Array]:
    """The same call without its keys' common offset, for a backward in high precision.

    After a forward in FP8, a row of that one's dS does not add up to 0, and dQ would gain the
    offset times the sum.
    """
    q, k, v = unpacked(inputs.qkv)
    queries = _Side(q, inputs.q_spans, problem.kv_heads)
    keys = _Side(k, inputs.kv_spans, problem.kv_heads)
    centre = _rounded(_centre(keys.sample(wide := keys.read(k))), k.dtype)
    taken = _by_row(queries.read(q) * queries.spread(centre)) * problem.scale
    k = keys.written(wide - keys.spread(centre), problem.dtype)
    return inputs._replace(qkv=(q, k, v)), lse - taken.reshape(lse.shape)


def _pairs(of_queries: Array, of_keys: Array) -> Array:
    return _product("bqgmd,bkgd->bgmqk", of_queries, of_keys[:, :, :, 0])


def _for_queries(weights: Array, of_keys: Array) -> Array:
    return _product("bgmqk,bkgd->bqgmd", weights, of_keys[:, :, :, 0])


def _for_keys(weights: Array, of_queries: Array) -> Array:
    return _product("bgmqk,bqgmd->bkgd", weights, of_queries)[:, :, :, None]


def _by_row(x: Array) -> Array:
    """Each query's sum over its channels, shaped like a column of the scores."""
    return jnp.moveaxis(x.sum(4, keepdims=True), 1, 3)


def _block_maxima(scores: Array, blocks: Array) -> Array:
    """For each score, the largest of its row among the keys of the same block."""
    maxima = jax.ops.segment_max(scores.T, blocks, ceil_div(len(blocks), _BLOCK))
    return maxima[blocks].T


def _centre(sample: Array) -> Array:
    """The keys' mean, in the channels where it beats their spread."""
    mean = sample.mean(2, keepdims=True)
    return jnp.where(5 * mean * mean > jnp.square(sample).mean(2, keepdims=True), mean, 0)


def _typical(sample: Array) -> Array:
    """Each channel's mean logarithm, read off the bits."""
    sample = abs(sample.astype(jnp.float32))
    bits = (sample + sample.mean((2, 4), keepdims=True) / 1024).view(jnp.int32)
    return (bits >> 15).sum(2, keepdims=True).astype(jnp.float32) / (256 * _BLOCK)


def _balance(q_sample: Array, k_sample: Array) -> Array:
    """The power of two, up to 4, that makes each channel about as large in q as in k."""
    lead = (_typical(k_sample) - _typical(q_sample)) / 2
    lead = jnp.floor(lead - lead.mean(4, keepdims=True) + 0.5).clip(-2, 2).astype(jnp.int32)
    return (4 << (lead + 2)).astype(q_sample.dtype) / 16


def _rotated(x: Array) -> Array:
    """Each 64 channels times the kernels' Hadamard matrix."""
    i, j = np.indices((64, 64))
    odd = np.unpackbits((i & (j ^ (i >> 1))).astype(np.uint8)[..., None], -1).sum(-1) % 2
    runs = _rounded(x, jnp.float16).reshape(*x.shape[:4], -1, 64)
    matrix = np.where(odd, -1, 1).astype(x.dtype) / 8
    return _product("...i,ij->...j", runs, matrix).reshape(x.shape)


def _step_for(largest: Array, bits: int) -> Array:
    lost = (1 << 24 - bits) - 1
    least = jnp.maximum(largest.astype(jnp.float32) * (1 / 127), INT8_LEAST_STEP)
    return ((least.view(jnp.int32) + lost) & ~lost).view(jnp.float32).astype(largest.dtype)


def _key_steps(sizes: Array, positions: Array) -> Array:
    """For one row: a step for each block whose keys are alike in size, and else for each key."""
    blocks = (positions % _BLOCK == 0).cumsum()
    largest = jax.ops.segment_max(sizes, blocks, len(blocks) + 1)[blocks]
    least = jax.ops.segment_min(jnp.where(sizes > 0, sizes, jnp.inf), blocks, len(blocks) + 1)
    common = _step_for(largest, 1)
    return jnp.where(least[blocks] * INT8_SPREAD >= common * 127, common, _step_for(sizes, 3))


def _in_steps(x: Array, steps: Array) -> Array:
    return jnp.round(x * (1 / steps))


def _rounded(x: Array, dtype: Any = jnp.float8_e4m3fn) -> Array:
    """The nearest finite numbers of ``dtype``, and 0 for NaN. XLA must not skip the rounding."""
    top = float(jnp.finfo(dtype).max)
    narrow = jnp.where(jnp.isnan(x), 0, x.clip(-top, top)).astype(dtype)
    rounded: Array = jax.lax.optimization_barrier(narrow).astype(x.dtype)
    return rounded
