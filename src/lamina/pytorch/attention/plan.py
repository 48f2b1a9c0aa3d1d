"""Check an attention call, and decide how it runs: once for all calls that look alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.attention_masks import aligns_bottom_right, canonical_mask_type, fit_window
from lamina.common.attention_problem import QKV_FORMATS, AttentionProblem
from lamina.common.errors import check_choice
from lamina.pytorch.attention import arguments
from lamina.pytorch.attention.arguments import Arguments, Heads
from lamina.pytorch.attention.context_parallel.context import Context
from lamina.pytorch.attention.kv_cache.cached import aligned_mask_type
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.operator import is_traced
from lamina.pytorch.runtime.plans import remember

_WIDEST_WINDOW = 2**30
"""Kernels add a window to a position in 32 bits. No sequence is as long as this."""
_PLAIN = frozenset({type(None), str, bool, int})


class Settings(NamedTuple):
    """A module's attributes, and what surrounds its call."""

    heads: tuple[int, int]
    head_sizes: tuple[int, int]
    qkv_format: str
    mask_type: str
    window: Any
    diagonal: bool | None
    self_attention: bool
    context: Context | None
    cached: bool
    scale: float
    softcap: float
    dropout: float
    sinks: bool
    max_logit: bool
    deterministic: bool
    forced: str
    switched_off: str
    grad_enabled: bool
    fp8: str


class Plan(NamedTuple):
    """How a checked call runs."""

    problem: AttentionProblem
    with_grad: AttentionProblem
    mask: str
    """What ``attention_mask`` is: one of the roles that ``arguments`` names."""


_PLANS: dict[tuple[Any, ...], Plan] = {}


def plan_for(settings: Settings, given: Arguments, q: Heads, k: Heads, v: Heads) -> Plan:
    """The plan, or an error for a bad call. With a KV cache, its step is not checked here."""
    if is_traced(q):  # type: ignore[arg-type]
        return _plan(settings, given, q, k, v)
    if given.inference_params is not None:
        given = given._replace(inference_params=None)
    shapes: tuple[Any, ...] = q.shape, k.shape, v.shape
    if len(shapes[0]) == 3:  # packed batches of any length share a plan
        rows = [shape[:1] for shape in shapes]
        shapes = *[shape[1:] for shape in shapes], rows[0] == rows[1], rows[1] == rows[2]
    types = q.dtype, k.dtype, v.dtype, q.device, k.device, v.device
    key = settings, shapes, types, given.cu_seqlens_q is given.cu_seqlens_kv, _look(given)
    return _PLANS.get(key) or remember(_PLANS, key, _plan(settings, given, q, k, v))


def _look(value: Any) -> Any:
    """All that the checks read of an argument, without a reference to any tensor."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, value.requires_grad
    if isinstance(value, tuple | list):
        return tuple([part if type(part) in _PLAIN else _look(part) for part in value])
    return value if value.__hash__ else type(value)


def _plan(settings: Settings, given: Arguments, q: Heads, k: Heads, v: Heads) -> Plan:
    layout = _either(given.qkv_format, settings.qkv_format)
    check_choice("qkv_format", layout, QKV_FORMATS)
    mask_type = canonical_mask_type(_either(given.attn_mask_type, settings.mask_type))
    window = fit_window(mask_type, _either(given.window_size, settings.window))
    arguments.check_qkv(q, k, v, layout, settings.heads, settings.head_sizes)
    axis, own, role = int(layout == "bshd"), settings.self_attention, arguments.ABSENT
    if settings.context is not None:
        mask = mask_type, window
        role = settings.context.check(given, q, k, layout, mask, own, settings.cached)
    elif settings.cached:
        mask_type = aligned_mask_type(mask_type, layout)
    else:
        role = arguments.check_rest(given, q, k, layout, mask_type, own)
    diagonal = _either(given.bottom_right_diagonal, settings.diagonal)
    bottom_right = aligns_bottom_right(mask_type, diagonal)
    contradicts = diagonal is not None and bool(diagonal) != bottom_right
    if contradicts and not (own and q.shape[axis] == k.shape[axis]):
        raise ValueError(
            f"bottom_right_diagonal={diagonal} contradicts the mask type {mask_type!r}"
        )
    bias, alibi = given.core_attention_bias, given.core_attention_bias_type == "alibi"
    if bottom_right and not settings.cached:  # an alignment that makes no difference is left out
        same = given.cu_seqlens_q is given.cu_seqlens_kv
        same = same and (role != arguments.PADDING or isinstance(given.attention_mask, Tensor))
        square = same and (layout == "thd" or _always_equal(q.shape[axis], k.shape[axis]))
        bottom_right = not square and (window != (-1, -1) or alibi)
    problem = AttentionProblem(
        DTYPE_NAMES[q.dtype],
        *settings.heads,
        *settings.head_sizes,
        settings.scale,
        q_format=layout,
        kv_format="paged" if settings.cached else layout,
        left=min(window[0], _WIDEST_WINDOW),
        right=min(window[1], _WIDEST_WINDOW),
        bottom_right=bottom_right and settings.context is None,
        padded=settings.cached or role == arguments.PADDING or given.cu_seqlens_q is not None,
        mask=role in (arguments.TABLE, arguments.MAY_REPEAT),
        bias="" if bias is None else given.core_attention_bias_type,
        alibi=alibi,
        sinks=settings.sinks,
        softcap=settings.softcap,
        dropout=settings.dropout,
        max_logit=settings.max_logit,
        deterministic=settings.deterministic,
        forced=settings.forced,
        switched_off=settings.switched_off,
        fp8=settings.fp8 if sees_all_keys(settings.context) else "",
    )
    if settings.cached or not settings.grad_enabled:
        return Plan(problem, problem, role)
    learned = bias is not None and bias.requires_grad
    return Plan(problem, problem._replace(needs_grad=True, needs_bias_grad=learned), role)


def _always_equal(first: int, second: int) -> bool:
    """An exported model runs on other lengths than its example's, and ONNX checks no guard."""
    if not torch.compiler.is_exporting():
        return first == second
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def sees_all_keys(context: Context | None) -> bool:
    """Whether a back end is given whole sequences, as FP8 attention needs."""
    return context is None or context.method == "a2a"


def _either(given: Any, default: Any) -> Any:
    return default if given is None else given
