"""A persistent FP8 GEMM whose epilogue runs beside the next tile's products.

One warp loads, and two warpgroups multiply 64 rows each of a 128x256 tile. They round the result,
and hand it to a third warpgroup through shared memory.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.memory import allocate_barriers, allocate_tiles
from lamina.kernels.attention.hopper.shim import (
    Value,
    constexpr_function,
    gl,
    jit,
    mbarrier,
    sync_warps,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from lamina.kernels.mlp.output import Scaling, rounded

_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Operands(NamedTuple):
    """A ring of 128 bytes of the reduction for each row of both factors."""

    a: Value
    b: Value
    full: Value
    free: Value


class Grid(NamedTuple):
    """The tiles in all and in each direction, and the steps of each one's reduction."""

    tiles: gl.tensor
    down: gl.tensor
    across: gl.tensor
    steps: gl.tensor
    band: gl.tensor
    """The rows of tiles that go through the columns together."""


class Handoff(NamedTuple):
    """Each multiplying warpgroup's result, in four blocks of 64 columns, and its two barriers."""

    blocks: Value
    full: Value
    free: Value


@constexpr_function
def product_layout(columns: int, bits: int = 16) -> object:
    """How a warpgroup holds 64 rows of a product of factors with so many ``bits``."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@jit
def allocate_operands(a: Value, b: Value, STAGES: gl.constexpr) -> Operands:
    """For the boxes of these two descriptors. That of ``b`` is half a tile, unless transposed."""
    DEPTH: gl.constexpr = a.block_shape[1]
    SHAPE: gl.constexpr = [STAGES, DEPTH, 256] if b.block_shape[1] == 256 else [STAGES, 256, DEPTH]
    return Operands(
        gl.allocate_shared_memory(a.dtype, [STAGES, 128, DEPTH], a.layout),
        gl.allocate_shared_memory(b.dtype, SHAPE, b.layout),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 2),
    )


@jit
def place(grid: Grid, tile: gl.tensor) -> Value:
    """A tile's first row, and its number among the tiles of those rows."""
    first, inside = tile // (grid.band * grid.across) * grid.band, tile % (grid.band * grid.across)
    height = gl.minimum(grid.down - first, grid.band)
    return (first + inside % height) * 128, inside // height


