"""Copying tokens to their experts' rows, summing the copies, and the gate between two GEMMs."""

import triton
import triton.language as tl

from lamina.common.prologue import Activation
from lamina.kernels.activation import curve, gate_factor
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div


@triton.jit(do_not_specialize=["num_rows"])
def gather_tokens(
    x: tl.tensor, sources: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.tensor
) -> None:
    across = tl.cdiv(width, 512)
    rows = (tl.program_id(0) // across).to(tl.int64) * 8 + tl.arange(0, 8)
    source, rows = tl.load(sources + rows, rows < num_rows, 0)[:, None], rows[:, None]
    columns = tl.program_id(0) % across * 512 + tl.arange(0, 512)[None, :]
    real = (rows < num_rows) & (columns < width)
    values = tl.load(x + source * width + columns, real)
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), real)


@cached_spec
def gather_spec(num_rows: int, width: int, dtype: str) -> KernelSpec:
    """Row ``n`` is row ``sources[n]`` of a contiguous matrix. ``sources`` is int64."""
    grid, out = ceil_div(num_rows, 8) * ceil_div(width, 512), Buffer((num_rows, width), dtype)
    return KernelSpec(gather_tokens, (grid, 1, 1), (out,), {"num_rows": num_rows, "width": width})


@triton.jit
def sum_slots(
    rows: tl.tensor, places: tl.tensor, out: tl.tensor, width: tl.tensor, SLOTS: tl.constexpr
) -> None:
    across = tl.cdiv(width, 1024)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(SLOTS):
        row = tl.load(places + token * SLOTS + slot)
        real = (row >= 0) & (columns < width)
        total += tl.load(rows + row * width + columns, real, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)


@cached_spec
def sum_spec(tokens: int, slots: int, width: int, dtype: str) -> KernelSpec:
    """Each token's sum of the rows at its int64 ``places [tokens, slots]``; -1 is none."""
    grid, out = (tokens * ceil_div(width, 1024), 1, 1), Buffer((tokens, width), dtype)
    return KernelSpec(sum_slots, grid, (out,), {"width": width, "SLOTS": slots})


@triton.jit(do_not_specialize=["num_rows"])
def weighted_gate(
    x: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    weights_grad: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    FUNCTION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * 4 + tl.arange(0, 4)[:, None]
    weight = tl.load(weights + rows, rows < num_rows, 0.0).to(tl.float32)
    products = tl.zeros((4, 256), tl.float32)
    kind: tl.constexpr = out.dtype.element_ty
    for done in range(0, width, 256):
        columns = done + tl.arange(0, 256)[None, :]
        real = (rows < num_rows) & (columns < width)
        if INTERLEAVED:
            pairs = 2 * done + tl.arange(0, 512)[None, :]
            at, both = rows * (2 * width) + pairs, (rows < num_rows) & (pairs < 2 * width)
            first, second = tl.load(x + at, both, 0.0).reshape(4, 256, 2).split()
        else:
            at = rows * (2 * width) + columns
            first, second = tl.load(x + at, real, 0.0), tl.load(x + at + width, real, 0.0)
        value, slope = curve(first.to(tl.float32), limit, alpha, FUNCTION)
        factor, factor_slope = gate_factor(second.to(tl.float32), limit, offset, FUNCTION)
        if grad is None:
            tl.store(out + rows * width + columns, (value * factor * weight).to(kind), real)
        else:
            incoming = tl.load(grad + rows * width + columns, real, 0.0).to(tl.float32)
            products += incoming * value * factor
            incoming *= weight
            left = (incoming * slope * factor).to(kind)
            right = (incoming * value * factor_slope).to(kind)
            if INTERLEAVED:
                tl.store(out + at, tl.join(left, right).reshape(4, 512), both)
            else:
                tl.store(out + at, left, real)
                tl.store(out + at + width, right, real)
    if grad is not None:
        tl.store(weights_grad + rows, tl.sum(products, 1)[:, None], rows < num_rows)


@cached_spec
def gate_spec(
    num_rows: int, width: int, dtype: str, activation: Activation, interleaved: bool, backward: bool
) -> KernelSpec:
    """A gated activation, ``width`` wide, times a weight a row; or the gradients of both inputs."""
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "limit": activation.limit,
        "alpha": activation.alpha,
        "offset": activation.offset,
        "FUNCTION": activation.function,
        "INTERLEAVED": interleaved,
    }
    out = Buffer((num_rows, width * (1 + backward)), dtype)
    outputs = out, Buffer((num_rows,), "float32") if backward else None
    return KernelSpec(weighted_gate, (ceil_div(num_rows, 4), 1, 1), outputs, scalars)
