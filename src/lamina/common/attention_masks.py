"""Transformer Engine's rules for mask types and sliding windows."""

import warnings
from collections.abc import Sequence
from numbers import Integral

from lamina.common.errors import check_choice

MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)
_PADDING_CAUSAL = ("padding,causal", "causal,padding", "causal_padding")
Window = tuple[int, int]


def canonical_mask_type(mask_type: str) -> str:
    """The name in ``MASK_TYPES`` of a mask type, which may be spelt in an older way."""
    if mask_type in _PADDING_CAUSAL:
        return "padding_causal"
    check_choice("attn_mask_type", mask_type, MASK_TYPES)
    return mask_type


def fit_window(mask_type: str, window: Sequence[int] | None) -> Window:
    """The keys that both ``mask_type`` and ``window`` leave visible; -1 is no bound."""
    causal = "causal" in mask_type
    if window is None:
        return (-1, 0) if causal else (-1, -1)
    if not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(isinstance(side, int | Integral) for side in window)
    ):
        raise TypeError(f"window_size is {window!r}; it must be two integers, (left, right)")
    left, right = int(window[0]), int(window[1])
    if (left < 0 or (right < 0 and not causal)) and (left, right) not in ((-1, -1), (-1, 0)):
        raise ValueError(
            f"window_size is {window!r}; it must be (-1, -1), (-1, 0), or (left, right) with "
            "nothing negative"
        )
    return left, 0 if causal else right


def fit_window_aloud(mask_type: str, window: Sequence[int] | None) -> Window:
    """:func:`fit_window`, with a warning if that changes the window."""
    fitted = fit_window(mask_type, window)
    if fitted != tuple(window or fitted):
        warnings.warn(
            f"window_size {window} does not suit attn_mask_type {mask_type!r}; using {fitted}",
            stacklevel=3,
        )
    return fitted


def aligns_bottom_right(mask_type: str, bottom_right_diagonal: bool | None) -> bool:
    """Whether the last query, and not the first, lines up with the key at its end."""
    if "causal" in mask_type:
        return "bottom_right" in mask_type
    return bottom_right_diagonal is None or bool(bottom_right_diagonal)
