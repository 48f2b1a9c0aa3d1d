"""The arguments of one ``DotProductAttention`` call, and the checks on its tensors."""

from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.errors import check_choice
from lamina.pytorch.runtime.inputs import FLOATS, autocast_dtype

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
_QKV = ("query_layer", "key_layer", "value_layer")
Offsets = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""``cu_q``, ``cu_kv``, ``starts_q`` and ``starts_kv``."""


class Arguments(NamedTuple):
    """Those of forward's arguments that have an effect, not yet checked."""

    query_layer: Any = None
    key_layer: Any = None
    value_layer: Any = None
    attention_mask: Any = None
    qkv_format: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_kv: Any = None
    cu_seqlens_q_padded: Any = None
    cu_seqlens_kv_padded: Any = None
    attn_mask_type: Any = None
    window_size: Any = None
    bottom_right_diagonal: Any = None
    core_attention_bias_type: Any = "no_bias"
    core_attention_bias: Any = None
    alibi_slopes: Any = None
    inference_params: Any = None
    pad_between_seqs: Any = None
    qkv_layer: Any = None
    kv_layer: Any = None
    qkv_interleave_dim: Any = -3


class Checked(NamedTuple):
    """A call's tensors, as given or as views."""

    qkv: tuple[Tensor, Tensor, Tensor]
    dtype: torch.dtype
    """What q, k and v are to be cast to."""
    bias: Tensor | None
    slopes: Tensor | None
    mask: Tensor | None
    offsets: Offsets
    padding: tuple[Tensor, Tensor] | None
    """The padding masks of the queries and of the keys, if they stand in for offsets."""


def read_qkv(
    given: Arguments, layout: str, heads: tuple[int, int], head_sizes: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, as views if they came packed."""
    q, k, v = _unpacked(given, len(layout))
    check_float("query_layer", q)
    check_float("key_layer", k, q)
    check_float("value_layer", v, q)
    tails = (heads[0], head_sizes[0]), (heads[1], head_sizes[0]), (heads[1], head_sizes[1])
    shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    for name, tensor, shape, tail in zip(_QKV, (q, k, v), shapes, tails, strict=True):
        if tensor.dtype != q.dtype and cast_type(tensor) != cast_type(q):
            raise TypeError(f"{name} is {tensor.dtype}; it must be {q.dtype}, like query_layer")
        if len(shape) != len(layout) or shape[-2:] != tail:
            counts = "num_attention_heads" if name == "query_layer" else "num_gqa_groups"
            raise ValueError(
                f"{name} has shape {list(shape)}; qkv_format {layout!r}, {counts} and kv_channels "
                f"ask for [{', '.join(layout[:-2])}, {tail[0]}, {tail[1]}]"
            )
    if shapes[1][:-1] != shapes[2][:-1]:
        raise ValueError(
            f"value_layer has shape {list(v.shape)}; it must have the tokens of key_layer, "
            f"whose shape is {list(k.shape)}"
        )
    axis = layout.find("b")
    if axis >= 0 and shapes[1][axis] != shapes[0][axis]:
        raise ValueError(
            f"key_layer has a batch of {k.shape[axis]} in qkv_format {layout!r}; it must be "
            f"{q.shape[axis]}, like query_layer"
        )
    return q, k, v


def read_rest(
    given: Arguments,
    qkv: tuple[Tensor, Tensor, Tensor],
    layout: str,
    mask_type: str,
    self_attention: bool,
) -> Checked:
    """Check the lengths, the masks and the bias against q, k and v."""
    q, k, _ = qkv
    offsets: Offsets = (None, None, None, None)
    mask = padding = None
    if layout == "thd":
        if mask_type == "arbitrary":
            raise ValueError("attn_mask_type 'arbitrary' needs qkv_format 'bshd' or 'sbhd'")
        offsets = _read_offsets(given, q, layout, self_attention)
        bias, slopes = read_bias(given, q, (given.cu_seqlens_q.shape[0] - 1, q.shape[1]))
        return Checked(qkv, cast_type(q), bias, slopes, mask, offsets, padding)
    axis, shape = layout.index("s"), q.shape
    batch, q_rows, kv_rows = shape[1 - axis], shape[axis], k.shape[axis]
    scores = batch, shape[2], q_rows, kv_rows
    has_offsets = given.cu_seqlens_q is not None and given.cu_seqlens_kv is not None
    if "padding" not in mask_type:
        _refuse_packed_rows(given, batch)
        if mask_type == "arbitrary":
            mask = _read_arbitrary_mask(given.attention_mask, q, scores)
    elif has_offsets or given.attention_mask is None:
        offsets = _read_offsets(given, q, layout, self_attention)
    else:
        extents = batch, q_rows, kv_rows
        padding = _read_padding_masks(given.attention_mask, q, extents, self_attention)
    return Checked(qkv, cast_type(q), *read_bias(given, q, scores), mask, offsets, padding)


def check_float(name: str, value: Any, q: Tensor | None = None) -> None:
    """Raise unless ``value`` is a floating-point tensor, on q's device if q is given."""
    _check_tensor(name, value, FLOATS, q)


def cast_type(tensor: Tensor) -> torch.dtype:
    """The tensor's type, but for float32 under ``torch.autocast``."""
    if tensor.dtype == torch.float32:
        return autocast_dtype(tensor) or tensor.dtype
    return tensor.dtype


def _unpacked(given: Arguments, dimensions: int) -> tuple[Any, ...]:
    if given.qkv_layer is None and given.kv_layer is None:
        return given.query_layer, given.key_layer, given.value_layer
    name, count = ("kv_layer", 2) if given.qkv_layer is None else ("qkv_layer", 3)
    for other in (*_QKV[-count:], "kv_layer"):
        if other != name and getattr(given, other) is not None:
            raise ValueError(f"{name} and {other} are both given; pass only one of them")
    packed, axis = getattr(given, name), given.qkv_interleave_dim
    check_float(name, packed)
    check_choice("qkv_interleave_dim", axis, (-3, -2))
    if packed.dim() != dimensions + 1 or packed.shape[axis] != count:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; it must have {dimensions + 1} dimensions, "
            f"and {count} entries along qkv_interleave_dim={axis}"
        )
    return (given.query_layer, *packed.unbind(axis))[-3:]


