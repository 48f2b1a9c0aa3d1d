"""``fused_attn`` and its enumerations, with the names of ``transformer_engine.jax.attention``."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from jax import Array

from lamina.common.errors import check_choice, refuse_unbuilt
from lamina.jax.attention_call import Options, attend
from lamina.jax.sequence_descriptor import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVLayout",
    "SequenceDescriptor",
    "fused_attn",
]


class AttnBiasType(Enum):
    """Whether a bias is added to ``q . k``, and if so before or after the scale."""

    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnMaskType(Enum):
    """Which keys a query sees. A causal mask starts at the top left, unless it says otherwise."""

    NO_MASK = "no_mask"
    PADDING_MASK = "padding"
    CAUSAL_MASK = "causal"
    PADDING_CAUSAL_MASK = "padding_causal"
    CAUSAL_BOTTOM_RIGHT_MASK = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = "padding_causal_bottom_right"


class AttnSoftmaxType(Enum):
    """What the softmax's denominator gains: nothing, 1, or ``exp(softmax_offset)``."""

    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"


class QKVLayout(Enum):
    """The shapes of the arrays in ``qkv``. The T layouts keep a batch axis, and pack each row."""

    BS3HD = "bs3hd"
    BSHD_BS2HD = "bshd_bs2hd"
    BSHD_BSHD_BSHD = "bshd_bshd_bshd"
    T3HD = "t3hd"
    THD_T2HD = "thd_t2hd"
    THD_THD_THD = "thd_thd_thd"


class CPStrategy(Enum):
    """A way to split sequences among devices. It has no effect without such an axis."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


def fused_attn(
    qkv: tuple[Array, ...],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: Sequence[int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    score_mod: Any = None,
) -> Array:
    """``softmax(scaling_factor * q . k + bias) . v``, as ``[batch, length, heads, head size]``.

    ``sequence_descriptor`` applies together with the mask type; a padding type or a T layout needs
    one. It may also be a mask ``[b, 1, s_q, s_kv]`` in which True hides. Dropout applies if
    ``is_training``, and draws from the key ``seed``.
    """
    refuse_unbuilt(
        context_parallel_axis=context_parallel_axis,
        context_parallel_causal_load_balanced=context_parallel_causal_load_balanced,
        stripe_size=stripe_size,
        score_mod=score_mod,
    )
    check_choice("attn_bias_type", attn_bias_type, list(AttnBiasType))
    check_choice("attn_mask_type", attn_mask_type, list(AttnMaskType))
    check_choice("qkv_layout", qkv_layout, list(QKVLayout))
    check_choice("softmax_type", softmax_type, list(AttnSoftmaxType))
    options = Options(
        attn_mask_type.value,
        qkv_layout.value,
        attn_bias_type.value,
        softmax_type.value,
        scaling_factor,
        dropout_probability if is_training else 0.0,
        max_segments_per_seq,
        window_size,
        context_checkpoint_name,
    )
    if sequence_descriptor is None and ("padding" in options.mask_type or options.layout[0] == "t"):
        raise ValueError(
            f"sequence_descriptor is None; {attn_mask_type} with {qkv_layout} needs one"
        )
    return attend(options, qkv, sequence_descriptor, bias, softmax_offset, seed)
