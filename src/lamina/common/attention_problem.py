"""One attention call, described without its tensors.

For query ``i`` and key ``j``, both counted from 0 within a sequence of ``Lq`` queries and ``Lkv``
keys, let ``distance = j - i - (Lkv - Lq if bottom_right else 0)``. The key is visible when
``-left <= distance <= right``, where -1 lifts a bound, and no mask hides it. Its score is::

    s = scale * (q . k + pre_scale_bias)
    s = softcap * tanh(s / softcap)                  if softcap
    s = s + post_scale_bias - slope * abs(distance)

A causal mask is ``right == 0``. Query head ``n`` reads key head ``n // (heads // kv_heads)``.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lamina.common.dropout import Rate

QKV_FORMATS = ("sbhd", "bshd", "thd")
FP8_RECORD = 512
"""The float32 numbers that FP8 attention keeps for backward, for each sequence and key head."""
INT8_LEAST_STEP = 2.0**-24
"""Of a row of its 8-bit integers. float16, through which the row goes, has no smaller number."""
INT8_SPREAD = 6
"""A block of its keys shares a step if each then reaches 127 over this, and so beats E4M3."""


class AttentionProblem(NamedTuple):
    """Everything that chooses a back end or a compiled kernel. Sizes that vary are not here."""

    dtype: str
    """Of q, k, v and the output, such as "bfloat16"."""
    heads: int
    kv_heads: int
    qk_size: int
    v_size: int
    scale: float
    """Finite, but possibly zero or negative."""
    q_format: str = "bshd"
    """One of "bshd", "sbhd" or "thd"."""
    kv_format: str = "bshd"
    """Either ``q_format`` or "paged"."""
    left: int = -1
    right: int = -1
    bottom_right: bool = False
    padded: bool = False
    """Lengths are on the device. Always so with "thd" and "paged"."""
    mask: bool = False
    bias: str = ""
    """Empty, "pre_scale_bias" or "post_scale_bias"."""
    alibi: bool = False
    sinks: bool = False
    softcap: float = 0.0
    dropout: float = 0.0
    """The chance that a probability is dropped, from 0 to 1, both included."""
    max_logit: bool = False
    deterministic: bool = False
    """Backward must give the same bits on every run."""
    needs_grad: bool = False
    needs_bias_grad: bool = False
    decode_tokens: int = 0
    """A hint with "paged": the most queries that a sequence is expected to have, if few; else 0.
    With it, the lengths and the page table are older than the kernel launched last."""
    forced: str = ""
    """The back end that the user insists on."""
    switched_off: str = ""
    """The ``NVTE_*`` switches that are 0. Being here, both hold for backward too."""
    fp8: str = ""
    """The passes that are to run in FP8 if they can: empty, "forward" or "both"."""

    def features(self) -> list[str]:
        """The names of what this problem asks for beyond dense, plain or causal attention."""
        asked = {
            "thd": self.q_format == "thd",
            "paged": self.kv_format == "paged",
            "padding": self.padded,
            "window": self.left >= 0 or self.right > 0,
            "bottom_right": self.bottom_right,
            "mask": self.mask,
            "bias": self.bias,
            "alibi": self.alibi,
            "sinks": self.sinks,
            "softcap": self.softcap,
            "dropout": self.dropout,
            "max_logit": self.max_logit,
            "deterministic": self.deterministic and self.needs_grad,
            "unequal_head_sizes": self.qk_size != self.v_size,
            "nonpositive_scale": self.scale <= 0,
        }
        return [name for name, wanted in asked.items() if wanted]


class Sizes(NamedTuple):
    """The extents of one call's tensors."""

    batch: int
    q_rows: int
    """``s_q``, or with "thd" the rows of all sequences together."""
    kv_rows: int
    """Likewise; with "paged", the most keys that one row of the page table can hold."""


def row_strides(layout: str, strides: Sequence[int]) -> tuple[int, int, int]:
    """A tensor's strides from batch to batch (or page to page), token to token and head to head."""
    if layout == "thd":
        return 0, strides[0], strides[1]
    if layout == "sbhd":
        return strides[1], strides[0], strides[2]
    return strides[0], strides[1], strides[2]


def lse_shape(problem: AttentionProblem, sizes: Sizes) -> tuple[int, ...]:
    """``[h, t]`` with "thd", and ``[b, h, s_q]`` with both other formats."""
    rows = (problem.heads, sizes.q_rows)
    return rows if problem.q_format == "thd" else (sizes.batch, *rows)


def dropout_threshold(dropout: float) -> int:
    """A probability is kept when the top 24 bits of its random word are at least this."""
    return Rate.of(dropout).threshold


def dropout_gain(dropout: float) -> float:
    """What the kept probabilities are multiplied by."""
    return Rate.of(dropout).gain