def _read_offsets(given: Arguments, q: Tensor, layout: str, self_attention: bool) -> Offsets:
    """The lengths of a padded or packed batch, and where the packed sequences start."""
    cu_q = _offsets("cu_seqlens_q", given.cu_seqlens_q, q)
    cu_kv = _offsets("cu_seqlens_kv", given.cu_seqlens_kv, q)
    if layout != "thd":
        batch = q.shape[layout.index("b")]
        for name, cu in (("cu_seqlens_q", cu_q), ("cu_seqlens_kv", cu_kv)):
            if cu.shape[0] <= batch:
                raise ValueError(f"{name} has {cu.shape[0]} entries; it needs {batch + 1}")
        return cu_q, cu_kv, None, None
    slots = given.cu_seqlens_q_padded, given.cu_seqlens_kv_padded
    if self_attention and (slots[0] is None) != (slots[1] is None):
        raise ValueError(
            "self-attention needs both cu_seqlens_q_padded and cu_seqlens_kv_padded, or neither"
        )
    starts_q = cu_q if slots[0] is None else _offsets("cu_seqlens_q_padded", slots[0], q)
    starts_kv = cu_kv if slots[1] is None else _offsets("cu_seqlens_kv_padded", slots[1], q)
    for side, offsets in (("kv", cu_kv), ("q_padded", starts_q), ("kv_padded", starts_kv)):
        if offsets.shape != cu_q.shape:
            raise ValueError(
                f"cu_seqlens_{side} has {offsets.shape[0]} entries; it needs {cu_q.shape[0]}, "
                "like cu_seqlens_q"
            )
    return cu_q, cu_kv, starts_q, starts_kv


