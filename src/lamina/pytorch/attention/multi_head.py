"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.attention.arguments import Arguments, Expected
from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.inference import Rotation
from lamina.pytorch.attention.kv_cache.cached import Cache, find_cache, watch
from lamina.pytorch.attention.plan import Plan
from lamina.pytorch.attention.qk_norm import fused_operands, make_qk_norm
from lamina.pytorch.attention.rope import check_table, locate, rotate_heads
from lamina.pytorch.fused.heads import NO_TABLES, NO_WEIGHTS, Split, split_heads
from lamina.pytorch.module.dry_layer import compile_layer
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.module.norm import LayerNorm, RMSNorm
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import group_size, overlap_flags
from lamina.pytorch.runtime.device import DeviceLike, resolve
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input
from lamina.pytorch.runtime.operator import is_traced

Mask = Tensor | tuple[Tensor, Tensor] | None
Rotary = Tensor | tuple[Tensor, Tensor] | None


class Call(NamedTuple):
    """The arguments of one call, apart from the input."""

    core: Arguments
    encoder_output: Any
    is_first_microbatch: bool | None
    rotary_pos_emb: Rotary
    max_seqlen_q: int | None
    max_seqlen_kv: int | None


class Checked(NamedTuple):
    """What checking a call found."""

    plan: Plan | None
    """``core_attention``'s, unless that was replaced."""
    dtype: torch.dtype
    places: Sequence[tuple[Tensor | None, bool]]
    """For RoPE, as ``locate`` gives them: the queries', then any that the keys have instead."""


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
    :param fuse_qkv_params: Keep one weight for q, k and v. Without it they have one each.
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
                tp_group=tp_group if set_parallel_mode else None,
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
            if isinstance(qk_norm, LayerNorm | RMSNorm) and ranks > 1:
                qk_norm._sees_a_part = True
                qk_norm.set_tensor_parallel_group(tp_group)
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
        core = Arguments(
            attention_mask,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            cu_seqlens_q,
            cu_seqlens_kv,
            cu_seqlens_q_padded,
            cu_seqlens_kv_padded,
            core_attention_bias_type,
            core_attention_bias,
            alibi_slopes,
            inference_params,
            pad_between_seqs,
        )
        longest = max_seqlen_q, max_seqlen_kv
        call = Call(core, encoder_output, is_first_microbatch, rotary_pos_emb, *longest)
        layer = (self.layer_number or 1) if self.attention_type == "self" else None
        with watch(inference_params, layer):
            checked = self._check(hidden_states, call)
            # How the projection casts its gradient depends on whether a length attends in FP8.
            fp8 = checked.plan is not None and checked.plan.problem.fp8
            if fp8 and inference_params is None and not is_traced(hidden_states):
                compile_layer(self, MultiheadAttention._rehearse, hidden_states, call)
            context, normed, _ = self._attend(hidden_states, call, checked)
            projected = self.proj(context, is_first_microbatch=is_first_microbatch)
        if not self.return_layernorm_output:
            return projected
        return (*projected, normed) if self.return_bias else (projected, normed)

    def _rehearse(self, x: Tensor, call: Call) -> Tensor:
        """What a dry run does in place of :meth:`forward`."""
        context = self._attend(x, call, self._check(x, call))[0]
        projected = self.proj(context, is_first_microbatch=call.is_first_microbatch)
        return projected[0] if self.return_bias else projected

    def _check(self, x: Tensor, call: Call, dtype: torch.dtype | None = None) -> Checked:
        """Raise for bad arguments before anything runs, so that no FP8 state changes.

        ``dtype`` is what the caller will have cast ``x`` to.
        """
        given, size, layout = call.core, self.hidden_size_per_attention_head, self.qkv_format
        q_tokens = kv_tokens = self._tokens("hidden_states", x)
        device, forced = x.device, autocast_dtype(x)
        dtype = forced or dtype or x.dtype
        if dtype is torch.float32 and self.input_layernorm:  # the norm narrows a residual stream
            dtype = getattr(self._modules[self._first], "layer_norm_weight", x).dtype
        if cross := self.attention_type == "cross":
            memory = call.encoder_output
            kv_tokens = self._tokens("encoder_output", memory)
            if memory.device != device:
                raise ValueError(f"encoder_output is on device {memory.device}, not on {device}")
            if memory.dtype not in (x.dtype, dtype) and forced is None:
                raise TypeError(f"encoder_output has dtype {memory.dtype}, hidden_states {x.dtype}")
        q = Expected((*q_tokens, self._heads, size), dtype, device)
        k = Expected((*kv_tokens, self._groups, size), dtype, device)
        core: Any = self._modules["core_attention"]  # a wrapper hands attributes on
        plan = core._plan(given, q, k, k) if hasattr(core, "_plan") else None
        if call.rotary_pos_emb is None:
            return Checked(plan, dtype, ())
        tables = rope_tables(call.rotary_pos_emb)
        if given.inference_params is not None and not cross:
            cache: Any = find_cache(given.inference_params, "self")
            for table in tables:
                check_table(table, size, device, cache.params._longest())
            return Checked(plan, dtype, ())
        sides = [
            (q, given.cu_seqlens_q, given.cu_seqlens_q_padded, call.max_seqlen_q),
            (k, given.cu_seqlens_kv, given.cu_seqlens_kv_padded, call.max_seqlen_kv),
        ]
        place, places = core._context_place() if plan else (1, 0), []
        for side, (heads, cu, slots, longest) in enumerate(sides if cross else sides[:1]):
            own = tables[side : side + 1] if cross or tables[0] is tables[1] else tables
            cu, longest = (cu, longest) if slots is None else (slots, None)
            places.append(locate(heads, own, layout, None, cu, place[0], place[1], longest))
        return Checked(plan, dtype, places)

    def _tokens(self, name: str, x: Tensor) -> tuple[int, ...]:
        """The leading dimensions of an input's projection."""
        check_input(name, x, (self.hidden_size,))
        shape = x.shape
        if len(shape) != len(self.qkv_format) - 1:
            expected = f"[{', '.join(self.qkv_format[:-2])}, hidden]"
            raise ValueError(f"{name} has shape {tuple(shape)}; it must be {expected}")
        return shape[0] * (self.tp_size if self.sequence_parallel else 1), *shape[1:-1]

    def _attend(self, x: Tensor, call: Call, checked: Checked) -> tuple[Any, Any, Tensor]:
        """The input of ``proj``, the norm's output, and ``x`` for a residual branch."""
        given, microbatch, normed = call.core, call.is_first_microbatch, None
        first: Any = self._modules[self._first]
        core: Any = self._modules["core_attention"]
        if fused := can_fuse(first, LayerNormLinear if self.input_layernorm else Linear):
            projected, _, normed, x = first._run(x, microbatch, return_input=True)
        else:
            projected = first(x, is_first_microbatch=microbatch)
            if self.return_layernorm_output:
                projected, normed = projected
        tables = () if call.rotary_pos_emb is None else rope_tables(call.rotary_pos_emb)
        fuses_core, places = can_fuse(core, DotProductAttention), checked.places
        if tables and not places:  # a cache's lengths give the positions
            params: Any = find_cache(given.inference_params, "self").params  # type: ignore[union-attr]
            norm_last = self.q_norm is not None and not self.qk_norm_before_rope
            if params._writes_pages and fuses_core and not norm_last:  # the append rotates
                q_angles, k_angles = [table.flatten(1).contiguous() for table in tables]
                rotation = Rotation(q_angles, k_angles, bool(self.rotary_pos_interleaved))
                given, tables = given._replace(inference_params=Cache(params, rotation)), ()
            else:
                places = [(params._positions(projected, self.qkv_format), False)]
        direct = fused and fuses_core and projected.dtype is checked.dtype  # as the plan expects
        if self.attention_type == "self":
            how = self._how(projected, self._heads, self._groups, tables, places)
            _, angles, weights = how
            if direct and weights is not None and core._takes_projected(checked.plan, angles):
                return core._attend_projected(checked.plan, given, projected, *how), normed, x
            q, k, v = self._split(projected, *how)
            direct = direct and weights is not None
        else:
            memory = call.encoder_output.to(checked.dtype)
            packed = self.key_value(memory, is_first_microbatch=microbatch)
            how = self._how(projected, self._heads, 0, tables[:1] * 2, places)
            q, direct = self._split(projected, *how)[0], False
            how = self._how(packed, 0, self._groups, tables[1:] * 2, places[1:])
            _, k, v = self._split(packed, *how)
        if direct:
            return core._attend(checked.plan, given, q, k, v), normed, x
        return core(q, k, v, **given._asdict()), normed, x

    def _how(
        self, projected: Tensor, heads: int, kv_heads: int, tables: Any, places: Any
    ) -> tuple[Split, Any, Any]:
        width = (heads + 2 * kv_heads) * self.hidden_size_per_attention_head
        check_input("the projection's output", projected, (width,))
        return self._splitting(projected, heads, kv_heads, tables, places)

    def _splitting(
        self, like: Tensor, heads: int, kv_heads: int, tables: Any, places: Any
    ) -> tuple[Split, Any, Any]:
        """The arguments of ``split_heads``, without weights if the norms must be called."""
        size, layout = self.hidden_size_per_attention_head, self.qkv_format
        groups = kv_heads if kv_heads and self.qkv_weight_interleaved else 1
        positions, offsets = places[0] if tables else (None, False)
        pairing, norm_first = bool(self.rotary_pos_interleaved), bool(self.qk_norm_before_rope)
        rope = RopeProblem(groups, kv_heads // groups, layout != "bshd", pairing, offsets)
        angles: Any = NO_TABLES
        if tables:
            angles = tables[0], None if tables[1] is tables[0] else tables[1], positions
        norms = self._modules.get("q_norm"), self._modules.get("k_norm")
        if norms[0] is None and norms[1] is None:
            return Split(size, heads, rope), angles, NO_WEIGHTS
        q, k = fused_operands(norms[0], like, size), fused_operands(norms[1], like, size)
        if q is None or k is None:
            return Split(size, heads, rope, norm_first=norm_first), angles, None
        weights = *(q[1:] if heads else (None, None)), *(k[1:] if kv_heads else (None, None))
        return Split(size, heads, rope, q[0], k[0], norm_first), angles, weights

    def _split(self, projected: Tensor, split: Split, angles: Any, weights: Any) -> Sequence[Any]:
        """q, k and v after their norms and RoPE."""
        if weights is not None:
            return split_heads(projected, split, angles, weights)
        late = split.norm_first and angles[0] is not None
        parts = [*split_heads(projected, split, NO_TABLES if late else angles)]
        for side, norm in enumerate((self.q_norm, self.k_norm)):
            if parts[side] is not None and norm is not None:
                parts[side] = norm(parts[side])
            if parts[side] is not None and late:
                table, rope = angles[0] if angles[side] is None else angles[side], split.rope
                how = (table, table), angles[2], self.qkv_format, rope.interleaved, 1, 0
                (parts[side],) = rotate_heads(parts[side], *how, rope.offsets)
        return parts


def rope_tables(rotary_pos_emb: Any) -> tuple[Tensor, Tensor]:
    """The queries' table and the keys'."""
    if not isinstance(rotary_pos_emb, tuple | list):
        return rotary_pos_emb, rotary_pos_emb
    if len(rotary_pos_emb) != 2:
        raise ValueError("rotary_pos_emb must be one table, or a pair for the queries and the keys")
    return rotary_pos_emb[0], rotary_pos_emb[1]
