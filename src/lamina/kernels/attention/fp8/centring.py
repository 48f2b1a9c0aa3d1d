"""Keys without their centre, and an ``lse`` to match, for a backward in high precision."""

import triton
import triton.language as tl

from lamina.common.attention_problem import row_strides
from lamina.kernels.attention.fp8.units import (
    CENTRE,
    ROWS,
    VARYING,
    Tokens,
    by_channel,
    find_part,
    in_lse,
    load_part,
)
from lamina.kernels.attention.hopper.plan import token_steps
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec


@triton.jit(do_not_specialize=[*VARYING, "batch_step", "row_step"])
def _centre(
    x: tl.tensor,
    lse: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    result: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    batch_step: tl.tensor,
    row_step: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    part = find_part(tl.program_id(0), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        i, centre = tl.arange(0, ROWS), by_channel(records, part, CENTRE, SIZE)
        real = i < part.count
        if lse is None:
            tokens = part.batch * batch_step + (part.row + i).to(tl.int64) * row_step
            at = (tokens[:, None] * heads + part.head) * SIZE + tl.arange(0, SIZE)[None, :]
            keys = load_part(x, strides, part, SIZE) - centre
            tl.store(result + at, keys.to(result.dtype.element_ty), real[:, None])
        else:
            total = tl.load(lse + in_lse(part, heads, rows), real)
            if tl.max((centre != 0).to(tl.int32)) > 0:
                total -= tl.sum(load_part(x, strides, part, SIZE) * centre, 1) * scale
            tl.store(result + in_lse(part, heads, rows), total, real)


@cached_spec
def centre_spec(
    tokens: Tokens, strides: tuple[int, ...], result: Buffer, scale: float
) -> KernelSpec:
    """Takes k and ``None``, or q and ``lse``; then the records and the offsets.

    It gives the new keys or the new ``lse``, and leaves their padding unwritten.
    """
    steps = token_steps(tokens.layout, tokens.sequences, tokens.rows)
    return tokens.launch(
        _centre, (result,), strides=row_strides(tokens.layout, strides), scale=scale, **steps
    )
