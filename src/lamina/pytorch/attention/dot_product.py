"""``DotProductAttention``."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.attention_masks import (
    Window,
    aligns_bottom_right,
    canonical_mask_type,
    fit_window,
    fit_window_aloud,
)
from lamina.common.attention_problem import QKV_FORMATS, AttentionProblem
from lamina.common.errors import (
    check_choice,
    check_count,
    check_range,
    key_heads,
    refuse_unbuilt,
    share,
)
from lamina.common.formats import FLOAT32_MAX
from lamina.planning.attention_choice import must_repeat, switched_off
from lamina.pytorch.attention import arguments
from lamina.pytorch.attention.arguments import Arguments
from lamina.pytorch.attention.backends import selection
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.compaction import Compaction
from lamina.pytorch.attention.context_parallel.context import Context
from lamina.pytorch.attention.forcing import FORCED
from lamina.pytorch.attention.kv_cache import cached
from lamina.pytorch.attention.offsets import cut_offsets
from lamina.pytorch.attention.operator import attention
from lamina.pytorch.module.base import BaseModule
from lamina.pytorch.module.tensor_parallel import group_size
from lamina.pytorch.runtime.device import DTYPE_NAMES, resolve
from lamina.pytorch.runtime.rng import TrackedSeeds, draw_seed

_UNBUILT = (
    "fp8_output",
    "score_mod",
    "score_mod_bprop",
    "score_mod_tensors",
    "score_mod_bprop_tensors",
)
_WIDEST_WINDOW = 2**30
"""Kernels add a window to a position in 32 bits. No sequence is as long as this."""


class _Call(NamedTuple):
    problem: AttentionProblem
    inputs: AttentionInputs
    queries: Compaction | None
    """How a padding mask reordered the queries."""
    cache: cached.Cache | None


class DotProductAttention(BaseModule):
    """``softmax(scale * q @ k.T + bias) @ v`` for every layout and mask, in linear memory.

    ``docs/attention.md`` defines the masks and the scores. The ``cp_*`` arguments are those of
    :meth:`set_context_parallel_group`.

    :param num_attention_heads: The query heads of all tensor-parallel ranks together.
    :param kv_channels: The head size; or a pair, for q and k and for v.
    :param num_gqa_groups: The key and value heads; by default one for each query head.
    :param attention_dropout: The chance that a probability is dropped, in training mode.
    :param qkv_format: ``"sbhd"``, ``"bshd"``, or ``"thd"`` for packed sequences.
    :param attn_mask_type: ``"no_mask"``, ``"causal"``, ``"causal_bottom_right"``, ``"padding"``,
        ``"padding_causal"``, ``"padding_causal_bottom_right"`` or ``"arbitrary"``.
    :param window_size: The keys that a query sees before and after the diagonal.
    :param bottom_right_diagonal: Without a causal mask, ``False`` starts the diagonal at the top
        left.
    :param get_rng_state_tracker: Returns the tracker that dropout draws from, unless
        ``sequence_parallel`` is set.
    :param layer_number: Which layer of a KV cache this module uses.
    :param attention_type: ``"self"`` or ``"cross"``.
    :param softmax_scale: By default ``1 / sqrt(head size)``.
    :param softmax_type: ``"off-by-one"`` adds 1 to the denominator, and ``"learnable"`` adds
        ``exp(softmax_offset[head])``.
    :param return_max_logit: Also return each head's largest visible score.
    :param softcap: Bound the scaled scores with ``softcap * tanh(score / softcap)``.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        tp_size = group_size(tp_group, tp_size)
        groups = key_heads(num_attention_heads, num_gqa_groups)
        self.num_attention_heads = share("num_attention_heads", int(num_attention_heads), tp_size)
        self.num_gqa_groups = share("num_gqa_groups", groups, tp_size)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.head_sizes = _head_sizes(kv_channels)
        if softmax_scale is None:
            softmax_scale = 1 / math.sqrt(self.head_sizes[0])
        check_range("softmax_scale", softmax_scale, -FLOAT32_MAX, FLOAT32_MAX)
        check_range("softcap", 0 if softcap is None else softcap, 0, FLOAT32_MAX)
        check_range("attention_dropout", attention_dropout, 0, 1)
        check_choice("qkv_format", qkv_format, QKV_FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.softmax_scale, self.softcap = float(softmax_scale), float(softcap or 0)
        self.attention_dropout = float(attention_dropout)
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.attn_mask_type = canonical_mask_type(attn_mask_type)
        self.window_size = fit_window_aloud(self.attn_mask_type, window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_type, self.return_max_logit = softmax_type, bool(return_max_logit)
        self.tp_size, self.tp_group, self.sequence_parallel = tp_size, tp_group, sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self._seeds = None if get_rng_state_tracker is None else TrackedSeeds(get_rng_state_tracker)
        self.layer_number, self.name = 1 if layer_number is None else layer_number, name
        self.deterministic = must_repeat()
        self.softmax_offset: torch.nn.Parameter | None = None
        if softmax_type == "learnable":
            offsets = torch.zeros(self.num_attention_heads, device=resolve(None))
            self.softmax_offset = torch.nn.Parameter(offsets)

    def reset_parameters(self) -> None:
        """Set a learnable ``softmax_offset`` to zero, allocating it if it is on the meta device."""
        offset = self.softmax_offset
        if offset is not None and offset.is_meta:
            self.softmax_offset = torch.nn.Parameter(torch.zeros_like(offset, device=resolve(None)))
        elif offset is not None:
            torch.nn.init.zeros_(offset)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Remember the group. Its ranks attend with their own heads, and exchange nothing."""
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Share each sequence among the ranks of ``cp_group``; ``None`` turns that off.

        ``cp_comm_type`` is ``"p2p"``, ``"all_gather"`` or ``"a2a"``; see ``docs/parallelism.md``.
        Transfers run on the group's own streams, so ``cp_global_ranks`` and ``cp_stream`` may be
        ``None``.
        """
        self._context = Context.of(cp_group, cp_comm_type, self.num_gqa_groups)
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Any:
        """The output with its heads flattened; with ``return_max_logit``, also the top scores.

        An argument left ``None`` takes the constructor's value. ``max_seqlen_q``,
        ``max_seqlen_kv``, ``checkpoint_core_attention``, ``fast_zero_fill``, ``bf16_backward`` and
        ``num_splits`` are hints that no back end needs.

        :param attention_mask: Bool, where True hides. With ``"arbitrary"`` it broadcasts to
            ``[b, h, s_q, s_kv]``. With a padding type it is ``[b, 1, 1, s]``, or a pair of them for
            cross attention, and stands in for the lengths.
        :param cu_seqlens_q: Int32 ``[b + 1]``, the running totals of the queries' real lengths.
            ``cu_seqlens_kv`` has the keys'.
        :param cu_seqlens_q_padded: With ``"thd"``, the row where each sequence starts, if there are
            gaps. ``cu_seqlens_kv_padded`` has the keys'.
        :param core_attention_bias_type: ``"no_bias"``, ``"pre_scale_bias"``, ``"post_scale_bias"``
            or ``"alibi"``.
        :param core_attention_bias: ``[b, h, s_q, s_kv]``, where any of the first three may be 1.
        :param alibi_slopes: ``[h]`` or ``[b, h]``, in place of the standard slopes.
        :param inference_params: An :class:`InferenceParams`. q, k and v then hold only new tokens.
        :param qkv_layer: q, k and v in one tensor, along ``qkv_interleave_dim``. ``kv_layer`` is
            the same for k and v.
        """
        if (
            fp8_output
            or score_mod
            or score_mod_bprop
            or score_mod_tensors
            or score_mod_bprop_tensors
        ):
            refuse_unbuilt(
                fp8_output=fp8_output,
                score_mod=score_mod,
                score_mod_bprop=score_mod_bprop,
                score_mod_tensors=score_mod_tensors,
                score_mod_bprop_tensors=score_mod_bprop_tensors,
            )
        given = Arguments(
            query_layer,
            key_layer,
            value_layer,
            attention_mask,
            qkv_format,
            cu_seqlens_q,
            cu_seqlens_kv,
            cu_seqlens_q_padded,
            cu_seqlens_kv_padded,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            core_attention_bias_type,
            core_attention_bias,
            alibi_slopes,
            inference_params,
            pad_between_seqs,
            qkv_layer,
            kv_layer,
            qkv_interleave_dim,
        )
        problem, inputs, queries, cache = self._prepare(given)
        if problem.dropout:
            inputs = inputs._replace(seed=self._seed(inputs.q))
        if self._context is not None:
            out, max_logit = self._context.attend(problem, inputs)
        elif cache is None:
            out, max_logit = attention(problem, inputs)
        else:
            out, max_logit = cached.attend(cache, self, problem, inputs)
        out = (out if queries is None else queries.restore(out)).flatten(-2)
        return out if max_logit is None else (out, max_logit.to(out.dtype))

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Say which back end ``forward`` would use for these arguments, and why no other.

        The first word is the back end's name. Nothing is attended to, and no seed is drawn.
        """
        bound = inspect.signature(DotProductAttention.forward).bind(self, *args, **kwargs)
        bound.apply_defaults()
        refuse_unbuilt(**{name: bound.arguments[name] for name in _UNBUILT})
        given = Arguments(*map(bound.arguments.get, Arguments._fields))
        problem, inputs, _, _ = self._prepare(given)
        sizes = cut_offsets(problem, inputs).sizes(problem)
        return selection.explain(problem, sizes, inputs.q.device)

    def _check(self, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> None:
        """Raise whatever ``forward`` would for its arguments, without reading any tensor.

        It launches nothing, so a layer can call it on stand-ins before it projects q, k and v.
        """
        known = {name: value for name, value in keywords.items() if name in Arguments._fields}
        self._read(Arguments(q, k, v, **known))

    def _read(self, given: Arguments) -> tuple[str, str, Window, arguments.Checked]:
        """The format, mask type, window and tensors of a call, all checked."""
        layout, mask_type, window = self._settings(given)
        heads = self.num_attention_heads, self.num_gqa_groups
        qkv = arguments.read_qkv(given, layout, heads, self.head_sizes)
        if self.softmax_type == "learnable":
            arguments.check_float("softmax_offset", self.softmax_offset, qkv[0])
        if self._context is not None:
            mask, own = (mask_type, window), self.attention_type == "self"
            return layout, *mask, self._context.read(given, qkv, layout, mask, own)
        if cache := cached.find_cache(given.inference_params, self.attention_type):
            mask_type = cached.aligned_mask_type(mask_type, layout)
            return layout, mask_type, window, cached.read_step(cache, self, given, qkv, layout)
        checked = arguments.read_rest(given, qkv, layout, mask_type, self.attention_type == "self")
        return layout, mask_type, window, checked

    def _prepare(self, given: Arguments) -> _Call:
        """Check a call and put it into the form that back ends take. No state changes."""
        layout, mask_type, window, checked = self._read(given)
        inputs, queries = self._inputs(checked, layout, given.core_attention_bias_type == "alibi")
        diagonal = given.bottom_right_diagonal
        diagonal = self.bottom_right_diagonal if diagonal is None else diagonal
        bottom_right = aligns_bottom_right(mask_type, diagonal)
        problem = self._problem(given, inputs, layout, window, bottom_right)
        if cache := cached.find_cache(given.inference_params, self.attention_type):
            problem = cached.paged_problem(cache, problem, inputs.q, bottom_right)
        return _Call(problem, inputs, queries, cache)

    def _settings(self, given: Arguments) -> tuple[str, str, Window]:
        """The attributes are checked too: clients assign to them between calls."""
        layout = self.qkv_format if given.qkv_format is None else given.qkv_format
        mask_type = self.attn_mask_type if given.attn_mask_type is None else given.attn_mask_type
        check_choice("qkv_format", layout, QKV_FORMATS)
        mask_type = canonical_mask_type(mask_type)
        if given.window_size is None:
            return layout, mask_type, fit_window(mask_type, self.window_size)
        fit = fit_window if torch.compiler.is_compiling() else fit_window_aloud
        return layout, mask_type, fit(mask_type, given.window_size)

    def _inputs(
        self, checked: arguments.Checked, layout: str, alibi: bool
    ) -> tuple[AttentionInputs, Compaction | None]:
        (q, k, v), dtype, bias, slopes, mask, offsets, padding = checked
        if not q.dtype == k.dtype == v.dtype == dtype:
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        queries = None
        if padding is not None:
            queries = Compaction(padding[0], layout)
            keys = queries if padding[1] is padding[0] else Compaction(padding[1], layout)
            q, k, v = queries.compact(q), keys.compact(k), keys.compact(v)
            offsets = queries.offsets, keys.offsets, None, None
            if bias is not None:
                bias = keys.compact_bias(queries.compact_bias(bias, 2), 3)
        if alibi:
            slopes = _slopes(slopes, self.num_attention_heads, q.device)
        return AttentionInputs(q, k, v, bias, self._sinks(q), slopes, mask, *offsets), queries

    def _problem(
        self,
        given: Arguments,
        inputs: AttentionInputs,
        layout: str,
        window: Window,
        bottom_right: bool,
    ) -> AttentionProblem:
        q, k, v, bias, sinks, slopes = inputs[:6]
        if bottom_right:  # Back ends are not told of an alignment that makes no difference.
            axis = layout.find("s")
            square = inputs.cu_q is inputs.cu_kv and (axis < 0 or q.shape[axis] == k.shape[axis])
            if square or (window == (-1, -1) and slopes is None):
                bottom_right = False
        needs_grad = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (q, k, v, bias, sinks)
        )
        return AttentionProblem(
            DTYPE_NAMES[q.dtype],
            self.num_attention_heads,
            self.num_gqa_groups,
            *self.head_sizes,
            self.softmax_scale,
            q_format=layout,
            kv_format=layout,
            left=min(window[0], _WIDEST_WINDOW),
            right=min(window[1], _WIDEST_WINDOW),
            bottom_right=bottom_right,
            padded=inputs.cu_q is not None,
            mask=inputs.mask is not None,
            bias="" if bias is None else given.core_attention_bias_type,
            alibi=slopes is not None,
            sinks=sinks is not None,
            softcap=self.softcap,
            dropout=self.attention_dropout if self.training else 0.0,
            max_logit=self.return_max_logit,
            deterministic=self.deterministic or torch.are_deterministic_algorithms_enabled(),
            needs_grad=needs_grad,
            needs_bias_grad=needs_grad and bias is not None and bias.requires_grad,
            forced=FORCED.name,
            switched_off=switched_off(),
        )

    def _sinks(self, q: Tensor) -> Tensor | None:
        if self.softmax_type == "vanilla":
            return None
        wide, offset = torch.promote_types(q.dtype, torch.float32), self.softmax_offset
        if offset is None:
            return q.new_zeros(self.num_attention_heads, dtype=wide)
        return offset.to(wide).reshape(self.num_attention_heads).contiguous()

    @property
    def _tracks_dropout(self) -> bool:
        drops = self.training and self.attention_dropout > 0
        return drops and self._seeds is not None and not self.sequence_parallel

    def _seed(self, q: Tensor) -> Tensor:
        if self._seeds is None or self.sequence_parallel:
            return draw_seed(q.device)
        return self._seeds.draw(q)


def _head_sizes(kv_channels: int | Sequence[int]) -> tuple[int, int]:
    sizes = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels, kv_channels)
    if len(sizes) != 2:
        raise ValueError(f"kv_channels is {kv_channels!r}; it must be a size or a pair (qk, v)")
    for size in sizes:
        check_count("kv_channels", size)
    return int(sizes[0]), int(sizes[1])


def _slopes(given: Tensor | None, heads: int, device: torch.device) -> Tensor:
    """ALiBi's slopes as float32 ``[b or 1, h]``; by default those of its paper."""
    if given is not None:
        return given.float().reshape(-1, heads).contiguous()
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, 2 * whole + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.cat((steps[1::2], steps[::2]))[None, :heads] * (-4 / whole))
