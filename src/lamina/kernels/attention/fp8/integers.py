"""Rows of queries and keys as 8-bit integers, each times a *step*.

A product of two rows has at most 21 bits. Steps are powers of two, or have three significant bits
where a key has its own. So a score is exact in float32, and the same in forward and backward.
"""

import triton
import triton.language as tl

from lamina.common.attention_problem import INT8_LEAST_STEP, INT8_SPREAD

_LEAST_STEP, _SPREAD = tl.constexpr(INT8_LEAST_STEP), tl.constexpr(INT8_SPREAD)


@triton.jit
def _parity(bits: tl.tensor) -> tl.tensor:
    return (0x6996 >> ((bits ^ (bits >> 4)) & 15)) & 1


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    """Each 64 channels times a Hadamard matrix. Mixed signs keep a constant row spread out too."""
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    matrix = tl.where(_parity(i & (j ^ (i >> 1))) == 0, 0.125, -0.125).to(tl.float16)
    return tl.dot(x.to(tl.float16).reshape(x.numel // 64, 64), matrix).reshape(x.shape)


@triton.jit
def step_for(largest: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The least number of so many significant bits that divides ``largest`` at most 127 times."""
    LOST: tl.constexpr = (1 << (24 - BITS)) - 1
    bits = tl.maximum(largest * (1 / 127), _LEAST_STEP).to(tl.int32, bitcast=True)
    return ((bits + LOST) & ~LOST).to(tl.float32, bitcast=True)


@triton.jit
def key_steps(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """The steps of a block's halves, given the largest magnitude of each key.

    Keys that are alike in size share one, which saves forward a product for every score. Otherwise
    each has its own, and a negative sign says so.
    """
    both = tl.join(first, second)
    common = step_for(tl.max(both), 1)
    alike = tl.min(tl.where(both > 0, both, float("inf"))) * _SPREAD >= common * 127
    first, second = -step_for(first, 3), -step_for(second, 3)
    return tl.where(alike, common, first), tl.where(alike, common, second)


@triton.jit
def in_steps(x: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Each row as the nearest multiples of its step."""
    large = x * (1 / steps)[:, None] + 1.5 * 2**23  # whose last bit is worth 1
    return large.to(tl.int32, bitcast=True).to(tl.int8)
