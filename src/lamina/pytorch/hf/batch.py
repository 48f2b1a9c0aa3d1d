"""One call of a converted model, translated from Hugging Face's arguments to attention's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.pytorch.attention.kv_cache.managers import is_capturing
from lamina.pytorch.attention.rope import rotate_heads
from lamina.pytorch.hf.layer import DecoderLayer

Keywords = dict[str, Any]


def rope_angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Float32 ``[positions.numel(), head size]``, for heads whose two halves are paired."""
    return (positions.reshape(-1, 1).float() * frequencies.float()).repeat(1, 2)


class Batch:
    """The angles and the masks of ``[b, s]`` tokens, worked out once for all layers.

    ``mask`` is Hugging Face's ``attention_mask``. Without one, ``packing`` is the positions if the
    caller gave them; a document starts wherever they do not count on.
    """

    def __init__(
        self, decoder: Any, positions: Tensor, mask: Any, packing: Tensor | None, cache: Any
    ) -> None:
        self.shape, self.device, self.cache = positions.shape, positions.device, cache
        self.angles = rope_angles(positions, decoder.rotary_emb.inv_freq)[:, None, None]
        self.keywords: dict[int | None, Keywords] = {}
        real = documents = None
        if isinstance(mask, Tensor) and mask.dim() == 2:
            real = mask.to(self.device, torch.bool)
        elif mask is None and packing is not None and _is_empty(cache):
            documents = packing.diff(prepend=packing[:, :1]) != 1
        if not is_capturing(positions):  # one look by the host saves work in every layer
            if real is not None:
                self._check_padding(real)
                real = None if real.all() else real
            documents = None if documents is None or not documents[:, 1:].any() else documents
        for layer in decoder.layers:
            if layer.sliding_window not in self.keywords:
                given = mask
                if isinstance(mask, Mapping):
                    given = mask["sliding_attention" if layer.sliding_window else "full_attention"]
                ready = given is not None and len(given.shape) != 2
                self.keywords[layer.sliding_window] = (
                    _from_scores_mask(given) if ready else self._describe(layer, real, documents)
                )

    def attend(self, layer: DecoderLayer, projected: Tensor) -> Tensor:
        """See :class:`~lamina.pytorch.hf.layer.Pass`."""
        q, k, v = (
            t.unflatten(0, self.shape) for t in self._rotated(layer, projected.flatten(0, 1))
        )
        keywords = self.keywords[layer.sliding_window]
        packed = keywords.get("qkv_format") == "thd"
        if self.cache is not None:
            stored = self.cache.update(k.transpose(1, 2), v.transpose(1, 2), layer.layer_idx)
            if keywords["attn_mask_type"] in ("arbitrary", "causal_bottom_right"):
                k, v = (t.transpose(1, 2).to(q.dtype) for t in stored)
        if packed:
            q, k, v = (t.flatten(0, 1) for t in (q, k, v))
        context = layer.self_attention.core_attention(q, k, v, **keywords)
        return context.unflatten(0, self.shape) if packed else context

    def _rotated(self, layer: DecoderLayer, projected: Tensor) -> Sequence[Tensor]:
        """All tokens count as one row, and the table has a line for each."""
        attention, tables = layer.self_attention, (self.angles, self.angles)
        if attention.q_norm is None:
            heads, groups = layer.heads(projected), attention.num_gqa_groups
            rotated = rotate_heads(heads[None], tables, None, "bshd", False, 1, groups)
            return [t.squeeze(0) for t in rotated]
        q, k, v = layer.split(projected)
        q, k = (rotate_heads(t[None], tables, None, "bshd", False)[0].squeeze(0) for t in (q, k))
        return q, k, v

    def _check_padding(self, real: Tensor) -> None:
        seen = 0 if self.cache is None else self.cache.get_seq_length()
        wanted = [self.shape[0], int(seen) + self.shape[1]]
        if real.shape[0] != wanted[0] or real.shape[1] < wanted[1]:
            raise ValueError(f"attention_mask has shape {list(real.shape)}; it must be {wanted}")

    def _describe(
        self, layer: DecoderLayer, real: Tensor | None, documents: Tensor | None
    ) -> Keywords:
        """The cheapest of attention's mask types that says the same as Hugging Face's mask."""
        cache, length, window = self.cache, self.shape[1], layer.sliding_window
        fresh, growing = _is_empty(cache), cache is None or not cache.is_compileable
        if real is None and documents is None and growing:
            return {"attn_mask_type": "causal_bottom_right"}
        # Hugging Face's window counts padding, and attention's does not.
        if real is not None and fresh and (window is None or window >= length):
            hidden = ~real[:, None, None, :length]
            return {"attn_mask_type": "padding_causal", "attention_mask": hidden}
        if documents is not None and not is_capturing(documents):
            starts = documents.flatten().nonzero()[:, 0]
            offsets = torch.nn.functional.pad(starts, (0, 1), value=documents.numel()).int()
            lengths = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
            return {"attn_mask_type": "padding_causal", "qkv_format": "thd", **lengths}
        return _arbitrary(~self._visible(layer, real, documents)[:, None])

    def _visible(
        self, layer: DecoderLayer, real: Tensor | None, documents: Tensor | None
    ) -> Tensor:
        """``[b or 1, queries, keys]``, for the keys that the layer's cache will return."""
        length, index = self.shape[1], layer.layer_idx
        seen, (count, first) = 0, (length, 0)
        if self.cache is not None:
            seen = self.cache.get_seq_length(index)
            count, first = self.cache.get_mask_sizes(length, index)
        keys = torch.arange(count, device=self.device) + first
        distance = (torch.arange(length, device=self.device) + seen)[None, :, None] - keys
        visible = distance >= 0
        if layer.sliding_window is not None:
            visible &= distance < layer.sliding_window
        if real is not None:  # a static cache has slots beyond the mask, which are in the future
            return visible & real[:, None, keys.clamp(max=real.shape[1] - 1)]
        if documents is not None:
            numbers = documents.cumsum(1)
            return visible & (numbers[:, :, None] == numbers[:, None, :])
        return visible


def _is_empty(cache: Any) -> bool:
    """Whether the cache is known to hold nothing, without asking the GPU."""
    return cache is None or (not cache.is_compileable and cache.get_seq_length() == 0)


def _arbitrary(hidden: Tensor) -> Keywords:
    return {"attn_mask_type": "arbitrary", "attention_mask": hidden, "window_size": (-1, -1)}


def _from_scores_mask(mask: Any) -> Keywords:
    """A mask ``[b, 1, queries, keys]``: true where visible, or numbers to add to the scores."""
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        raise ValueError(
            f"attention_mask is a {type(mask).__name__} of shape {list(mask.shape)}; "
            "it must be a tensor [batch, keys] or [batch, 1, queries, keys]"
        )
    if not mask.is_floating_point():
        return _arbitrary(mask == 0)
    hidden = mask <= torch.finfo(mask.dtype).min
    return _arbitrary(hidden) | {
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": mask.masked_fill(hidden, 0),
    }
