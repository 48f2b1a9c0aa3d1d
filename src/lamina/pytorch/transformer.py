"""TransformerLayer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_masks import MASK_TYPES
from lamina.common.attention_problem import QKV_FORMATS
from lamina.common.errors import check_choice, check_range
from lamina.pytorch.attention.arguments import Arguments
from lamina.pytorch.attention.kv_cache.cached import watch
from lamina.pytorch.attention.multi_head import Call, Checked, Mask, MultiheadAttention, Rotary
from lamina.pytorch.fused.dropout import bias_dropout_add
from lamina.pytorch.module.dry_layer import compile_layer
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.module.norm import LayerNorm, RMSNorm
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import overlap_flags
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input
from lamina.pytorch.runtime.operator import is_traced
from lamina.pytorch.runtime.readback import refuse_if
from lamina.pytorch.small_layer import run_small

Path = Arguments | None
"""Where whole sequences are dropped, the arguments that say where those lie."""


class TransformerLayer(torch.nn.Module):
    """Self-attention, cross-attention if ``layer_type="decoder"``, and an MLP.

    Each block gives ``residual + drop_path(dropout(output + bias))``. A GPT or Llama block is the
    default ``layer_type="encoder"``, which is causal. A float32 input to a narrower layer is a
    residual stream: the blocks compute in the parameters' type, and the output is float32.

    Arguments not listed here are those of :class:`MultiheadAttention` and :class:`LayerNormMLP`.
    The ``enc_dec_*`` ones are cross-attention's.

    :param hidden_dropout: The chance that an element of a block's output is dropped.
    :param self_attn_mask_type: Self-attention's ``attn_mask_type``.
    :param apply_residual_connection_post_layernorm: Take each residual from its norm's output.
    :param output_layernorm: Normalise the layer's output, and not self-attention's input.
    :param parallel_attention_mlp: Give attention and the MLP the same input, and add their outputs.
    :param drop_path_rate: The chance that self-attention's or the MLP's whole output is dropped,
        for each sequence.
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
        self._packed, self._batch_axis = attn_input_format == "thd", attn_input_format.find("b")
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
        self._splits_tokens = self.self_attention.sequence_parallel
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
            self.layernorm.set_tensor_parallel_group(tp_group)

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

        The arguments are those of :meth:`MultiheadAttention.forward`. In a decoder, the ``_kv``
        lengths are those of ``encoder_output``.
        """
        if self_attn_mask_type is not None or enc_dec_attn_mask_type is not None:
            _check_mask_types(self_attn_mask_type, enc_dec_attn_mask_type)
        decoder = self.layer_type == "decoder"
        if not decoder and (enc_dec_attn_mask is not None or enc_dec_window_size is not None):
            raise ValueError('enc_dec_attn_mask and enc_dec_window_size need layer_type="decoder"')
        keys = cu_seqlens_q, cu_seqlens_q_padded
        if not decoder and inference_params is not None:  # the cache compares them with its own
            keys = cu_seqlens_q if cu_seqlens_kv is None else cu_seqlens_kv, cu_seqlens_kv_padded
        elif not decoder and (cu_seqlens_kv is not None or cu_seqlens_kv_padded is not None):
            _check_same("cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_q)
            slots = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
            _check_same("cu_seqlens_kv_padded", cu_seqlens_kv_padded, slots)
        own = Arguments(
            attention_mask,
            self_attn_mask_type,
            window_size,
            bottom_right_diagonal,
            cu_seqlens_q,
            keys[0],
            cu_seqlens_q_padded,
            keys[1],
            core_attention_bias_type,
            core_attention_bias,
            alibi_slopes,
            inference_params,
            pad_between_seqs,
        )
        calls = [Call(own, None, is_first_microbatch, rotary_pos_emb, max_seqlen_q, max_seqlen_q)]
        if decoder:
            cross = own._replace(
                attention_mask=enc_dec_attn_mask,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                cu_seqlens_q=cu_seqlens_q if cu_seqlens_kv is not None or self._packed else None,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            )
            changes = {"encoder_output": encoder_output, "max_seqlen_kv": max_seqlen_kv}
            calls.append(calls[0]._replace(core=cross, **changes))  # type: ignore[arg-type]
        if inference_params is None:
            if not is_traced(hidden_states):
                compile_layer(self, TransformerLayer._run, hidden_states, calls)
            return self._run(hidden_states, calls)
        with watch(inference_params, self.self_attention.layer_number or 1):
            return self._run(hidden_states, calls)

    def _run(self, x: Tensor, calls: list[Call]) -> Tensor:
        check_input("hidden_states", x, (self.hidden_size,))
        dtype, narrow = autocast_dtype(x) or x.dtype, None
        if self.output_layernorm and dtype is torch.float32:  # no norm precedes self-attention
            narrow = getattr(self.layernorm, "weight", x).dtype
        blocks = []
        for name, call in zip(("self_attention", "inter_attention"), calls, strict=False):
            attention = self._modules[name]
            known = isinstance(attention, MultiheadAttention)
            blocks.append((attention, call, attention._check(x, call, narrow) if known else None))  # type: ignore[union-attr, operator]
        x, first = x if x.dtype is dtype else x.to(dtype), calls[0].is_first_microbatch
        path = calls[0].core if self.training and self.drop_path_rate else None
        usual = not (path or self.parallel_attention_mlp or self.output_layernorm or blocks[1:])
        if usual and (output := run_small(self, x, *blocks[0][1:])) is not None:
            return output
        if self.parallel_attention_mlp:
            both = _call(*blocks[0][:2], x) + self.layernorm_mlp(x, is_first_microbatch=first)
            return self._join(both, None, x, path)
        x = self._attention_block(*blocks[0], x, narrow, path)
        for block in blocks[1:]:
            x = self._attention_block(*block, x, None, None)
        x = self._mlp_block(x, first, path)
        x = self.layernorm(x) if self.output_layernorm else x
        return x if x.dtype is dtype else x.to(dtype)

    def _attention_block(
        self,
        attention: Any,
        call: Call,
        checked: Checked | None,
        x: Tensor,
        narrow: Any,
        path: Path,
    ) -> Tensor:
        inp = x if narrow is None else x.to(narrow)
        if not can_fuse(attention, MultiheadAttention):
            output, bias, *normed = _call(attention, call, inp)
            return self._join(output, bias, normed[0] if normed else x, path)
        context, normed_x, inp = attention._attend(inp, call, checked)
        residual = (inp if narrow is None else x) if normed_x is None else normed_x
        proj, first = attention._modules["proj"], call.is_first_microbatch
        if not path and can_fuse(proj, Linear):
            dropout = self.hidden_dropout if self.training else 0.0
            return proj._run(context, first, residual=residual, dropout=dropout).output
        output, bias = proj(context, is_first_microbatch=first)
        return self._join(output, bias, residual, path)

    def _mlp_block(self, x: Tensor, is_first_microbatch: bool | None, path: Path) -> Tensor:
        mlp: Any = self._modules["layernorm_mlp"]
        if self.apply_residual_connection_post_layernorm or not can_fuse(mlp, LayerNormMLP):
            output, bias, *normed = mlp(x, is_first_microbatch=is_first_microbatch)
            return self._join(output, bias, normed[0] if normed else x, path)
        if not path:
            dropout = self.hidden_dropout if self.training else 0.0
            return mlp._run(x, is_first_microbatch, add_input=True, dropout=dropout).output
        output, bias, _, x = mlp._run(x, is_first_microbatch, return_input=True)
        return self._join(output, bias, x, path)

    def _join(self, output: Tensor, bias: Tensor | None, residual: Tensor, path: Path) -> Tensor:
        probability = self.hidden_dropout if self.training else 0.0
        shard = self.self_attention.core_attention._tp_rank() if self._splits_tokens else 0
        if not path:
            return bias_dropout_add(output, bias, residual, probability, shard)
        output = bias_dropout_add(output, bias, None, probability, shard)
        cu = path.cu_seqlens_q if path.cu_seqlens_q_padded is None else path.cu_seqlens_q_padded
        count = cu.shape[0] - 1 if self._packed else output.shape[self._batch_axis]
        kept = torch.nn.functional.dropout(output.new_ones(count, 1), self.drop_path_rate)
        if not self._packed:
            return torch.addcmul(residual, output, kept.unsqueeze(1 - self._batch_axis))
        core, rows = self.self_attention.core_attention, output.shape[0]
        tokens = torch.arange(rows, device=cu.device) + rows * shard
        numbers = torch.searchsorted(cu[1:-1] // core._context_place()[0], tokens, right=True)
        return torch.addcmul(residual, output, kept[numbers])


def _call(attention: Any, call: Call, x: Tensor) -> Any:
    keywords = call.core._asdict() | call._asdict()
    del keywords["core"], keywords["qkv_format"], keywords["bf16_backward"]
    return attention(x, **keywords)


def _check_same(name: str, keys: Any, queries: Any) -> None:
    if keys is None or keys is queries:
        return
    message = f"{name} differs from the queries'; only a decoder has keys of other lengths"
    if not all(isinstance(t, Tensor) for t in (keys, queries)) or keys.shape != queries.shape:
        raise ValueError(message)
    refuse_if(lambda: (keys != queries).any(), message, None, keys, queries)


def _check_mask_types(self_attn_mask_type: str | None, enc_dec_attn_mask_type: str | None) -> None:
    if self_attn_mask_type is not None:
        check_choice("self_attn_mask_type", self_attn_mask_type, MASK_TYPES)
    if enc_dec_attn_mask_type is not None:
        check_choice("enc_dec_attn_mask_type", enc_dec_attn_mask_type, MASK_TYPES)
