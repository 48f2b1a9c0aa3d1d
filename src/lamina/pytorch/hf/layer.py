"""The decoder layer of a converted model."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from lamina.pytorch.hf.keys import export_keys, import_keys
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.runtime.inputs import autocast_dtype
from lamina.pytorch.transformer import TransformerLayer

ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
    "relu": "reglu",
    "relu2": "sreglu",
}
"""The gated form of each ``hidden_act`` that has one."""


class Pass(Protocol):
    """One pass through the model, which knows the positions, the masks and the cache."""

    def attend(self, layer: "DecoderLayer", projected: Tensor) -> Tensor:
        """Attention's output, for the output of the layer's QKV projection."""


class DecoderLayer(GradientCheckpointingLayer, TransformerLayer):
    """A ``TransformerLayer`` shaped like one of Hugging Face's, and saved under that one's keys.

    It is built on the meta device. ``rope_scale`` is what RoPE multiplies queries and keys by.
    """

    def __init__(self, source: Any, config: Any, rope_scale: float) -> None:
        theirs = source.self_attn
        window = getattr(theirs, "sliding_window", None)
        if config.model_type == "mistral":
            window = config.sliding_window
        sizes = config.hidden_size, config.intermediate_size
        shared: dict[str, Any] = {"params_dtype": theirs.q_proj.weight.dtype, "device": "meta"}
        super().__init__(
            *sizes,
            config.num_attention_heads,
            num_gqa_groups=config.num_key_value_heads,
            kv_channels=theirs.head_dim,
            layernorm_epsilon=config.rms_norm_eps,
            hidden_dropout=0.0,
            attention_dropout=theirs.attention_dropout,
            layer_number=theirs.layer_idx + 1,
            window_size=(-1 if window is None else window - 1, 0),
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
            bias=theirs.q_proj.bias is not None,
            normalization="RMSNorm",
            attn_input_format="bshd",
            qk_norm_type="RMSNorm" if hasattr(theirs, "q_norm") else None,
            qk_norm_eps=config.rms_norm_eps,
            qk_norm_before_rope=True,
            **shared,
        )
        self.layer_idx, self.sliding_window = theirs.layer_idx, window
        attention = self.self_attention
        attention.core_attention.softmax_scale = theirs.scaling * rope_scale**2
        # Each of the three projections has a bias, or none, in its own right.
        shared["return_bias"] = True
        attention.proj = Linear(
            attention.proj.in_features, sizes[0], bias=theirs.o_proj.bias is not None, **shared
        )
        self.layernorm_mlp = LayerNormMLP(
            *sizes,
            config.rms_norm_eps,
            bias=source.mlp.up_proj.bias is not None,
            normalization="RMSNorm",
            activation=ACTIVATIONS[config.hidden_act],
            **shared,
        )
        self.register_state_dict_post_hook(export_keys)
        self.register_load_state_dict_pre_hook(import_keys)

    def forward(self, hidden_states: Tensor, current: Pass) -> Tensor:  # type: ignore[override]
        """Apply the layer as a part of the pass ``current``."""
        x = hidden_states.to(autocast_dtype(hidden_states) or hidden_states.dtype)
        qkv: Any = self.self_attention.layernorm_qkv
        proj = self.self_attention.proj
        if can_fuse(qkv, LayerNormLinear):
            projected, _, _, x = qkv._run(x, None, return_input=True)
        else:
            projected = qkv(x)
        context = current.attend(self, projected)
        if can_fuse(proj, Linear):
            x = proj._run(context, None, residual=x).output
        else:
            output, bias = proj(context)
            x = self._join(output, bias, x, 0.0)
        return self._mlp_block(x, None, 0.0)

    def heads(self, projected: Tensor) -> Tensor:
        """The QKV projection's output, cut into heads."""
        return projected.unflatten(-1, (-1, self.self_attention.hidden_size_per_attention_head))

    def split(self, projected: Tensor) -> Sequence[Tensor]:
        """q, k and v, ready for RoPE."""
        attention = self.self_attention
        counts = attention.num_attention_heads, attention.num_gqa_groups, attention.num_gqa_groups
        q, k, v = self.heads(projected).split(counts, -2)
        return (q, k, v) if attention.q_norm is None else (*attention._normalize(q, k), v)
