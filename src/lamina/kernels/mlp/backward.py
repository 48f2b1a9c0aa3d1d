"""fc2's input gradient in FP8, times the activation's slopes, and the cast of the result.

A cast that needs the result's amax must wait for it. With a 16-bit ``output``, the kernel therefore
stores the product as it is, and only measures what the slopes make of it.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.memory import allocate_barriers
from lamina.kernels.attention.hopper.shim import (
    Value,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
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
)
from lamina.kernels.mlp.product import (
    Grid,
    Handoff,
    allocate_handoff,
    allocate_operands,
    await_turn,
    end_turn,
    load_tiles,
    multiply_tiles,
    place,
    product_layout,
)
from lamina.kernels.quantize.emit import LARGEST


class _Epilogue(NamedTuple):
    slopes: Value
    slope_inverses: gl.tensor
    incoming: Value
    """Two blocks of slopes, one of which is on its way."""
    arrived: Value
    output: Value
    transposed: Value
    staged: Value
    staged_transposed: Value
    sums: gl.tensor
    num_rows: gl.tensor
    width: gl.tensor


@jit
def _locate(e: _Epilogue, left: gl.tensor, item: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """The first column of a tile's block number ``item``. A gate's two halves take turns."""
    return left + item // PARTS * 64 + item % PARTS * e.width


@jit
def _fetch(
    e: _Epilogue, turn: gl.tensor, row: gl.tensor, column: gl.tensor, pred: gl.tensor
) -> None:
    mbarrier.expect(e.arrived.index(turn % 2), 64 * 64, pred)
    tma_load(e.slopes, [row, column], e.arrived.index(turn % 2), e.incoming.index(turn % 2), pred)


@jit
def _inverses(e: _Epilogue, row: gl.tensor, column: gl.tensor, pred: gl.tensor) -> gl.tensor:
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, product_layout(64)))
    at = e.slope_inverses + (column // 64).to(gl.int64) * e.num_rows + rows
    return gl.load(at, (rows < e.num_rows) & pred, 0.0)


@jit
def _store(e: _Epilogue, block: gl.tensor, row: gl.tensor, column: gl.tensor) -> None:
    begin_stores()
    e.staged.index(0).store(block)
    if e.transposed is not None:
        e.staged_transposed.index(0).store(gl.permute(block, [1, 0]))
    publish()
    tma_store(e.output, [row, column], e.staged.index(0))
    if e.transposed is not None:
        tma_store(e.transposed, [column, row], e.staged_transposed.index(0))


@jit
def _finish_tiles(
    grid: Grid, handoff: Handoff, e: _Epilogue, scaling: Scaling, PARTS: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = product_layout(64)
    CASTS: gl.constexpr = e.output.dtype.primitive_bitwidth == 8
    scale, turn, fetched = result_scale(scaling), 0, 0
    largest = gl.zeros([64], gl.float32, gl.SliceLayout(1, LAYOUT))
    for tile in range(gl.program_id(0), grid.tiles, gl.num_programs(0)):
        top, number = place(grid, tile)
        left = number * 256
        items = gl.minimum(e.width - left, 256) // 64 * PARTS
        for row in range(top, top + 128, 64):
            for first in gl.static_range(2):
                _fetch(e, fetched + first, row, _locate(e, left, first, PARTS), True)
            upcoming = _inverses(e, row, left, True)
            group = await_turn(handoff.full, turn)
            for item in range(items):
                column, inverse = _locate(e, left, item, PARTS), upcoming.to(gl.float32)
                upcoming = _inverses(e, row, _locate(e, left, item + 1, PARTS), item + 1 < items)
                slopes = e.incoming.index(await_turn(e.arrived, fetched)).load(LAYOUT)
                grad = handoff.blocks.index(4 * group + item // PARTS).load(LAYOUT)
                values = grad.to(gl.float32) * slopes.to(gl.float32)
                found = row_amax(values) * inverse
                if CASTS:
                    grad = encode(values, found, gl.minimum(inverse * scale, LARGEST), e.output)
                if e.sums is not None:
                    at = e.sums + gl.cast(row // 64, gl.int64) * (e.width * PARTS) + column
                    at += gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
                    gl.store(at, gl.sum(values * inverse[:, None], 0), row < e.num_rows)
                if CASTS or item % PARTS == 0:
                    _store(e, grad, row, column)
                else:
                    publish()  # every warp has read the slopes
                _fetch(e, fetched, row, _locate(e, left, item + 2, PARTS), item + 2 < items)
                largest, fetched = larger(largest, found), fetched + 1
            end_turn(handoff.free, turn)
            turn += 1
    record(scaling, largest)
    tma_store_wait(0)


@jit(do_not_specialize=["num_rows", "steps", "band", "slot", "amax_slot", "seldom"])
def gemm_slopes_backward(
    a: Value,
    b: Value,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    slopes: Value,
    slope_inverses: gl.tensor,
    scales: gl.tensor,
    measured: gl.tensor,
    amax: gl.tensor,
    output: Value,
    inverse: gl.tensor,
    transposed: Value,
    inverse_again: gl.tensor,
    sums: gl.tensor,
    num_rows: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    band: gl.tensor,
    slot: gl.tensor,
    amax_slot: gl.tensor,
    seldom: gl.tensor,
    top: gl.tensor,
    DTYPE: gl.constexpr,
    PARTS: gl.constexpr,
    PRECISE: gl.constexpr,
) -> None:
    """``sums`` has the column sums of each 64 rows."""
    scaling = Scaling(
        a_scale, b_scale, scales, measured, amax, inverse, inverse_again, slot, amax_slot, top
    )
    down, across = gl.cdiv(num_rows, 128), gl.cdiv(width, 256)
    grid = Grid(count_tiles(down * across, scaling, seldom), down, across, steps, band)
    ring, handoff = allocate_operands(a, b, 3), allocate_handoff(DTYPE)
    e = _Epilogue(
        slopes,
        slope_inverses,
        allocate_staging(slopes, 2),
        allocate_barriers(2, 1),
        output,
        transposed,
        allocate_staging(output, 1),
        None if transposed is None else allocate_staging(transposed, 1),
        sums,
        num_rows,
        width,
    )
    fence_async_shared()
    NO: gl.constexpr = gl.constexpr(False)
    NONE: gl.constexpr = gl.constexpr(None)
    FIRST: gl.constexpr = gl.constexpr(0)
    SECOND: gl.constexpr = gl.constexpr(1)
    gl.warp_specialize(
        [
            (_finish_tiles, (grid, handoff, e, scaling, PARTS)),
            (multiply_tiles, (ring, grid, handoff, scaling, NONE, width, NO, PRECISE, FIRST)),
            (multiply_tiles, (ring, grid, handoff, scaling, NONE, width, NO, PRECISE, SECOND)),
            (load_tiles, (ring, grid, a, b, width, NO)),
        ],
        [4, 4, 1],
        [208, 208, 24],
    )
