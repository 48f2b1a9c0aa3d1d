"""The arguments of one ``DotProductAttention`` call, and the checks on its tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.errors import check_choice

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
_QKV = ("query_layer", "key_layer", "value_layer")
Offsets = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""``cu_q``, ``cu_kv``, ``starts_q`` and ``starts_kv``."""


class Arguments(NamedTuple):
    """Those of forward's arguments that have an effect, not yet checked."""

    query_layer: Any
    key_layer: Any
    value_layer: Any
    attention_mask: Any
    qkv_format: Any
    cu_seqlens_q: Any
    cu_seqlens_kv: Any
    cu_seqlens_q_padded: Any
    cu_seqlens_kv_padded: Any
    attn_mask_type: Any
    window_size: Any
    bottom_right_diagonal: Any
    core_attention_bias_type: Any
    core_attention_bias: Any
    alibi_slopes: Any
    inference_params: Any
    pad_between_seqs: Any
    qkv_layer: Any
    kv_layer: Any
    qkv_interleave_dim: Any


def read_qkv(
    given: Arguments, layout: str, heads: tuple[int, int], head_sizes: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, as views if they came packed, with float32 cast under ``torch.autocast``."""
    q, k, v = _unpacked(given, len(layout))
    _check_tensor("query_layer", q, _FLOATS)
    _check_tensor("key_layer", k, _FLOATS, q)
    _check_tensor("value_layer", v, _FLOATS, q)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (t.to(dtype) if t.dtype == torch.float32 else t for t in (q, k, v))
    tails = (heads[0], head_sizes[0]), (heads[1], head_sizes[0]), (heads[1], head_sizes[1])
    shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    for name, tensor, shape, tail in zip(_QKV, (q, k, v), shapes, tails, strict=True):
        if tensor.dtype != q.dtype:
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


def _unpacked(given: Arguments, dimensions: int) -> tuple[Any, ...]:
    if given.qkv_layer is None and given.kv_layer is None:
        return given.query_layer, given.key_layer, given.value_layer
    name, count = ("kv_layer", 2) if given.qkv_layer is None else ("qkv_layer", 3)
    for other in (*_QKV[-count:], "kv_layer"):
        if other != name and getattr(given, other) is not None:
            raise ValueError(f"{name} and {other} are both given; pass only one of them")
    packed, axis = getattr(given, name), given.qkv_interleave_dim
    _check_tensor(name, packed, _FLOATS)
    check_choice("qkv_interleave_dim", axis, (-3, -2))
    if packed.dim() != dimensions + 1 or packed.shape[axis] != count:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; it must have {dimensions + 1} dimensions, "
            f"and {count} entries along qkv_interleave_dim={axis}"
        )
    return (given.query_layer, *packed.unbind(axis))[-3:]


def read_offsets(given: Arguments, q: Tensor, layout: str, self_attention: bool) -> Offsets:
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


def refuse_packed_rows(given: Arguments, batch: int) -> None:
    """Without a padding mask offsets are ignored, which would let packed documents mix."""
    for name, cu in (("cu_seqlens_q", given.cu_seqlens_q), ("cu_seqlens_kv", given.cu_seqlens_kv)):
        if cu is not None and len(cu) > batch + 1:
            raise ValueError(
                f"{name} describes {len(cu) - 1} sequences, but the batch holds {batch}; "
                "to pack several sequences into one row, use qkv_format='thd'"
            )


def read_padding_masks(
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


def read_arbitrary_mask(mask: Any, q: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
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
        return None, _slopes(slopes, q, scores[0], scores[1]) if kind == "alibi" else None
    _check_tensor("core_attention_bias", bias, _FLOATS, q)
    wanted = (*scores, *bias.shape[len(scores) :])
    if bias.dim() != 4 or not _broadcasts(bias.shape, wanted) or bias.shape[3] != wanted[3]:
        raise ValueError(
            f"core_attention_bias has shape {list(bias.shape)}; it must be [b, h, s_q, s_kv], "
            f"here {list(scores)}, and any of the first three may be 1"
        )
    return bias, None


def _slopes(slopes: Any, q: Tensor, batch: int, heads: int) -> Tensor:
    if slopes is None:
        whole = 1 << (heads.bit_length() - 1)
        steps = torch.arange(1, 2 * whole + 1, dtype=torch.float32, device=q.device)
        return torch.exp2(torch.cat((steps[1::2], steps[::2]))[None, :heads] * (-4 / whole))
    _check_tensor("alibi_slopes", slopes, _FLOATS, q)
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}; it must be [{heads}] or {[batch, heads]}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("alibi_slopes gets no gradient: detach it, or pass a bias")
    return slopes.float().reshape(-1, heads).contiguous()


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
