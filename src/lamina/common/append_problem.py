"""One step's new keys and values, on their way into a KV cache."""

from typing import NamedTuple

LEAST_SCALE = 2.0**-60
"""The floor of an FP8 cache's scales. Decoding sums their reciprocals, which must not overflow."""
SCALE_TRIES = 8
"""A head takes the scale that rounds it best, of so many that divide an octave evenly. The least
puts its largest magnitude at 448. That about halves the variance of the scores' errors."""


class AppendProblem(NamedTuple):
    """Token ``i`` of sequence ``n`` goes to position ``i + Lkv - Lq``, and is rotated for it.

    The lengths come from running totals on the device; ``Lkv`` includes the new tokens.
    """

    layout: str
    """Of q, k and v: "bshd", "sbhd" or "thd"."""
    interleaved: bool = False
    """Whether RoPE pairs neighbouring channels, rather than the two halves."""
