"""Attention with its norm and its projections, as a Flax module."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.sharding import PartitionSpec as Spec

from lamina.common.errors import refuse_unbuilt
from lamina.jax.attention import AttnMaskType
from lamina.jax.checks import check_float
from lamina.jax.flax.axes import (
    W_FSDP,
    W_JOINED,
    W_NO_SHARD,
    W_TP,
    Names,
    sequence_parallel_if_enabled,
)
from lamina.jax.flax.decoding import cached, decoding_view, has_room
from lamina.jax.flax.dot_product import DotProductAttention, context_of, key_groups, spelt
from lamina.jax.flax.low_rank import low_rank_fields
from lamina.jax.flax.module import DenseGeneral, LayerNormDenseGeneral
from lamina.jax.flax.parameters import Initializer
from lamina.jax.flax.positions import rotated
from lamina.jax.placement import Placement
from lamina.jax.primitives.attention_inputs import unpacked
from lamina.jax.primitives.sequences import Tokens
from lamina.jax.sequence_descriptor import SequenceDescriptor, read_spans

_ATTENTION_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "normal")


class MultiHeadAttention(nn.Module):
    """A norm, the projections to queries, keys and values, attention, and the projection ``out``.

    As in T5, the scores are not scaled unless ``scale_attn_logits`` is set; the query's kernel
    starts smaller instead.

    Fields not listed here are those of :class:`DotProductAttention` and
    :class:`LayerNormDenseGeneral`.

    :param input_layernorm: Normalise ``inputs_q`` first.
    :param rotary_pos_emb_windows: With ``enable_rotary_pos_emb``, the shortest and the longest time
        scale.
    :param rotary_pos_emb_group_method: ``"consecutive"`` pairs neighbouring channels, and
        ``"alternate"`` the two halves.
    :param low_rank_adaptation_scope: Which maps get a low-rank update: ``"none"``, ``"all"``, one
        of ``"qkv_proj"``, ``"output_proj"`` and ``"mlp"``, or all but one, as in ``"exclude_mlp"``.
    :param fuse_qkv_params: Keep one kernel for k and v, and for q too in self-attention without
        grouped heads.
    :param enable_sequence_parallel: Run under :func:`~lamina.jax.sharding.sequence_parallel`.
    :param scaled_query_init: Divide the query kernel's first values by ``sqrt(head_dim)``.
    :param context_parallel_causal_load_balanced: The inputs and their segment ids are reordered for
        the ``cp_resource``: by ``DualChunkSwap``, or with a ``stripe_size`` by ``Striped``.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: Sequence[int] | None = None
    softmax_type: Any = "vanilla"
    max_segments_per_seq: int | None = None
    context_parallel_causal_load_balanced: bool = False
    context_parallel_strategy: str = "DEFAULT"
    stripe_size: int | None = None

    def __call__(
        self,
        inputs_q: Array,
        inputs_kv: Array | None = None,
        mask: SequenceDescriptor | Array | None = None,
        bias: Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
    ) -> tuple[Array, Array | None]:
        """The output, and the norm's if ``return_layernorm_output`` is set.

        It is self-attention if ``inputs_kv`` is ``None`` or equals ``inputs_q``. With ``decode``,
        the first call sizes the collection ``cache``, and later ones append their tokens to it.
        """
        x = batch_first("inputs_q", inputs_q, self.transpose_batch_sequence)
        memory, same = None, None
        if inputs_kv is not None and inputs_kv is not inputs_q:
            memory = batch_first("inputs_kv", inputs_kv, self.transpose_batch_sequence)
            # jit, vmap and remat make two arrays of one, so only the values can tell.
            if (memory.shape, memory.dtype) == (x.shape, x.dtype):
                same = jnp.array_equal(x, memory, equal_nan=True)
        if memory is not None and self.has_variable("params", "qkv"):
            if same is None or not (isinstance(same, jax.core.Tracer) or same):
                raise ValueError(
                    "inputs_kv differs from inputs_q, but the parameters were made for "
                    "self-attention; call init with both inputs"
                )
            x, memory = jnp.where(same, x, jnp.nan), None
        results = self._attend(x, memory, mask, bias, decode, deterministic, False, same)
        if self.transpose_batch_sequence:
            return jax.tree.map(lambda y: y.swapaxes(0, 1), results)
        return results

    @nn.compact
    @sequence_parallel_if_enabled
    def _attend(
        self,
        x: Array,
        memory: Array | None,
        mask: Any,
        bias: Any,
        decode: bool,
        deterministic: bool,
        add_input: bool,
        same: Array | None = None,
        decoded: Array | int = 0,
    ) -> tuple[Array, Array | None]:
        """On batch-first arrays. With ``add_input``, the last GEMM adds ``x``.

        ``same`` says whether ``memory`` turns out to be ``x``. In cross attention, ``decoded``
        counts the queries of earlier steps.
        """
        balanced = self.context_parallel_causal_load_balanced
        refuse_unbuilt(**{"decode under load balancing": decode and balanced})
        qkv, normed, residual = self._projections(x, memory, add_input, same)
        mask_type = spelt("attn_mask_type", self.attn_mask_type, AttnMaskType)
        window = self.window_size
        decoding = decode and self.has_variable("cache", "cached_key")
        first: Any = self.get_variable("cache", "cache_index") if decoding else 0
        fits: Any = has_room(self, x.shape[1]) if decoding else None
        if decode and memory is not None and memory.shape[1] != x.shape[1]:
            raise ValueError(
                f"inputs_kv has {memory.shape[1]} tokens; with decode it must have as many as "
                f"inputs_q, {x.shape[1]}. Cross attention needs no cache: pass decode=False"
            )
        if self.enable_rotary_pos_emb:
            settings = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method.lower()
            positions = self._positions(
                qkv[0], qkv[-1], first, mask if memory is not None else None
            )
            pairs = zip(qkv, (positions[0] + decoded, positions[1]), strict=False)
            qkv[:2] = [part for pair in pairs for part in rotated(*pair, *settings)]
        if decode:
            qkv = list(unpacked(qkv))
            qkv[1:] = cached(self, qkv[1], qkv[2], fits)
        if decoding:
            mask, bias = decoding_view(first, x.shape[:2], qkv[1].shape[1], window, mask, bias)
            mask_type = "padding_causal_bottom_right"
            if not isinstance(mask, SequenceDescriptor):  # it holds the diagonal and the window
                mask_type, window = "padding", None
        query, key, value = (*qkv, None, None)[:3]
        core: Any = self._core(mask_type, window, len(qkv))
        out = core(query, key, value, mask, bias, deterministic=deterministic)
        if decoding:  # a traced index cannot raise
            out = jnp.where(fits, out, jnp.nan)
        dense = self._dense(DenseGeneral, "out", x.shape[2], (W_TP, W_FSDP))
        y = dense._project(jax.lax.collapse(out, 2), residual)
        return y, normed if self.return_layernorm_output else None

    def _core(self, mask_type: str, window: Any, arrays: int) -> DotProductAttention:
        return DotProductAttention(
            self.head_dim,
            self.num_attention_heads,
            self.num_gqa_groups,
            self.attention_dropout,
            mask_type,
            self.attn_bias_type,
            dropout_rng_name=self.dropout_rng_name,
            qkv_layout=("bs3hd", "bshd_bs2hd", "bshd_bshd_bshd")[arrays - 1],
            scale_factor=None if self.scale_attn_logits else 1.0,
            window_size=window,
            max_segments_per_seq=self.max_segments_per_seq,
            context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
            context_parallel_strategy=self.context_parallel_strategy,
            softmax_type=self.softmax_type,
            stripe_size=self.stripe_size,
        )

    def _positions(self, query: Array, key: Array, first: Any, mask: Any) -> list[Array]:
        """Those of the queries and of the keys, from the start of each sequence of ``mask``."""
        batch, rows, context = len(query), (query.shape[1], key.shape[1]), context_of(self)
        place = context.placement(query, rows[1], arrays=False)
        if isinstance(mask, SequenceDescriptor):
            lengths, segments = context.in_order(place, mask), self.max_segments_per_seq
            sides = zip(read_spans(lengths, batch, rows, segments)[:2], rows, strict=True)
            positions = [Tokens.within(spans, batch, count).position for spans, count in sides]
        else:
            positions = [first + jnp.arange(count)[None] for count in rows]
        return [context.as_given(place, x) for x in positions]

    def _projections(
        self, x: Array, memory: Array | None, add_input: bool, same: Array | None
    ) -> tuple[list[Array], Any, Any]:
        """q, k and v in one, two or three arrays; the norm's output; and the residual."""
        size, groups, place = self.head_dim, key_groups(self), Placement.around(x)
        q_width, kv_width = self.num_attention_heads * size, groups * size
        whole = self.fuse_qkv_params and memory is None and q_width == kv_width
        whole = whole and not self.has_variable("params", "kv")  # as jit(init) makes them
        own_keys = not whole and (memory is None or same is not None)
        normed_dense = partial(
            LayerNormDenseGeneral,
            enable_layernorm=self.input_layernorm,
            layernorm_type=self.layernorm_type,
            epsilon=self.layernorm_epsilon,
            zero_centered_gamma=self.zero_centered_gamma,
            scale_axes=(W_NO_SHARD,),
            ln_bias_axes=(W_NO_SHARD,),
            return_layernorm_output=self.return_layernorm_output or own_keys,
        )
        if whole:
            query = self._dense(normed_dense, "qkv", (3, q_width), (W_FSDP, W_JOINED, W_TP))
        else:
            query = self._dense(normed_dense, "query", q_width, (W_FSDP, W_TP))
        first, normed, residual = query._project(x, add_input)
        if self.num_attention_heads % place.size(place.tensor):  # its columns may end within heads
            first = place.admit(first, Spec(place.data, place.context))
        if memory is None:
            memory = x if normed is None else normed
        elif same is not None and normed is not None:
            memory = jnp.where(same, normed, memory)
        # A head cannot be cut, so with too few of them every shard computes them all.
        heads, parts = W_NO_SHARD if groups % place.size(place.tensor) else W_TP, [first]
        if not self.fuse_qkv_params:
            for name in ("key", "value"):
                parts += [self._dense(DenseGeneral, name, kv_width, (W_FSDP, heads))(memory)]
        elif not whole:
            axes = W_FSDP, W_JOINED, heads
            parts += [self._dense(DenseGeneral, "kv", (2, kv_width), axes)(memory)]
        qkv = [y.reshape(*y.shape[:-1], y.shape[-1] // size, size) for y in parts]
        return qkv, normed, residual

    def _dense(self, kind: Any, name: str, features: Any, axes: Names) -> Any:
        def init(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
            count = features[0] if isinstance(features, tuple) else 1
            draw = self.kernel_init or _ATTENTION_INIT
            parts = [
                draw(k, (shape[0], shape[1] // count), dtype) for k in jax.random.split(key, count)
            ]
            if self.scaled_query_init and name in ("qkv", "query"):
                parts[0] /= math.sqrt(self.head_dim)
            return jnp.concatenate(parts, 1)

        return kind(
            features,
            kernel_init=init,
            kernel_axes=axes,
            use_bias=self.use_bias,
            bias_init=self.bias_init,
            bias_axes=(W_NO_SHARD,) if name == "out" else axes[1:],
            dtype=self.dtype,
            name=name,
            **low_rank_fields(self, "output_proj" if name == "out" else "qkv_proj"),
        )


def batch_first(name: str, x: Any, transposed: bool | None) -> Array:
    """A layer's input, checked, as ``[batch, length, hidden]``."""
    x = check_float(name, x)
    if x.ndim != 3:
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [batch, length, hidden]")
    return x.swapaxes(0, 1) if transposed else x
