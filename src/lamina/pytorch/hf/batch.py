"""One call of a converted backbone, translated from Hugging Face's arguments to attention's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.pytorch.hf.attention import Rope
from lamina.pytorch.hf.tokens import Tokens

ROW_MULTIPLES = {"cuda": 128}
"""By type of device. Zeros fill the GEMMs' last tile, so that shapes recur and calls replay."""


def rope_angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Float32 ``[positions.numel(), width]``, for heads whose two halves are paired."""
    frequencies = frequencies.to(positions.device, torch.float32)
    return (positions.reshape(-1, 1).float() * frequencies).repeat(1, 2)


def rope_setting(rotary: Any, kind: str, name: str) -> Any:
    """An attribute of a rotary embedding, which may have one for each type of layer."""
    return getattr(rotary, f"{kind}_{name}" if hasattr(rotary, f"{kind}_{name}") else name)


def rope_follows_length(rotary: Any) -> bool:
    """Whether these frequencies change once a sequence outgrows the trained length."""
    kinds = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else [rotary.rope_type]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


class Batch:
    """A :class:`~lamina.pytorch.hf.attention.Pass` over ``[b, s]`` tokens.

    ``positions`` may have a first dimension of axes. ``windows`` has the keys that each type of
    layer sees on one side, or -1. Without ``tokens``, ``visible [b, 1 or s, s]`` says which keys
    the padding and the documents leave to each query.
    """

    def __init__(
        self,
        shape: torch.Size,
        positions: Tensor,
        rotary: Any,
        windows: dict[str, int],
        causal: bool,
        tokens: Tokens | None,
        visible: Tensor | None,
    ) -> None:
        self.shape, self.rotary, self.tokens = shape, rotary, tokens or Tokens()
        self.positions = positions
        if (rows := self.tokens.rows) is not None:
            self._filler = -len(rows) % ROW_MULTIPLES.get(rows.device.type, 1)
            everywhere = positions.expand(*positions.shape[:-2], *shape).flatten(-2)
            self.positions = F.pad(everywhere.index_select(-1, rows), (0, self._filler))[
                ..., None, :
            ]
        self._ropes: dict[str, Rope] = {}
        self._keywords = {
            kind: self._describe(window, causal) if tokens else _dense(visible, window, causal)
            for kind, window in windows.items()
        }

    def unpad(self, x: Tensor) -> Tensor:
        """``[b, s, ...]`` as ``[1, rows, ...]``, if there is padding to leave out."""
        if self.tokens.rows is None:
            return x
        real = x.flatten(0, 1).index_select(0, self.tokens.rows)
        return F.pad(real, (0, 0) * (x.dim() - 2) + (0, self._filler))[None]

    def pad(self, x: Tensor) -> Tensor:
        """The inverse, with zeros at the padding."""
        if (rows := self.tokens.rows) is None:
            return x
        whole = x.new_zeros(self.shape.numel(), *x.shape[2:])
        return whole.index_copy_(0, rows, x.squeeze(0)[: len(rows)]).unflatten(0, self.shape)

    def rope(self, kind: str) -> Rope | None:
        """Read at the first layer, when the model has brought its frequencies up to date."""
        if self.rotary is not None and kind not in self._ropes:
            positions, frequencies = self.positions, rope_setting(self.rotary, kind, "inv_freq")
            if positions.dim() == 2:
                angles = rope_angles(positions, frequencies)
            else:  # each frequency follows one of three axes
                by_axis = positions[-3:, :, :, None] * frequencies.to(positions.device).float()
                angles = self.rotary.recomposition_frequencies(by_axis).flatten(0, 1)
            scale = rope_setting(self.rotary, kind, "attention_scaling")
            self._ropes[kind] = Rope(angles, angles.shape[1], scale)
        return self._ropes.get(kind)

    def store(self, cache: Any, k: Tensor, v: Tensor, index: int) -> None:
        """The cache gets the padded layout, which later calls expect."""
        cache.update(*[self.pad(t.transpose(1, 2)).transpose(1, 2) for t in (k, v)], index)

    def attend(self, core: Any, qkv: tuple[Tensor, ...], kind: str, rotates: bool) -> Tensor:
        """See :class:`~lamina.pytorch.hf.attention.Pass`."""
        if self.tokens.offsets is None:
            return core(*qkv, **self._keywords[kind])
        context = core(*[t.flatten(0, 1) for t in qkv], **self._keywords[kind])
        return context.unflatten(0, qkv[0].shape[:2])

    def _describe(self, window: int, causal: bool) -> dict[str, Any]:
        offsets, longest = self.tokens.offsets, self.tokens.longest or self.shape[1]
        window = -1 if window >= longest - 1 else window
        sides = {"window_size": (window, 0 if causal else window)}
        if offsets is None:
            return {"attn_mask_type": "causal" if causal else "no_mask", **sides}
        return {
            "attn_mask_type": "padding_causal" if causal else "padding",
            "qkv_format": "thd",
            "cu_seqlens_q": offsets,
            "cu_seqlens_kv": offsets,
            "max_seqlen_q": longest,
            "max_seqlen_kv": longest,
            **sides,
        }


def _dense(visible: Any, window: int, causal: bool) -> dict[str, Any]:
    band = visible.new_ones(visible.shape[2], visible.shape[2])
    if window >= 0:
        band = band.triu(-window).tril(window)
    hidden = ~(visible & (band.tril() if causal else band))[:, None]
    return {"attn_mask_type": "arbitrary", "attention_mask": hidden, "window_size": (-1, -1)}
