"""The two small kernels that read sequence lengths: one orders the work, one clears the padding."""

import triton
import triton.language as tl

from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two

TILE = tl.constexpr(128)
"""The rows of a tile, unless a form has its own."""
PLAN_FIELDS = tl.constexpr(7)
"""The units up to and including a sequence, its batch, each side's end and length, its number."""
_MOST_UNITS = tl.constexpr(2**30)
_CLEARED_ROWS = 32


@triton.jit
def _extent(cu: tl.tensor, starts: tl.tensor, n: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The start and length of sequences ``n``, within ``rows`` whatever the offsets say."""
    start = tl.zeros_like(n)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + n), 0), rows)
    length = tl.load(cu + n + 1).to(tl.int64) - tl.load(cu + n)
    return start, tl.minimum(tl.maximum(length, 0), rows - start).to(tl.int32)


@triton.jit(do_not_specialize=range(11))
def _plan(
    own_cu: tl.tensor,
    own_starts: tl.tensor,
    other_cu: tl.tensor,
    other_starts: tl.tensor,
    plan: tl.tensor,
    sequences: tl.tensor,
    own_rows: tl.tensor,
    other_rows: tl.tensor,
    lanes: tl.tensor,
    pair_above: tl.tensor,
    tile: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Each chunk of sequences goes longest first, so that short ones fill the gaps at the end."""
    done = tl.zeros([], tl.int64)
    for first in range(0, sequences, CHUNK):
        n = first + tl.arange(0, CHUNK)
        real = n < sequences
        own_start, own = _extent(own_cu, own_starts, tl.where(real, n, 0), own_rows)
        other_start, other = _extent(other_cu, other_starts, tl.where(real, n, 0), other_rows)
        units = tl.where(real, tl.cdiv(own, tl.where(other > pair_above, 2 * tile, tile)), 0)
        weight = tl.where(real, other, -1)
        earlier = weight[None, :] + (n[None, :] < n[:, None]) > weight[:, None]
        end = (done + units + tl.sum(tl.where(earlier, units[None, :], 0), 1)) * lanes
        done += tl.sum(units)
        entry = plan + (first + tl.sum(earlier.to(tl.int32), 1)) * PLAN_FIELDS
        tl.store(entry, tl.minimum(end, _MOST_UNITS), real)  # only overlapping sequences get there
        tl.store(entry + 1, n if own_starts is None else 0, real)
        tl.store(entry + 2, own_start + own, real)
        tl.store(entry + 3, own, real)
        tl.store(entry + 4, other_start + other, real)
        tl.store(entry + 5, other, real)
        tl.store(entry + 6, n, real)


@cached_spec
def plan_spec(
    sequences: int, own_rows: int, other_rows: int, lanes: int, pair_above: int, tile: int
) -> KernelSpec:
    """Takes each side's ``cu`` and ``starts``, own side first, and gives the plan."""
    scalars = {"sequences": sequences, "own_rows": own_rows, "other_rows": other_rows}
    scalars |= {"lanes": lanes, "pair_above": pair_above, "tile": tile, "CHUNK": 64}
    plan = Buffer((sequences, PLAN_FIELDS.value), "int32")
    return KernelSpec(_plan, (1, 1, 1), (plan,), scalars, {"num_warps": 8})


@triton.jit(
    do_not_specialize=["cu", "starts", "sequences", "rows", "heads", "batch_step", "row_step"]
)
def _clear(
    values: tl.tensor,
    more_values: tl.tensor,
    lse: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    batch_step: tl.tensor,
    row_step: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch = tl.program_id(0) // tl.cdiv(rows, ROWS)
    row = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    n = tl.full([ROWS], batch, tl.int32)
    if starts is not None:  # the last sequence that starts at or before each row
        span = sequences
        while span > 1:
            middle = n + span // 2
            n = tl.where(tl.load(starts + middle) <= row, middle, n)
            span -= span // 2
    start, length = _extent(cu, starts, n, rows)
    padding = ((row < start) | (row >= start + length)) & (row < rows)
    if tl.max(padding.to(tl.int32)) > 0:
        token = batch.to(tl.int64) * batch_step + row.to(tl.int64) * row_step
        columns = tl.arange(0, WIDTH)[None, :]
        for head in range(heads):
            at = (token[:, None] * heads + head) * SIZE + columns
            tl.store(values + at, 0.0, padding[:, None] & (columns < SIZE))
            if more_values is not None:
                tl.store(more_values + at, 0.0, padding[:, None] & (columns < SIZE))
            if lse is not None:
                tl.store(
                    lse + (batch.to(tl.int64) * heads + head) * rows + row, -float("inf"), padding
                )


def token_steps(layout: str, batch: int, rows: int) -> dict[str, int]:
    """Tokens from batch to batch and from row to row in a contiguous tensor."""
    if layout == "sbhd":
        return {"batch_step": 1, "row_step": batch}
    return {"batch_step": rows, "row_step": 1}


@cached_spec
def clear_spec(layout: str, sequences: int, rows: int, heads: int, size: int) -> KernelSpec:
    """Sets the padding of two contiguous tensors to 0, and that of ``lse`` to -inf, in place.

    Takes the tensors, ``lse``, ``cu`` and ``starts``.
    """
    programs = (1 if layout == "thd" else sequences) * ceil_div(rows, _CLEARED_ROWS)
    scalars = {"sequences": sequences, "rows": rows, "heads": heads, "WIDTH": power_of_two(size)}
    scalars |= token_steps(layout, sequences, rows) | {"SIZE": size, "ROWS": _CLEARED_ROWS}
    return KernelSpec(_clear, (programs, 1, 1), (), scalars)
