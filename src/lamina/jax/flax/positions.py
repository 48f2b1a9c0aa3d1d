"""Rotary and relative position embeddings."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from lamina.common.errors import check_choice, check_count
from lamina.jax.flax.axes import Names
from lamina.jax.flax.parameters import Initializer, parameter
from lamina.jax.functional.rotary import rotary
from lamina.jax.placement import Placement


def rotated(x: Array, positions: Array, windows: tuple[int, int], method: str) -> list[Array]:
    """Those of q, k and v that ``x`` holds, with q and k turned by ``positions [b or 1, s]``.

    ``windows`` are the shortest and the longest time scale. "consecutive" pairs neighbouring
    channels, and "alternate" the two halves.
    """
    check_choice("rotary_pos_emb_group_method", method, ("consecutive", "alternate"))
    (shortest, longest), size = windows, x.shape[-1]
    if not min(windows) > 0:
        raise ValueError(f"rotary_pos_emb_windows is {windows}; both must be positive")
    if size % 2:
        raise ValueError(f"head_dim is {size}; enable_rotary_pos_emb needs an even one")
    rates = 1 / (shortest * (longest / shortest) ** (np.arange(0, size, 2) / size))
    rates = rates.repeat(2) if method == "consecutive" else np.tile(rates, 2)
    angles = positions[:, :, None] * jnp.asarray(rates, jnp.promote_types(x.dtype, jnp.float32))
    parts: list[Array] = rotary(Placement.around(x), method == "consecutive", angles, x)
    return parts


class RelativePositionBiases(nn.Module):
    """T5's attention bias: ``rel_embedding`` has a number for each head and bucket of distances."""

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Initializer = nn.linear.default_embed_init
    embedding_axes: Names = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> Array:
        """The bias, ``[1, heads, q_seqlen, k_seqlen]``."""
        check_count("num_buckets", self.num_buckets, 4 if bidirectional else 2)
        buckets = self.num_buckets // 2 if bidirectional else self.num_buckets
        exact = buckets // 2  # nearer keys have a bucket each; the others widen geometrically
        check_count("max_distance", self.max_distance, exact + 1)
        back = np.arange(1 - k_seqlen, q_seqlen)
        distance = abs(back) if bidirectional else np.maximum(back, 0)
        growth = np.log(np.maximum(distance, exact) / exact) / math.log(self.max_distance / exact)
        far = np.minimum(exact + (growth * (buckets - exact) + 1e-9).astype(int), buckets - 1)
        bucket = np.where(distance < exact, distance, far) + buckets * (bidirectional & (back < 0))
        shape = self.num_attention_heads, self.num_buckets
        table = parameter(self, "rel_embedding", self.embedding_init, shape, self.embedding_axes)
        by_distance = table[:, bucket]
        return by_distance[None, :, jnp.arange(q_seqlen)[:, None] + jnp.arange(k_seqlen)[::-1]]
