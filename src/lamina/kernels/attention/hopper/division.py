"""How to divide backward's work so that no processor idles for long.

A tile that meets a whole group of query heads is cheapest, but there may be too few such tiles, as
with one key head and one sequence. Then the group is split, at the price of adding up dK and dV.

The tiles of a triangle differ in length. Pairs of a long and a short one are all alike, so they
finish together and keep in step, but they read half of the queries from memory twice.
"""

import math
from typing import NamedTuple

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper.plan import TILE
from lamina.kernels.spec import ceil_div

STEP_ELEMENTS = 8192
"""How much of Q one step of backward takes."""
NEVER = 2**31 - 1

# Rough figures from an H100.
_STEP_SECONDS = 2.2e-6
_TILE_SECONDS = 4e-6
_LAUNCH_SECONDS = 20e-6
_BYTES_A_SECOND = 3e12
_SPLIT_PENALTY = 1.05  # A smaller gain is not worth the memory.
_LONGEST_UNPAIRED = 512  # Tiles of more steps start too far apart to share L2.
_FEW_SEQUENCES = 8


class Division(NamedTuple):
    """The fields of the same names in ``schedule.Walk``."""

    share: int
    pair_above: int


def is_triangular(problem: AttentionProblem, sizes: Sizes) -> bool:
    """Whether later keys meet steadily fewer queries."""
    return problem.right >= 0 and not 0 <= problem.left < sizes.q_rows


def divide(problem: AttentionProblem, sizes: Sizes, processors: int) -> Division:
    """The division that should finish first."""
    group = problem.heads // problem.kv_heads
    choices = [
        Division(share, pair_above)
        for share in range(1, group + 1)
        if group % share == 0
        for pair_above in _pairings(problem, sizes, group // share)
    ]
    return min(choices, key=lambda choice: _seconds(problem, sizes, processors, choice))


def _pairings(problem: AttentionProblem, sizes: Sizes, members: int) -> tuple[int, ...]:
    if members == 1 or not is_triangular(problem, sizes):
        return (NEVER,)
    long = _LONGEST_UNPAIRED * STEP_ELEMENTS // (problem.qk_size * members)
    if not problem.padded:
        return 0, long
    # Among many sequences, the short ones go last and even out the finish.
    return (long if sizes.batch > _FEW_SEQUENCES else 0,)


def _seconds(problem: AttentionProblem, sizes: Sizes, processors: int, choice: Division) -> float:
    sequences, q_rows, kv_rows = sizes
    if problem.q_format == "thd":  # The lengths are on the device. Assume that a few dominate.
        sequences = math.isqrt(sequences)
        q_rows, kv_rows = ceil_div(q_rows, sequences), ceil_div(kv_rows, sequences)
    paired = q_rows > choice.pair_above
    lanes, size = problem.kv_heads * choice.share, problem.qk_size
    units = sequences * lanes * ceil_div(kv_rows, TILE.value << paired)
    if is_triangular(problem, sizes) and not paired:  # The last long tile overhangs by half.
        waves = max(units / 2 / processors + 0.5, 1)
    elif problem.padded:
        waves = max(units / processors + 0.5, 1)
    else:
        waves = ceil_div(units, processors)
    if min(problem.left, problem.right) >= 0:
        q_rows = min(q_rows, problem.left + problem.right + TILE.value)
    steps = problem.heads // lanes * ceil_div(q_rows * size, STEP_ELEMENTS)
    seconds = waves * (steps * _STEP_SECONDS + _TILE_SECONDS)
    seconds += paired * 4 * sequences * q_rows * problem.heads * size / _BYTES_A_SECOND
    if choice.share == 1:
        return seconds
    adding = _LAUNCH_SECONDS + 8 * sequences * kv_rows * lanes * size / _BYTES_A_SECOND
    return seconds * _SPLIT_PENALTY + adding
