"""The Transformer layer."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.sharding import PartitionSpec as Spec

from lamina.common.errors import check_choice, check_count, check_range
from lamina.jax.flax.attention import MultiHeadAttention, batch_first
from lamina.jax.flax.axes import (
    W_FSDP,
    W_JOINED,
    W_NO_SHARD,
    W_TP,
    extend_logical_axis_rules,
    sequence_parallel_if_enabled,
)
from lamina.jax.flax.dot_product import DotProductAttention
from lamina.jax.flax.dropout import dropped
from lamina.jax.flax.low_rank import low_rank_fields
from lamina.jax.flax.module import LayerNorm, LayerNormMLP
from lamina.jax.flax.parameters import Initializer
from lamina.jax.flax.positions import RelativePositionBiases
from lamina.jax.placement import Placement

__all__ = [  # what Transformer Engine's module of this name holds
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]

_SHARED_WITH_ATTENTION = (
    *("num_attention_heads", "num_gqa_groups", "attention_dropout", "dropout_rng_name", "dtype"),
    *("layernorm_type", "layernorm_epsilon", "zero_centered_gamma", "use_bias", "bias_init"),
    *("enable_rotary_pos_emb", "rotary_pos_emb_windows", "rotary_pos_emb_group_method"),
    *("low_rank_adaptation_scope", "fuse_qkv_params", "scale_attn_logits", "scaled_query_init"),
    *("low_rank_adaptation_dim", "low_rank_adaptation_alpha", "softmax_type"),
    *("context_parallel_causal_load_balanced", "context_parallel_strategy", "stripe_size"),
    "max_segments_per_seq",
)


class TransformerLayerType(Enum):
    """A decoder also attends to an encoder's output. A GPT block is a causal encoder."""

    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(nn.Module):
    """Self-attention, cross attention in a decoder, and an MLP, each on a residual branch.

    The defaults are T5's: a relative position bias, and no scale on the scores.

    Fields not listed here are those of :class:`MultiHeadAttention` and :class:`LayerNormMLP`, some
    with a prefix that says which.

    :param hidden_dropout: Dropout on each branch's output, with one mask along
        ``hidden_dropout_dims``.
    :param intermediate_dropout: The same after the MLP's activation.
    :param apply_residual_connection_post_layernorm: Take each residual from its norm's output.
    :param output_layernorm: Normalise the layer's output, and not self-attention's input.
    :param relative_embedding: With ``enable_relative_embedding``, the module that gives the bias;
        by default :class:`RelativePositionBiases` with 32 buckets and a ``max_distance`` of 128.
    :param drop_path: The chance that self-attention's or the MLP's whole output is dropped, for
        each sequence.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[Any] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: Any = "causal"
    self_attn_bias_type: Any = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: Sequence[int] | None = None
    softmax_type: Any = "vanilla"
    max_segments_per_seq: int | None = None
    context_parallel_causal_load_balanced: bool = False
    context_parallel_strategy: str = "DEFAULT"
    stripe_size: int | None = None

    @nn.compact
    @sequence_parallel_if_enabled
    def __call__(
        self,
        inputs: Array,
        encoded: Array | None = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> Array:
        """The output, shaped like ``inputs``. Each mask may also be a ``SequenceDescriptor``.

        A decoder attends to ``encoded`` under ``encoder_decoder_mask``. ``deterministic`` switches
        dropout off, and ``decode`` is that of :class:`MultiHeadAttention`.
        """
        x = batch_first("inputs", inputs, self.transpose_batch_sequence)
        self._check(x)
        place = Placement.around(x)  # a residual must lie as its branch does
        x = place.admit(x, Spec(place.data, place.context + place.sequence))
        decoder = self.layer_type is TransformerLayerType.DECODER
        if not decoder and encoder_decoder_mask is not None:
            raise ValueError("encoder_decoder_mask is given, but layer_type is not DECODER")
        if decoder or encoded is not None:  # this catches a mask in the place of encoded
            encoded = batch_first("encoded", encoded, self.transpose_batch_sequence)
            if not decoder:
                raise ValueError("encoded is given, but layer_type is not DECODER")
        # Where nothing stands between a branch's last GEMM and the sum, that GEMM adds.
        dropping = not deterministic and bool(self.hidden_dropout or self.drop_path)
        fuse = not (dropping or self.apply_residual_connection_post_layernorm)

        def joined(x: Array, branch: tuple[Array, Any], drop_path: float) -> Array:
            y, normed = branch
            if not fuse and not deterministic:
                y = self._dropped(y, drop_path)
            return y if fuse else y + (x if normed is None else normed)

        attention = self._attention(
            name="self_attention" if decoder else "attention",
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            window_size=self.window_size,
        )
        rows, decoded = x.shape[1], 0
        if decode and attention.has_variable("cache", "cached_key"):
            decoded = attention.get_variable("cache", "cache_index")
            rows = attention.get_variable("cache", "cached_key").shape[1]
            if max_decode_length not in (None, rows):
                raise ValueError(f"max_decode_length is {max_decode_length}; the cache has {rows}")
        bias = self._relative_bias(rows, not decoder)
        branch = attention._attend(x, None, attention_mask, bias, decode, deterministic, fuse)
        x = joined(x, branch, self.drop_path)
        if decoder:
            cross = self._attention(name="encoder_decoder_attention", attn_mask_type="padding")
            branch = cross._attend(
                x, encoded, encoder_decoder_mask, None, False, deterministic, fuse, decoded=decoded
            )
            x = joined(x, branch, 0.0)
        x = joined(x, self._mlp()._apply(x, deterministic, fuse), self.drop_path)
        if self.output_layernorm:
            x = LayerNorm(**self._norm(), bias_axes=(W_NO_SHARD,), name="output_layernorm")(x)
        return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

    def _check(self, x: Array) -> None:
        check_choice("layer_type", self.layer_type, list(TransformerLayerType))
        check_count("hidden_size", self.hidden_size)
        check_count("num_attention_heads", self.num_attention_heads)
        check_count("mlp_hidden_size", self.mlp_hidden_size)
        for name in ("hidden_dropout", "intermediate_dropout", "drop_path"):
            check_range(name, getattr(self, name), 0, 1)
        for name in ("hidden_dropout_dims", "intermediate_dropout_dims"):
            for dim in getattr(self, name):
                check_choice(f"an entry of {name}", dim, range(-3, 3))
        if self.enable_relative_embedding and self.context_parallel_causal_load_balanced:
            raise NotImplementedError(
                "a relative position bias does not go with context_parallel_causal_load_balanced; "
                "set enable_relative_embedding=False"
            )
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads is {self.num_attention_heads}; it must divide hidden_size, "
                f"{self.hidden_size}"
            )
        if x.shape[2] != self.hidden_size:
            raise ValueError(
                f"inputs has {x.shape[2]} features; it must have hidden_size, {self.hidden_size}"
            )

    def _batch_first_dims(self, dims: Sequence[int]) -> list[int]:
        order = (1, 0, 2) if self.transpose_batch_sequence else (0, 1, 2)
        return [order[dim] for dim in dims]

    def _dropped(self, y: Array, drop_path: float) -> Array:
        hidden = self.hidden_dropout, self._batch_first_dims(self.hidden_dropout_dims)
        for rate, dims in (hidden, (drop_path, [1, 2])):
            y = dropped(y, rate, dims, self.dropout_rng_name)
        return y

    def _relative_bias(self, rows: int, bidirectional: bool) -> Array | None:
        if not self.enable_relative_embedding:
            return None
        embedding = self.relative_embedding
        if embedding is None:
            init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
            embedding = RelativePositionBiases(
                32, 128, self.num_attention_heads, init, dtype=self.dtype, name="relpos_bias"
            )
        bias: Array = embedding(rows, rows, bidirectional)
        return bias

    def _attention(self, **own: Any) -> MultiHeadAttention:
        return MultiHeadAttention(
            self.hidden_size // self.num_attention_heads,
            kernel_init=self.mha_kernel_init,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            **{name: getattr(self, name) for name in _SHARED_WITH_ATTENTION},
            **own,
        )

    def _norm(self) -> dict[str, Any]:
        return {
            "layernorm_type": self.layernorm_type,
            "epsilon": self.layernorm_epsilon,
            "zero_centered_gamma": self.zero_centered_gamma,
            "scale_axes": (W_NO_SHARD,),
            "dtype": self.dtype,
        }

    def _mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            self.mlp_hidden_size,
            **self._norm(),
            ln_bias_axes=(W_NO_SHARD,),
            kernel_init=self.mlp_kernel_init,
            kernel_axes_1=(W_FSDP, W_JOINED, W_TP),
            kernel_axes_2=(W_TP, W_FSDP),
            use_bias=self.use_bias,
            bias_init=self.bias_init,
            bias_axes_1=(W_JOINED, W_TP),
            bias_axes_2=(W_NO_SHARD,),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self._batch_first_dims(self.intermediate_dropout_dims),
            name="mlp",
            **low_rank_fields(self, "mlp"),
        )
