"""A program's rows of the weight, which may lie in up to three pieces, and its results."""

from typing import Any

import triton
import triton.language as tl

from lamina.common.skinny_problem import SkinnyProblem
from lamina.kernels.activation import curve


def weight_scalars(problem: SkinnyProblem) -> dict[str, Any]:
    """The arguments that both kernels have. A piece that is absent starts after the last row."""
    second, third, *_ = *problem.starts, problem.weight_rows, problem.weight_rows
    sizes = {"n": problem.out_features, "second_row": second, "third_row": third}
    return {**sizes, "GATE": problem.gate}


@triton.jit
def find_rows(
    tile: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    n: tl.tensor,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The columns of the result; then rows of the whole weight, their pieces, and the rows there.

    With a gate, a tile takes rows from the weight's two halves in turn.
    """
    HALVES: tl.constexpr = 1 if GATE == "" else 2
    first, lane = tile.to(tl.int64) * (ROWS // HALVES), tl.arange(0, ROWS)
    row = tl.minimum(first + lane // HALVES, n - 1) + lane % HALVES * n
    piece, within = of_piece(row, weights, starts), row
    if weights[1] is not None:
        within = tl.where(row < starts[0], within, row - starts[0])
        # Later Tritons forget the alignment in a choice, and load by element.
        piece = tl.multiple_of(piece, 16)
    if weights[2] is not None:
        within = tl.where(row < starts[1], within, row - starts[1])
    return first + tl.arange(0, ROWS // HALVES), row, piece, within


@triton.jit
def of_piece(row: tl.tensor, pointers: tl.tensor, starts: tl.tensor) -> tl.tensor:
    """For each ``row`` of the whole weight, the pointer that belongs to its piece."""
    chosen = pointers[0] + tl.zeros_like(row)
    if pointers[1] is not None:
        chosen = tl.where(row < starts[0], chosen, pointers[1])
    if pointers[2] is not None:
        chosen = tl.where(row < starts[1], chosen, pointers[2])
    return chosen


@triton.jit
def load_before(
    pointers: tl.tensor, depth: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr
) -> tl.tensor:
    """Zeros from ``end`` on, unless the tiles are known to be ``WHOLE``."""
    return tl.load(pointers + depth) if WHOLE else tl.load(pointers + depth, depth < end, 0.0)


@triton.jit
def gated(total: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """The result's columns, from ``[tokens, rows]`` in the order of :func:`find_rows`."""
    if GATE != "":
        gate, linear = total.reshape(total.shape[0], total.shape[1] // 2, 2).split()
        total = curve(gate, 0.0, 0.0, GATE)[0] * linear
    return total
