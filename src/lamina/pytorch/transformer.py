"""TransformerLayer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_masks import MASK_TYPES
from lamina.common.attention_problem import QKV_FORMATS
from lamina.common.errors import check_choice, check_range
from lamina.pytorch.attention.multi_head import Call, Mask, MultiheadAttention, Rotary
from lamina.pytorch.fused.dropout import bias_dropout_add
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.module.norm import LayerNorm, RMSNorm
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import overlap_flags
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input


class TransformerLayer(torch.nn.Module):
    """Self-attention, cross-attention if ``layer_type="decoder"``, and an MLP.

    Each block gives ``residual + drop_path(dropout(output + bias))``. A GPT or Llama block is the
    default ``layer_type="encoder"``, which is causal. Where nothing is dropped, the bias and the
    residual are added inside the block's last GEMM.

    Arguments not listed here are those of :class:`MultiheadAttention` and :class:`LayerNormMLP`.
    The ``enc_dec_*`` ones are cross-attention's.

    :param hidden_dropout: The chance that an element of a block's output is dropped.
    :param self_attn_mask_type: Self-attention's ``attn_mask_type``.
    :param apply_residual_connection_post_layernorm: Take each residual from its norm's output.
    :param output_layernorm: Normalise the layer's output, and not self-attention's input.
    :param parallel_attention_mlp: Give attention and the MLP the same input, and add their outputs.
    :param drop_path_rate: The chance that self-attention's or the MLP's whole output is dropped,
        for each index of dimension 0.
    :param ub_tp_comm_overlap: Switch on the other ``ub_*`` flags, which do nothing without it.
    :param attn_input_format: ``"sbhd"``, ``"bshd"`` or ``"thd"``: the input is ``[s, b, hidden]``,
        ``[b, s, hidden]`` or ``[t, hidden]``.
    :param checkpoint_mlp: Make backward compute the MLP's activations again, which are most of what
        a layer keeps.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: DeviceLike = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        *,
        checkpoint_mlp: bool = False,
    ) -> None:
        super().__init__()
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("attn_input_format", attn_input_format, QKV_FORMATS)
        _check_mask_types(self_attn_mask_type, enc_dec_attn_mask_type)
        check_range("hidden_dropout", hidden_dropout, 0, 1)
        check_range("drop_path_rate", drop_path_rate, 0, 1)
        check_range("layernorm_epsilon", layernorm_epsilon, 0)
        post_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or post_norm or output_layernorm):
            raise ValueError(
                'parallel_attention_mlp needs layer_type="encoder", without output_layernorm or '
                "apply_residual_connection_post_layernorm"
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation needs fuse_qkv_params=True")
        self.hidden_size, self.layer_type = hidden_size, layer_type
        self.layer_number, self.name = layer_number, name
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = post_norm
        self.output_layernorm, self.parallel_attention_mlp = (
            output_layernorm,
            parallel_attention_mlp,
        )
        shared: dict[str, Any] = {
            **(overlap_flags(locals()) if ub_tp_comm_overlap else {}),
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "params_dtype": params_dtype,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "normalization": normalization,
            "device": device,
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": post_norm,
        }
        attention: dict[str, Any] = {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "num_gqa_groups": num_gqa_groups,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
            "qkv_format": attn_input_format,
            **shared,
        }
        self.self_attention = MultiheadAttention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            checkpoint=checkpoint_mlp,
            **shared,
        )
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size,
                layernorm_epsilon,
                self.self_attention.sequence_parallel,
                params_dtype,
                zero_centered_gamma,
                device=device,
            )

    set_tensor_parallel_group = MultiheadAttention.set_tensor_parallel_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
    ) -> None:
        """See :meth:`DotProductAttention.set_context_parallel_group`."""
        for child in self.children():
            if isinstance(child, MultiheadAttention):
                child.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Rotary = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Tensor:
        """Apply the layer. The output has the shape of ``hidden_states``.

        The arguments are those of :meth:`MultiheadAttention.forward`. ``encoder_output``, the
        ``_kv`` lengths and ``enc_dec_*`` reach only cross-attention.
        """
        check_input("hidden_states", hidden_states, (self.hidden_size,))
        _check_mask_types(self_attn_mask_type, enc_dec_attn_mask_type)
        both = {
            "inference_params": inference_params,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "pad_between_seqs": pad_between_seqs,
        }
        core = {
            "attention_mask": attention_mask,
            "attn_mask_type": self_attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "cu_seqlens_kv": cu_seqlens_q,
            "cu_seqlens_kv_padded": cu_seqlens_q_padded,
            **both,
        }
        blocks = [(self.self_attention, Call(None, is_first_microbatch, rotary_pos_emb, core))]
        if self.layer_type == "decoder":
            core = {
                "attention_mask": enc_dec_attn_mask,
                "attn_mask_type": enc_dec_attn_mask_type,
                "window_size": enc_dec_window_size,
                "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
                "cu_seqlens_kv": cu_seqlens_kv,
                "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
                **both,
            }
            call = Call(encoder_output, is_first_microbatch, rotary_pos_emb, core)
            blocks.append((self.inter_attention, call))
        for attention, call in blocks:
            if isinstance(attention, MultiheadAttention):
                attention._check(hidden_states, call)
        x = hidden_states.to(autocast_dtype(hidden_states) or hidden_states.dtype)
        drop_path = self.drop_path_rate if self.training else 0.0
        if self.parallel_attention_mlp:
            attended = _call(*blocks[0], x)
            both_blocks = attended + self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch)
            return self._join(both_blocks, None, x, drop_path)
        for (attention, call), rate in zip(blocks, (drop_path, 0.0), strict=False):
            x = self._attention_block(attention, call, x, rate)
        x = self._mlp_block(x, is_first_microbatch, drop_path)
        return self.layernorm(x) if self.output_layernorm else x

    def _attention_block(self, attention: Any, call: Call, x: Tensor, drop_path: float) -> Tensor:
        if not can_fuse(attention, MultiheadAttention):
            output, bias, *normed = _call(attention, call, x)
            return self._join(output, bias, normed[0] if normed else x, drop_path)
        context, normed_x, x = attention._attend(x, call)
        residual = x if normed_x is None else normed_x
        if drop_path == 0 and can_fuse(attention.proj, Linear):
            ending = {
                "residual": residual,
                "dropout": self.hidden_dropout if self.training else 0.0,
            }
            return attention.proj._run(context, call.is_first_microbatch, **ending).output
        output, bias = attention.proj(context, is_first_microbatch=call.is_first_microbatch)
        return self._join(output, bias, residual, drop_path)

    def _mlp_block(self, x: Tensor, is_first_microbatch: bool | None, drop_path: float) -> Tensor:
        mlp = self.layernorm_mlp
        if self.apply_residual_connection_post_layernorm or not can_fuse(mlp, LayerNormMLP):
            output, bias, *normed = mlp(x, is_first_microbatch=is_first_microbatch)
            return self._join(output, bias, normed[0] if normed else x, drop_path)
        if drop_path == 0:
            dropout = self.hidden_dropout if self.training else 0.0
            return mlp._run(x, is_first_microbatch, add_input=True, dropout=dropout).output
        output, bias, _, x = mlp._run(x, is_first_microbatch, return_input=True)
        return self._join(output, bias, x, drop_path)

    def _join(
        self, output: Tensor, bias: Tensor | None, residual: Tensor, drop_path: float
    ) -> Tensor:
        probability = self.hidden_dropout if self.training else 0.0
        if drop_path == 0:
            return bias_dropout_add(output, bias, residual, probability)
        output = bias_dropout_add(output, bias, None, probability)
        # One decision for each index of dimension 0, whatever the format, as in Transformer Engine.
        ones = output.new_ones((output.shape[0], *[1] * (output.dim() - 1)))
        return torch.addcmul(residual, output, torch.nn.functional.dropout(ones, drop_path))


def _call(attention: Any, call: Call, x: Tensor) -> Any:
    return attention(
        x,
        encoder_output=call.encoder_output,
        is_first_microbatch=call.is_first_microbatch,
        rotary_pos_emb=call.rotary_pos_emb,
        **call.core,
    )


def _check_mask_types(self_attn_mask_type: str | None, enc_dec_attn_mask_type: str | None) -> None:
    if self_attn_mask_type is not None:
        check_choice("self_attn_mask_type", self_attn_mask_type, MASK_TYPES)
    if enc_dec_attn_mask_type is not None:
        check_choice("enc_dec_attn_mask_type", enc_dec_attn_mask_type, MASK_TYPES)
