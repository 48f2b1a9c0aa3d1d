"""fc1, its bias, the activation and its cast. The product itself need never be stored."""

from typing import NamedTuple

from lamina.kernels.activation import curve, gate_factor
from lamina.kernels.attention.hopper.shim import (
    Value,
    fence_async_shared,
    gl,
    jit,
    tma_store,
    tma_store_wait,
)
from lamina.kernels.mlp.output import (
    Scaling,
    allocate_staging,
    begin_stores,
    count_tiles,
    encode,
    larger,
    publish,
    record,
    result_scale,
    row_amax,
    to_fp8,
)
from lamina.kernels.mlp.product import (
    Grid,
    Handoff,
    allocate_handoff,
    allocate_operands,
    await_turn,
    columns_of,
    end_turn,
    load_tiles,
    multiply_tiles,
    place,
    product_layout,
)
from lamina.kernels.slopes import slope_scales


class _Results(NamedTuple):
    """Descriptors, or the buffers from which they are written."""

    output: Value
    transposed: Value
    slopes: Value


class _Epilogue(NamedTuple):
    targets: _Results
    staged: _Results
    bias: gl.tensor
    slope_inverses: gl.tensor
    num_rows: gl.tensor
    width: gl.tensor
    limit: gl.tensor
    alpha: gl.tensor
    offset: gl.tensor


@jit
def _compressed(e: _Epilogue, slopes: gl.tensor, rows: gl.tensor, column: gl.tensor) -> gl.tensor:
    scale, inverse = slope_scales(row_amax(slopes))
    at = e.slope_inverses + (column // 64).to(gl.int64) * e.num_rows + rows
    gl.store(at, inverse.to(gl.bfloat16), rows < e.num_rows)
    return to_fp8(slopes * scale[:, None], gl.float8e4nv)


@jit
def _activate(
    e: _Epilogue,
    first: gl.tensor,
    second: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    scale: gl.tensor,
    FUNCTION: gl.constexpr,
) -> gl.tensor:
    """Write the activation of a block, and give its rows' amax. Only a gate has a ``second``."""
    targets, staged = e.targets, e.staged
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, first.type.layout))
    value, slope = curve(first.to(gl.float32), e.limit, e.alpha, FUNCTION)
    if second is not None:
        factor, factor_slope = gate_factor(second.to(gl.float32), e.limit, e.offset, FUNCTION)
        if e.slope_inverses is not None:
            second = _compressed(e, value * factor_slope, rows, e.width + column)
        value, slope = value * factor, slope * factor
    if e.slope_inverses is not None:
        first = _compressed(e, slope, rows, column)
    if e.bias is not None:
        value = gl.where(rows[:, None] < e.num_rows, value, 0.0)
    largest = row_amax(value)
    encoded = encode(value, largest, scale, targets.output)
    begin_stores()
    staged.output.index(0).store(encoded)
    if targets.transposed is not None:
        staged.transposed.index(0).store(gl.permute(encoded, [1, 0]))
    if e.slope_inverses is not None:
        staged.slopes.index(0).store(first)
        if second is not None:
            staged.slopes.index(1).store(second)
    publish()
    tma_store(targets.output, [row, column], staged.output.index(0))
    if targets.transposed is not None:
        tma_store(targets.transposed, [column, row], staged.transposed.index(0))
    if e.slope_inverses is not None:
        tma_store(targets.slopes, [row, column], staged.slopes.index(0))
        if second is not None:
            tma_store(targets.slopes, [row, e.width + column], staged.slopes.index(1))
    return largest


@jit
def _finish_tiles(
    grid: Grid,
    handoff: Handoff,
    e: _Epilogue,
    scaling: Scaling,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = product_layout(64)
    scale, turn = result_scale(scaling), 0
    largest = gl.zeros([64], gl.float32, gl.SliceLayout(1, LAYOUT))
    for tile in range(gl.program_id(0), grid.tiles, gl.num_programs(0)):
        top, number = place(grid, tile)
        left = columns_of(number, e.width, GATED)[0]
        for row in range(top, top + 128, 64):
            group = await_turn(handoff.full, turn)
            for column in range(left, gl.minimum(left + (128 if GATED else 256), e.width), 64):
                block = 4 * group + (column - left) // 64
                first = handoff.blocks.index(block).load(LAYOUT)
                if GATED:
                    second = handoff.blocks.index(block + 2).load(LAYOUT)
                    found = _activate(e, first, second, row, column, scale, FUNCTION)
                else:
                    found = _activate(e, first, None, row, column, scale, FUNCTION)
                largest = larger(largest, found)
            end_turn(handoff.free, turn)
            turn += 1
    if scaling.scales is None:  # the amax of what was stored
        largest = largest.to(handoff.blocks.dtype).to(gl.float32)
    record(scaling, largest)
    tma_store_wait(0)


@jit(do_not_specialize=["num_rows", "steps", "band", "slot", "amax_slot", "seldom"])
def gemm_activation(
    a: Value,
    b: Value,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    bias: gl.tensor,
    scales: gl.tensor,
    measured: gl.tensor,
    amax: gl.tensor,
    output: Value,
    inverse: gl.tensor,
    transposed: Value,
    inverse_again: gl.tensor,
    slopes: Value,
    slope_inverses: gl.tensor,
    num_rows: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    band: gl.tensor,
    slot: gl.tensor,
    amax_slot: gl.tensor,
    seldom: gl.tensor,
    top: gl.tensor,
    limit: gl.tensor,
    alpha: gl.tensor,
    offset: gl.tensor,
    DTYPE: gl.constexpr,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """The product is rounded to ``DTYPE``. ``output`` is in that type, or in FP8."""
    scaling = Scaling(
        a_scale, b_scale, scales, measured, amax, inverse, inverse_again, slot, amax_slot, top
    )
    down, across = gl.cdiv(num_rows, 128), gl.cdiv(width, 128 if GATED else 256)
    grid = Grid(count_tiles(down * across, scaling, seldom), down, across, steps, band)
    ring, handoff = allocate_operands(a, b, 3), allocate_handoff(DTYPE)
    staged = _Results(
        allocate_staging(output, 1),
        None if transposed is None else allocate_staging(transposed, 1),
        None if slope_inverses is None else allocate_staging(slopes, 1 + GATED),
    )
    targets = _Results(output, transposed, slopes)
    e = _Epilogue(targets, staged, bias, slope_inverses, num_rows, width, limit, alpha, offset)
    fence_async_shared()
    REGISTERS: gl.constexpr = 160 if bias is None else 176
    FAST: gl.constexpr = gl.constexpr(False)
    FIRST: gl.constexpr = gl.constexpr(0)
    SECOND: gl.constexpr = gl.constexpr(1)
    gl.warp_specialize(
        [
            (_finish_tiles, (grid, handoff, e, scaling, FUNCTION, GATED)),
            (multiply_tiles, (ring, grid, handoff, scaling, bias, width, GATED, FAST, FIRST)),
            (multiply_tiles, (ring, grid, handoff, scaling, bias, width, GATED, FAST, SECOND)),
            (load_tiles, (ring, grid, a, b, width, GATED)),
        ],
        [4, 4, 1],
        [REGISTERS, REGISTERS, 24],
    )
