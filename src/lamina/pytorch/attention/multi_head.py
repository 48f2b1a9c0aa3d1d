"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.inference import Rotation
from lamina.pytorch.attention.kv_cache.cached import Cache, find_cache
from lamina.pytorch.attention.qk_norm import make_qk_norm
from lamina.pytorch.attention.rope import angles_for, check_table, rotate_heads, token_positions
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.module.parameters import Initializer, ParameterModule
from lamina.pytorch.module.tensor_parallel import group_size, overlap_flags
from lamina.pytorch.runtime.device import DeviceLike, resolve
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input
from lamina.pytorch.runtime.operator import is_traced

Mask = Tensor | tuple[Tensor, Tensor] | None
Rotary = Tensor | tuple[Tensor, Tensor] | None


class Call(NamedTuple):
    """The arguments of one call, apart from the input."""

    encoder_output: Tensor | None
    is_first_microbatch: bool | None
    rotary_pos_emb: Rotary
    core: dict[str, Any]
    """The keywords for DotProductAttention."""


class MultiheadAttention(torch.nn.Module):
    """An optional norm, the QKV projection, RoPE, an optional QK norm, attention and ``proj``.

    Input and output are ``[s, b, hidden]``, ``[b, s, hidden]`` or ``[t, hidden]``, by
    ``qkv_format``. Arguments not listed here are those of :class:`DotProductAttention` and
    :class:`LayerNormLinear`. ``seq_length`` and ``micro_batch_size`` are ignored.

    :param kv_channels: The head size; by default ``hidden_size // num_attention_heads``.
    :param output_layer_init_method: Fills ``proj``'s weight, as ``init_method`` fills the others.
    :param input_layernorm: Normalise the input first, with ``layernorm_epsilon``.
    :param attention_type: With ``"cross"``, keys and values come from ``encoder_output``.
    :param set_parallel_mode: Split the heads among the tensor-parallel ranks.
    :param fuse_qkv_params: Keep one weight for q, k and v. Three are stacked again on every call.
    :param qkv_weight_interleaved: Group the rows of that one weight by key head.
    :param rotary_pos_interleaved: RoPE pairs neighbouring channels, rather than the two halves.
    :param qk_norm_type: ``"L2Normalization"``, ``"RMSNorm"`` or ``"LayerNorm"`` on each query and
        key head, with ``qk_norm_eps``. It follows RoPE, unless ``qk_norm_before_rope`` is set.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: DeviceLike = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        check_count("num_attention_heads", num_attention_heads)
        check_count("layer_number", 1 if layer_number is None else layer_number)
        check_choice("attention_type", attention_type, ("self", "cross"))
        size = hidden_size // num_attention_heads if kv_channels is None else kv_channels
        check_count("kv_channels (by default hidden_size // num_attention_heads)", size)
        self.tp_size = group_size(tp_group, tp_size)
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        if self.sequence_parallel and not set_parallel_mode:
            raise ValueError("sequence_parallel needs set_parallel_mode=True, to gather the tokens")
        ranks, device = self.tp_size if set_parallel_mode else 1, resolve(device)
        with device:
            core_attention = DotProductAttention(
                num_attention_heads,
                size,
                num_gqa_groups=num_gqa_groups,
                attention_dropout=attention_dropout,
                qkv_format=qkv_format,
                attn_mask_type=attn_mask_type,
                window_size=window_size,
                bottom_right_diagonal=bottom_right_diagonal,
                sequence_parallel=sequence_parallel,
                tp_size=ranks,
                get_rng_state_tracker=get_rng_state_tracker,
                layer_number=layer_number,
                attention_type=attention_type,
                softmax_type=softmax_type,
            )
        self.hidden_size, self.hidden_size_per_attention_head = hidden_size, size
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self._heads, self._groups = num_attention_heads // ranks, self.num_gqa_groups // ranks
        self.attention_type, self.qkv_format = attention_type, qkv_format
        self.layer_number, self.name = layer_number, name
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = input_layernorm and return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        self.q_norm = make_qk_norm(qk_norm_type, size, qk_norm_eps, params_dtype, device)
        self.k_norm = make_qk_norm(qk_norm_type, size, qk_norm_eps, params_dtype, device)
        for qk_norm in (self.q_norm, self.k_norm):
            if isinstance(qk_norm, ParameterModule) and ranks > 1:
                qk_norm._mark(sequence_parallel=True)  # each rank's gradient covers only its heads
        shared: dict[str, Any] = {
            **overlap_flags(locals()),
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }
        column = {
            "init_method": init_method,
            "parallel_mode": "column" if set_parallel_mode else None,
            "ub_name": "qkv",
        }
        self._add_projections({**shared, **column}, norm, fuse_qkv_params)
        self.core_attention = core_attention
        self.proj = Linear(
            num_attention_heads * size,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            ub_name="proj",
            **shared,
        )

    def _add_projections(self, shared: dict[str, Any], norm: dict[str, Any], fused: bool) -> None:
        size = self.hidden_size_per_attention_head
        query = {"query": self.num_attention_heads * size}
        key_value = dict.fromkeys(("key", "value"), self.num_gqa_groups * size)

        def projection(rows: dict[str, int], normed: bool, named: bool) -> torch.nn.Module:
            options = {**shared, "parameters_split": rows if named else None}
            if normed:
                return LayerNormLinear(self.hidden_size, sum(rows.values()), **norm, **options)
            return Linear(self.hidden_size, sum(rows.values()), **options)

        normed = self.input_layernorm
        if self.attention_type == "self":
            self._first = "layernorm_qkv" if normed else "qkv"
            self.add_module(self._first, projection(query | key_value, normed, not fused))
        else:
            self._first = "layernorm_query" if normed else "query_layer"
            self.add_module(self._first, projection(query, normed, normed and not fused))
            self.key_value = projection(key_value, False, not fused)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Set the group that the parameters are sharded over, which has ``tp_size`` ranks."""
        for child in self.children():
            if hasattr(child, "set_tensor_parallel_group"):
                child.set_tensor_parallel_group(tp_group)  # type: ignore[operator]

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
    ) -> None:
        """See :meth:`DotProductAttention.set_context_parallel_group`."""
        self.core_attention.set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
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
    ) -> Any:
        """Return the output, then ``proj``'s bias and the norm's output if they were asked for.

        ``rotary_pos_emb`` is a table from :class:`RotaryPositionEmbedding`, or a pair for the
        queries and the keys. The other arguments are those of :meth:`DotProductAttention.forward`
        and :meth:`Linear.forward`.
        """
        core = {
            "attention_mask": attention_mask,
            "attn_mask_type": attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "inference_params": inference_params,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "pad_between_seqs": pad_between_seqs,
        }
        call = Call(encoder_output, is_first_microbatch, rotary_pos_emb, core)
        self._check(hidden_states, call)
        context, normed, _ = self._attend(hidden_states, call)
        projected = self.proj(context, is_first_microbatch=is_first_microbatch)
        if not self.return_layernorm_output:
            return projected
        return (*projected, normed) if self.return_bias else (projected, normed)

    def _check(self, x: Tensor, call: Call) -> None:
        """Raise for bad arguments before anything runs, so that no FP8 state changes."""
        sources = {"hidden_states": x}
        if self.attention_type == "cross":
            sources["encoder_output"] = call.encoder_output  # type: ignore[assignment]
        for name, source in sources.items():
            check_input(name, source, (self.hidden_size,))
            if source.dim() != len(self.qkv_format) - 1:
                expected = f"[{', '.join(self.qkv_format[:-2])}, hidden]"
                raise ValueError(f"{name} has shape {tuple(source.shape)}; it must be {expected}")
            if source.device != x.device:
                raise ValueError(
                    f"{name} is on device {source.device}, hidden_states on {x.device}"
                )
            if source.dtype != x.dtype and autocast_dtype(x) is None:
                raise TypeError(f"{name} has dtype {source.dtype}, hidden_states {x.dtype}")
        size, memory = self.hidden_size_per_attention_head, sources.get("encoder_output", x)
        blank = x.new_empty((), dtype=autocast_dtype(x))
        shards = self.tp_size if self.sequence_parallel else 1
        q = blank.expand(shards * x.shape[0], *x.shape[1:-1], self._heads, size)
        k = blank.expand(shards * memory.shape[0], *memory.shape[1:-1], self._groups, size)
        cache = find_cache(call.core["inference_params"], self.attention_type)
        if call.rotary_pos_emb is not None:
            for table, heads, side in zip(
                rope_tables(call.rotary_pos_emb), (q, k), ("q", "kv"), strict=True
            ):
                rows = (
                    self._longest(heads, call, side) if cache is None else cache.params._longest()
                )
                check_table(table, size, x.device, rows)
        if hasattr(self.core_attention, "_check"):
            self.core_attention._check(q, k, k, **call.core)

    def _longest(self, heads: Tensor, call: Call, side: str) -> int:
        """The longest sequence, as far as the host knows it."""
        if self.qkv_format != "thd":
            return heads.shape[self.qkv_format.index("s")] * self._context_place()[0]
        offsets = call.core[f"cu_seqlens_{side}"]
        known = isinstance(offsets, Tensor) and offsets.is_cpu and not is_traced(offsets)
        return max(offsets.flatten().diff().tolist(), default=0) if known else 0

    def _attend(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor | None, Tensor]:
        """The input of ``proj``, the norm's output, and ``x`` for a residual branch."""
        first, normed = getattr(self, self._first), None
        if can_fuse(first, LayerNormLinear):
            projected, _, normed, x = first._run(x, call.is_first_microbatch, return_input=True)
        else:
            projected = first(x, is_first_microbatch=call.is_first_microbatch)
            if self.return_layernorm_output:
                projected, normed = projected
        size = self.hidden_size_per_attention_head
        heads = projected.unflatten(-1, (projected.shape[-1] // size, size))
        rotate = call.rotary_pos_emb is not None
        norm_first = self.q_norm is not None and self.qk_norm_before_rope
        cache = find_cache(call.core["inference_params"], self.attention_type)
        if rotate and cache is not None:
            return self._attend_cached(heads, call, cache), normed, x
        if rotate and self.attention_type == "self" and not norm_first:
            q, k, v = self._rotate(heads, call, "q", packed=True)
            rotate = False
        else:
            q, k, v = self._split(heads, call)
        if norm_first:
            q, k = self._normalize(q, k)
        if rotate:
            (q,), (k,) = self._rotate(q, call, "q"), self._rotate(k, call, "kv")
        if self.q_norm is not None and not norm_first:
            q, k = self._normalize(q, k)
        return self.core_attention(q, k, v, **call.core), normed, x

    def _attend_cached(self, heads: Tensor, call: Call, cache: Cache) -> Tensor:
        """RoPE from each sequence's cached length on: inside the append, if nothing is between."""
        params, core, tables = cache.params, self.core_attention, rope_tables(call.rotary_pos_emb)
        q, k, v = self._split(heads, call)
        norm_last = self.q_norm is not None and not self.qk_norm_before_rope
        if self.q_norm is not None and not norm_last:
            q, k = self._normalize(q, k)
        if params._writes_pages and can_fuse(core, DotProductAttention) and not norm_last:
            q_angles, k_angles = (angles_for(table, q) for table in tables)
            rotation = Rotation(q_angles, k_angles, bool(self.rotary_pos_interleaved))
            return core(q, k, v, **{**call.core, "inference_params": Cache(params, rotation)})
        form = (params._positions(q, self.qkv_format), self.qkv_format, self.rotary_pos_interleaved)
        (q,), (k,) = (rotate_heads(t, (f, f), *form) for t, f in zip((q, k), tables, strict=True))
        if norm_last:
            q, k = self._normalize(q, k)
        return core(q, k, v, **call.core)

    def _context_place(self) -> tuple[int, int]:
        """The number of context-parallel ranks, and this one's."""
        context = getattr(self.core_attention, "_context", None)
        return (1, 0) if context is None else (context.group.size, context.group.rank)

    def _normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        assert self.q_norm is not None and self.k_norm is not None
        return self.q_norm(q), self.k_norm(k)

    def _split(self, heads: Tensor, call: Call) -> Sequence[Tensor]:
        """q, k and v, as views where the order of the rows allows it."""
        counts, query = [self._heads, self._groups, self._groups], []
        if self.attention_type == "cross":
            query, counts = [heads], counts[1:]
            packed = self.key_value(
                call.encoder_output, is_first_microbatch=call.is_first_microbatch
            )
            heads = packed.unflatten(-1, (sum(counts), heads.shape[-1]))
        if not self.qkv_weight_interleaved:
            return [*query, *heads.split(counts, -2)]
        groups = self._groups
        grouped = heads.unflatten(-2, (groups, sum(counts) // groups))
        parts = grouped.split([count // groups for count in counts], -2)
        return [*query, *(part.flatten(-3, -2) for part in parts)]

    def _rotate(
        self, heads: Tensor, call: Call, side: str, packed: bool = False
    ) -> Sequence[Tensor]:
        """RoPE on the queries (side "q") or the keys ("kv"); if ``packed``, on both."""
        offsets = call.core[f"cu_seqlens_{side}_padded"]
        cp_size, cp_rank = self._context_place()
        if offsets is None or (call.core["pad_between_seqs"] is False and cp_size == 1):
            offsets = call.core[f"cu_seqlens_{side}"]
        positions = token_positions(heads, self.qkv_format, None, offsets, cp_size, cp_rank)
        tables = rope_tables(call.rotary_pos_emb)
        if not packed:
            tables = (tables[side == "kv"],) * 2
        groups, kv_heads = self._packed_problem()[:2] if packed else (1, 0)
        layout = (self.qkv_format, self.rotary_pos_interleaved, groups, kv_heads)
        return rotate_heads(heads, tables, positions, *layout)

    def _packed_problem(self) -> RopeProblem:
        """How the heads lie in the output of a self-attention's projection."""
        counts = (self._groups, 1) if self.qkv_weight_interleaved else (1, self._groups)
        return RopeProblem(*counts, self.qkv_format != "bshd", bool(self.rotary_pos_interleaved))


def rope_tables(rotary_pos_emb: Any) -> tuple[Tensor, Tensor]:
    """The queries' table and the keys'."""
    if not isinstance(rotary_pos_emb, tuple | list):
        return rotary_pos_emb, rotary_pos_emb
    if len(rotary_pos_emb) != 2:
        raise ValueError("rotary_pos_emb must be one table, or a pair for the queries and the keys")
    return rotary_pos_emb[0], rotary_pos_emb[1]
