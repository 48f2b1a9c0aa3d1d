"""A 16-bit GEMM that ends in an activation, or in its backward.

One warp loads, and two warpgroups multiply 64 rows each of a 128x256 tile. They keep the rounded
result in registers, and finish it a block at a time between the next tile's products.
"""

from typing import NamedTuple

from lamina.kernels.activation import curve, gate_factor
from lamina.kernels.attention.hopper.memory import allocate_barriers, allocate_tiles
from lamina.kernels.attention.hopper.shim import (
    Value,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    sync_warps,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from lamina.kernels.mlp.output import begin_stores, publish, rounded
from lamina.kernels.mlp.product import (
    Grid,
    Operands,
    allocate_operands,
    await_turn,
    columns_of,
    halves,
    load_tiles,
    place,
    product_layout,
)


class _Epilogue(NamedTuple):
    bias: gl.tensor
    source: Value
    """The activation's input, which forward may write and backward reads."""
    output: Value
    sums: gl.tensor
    staged: Value
    """Two blocks for each warpgroup."""
    arrived: Value
    num_rows: gl.tensor
    width: gl.tensor
    limit: gl.tensor
    alpha: gl.tensor
    offset: gl.tensor


@jit
def _packed(block: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Two values to an integer. Across a loop, each 16-bit value would take a whole register."""
    even, odd = gl.split(gl.reshape(block, [64, 32, 2]))
    CODE: gl.constexpr = "cvt.rn." + ("bf16" if dtype == gl.bfloat16 else "f16") + "x2.f32"
    return gl.inline_asm_elementwise(
        CODE + " $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, True, 1
    )


@jit
def _unpacked(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    pairs = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)
    return gl.convert_layout(gl.reshape(pairs, [64, 64]), product_layout(64), assert_trivial=True)


@jit
def _blocks(left: gl.tensor, right: gl.tensor, dtype: gl.constexpr, PAIRED: gl.constexpr) -> Value:
    """A tile's four blocks in the order of their use: a gate's is followed by its factor's."""
    first, second = halves(left)
    third, fourth = halves(right)
    if PAIRED:
        second, third = third, second
    return [_packed(block, dtype) for block in (first, second, third, fourth)]


@jit
def _activate(
    e: _Epilogue,
    first: gl.tensor,
    second: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    one, other = e.staged.index(2 * GROUP), e.staged.index(2 * GROUP + 1)
    if e.source is not None:
        begin_stores()
        one.store(first)
        if GATED:
            other.store(second)
        publish()
        tma_store(e.source, [row, column], one)
        if GATED:
            tma_store(e.source, [row, e.width + column], other)
    value = curve(first.to(gl.float32), e.limit, e.alpha, FUNCTION)[0]
    if GATED:
        value *= gate_factor(second.to(gl.float32), e.limit, e.offset, FUNCTION)[0]
    value = rounded(value, first.dtype)
    begin_stores()
    one.store(value)
    publish()
    tma_store(e.output, [row, column], one)


@jit
def _fetch(
    e: _Epilogue, row: gl.tensor, column: gl.tensor, GATED: gl.constexpr, GROUP: gl.constexpr
) -> None:
    begin_stores()
    mbarrier.expect(e.arrived.index(GROUP), (1 + GATED) * 64 * 128)
    for side in gl.static_range(1 + GATED):
        at = [row, side * e.width + column]
        tma_load(e.source, at, e.arrived.index(GROUP), e.staged.index(2 * GROUP + side))


@jit
def _replace(
    e: _Epilogue, staged: Value, grad: gl.tensor, row: gl.tensor, column: gl.tensor
) -> None:
    staged.store(rounded(grad, staged.dtype))
    if e.sums is not None:
        total = e.source.shape[1]
        at = e.sums + gl.cast(row // 64, gl.int64) * total + column
        at += gl.arange(0, 32, gl.SliceLayout(0, grad.type.layout))
        gl.store(at, gl.sum(grad, 0), row < e.num_rows)


@jit
def _differentiate(
    e: _Epilogue,
    block: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Replace the fetched inputs by their gradients, half at a time to spare registers."""
    grads = halves(block)
    for half in gl.static_range(2):
        grad, at = grads[half].to(gl.float32), column + 32 * half
        first = e.staged.index(2 * GROUP).slice(32 * half, 32, 1)
        x = first.load(grad.type.layout).to(gl.float32)
        value, slope = curve(x, e.limit, e.alpha, FUNCTION)
        if GATED:
            second = e.staged.index(2 * GROUP + 1).slice(32 * half, 32, 1)
            u = second.load(grad.type.layout).to(gl.float32)
            factor, factor_slope = gate_factor(u, e.limit, e.offset, FUNCTION)
            _replace(e, second, grad * (value * factor_slope), row, e.width + at)
            slope *= factor
        _replace(e, first, grad * slope, row, at)
    publish()
    for side in gl.static_range(1 + GATED):
        tma_store(e.output, [row, side * e.width + column], e.staged.index(2 * GROUP + side))


@jit
def _bias(e: _Epilogue, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    columns = first + gl.arange(0, 128, gl.SliceLayout(0, product_layout(128)))
    return gl.load(e.bias + columns, columns < end)[None, :]


@jit
def _work(
    ring: Operands,
    grid: Grid,
    e: _Epilogue,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    BACKWARD: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A multiplying warpgroup. Its last round has no products, and only finishes a tile."""
    DTYPE: gl.constexpr = e.staged.dtype
    PAIRED: gl.constexpr = GATED and not BACKWARD
    PARTS: gl.constexpr = 2 if PAIRED else 4
    nothing = gl.zeros([64, 128], gl.float32, product_layout(128))
    first, second, third, fourth = _blocks(nothing, nothing, DTYPE, PAIRED)
    turn, fetched, row, left = 0, 0, 0, e.width
    for tile in range(gl.program_id(0), grid.tiles + gl.num_programs(0), gl.num_programs(0)):
        steps, start = gl.where(tile < grid.tiles, grid.steps, 0), turn
        product = gl.zeros([64, 256], gl.float32, product_layout(256))
        for part in range(PARTS + 1):
            column = left + 64 * part
            due = (part < PARTS) & (column < e.width)
            if BACKWARD:
                if due:
                    _fetch(e, row, column, GATED, GROUP)
            # The warpgroups pause at different steps, so the tensor cores never do.
            end = start + gl.minimum((2 * part + 1 + GROUP) * steps // (2 * PARTS + 1), steps)
            for step in range(turn, end):
                stage = await_turn(ring.full, step)
                a, b = ring.a.index(stage).slice(64 * GROUP, 64), ring.b.index(stage)
                started = warpgroup_mma(
                    a, b if BACKWARD else b.permute((1, 0)), product, is_async=True
                )
                product = warpgroup_mma_wait(1, deps=[started])
                sync_warps()
                mbarrier.arrive(ring.free.index((step - 1) % 4), pred=step > start)
            turn = end
            if due:
                block = _unpacked(first, DTYPE)
                if BACKWARD:
                    mbarrier.wait(e.arrived.index(GROUP), fetched & 1)
                    _differentiate(e, block, row, column, FUNCTION, GATED, GROUP)
                else:
                    factor = _unpacked(second, DTYPE)
                    _activate(e, block, factor, row, column, FUNCTION, GATED, GROUP)
                fetched += 1
            if PAIRED:
                first, second = third, fourth
            else:
                first, second, third = second, third, fourth
        top, number = place(grid, gl.minimum(tile, grid.tiles - 1))
        left, right = columns_of(number, e.width, PAIRED)
        if e.bias is not None:
            biases = _bias(e, left, e.width), _bias(e, right, e.width * (1 + GATED))
        product = warpgroup_mma_wait(0, deps=[product])
        sync_warps()
        mbarrier.arrive(ring.free.index((turn - 1) % 4), pred=steps > 0)
        one, other = halves(product)
        if e.bias is not None:
            one, other = one + biases[0].to(gl.float32), other + biases[1].to(gl.float32)
        first, second, third, fourth = _blocks(one, other, DTYPE, PAIRED)
        row = top + 64 * GROUP
    tma_store_wait(0)


@jit(do_not_specialize=["num_rows", "steps", "band"])
def gemm_plain_activation(
    a: Value,
    b: Value,
    bias: gl.tensor,
    source: Value,
    output: Value,
    sums: gl.tensor,
    num_rows: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    band: gl.tensor,
    limit: gl.tensor,
    alpha: gl.tensor,
    offset: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> None:
    """In ``BACKWARD``, ``b`` is ``[depth, width]``, and ``output`` may be ``source``."""
    PAIRED: gl.constexpr = gl.constexpr(GATED and not BACKWARD)
    down, across = gl.cdiv(num_rows, 128), gl.cdiv(width, 128 if PAIRED else 256)
    grid, ring = Grid(down * across, down, across, steps, band), allocate_operands(a, b, 4)
    staged, arrived = allocate_tiles(a.dtype, 4, 64, 64), allocate_barriers(2, 1)
    e = _Epilogue(
        bias, source, output, sums, staged, arrived, num_rows, width, limit, alpha, offset
    )
    fence_async_shared()
    FIRST: gl.constexpr = gl.constexpr(0)
    SECOND: gl.constexpr = gl.constexpr(1)
    gl.warp_specialize(
        [
            (_work, (ring, grid, e, FUNCTION, GATED, BACKWARD, FIRST)),
            (_work, (ring, grid, e, FUNCTION, GATED, BACKWARD, SECOND)),
            (load_tiles, (ring, grid, a, b, width, PAIRED)),
        ],
        [4, 1],
        [240, 24],
    )