def _offsets(name: str, offsets: Any, q: Tensor) -> Tensor:
    if offsets is None:
        raise ValueError(
            f"{name} is missing; qkv_format 'thd' needs cu_seqlens_q and cu_seqlens_kv, and a "
            "padding attn_mask_type needs them or an attention_mask"
        )
    _check_tensor(name, offsets, (torch.int32,), q)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {list(offsets.shape)}; it must be [batch + 1]")
    return offsets.contiguous()


def _refuse_packed_rows(given: Arguments, batch: int) -> None:
    """Without a padding mask offsets are ignored, which would let packed documents mix."""
    for name, cu in (("cu_seqlens_q", given.cu_seqlens_q), ("cu_seqlens_kv", given.cu_seqlens_kv)):
        if isinstance(cu, Sized) and len(cu) > batch + 1:
            raise ValueError(
                f"{name} describes {len(cu) - 1} sequences, but the batch holds {batch}; "
                "to pack several sequences into one row, use qkv_format='thd'"
            )


def _read_padding_masks(
    mask: Any, q: Tensor, extents: tuple[int, int, int], self_attention: bool
) -> tuple[Tensor, Tensor]:
    """The masks of the queries and of the keys. ``extents`` is ``(b, s_q, s_kv)``."""
    paired = isinstance(mask, tuple | list)
    if len(mask) != 2 if paired else not self_attention:
        raise ValueError("attention_mask must be a pair here: the queries' mask and the keys'")
    masks = mask if paired else (mask, mask)
    for side, rows in zip(masks, extents[1:], strict=True):
        _check_tensor("attention_mask", side, (torch.bool,), q)
        if side.shape != (extents[0], 1, 1, rows):
            raise ValueError(
                f"attention_mask has shape {list(side.shape)}; a padding mask must be "
                f"{[extents[0], 1, 1, rows]} (for others, use attn_mask_type 'arbitrary')"
            )
    return masks[0], masks[1]


def _read_arbitrary_mask(mask: Any, q: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
    """The mask, broadcast to the shape of the scores."""
    _check_tensor("attention_mask", mask, (torch.bool,), q)
    if mask.dim() > 4 or not _broadcasts(mask.shape, scores):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; it must broadcast to {list(scores)}"
        )
    return mask.expand(scores)


def read_bias(
    given: Arguments, q: Tensor, scores: tuple[int, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """The bias and ALiBi's slopes. ``scores`` is ``(b, h, s_q, s_kv)``, or ``(b, h)`` if ragged."""
    kind, bias, slopes = (
        given.core_attention_bias_type,
        given.core_attention_bias,
        given.alibi_slopes,
    )
    check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
    if slopes is not None and kind != "alibi":
        raise ValueError(f"alibi_slopes needs core_attention_bias_type 'alibi', not {kind!r}")
    if kind in ("no_bias", "alibi"):
        if bias is not None:
            raise ValueError(
                "core_attention_bias needs core_attention_bias_type 'pre_scale_bias' or "
                f"'post_scale_bias', not {kind!r}"
            )
        return None, None if slopes is None else _checked_slopes(slopes, q, scores[0], scores[1])
    check_float("core_attention_bias", bias, q)
    wanted = (*scores, *bias.shape[len(scores) :])
    if bias.dim() != 4 or not _broadcasts(bias.shape, wanted) or bias.shape[3] != wanted[3]:
        raise ValueError(
            f"core_attention_bias has shape {list(bias.shape)}; it must be [b, h, s_q, s_kv], "
            f"here {list(scores)}, and any of the first three may be 1"
        )
    return bias, None


def _checked_slopes(slopes: Any, q: Tensor, batch: int, heads: int) -> Tensor:
    check_float("alibi_slopes", slopes, q)
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}; it must be [{heads}] or {[batch, heads]}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("alibi_slopes gets no gradient: detach it, or pass a bias")
    return slopes


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return all(size == 1 or size == wanted for size, wanted in pairs)


def _check_tensor(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], q: Tensor | None = None
) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        allowed = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} is {found}; it must be a tensor of {allowed}")
    if q is not None and value.device != q.device:
        raise ValueError(f"{name} is on {value.device}; it must be on {q.device}, like query_layer")
