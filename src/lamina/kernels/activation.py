"""Activations and their gradients, into a Usage."""

from dataclasses import replace

import triton
import triton.language as tl

from lamina.common.formats import Usage
from lamina.common.prologue import Activation
from lamina.kernels.quantize.emit import VARYING, emit, is_needless, locate, producer_spec
from lamina.kernels.spec import KernelSpec, cached_spec, ceil_div


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Five instructions. ``tl.sigmoid`` takes twice as many, to divide and to keep subnormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def curve(x: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr) -> tl.tuple:
    """The function's value and slope at ``x``. The compiler drops whichever goes unused."""
    if FUNCTION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif FUNCTION == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif FUNCTION == "sigmoid":
        value = _sigmoid(x)
        slope = value * (1 - value)
    else:  # the others are x * sigmoid(inner(x))
        if FUNCTION == "gelu":  # 0.5 * (1 + tanh(t)) is sigmoid(2 * t)
            inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            inner_slope = 1.5957691216057308 + 0.21406444881780073 * x * x
        elif FUNCTION == "qgelu":
            inner, inner_slope = 1.702 * x, 1.702
        elif FUNCTION == "silu":
            inner, inner_slope = x, 1.0
        else:
            clamped = x > limit
            x = tl.where(clamped, limit, x)
            inner, inner_slope = alpha * x, alpha
        gate = _sigmoid(inner)
        value = x * gate
        slope = gate + value * (1 - gate) * inner_slope
        if FUNCTION == "clamped":
            slope = tl.where(clamped, 0.0, slope)
    return value, slope


@triton.jit
def gate_factor(
    u: tl.tensor, limit: tl.tensor, offset: tl.tensor, FUNCTION: tl.constexpr
) -> tl.tuple:
    """The factor that a gated activation's second half contributes, and its slope."""
    slope = 1.0
    if FUNCTION == "clamped":
        slope = tl.where(tl.abs(u) > limit, 0.0, 1.0)
        u = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u)) + offset
    return u, slope


@triton.jit(do_not_specialize=VARYING)
def activation_tiles(
    x: tl.tensor,
    scales: tl.tensor,
    measured: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    one: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if is_needless(scales, slot, rowwise, columnwise):
        return
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    for step in range(TILES):
        program = tl.program_id(0) * TILES + step
        rows, columns = locate(program, width, ROWS)
        real = (rows < num_rows) & (columns < width)
        first = x + rows * (width * (1 + GATED)) + columns
        values, _ = curve(tl.load(first, real).to(tl.float32), limit, alpha, FUNCTION)
        if GATED:
            factor, _ = gate_factor(
                tl.load(first + width, real).to(tl.float32), limit, offset, FUNCTION
            )
            values *= factor
        emit(values, program, 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@triton.jit(do_not_specialize=VARYING)
def activation_backward_tiles(
    grad: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    measured: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    one: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    if is_needless(scales, slot, rowwise, columnwise):
        return
    total_width = width * (1 + GATED)
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, total_width, padded_rows, padded_width, slot, top, one)
    for step in range(TILES):
        program = tl.program_id(0) * TILES + step
        # In FP8, both halves of a gated gradient need too many registers for one program.
        # Neighbouring programs take one each, and share what they both read through the L2 cache.
        tile, half = program // PARTS, program % PARTS
        rows, columns = locate(tile, width, ROWS)
        real = (rows < num_rows) & (columns < width)
        first = x + rows * total_width + columns
        values = tl.load(grad + rows * width + columns, real).to(tl.float32)
        value, slope = curve(tl.load(first, real).to(tl.float32), limit, alpha, FUNCTION)
        if GATED:
            needed = real & ((half == 0) | (FUNCTION == "clamped"))
            u = tl.load(first + width, needed, 0.0).to(tl.float32)
            factor, factor_slope = gate_factor(u, limit, offset, FUNCTION)
            if PARTS == 1:
                second = values * (value * factor_slope)
                emit(second, tile, width, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)
            slope = tl.where(half == 0, slope * factor, value * factor_slope)
        emit(values * slope, tile, half * width, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


def activation_scalars(activation: Activation) -> dict[str, float | str]:
    """The parameters by which a kernel knows its activation."""
    return {
        "limit": activation.limit,
        "alpha": activation.alpha,
        "offset": activation.offset,
        "FUNCTION": activation.function,
        "GATED": int(activation.gated),
    }


@cached_spec
def activation_spec(
    num_rows: int, width: int, activation: Activation, backward: bool, usage: Usage, slot: int
) -> KernelSpec:
    """Inputs are contiguous, and ``width`` is that of the activation's output."""
    scalars = activation_scalars(activation)
    if not backward:
        return producer_spec(activation_tiles, num_rows, width, usage, slot, scalars, repeats=True)
    parts = 1 + activation.gated
    spec = producer_spec(
        activation_backward_tiles, num_rows, width, usage, slot, scalars, parts, repeats=True
    )
    if activation.gated and usage.plain and usage.format is None and usage.sums is None:
        grid = ceil_div(spec.grid[0], 2), 1, 1
        return replace(spec, grid=grid, scalars={**spec.scalars, "PARTS": 1})
    spec = replace(spec, scalars={**spec.scalars, "PARTS": parts})
    if width % 16:  # such rows are read an element at a time, which takes more registers
        return spec
    return replace(spec, options={"maxnreg": 64, **spec.options})  # four programs a multiprocessor


@cached_spec
def in_place_spec(num_rows: int, width: int, activation: Activation, usage: Usage) -> KernelSpec:
    """Backward into a high-precision copy that is an input, and may be ``x``.

    One program takes both halves, so that none reads what another has overwritten.
    """
    spec = activation_spec(num_rows, width, activation, True, usage._replace(sums=None), 0)
    sums = activation_spec(num_rows, width, activation, True, usage, 0).outputs[-1]
    return replace(spec, outputs=(*spec.outputs[1:-1], sums), launchers={})