@jit
def await_turn(barriers: Value, turn: gl.tensor) -> gl.tensor:
    """Wait for use number ``turn`` of a ring of barriers, and give its place in the ring."""
    stage = turn % barriers.shape[0]
    mbarrier.wait(barriers.index(stage), turn // barriers.shape[0] & 1)
    return stage


@jit
def end_turn(barriers: Value, turn: gl.tensor) -> None:
    """Arrive at use number ``turn`` of a ring of barriers."""
    sync_warps()  # one thread arrives for all, and the compiler does not always hold it back
    mbarrier.arrive(barriers.index(turn % barriers.shape[0]))


@jit
def halves(x: gl.tensor) -> Value:
    """The left and the right half of a warpgroup's rows, in the registers that they are in."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = gl.split(gl.permute(gl.reshape(x, [64, 2, HALF]), [0, 2, 1]))
    left = gl.convert_layout(left, product_layout(HALF), assert_trivial=True)
    return left, gl.convert_layout(right, product_layout(HALF), assert_trivial=True)


@jit
def _multiply(ring: Operands, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr) -> Value:
    """Both halves of a warpgroup's rows of a tile, summed by the tensor cores.

    With four warpgroups, ptxas has too few registers for one instruction over 256 columns.
    """
    left = gl.zeros([64, 128], gl.float32, product_layout(128, 8))
    right, previous = left, 0
    for step in range(steps):
        stage = await_turn(ring.full, turn)
        a, b = ring.a.index(stage).slice(GROUP * 64, 64), ring.b.index(stage)
        one = warpgroup_mma(a, b.slice(0, 128).permute((1, 0)), left, is_async=True)
        other = warpgroup_mma(a, b.slice(128, 128).permute((1, 0)), right, is_async=True)
        left, right = warpgroup_mma_wait(2, deps=[one, other])
        sync_warps()
        mbarrier.arrive(ring.free.index(previous), pred=step > 0)
        previous, turn = stage, turn + 1
    left, right = warpgroup_mma_wait(0, deps=[left, right])
    end_turn(ring.free, turn - 1)
    left = gl.convert_layout(left, product_layout(128), assert_trivial=True)
    return left, gl.convert_layout(right, product_layout(128), assert_trivial=True)


@jit
def _multiply_precisely(
    ring: Operands, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> Value:
    """The same, but the tensor cores, which drop bits, sum only 128 terms, as in cuBLASLt.

    One warpgroup adds while the other multiplies.
    """
    LAYOUT: gl.constexpr = product_layout(128, 8)
    left = gl.zeros([64, 128], gl.float32, LAYOUT)
    right, part = left, left
    for _ in range(steps):
        stage = await_turn(ring.full, turn)
        a, b = ring.a.index(stage).slice(GROUP * 64, 64), ring.b.index(stage)
        part = warpgroup_mma(a, b.slice(0, 128).permute((1, 0)), part, use_acc=False)
        left += part
        part = warpgroup_mma(a, b.slice(128, 128).permute((1, 0)), part, use_acc=False)
        end_turn(ring.free, turn)
        right += part
        turn += 1
    left = gl.convert_layout(left, product_layout(128), assert_trivial=True)
    return left, gl.convert_layout(right, product_layout(128), assert_trivial=True)


@jit
def allocate_handoff(DTYPE: gl.constexpr) -> Handoff:
    """Room for one tile."""
    return Handoff(
        allocate_tiles(DTYPE, 8, 64, 64), allocate_barriers(2, 1), allocate_barriers(2, 1)
    )


@jit
def columns_of(number: gl.tensor, width: gl.tensor, PAIRED: gl.constexpr) -> Value:
    """Where a tile's halves begin: side by side, or ``PAIRED`` as a gate and its factor."""
    left = number * (128 if PAIRED else 256)
    return left, left + (width if PAIRED else 128)


@jit
def load_tiles(
    ring: Operands, grid: Grid, a: Value, b: Value, width: gl.tensor, PAIRED: gl.constexpr
) -> None:
    """The loading warp."""
    STAGES: gl.constexpr = ring.free.shape[0]
    DEPTH: gl.constexpr = a.block_shape[1]
    turn = 0
    for tile in range(gl.program_id(0), grid.tiles, gl.num_programs(0)):
        row, number = place(grid, tile)
        left, right = columns_of(number, width, PAIRED)
        for at in range(0, grid.steps * DEPTH, DEPTH):
            stage = await_turn(ring.free, turn + STAGES)  # a new barrier passes an odd lap
            full = ring.full.index(stage)
            mbarrier.expect(full, 384 * 128)
            tma_load(a, [row, at], full, ring.a.index(stage))
            if b.block_shape[1] == 256:
                tma_load(b, [at, left], full, ring.b.index(stage))
            else:
                tma_load(b, [left, at], full, ring.b.index(stage).slice(0, 128))
                tma_load(b, [right, at], full, ring.b.index(stage).slice(128, 128))
            turn += 1


@jit
def multiply_tiles(
    ring: Operands,
    grid: Grid,
    handoff: Handoff,
    scaling: Scaling,
    bias: gl.tensor,
    width: gl.tensor,
    PAIRED: gl.constexpr,
    PRECISE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A multiplying warpgroup."""
    done = 0
    unscale = gl.load(scaling.a) * gl.load(scaling.b)
    for tile in range(gl.program_id(0), grid.tiles, gl.num_programs(0)):
        if bias is not None:
            left, right = columns_of(place(grid, tile)[1], width, PAIRED)
            columns = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
            columns += gl.where(columns < 128, left, right - 128)
            added = gl.load(bias + columns, columns < width * (1 + PAIRED))
        if PRECISE:
            sides = _multiply_precisely(ring, done * grid.steps, grid.steps, GROUP)
        else:
            sides = _multiply(ring, done * grid.steps, grid.steps, GROUP)
        if bias is not None:  # spread over the threads until now, to spare registers
            biases = gl.allocate_shared_memory(added.dtype, [256], _VECTOR, added)
        mbarrier.wait(handoff.free.index(GROUP), (done & 1) ^ 1)
        for side in gl.static_range(2):
            values = sides[side] * unscale
            if bias is not None:
                own = biases.slice(side * 128, 128).load(gl.SliceLayout(0, values.type.layout))
                values += own.to(gl.float32)[None, :]
            blocks = halves(rounded(values, handoff.blocks.dtype))
            for block in gl.static_range(2):
                handoff.blocks.index(4 * GROUP + 2 * side + block).store(blocks[block])
        end_turn(handoff.full, gl.to_tensor(GROUP))
        done += 1  # noqa: SIM113
