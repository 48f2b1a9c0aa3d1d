"""Copies that stop at the end of a sequence, and the barriers and notes that warps share."""

from typing import NamedTuple

from lamina.kernels.attention.hopper.shim import (
    TensorDescriptor,
    Value,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    sync_warps,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
)
from lamina.kernels.spec import TensorMap, cached_spec

_EDGE = gl.constexpr(2**30)
NOTES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@cached_spec
def ragged_map(
    extents: tuple[int, int], strides: tuple[int, int], box: tuple[int, int], bits: int = 16
) -> TensorMap:
    """A view in which any run of rows has its own bound, checked by the copy engine.

    Reads past the bound give zeros and writes past it are dropped, so a sequence never meets its
    neighbour's values. ``extents`` counts batches and columns, ``strides`` steps over batches and
    rows, and ``box`` is the rows and columns of one copy.

    The row is split over three axes, as in ``triton.tools.ragged_tma``. One ends at ``_EDGE`` and
    does the checking, one slides that end to the end of the run, and one takes ``_EDGE`` rows
    off again by wrapping around 2**64.
    """
    (batches, columns), (batch_stride, row_stride) = extents, strides
    fields = {
        "shape": [_EDGE.value + 1, batches, _EDGE.value, _EDGE.value, columns],
        "strides": [2**34 - row_stride, batch_stride or row_stride, row_stride, row_stride, 1],
        "block_shape": [1, 1, 1, *box],
        "layout": gl.NVMMASharedLayout(128, bits, rank=5),
    }
    return TensorMap(TensorDescriptor, fields)


def table_map(shape: list[int], strides: list[int], box: tuple[int, int], bits: int) -> TensorMap:
    """A plain view of four axes. ``box`` spans the last two."""
    layout = gl.NVMMASharedLayout(128, bits, rank=4)
    fields = {"shape": shape, "strides": strides, "block_shape": [1, 1, *box], "layout": layout}
    return TensorMap(TensorDescriptor, fields)


@jit
def locate(batch: gl.tensor, end: gl.tensor, row: gl.tensor, column: gl.tensor) -> Value:
    """Coordinates in a ragged map. ``row`` counts from the run's ``end``, so it is negative."""
    return gl.to_tensor(_EDGE), batch, end, _EDGE + row, column


@constexpr_function
def accumulator_layout(columns: int) -> object:
    """How a warpgroup holds the 64 rows of a product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@jit
def as_operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """``x``, left in its registers, as the left factor of a product with ``COLUMNS`` columns."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2)
    return gl.convert_layout(x, layout, assert_trivial=True)


@jit
def start_product(a: Value, b: Value) -> Value:
    """Start multiplying ``a``, which has 64 rows, by ``b``, which is in shared memory."""
    COLUMNS: gl.constexpr = b.shape[1]
    unused = gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS))
    return warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@jit
def allocate_tiles(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> Value:
    """Shared memory that both the copy engine and the tensor cores can read."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Value:
    """Barriers whose phase ends after ``ARRIVALS`` arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@jit
def await_turn(barriers: Value, turn: gl.tensor, pred: gl.tensor = True) -> None:
    """Wait for use number ``turn`` of a ring of barriers. The lap before the first has ended."""
    COUNT: gl.constexpr = barriers.shape[0]
    gl.static_assert(COUNT & (COUNT - 1) == 0)
    mbarrier.wait(barriers.index(turn & (COUNT - 1)), ((turn & COUNT) != 0).to(gl.int32), pred)


@jit
def end_turn(barriers: Value, turn: gl.tensor) -> None:
    """Arrive at use number ``turn`` of a ring of barriers."""
    sync_warps()  # one thread arrives for all, and the compiler does not always hold it back
    mbarrier.arrive(barriers.index(turn & (barriers.shape[0] - 1)))


class Ring(NamedTuple):
    """Buffers that one warp fills in turn and the warpgroups read."""

    tiles: Value
    full: Value
    free: Value


@jit
def allocate_ring(source: Value, STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """A ring for the boxes of the map ``source``."""
    tiles = allocate_tiles(source.dtype, STAGES, source.block_shape[-2], source.block_shape[-1])
    return Ring(tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, READERS))


@jit
def stage(ring: Ring, turn: gl.tensor) -> Value:
    """The buffer of use number ``turn``."""
    return ring.tiles.index(turn & (ring.full.shape[0] - 1))


@jit
def await_space(ring: Ring, turn: gl.tensor) -> None:
    """Wait until the readers have finished with the buffer that ``turn`` will overwrite."""
    await_turn(ring.free, turn - ring.free.shape[0])


@jit
def fill(ring: Ring, turn: gl.tensor, source: Value, at: Value) -> None:
    """Start the copy for ``turn``. Whoever sees it end also sees this warp's earlier stores."""
    full = ring.full.index(turn & (ring.full.shape[0] - 1))
    mbarrier.expect(full, source.block_type.nbytes)
    tma_load(source, at, full, stage(ring, turn))


@jit
def hand_over(buffer: Value, values: gl.tensor, PENDING: gl.constexpr = 0) -> None:
    """Store ``values`` for the copy engine, once it has read all but its last ``PENDING`` boxes."""
    tma_store_wait(PENDING)
    sync_warps()
    buffer.store(values)
    fence_async_shared()
    sync_warps()


@jit
def write_out(target: Value, at: Value, buffer: Value, values: gl.tensor) -> None:
    """Start a copy of ``values`` to global memory, by way of ``buffer``."""
    hand_over(buffer, values.to(target.dtype))
    tma_store(target, at, buffer)


@jit
def allocate_notes(COUNT: gl.constexpr) -> Value:
    """Whole numbers in shared memory. Reading one when it is needed saves a register."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], NOTES)


@jit
def write_notes(notes: Value, first: gl.tensor, values: Value) -> None:
    """Store ``values`` from index ``first`` on. The caller is a single warp."""
    for i in gl.static_range(len(values)):
        note = gl.full([1], values[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        notes.index(first + i).store(note)


@jit
def read_note(notes: Value, index: gl.tensor) -> gl.tensor:
    """One note, as a scalar."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(notes.index(index).load(layout), 0)
