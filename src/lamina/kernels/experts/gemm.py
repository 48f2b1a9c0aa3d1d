"""Hopper's grouped GEMMs. The copy engine checks every bound, so no expert sees another's values.

Output and input gradient are uneven in their rows, and the weights' gradient in its reduction.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from lamina.common.formats import BLOCK, PER_TENSOR, BlockShape, QuantFormat
from lamina.kernels.experts.tables import count_tiles, owner, span, table_size
from lamina.kernels.spec import KernelSpec, TensorMap, cached_spec, ceil_div


class Tiling(NamedTuple):
    """A tile has 128 rows, and steps through the reduction 128 bytes at a time."""

    parts: int
    """The products side by side in a tile. Promoting them in turn takes fewer registers."""
    columns: int
    """The width of a part."""
    warps: int
    stages: int
    resident: int
    """The programs on a multiprocessor, which share all tiles; with 0, each tile has its own."""
    piece: int
    """The bytes of a row that are stored at once."""


TILINGS = {
    ("rows", "16-bit"): Tiling(1, 256, 8, 4, 1, 256),
    ("rows", "fast"): Tiling(1, 256, 8, 4, 1, 256),
    ("rows", "precise"): Tiling(1, 128, 4, 3, 0, 128),
    ("rows", "blocked"): Tiling(2, 128, 8, 4, 0, 256),
    ("columns", "16-bit"): Tiling(1, 256, 8, 3, 1, 512),
    ("columns", "fast"): Tiling(1, 256, 8, 4, 1, 256),
    ("columns", "precise"): Tiling(1, 128, 4, 3, 2, 128),
    ("columns", "blocked"): Tiling(2, 128, 8, 4, 0, 256),
}
"""Chosen on ``lamina bench experts``. Block scales need parts of 128 columns."""


class Product(NamedTuple):
    """What both kernels need to know of a call. The weights are ``[outputs, inputs]``."""

    experts: int
    tiles: int
    """The tiles of rows that there is room for."""
    blocks: tuple[BlockShape, BlockShape]
    in_fp8: bool
    fast: bool
    out_bytes: int
    processors: int


@triton.jit
def _visit(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A tile's place. Bands of 8 rows keep what the multiprocessors share within L2."""
    top, within = index // (8 * across) * 8, index % (8 * across)
    height = tl.maximum(tl.minimum(down - top, 8), 1)
    return top + within % height, within // height


@triton.jit
def _load_rows(
    source: tl.tensor, first: tl.tensor, count: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """A box of the ``count`` rows from ``first`` on of a :func:`_ragged` map; zeros beyond them."""
    box = source.load([2**30, first + count, 2**30 - count + row, column])
    return box.reshape(box.shape[2], box.shape[3])


@triton.jit
def _address(offsets: tl.tensor, expert: tl.tensor, units: tl.tensor) -> tl.tuple:
    """The first two coordinates of an expert's matrix in a :func:`_matrices` map."""
    if offsets is None:
        offset = expert.to(tl.int64) * units
    else:
        offset = tl.load(offsets + expert)
    return (offset >> 30).to(tl.int32), (offset & (2**30 - 1)).to(tl.int32)


@triton.jit
def _block_scales(
    scale: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """The inverse scales of 128 rows of an operand, which lie along ``AXIS`` of the product."""
    if BLOCK_ROWS > 1:
        found = tl.load(scale + first // 128 * stride + block, live, 0.0)
    else:
        found = tl.load(scale + block * stride + first + tl.arange(0, 128), live, 0.0)
        found = tl.expand_dims(found, 1 - AXIS)
    return found


@triton.jit
def _add(total: tl.tensor, a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """FP8 tensor cores sum in about 14 bits, so a precise product leaves them at every step."""
    return total + tl.dot(a, b) if KIND == "precise" else tl.dot(a, b, total)


@triton.jit
def _store(
    out: tl.tensor,
    far: tl.tensor,
    near: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    total: tl.tensor,
    PIECES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Storing blocks of columns in turn leaves more shared memory to the operands."""
    if PIECES > 1:
        left, right = total.reshape(128, 2, total.shape[1] // 2).permute(0, 2, 1).split()
        _store(out, far, near, row, column, left, PIECES // 2, ADD)
        _store(out, far, near, row, column + left.shape[1], right, PIECES // 2, ADD)
    elif ADD:
        out.atomic_add([far, near, row, column], total.to(out.dtype).reshape(out.block_shape))
    else:
        out.store([far, near, row, column], total.to(out.dtype).reshape(out.block_shape))


@triton.jit
def multiply_expert_rows(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    offsets: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    b_units: tl.tensor,
    b_scales: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    A_BLOCK_ROWS: tl.constexpr,
    B_BLOCK_ROWS: tl.constexpr,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    FLATTEN: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    down, across = count_tiles(ends, SIZE), tl.cdiv(n, PARTS * COLUMNS)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=FLATTEN):
        tile, column = _visit(index, down, across)
        expert = owner(ends, tile, SIZE)
        first_row, count, first_tile = span(ends, expert)
        row, column = (tile - first_tile) * 128, column * PARTS * COLUMNS
        start = first_row if a_scale is None else first_tile * 128
        far, near = _address(offsets, expert, b_units)
        steps, totals = tl.cdiv(k, DEPTH), (tl.zeros((128, COLUMNS), tl.float32),) * PARTS
        tl.assume(steps > 0)
        for step in range(steps):
            x = _load_rows(a, start, count, row, step * DEPTH)
            sums: tl.tuple = ()
            for part in tl.static_range(PARTS):
                edge = column + part * COLUMNS
                if TRANSPOSED:
                    weight = b.load([far, near, step * DEPTH, edge]).reshape(DEPTH, COLUMNS)
                else:
                    weight = b.load([far, near, edge, step * DEPTH]).reshape(COLUMNS, DEPTH).T
                if KIND == "blocked":
                    own = b_scale + expert * b_scales
                    left = _block_scales(a_scale, a_stride, tile * 128, step, True, A_BLOCK_ROWS, 0)
                    right = _block_scales(own, b_stride, edge, step, edge < n, B_BLOCK_ROWS, 1)
                    sums += (totals[part] + tl.dot(x, weight) * (left * right),)
                else:
                    sums += (_add(totals[part], x, weight, KIND),)
            totals = sums
        for part in tl.static_range(PARTS):
            total, edge = totals[part], column + part * COLUMNS
            if KIND == "fast" or KIND == "precise":
                total = total * tl.load(a_scale + expert) * tl.load(b_scale + expert)
            if bias is not None:
                columns = edge + tl.arange(0, COLUMNS)
                total += tl.load(bias + expert * n + columns, columns < n).to(tl.float32)[None, :]
            _store(out, 2**30, first_row + count, 2**30 - count + row, edge, total, PIECES, False)


@triton.jit
def multiply_expert_columns(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    offsets: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    experts: tl.tensor,
    out_units: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    ACCUMULATE: tl.constexpr,
    A_BLOCK_ROWS: tl.constexpr,
    B_BLOCK_ROWS: tl.constexpr,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    down, across = tl.cdiv(m, 128), tl.cdiv(n, PARTS * COLUMNS)
    tiles = down * across
    for index in tl.range(tl.program_id(0), experts * tiles, tl.num_programs(0), flatten=FLATTEN):
        expert = tl.minimum(index // tiles, experts - 1)
        row, column = _visit(index % tiles, down, across)
        row, column = row * 128, column * PARTS * COLUMNS
        first_row, count, first_tile = span(ends, expert)
        # An expert without rows takes one step, outside the operands, where they read as zeros.
        steps, live = tl.maximum(tl.cdiv(count, DEPTH), 1), count > 0
        first_tile = tl.where(live, first_tile, -1)
        tl.assume(steps > 0)
        totals = (tl.zeros((128, COLUMNS), tl.float32),) * PARTS
        for step in range(steps):
            block = first_tile + step
            if a_scale is None:
                grad = _load_rows(a, first_row, count, step * DEPTH, row).T
            else:
                grad = a.load([row, block * 128])
            sums: tl.tuple = ()
            for part in tl.static_range(PARTS):
                edge = column + part * COLUMNS
                if a_scale is None:
                    x = _load_rows(b, first_row, count, step * DEPTH, edge)
                else:
                    x = b.load([edge, block * 128]).T
                if KIND == "blocked":
                    left = _block_scales(a_scale, a_stride, row, block, live, A_BLOCK_ROWS, 0)
                    inside = live & (edge < n)
                    right = _block_scales(b_scale, b_stride, edge, block, inside, B_BLOCK_ROWS, 1)
                    sums += (totals[part] + tl.dot(grad, x) * (left * right),)
                else:
                    sums += (_add(totals[part], grad, x, KIND),)
            totals = sums
        far, near = _address(offsets, expert, out_units)
        for part in tl.static_range(PARTS):
            total = totals[part]
            if KIND == "fast" or KIND == "precise":
                total *= tl.load(a_scale + expert, live, 0.0)
                total *= tl.load(b_scale + expert, live, 0.0)
            _store(out, far, near, row, column + part * COLUMNS, total, PIECES, ACCUMULATE)


def _map(shape: list[int], strides: list[int], box: tuple[int, int]) -> TensorMap:
    block = [1] * (len(shape) - 2) + list(box)
    return TensorMap(TensorDescriptor, {"shape": shape, "strides": strides, "block_shape": block})


def _ragged(width: int, box: tuple[int, int]) -> TensorMap:
    """Contiguous rows, any run of which has its own bound: see attention's ``ragged_map``."""
    return _map([2**30 + 1, 2**30 + 1, 2**30, width], [2**34 - width, width, width, 1], box)


def _matrices(shape: tuple[int, int], itemsize: int, box: tuple[int, int]) -> TensorMap:
    """Contiguous matrices anywhere above the pointer: two axes step by 2**34 and by 16 bytes."""
    return _map([2**30, 2**30, *shape], [2**34 // itemsize, 16 // itemsize, shape[1], 1], box)


def _scale_stride(block: BlockShape, rows: int, columns: int) -> int:
    return QuantFormat("", block).scale_shape(rows, columns)[-1]


def _plan(uneven: str, product: Product) -> tuple[Tiling, dict[str, object], int, int]:
    """The tiling, the constants that both kernels take, and the depth and width of their copies."""
    a_block, b_block = product.blocks
    kind = "blocked" if a_block != PER_TENSOR else "fast" if product.fast else "precise"
    kind = kind if product.in_fp8 else "16-bit"
    tiling = TILINGS[uneven, kind]
    depth, piece = 128 if product.in_fp8 else 64, tiling.piece // product.out_bytes
    constants = {
        "A_BLOCK_ROWS": a_block[0],
        "B_BLOCK_ROWS": b_block[0],
        "KIND": kind,
        "PARTS": tiling.parts,
        "COLUMNS": tiling.columns,
        "DEPTH": depth,
        "PIECES": tiling.columns // piece,
        "FLATTEN": tiling.resident > 0,
    }
    return tiling, constants, depth, piece


def _spec(
    kernel: object,
    tiling: Tiling,
    tiles: int,
    product: Product,
    scalars: dict[str, object],
    maps: dict[str, TensorMap],
) -> KernelSpec:
    programs = min(tiles, tiling.resident * product.processors or tiles)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return KernelSpec(kernel, (programs, 1, 1), (), scalars, options, maps)


@cached_spec
def rows_spec(product: Product, n: int, stored: tuple[int, int], transposed: bool) -> KernelSpec:
    """``a @ b.T + bias``, ``n`` columns wide, with each expert's ``b`` of the shape ``stored``.

    With ``transposed`` it is ``a @ b``, in 16 bits only. Without ``offsets``, ``b`` is a stack.
    """
    tiling, constants, depth, piece = _plan("rows", product)
    a_block, b_block = product.blocks
    k, itemsize = stored[not transposed], 128 // depth
    scalars = {
        "n": n,
        "k": k,
        "b_units": stored[0] * stored[1] * itemsize // 16,
        "b_scales": QuantFormat("", b_block).scale_count(*stored),
        "a_stride": _scale_stride(a_block, product.tiles * BLOCK, k),
        "b_stride": _scale_stride(b_block, *stored),
        "TRANSPOSED": transposed,
        "SIZE": table_size(product.experts),
        **constants,
    }
    box = (depth, tiling.columns) if transposed else (tiling.columns, depth)
    maps = {
        "a": _ragged(k, (BLOCK, depth)),
        "b": _matrices(stored, itemsize, box),
        "out": _ragged(n, (BLOCK, piece)),
    }
    tiles = product.tiles * ceil_div(n, tiling.parts * tiling.columns)
    return _spec(multiply_expert_rows, tiling, tiles, product, scalars, maps)


@cached_spec
def columns_spec(product: Product, m: int, n: int, accumulate: bool) -> KernelSpec:
    """``a.T @ b`` over each expert's rows, into matrices ``[m, n]``. FP8 operands come transposed.

    Without ``offsets``, ``out`` is a stack.
    """
    tiling, constants, depth, piece = _plan("columns", product)
    (a_block, b_block), k = product.blocks, product.tiles * BLOCK
    scalars = {
        "m": m,
        "n": n,
        "experts": product.experts,
        "out_units": m * n * product.out_bytes // 16,
        "a_stride": _scale_stride(a_block, m, k),
        "b_stride": _scale_stride(b_block, n, k),
        "ACCUMULATE": accumulate,
        **constants,
    }
    maps = {
        name: _map([rows, k], [k, 1], (box, depth))
        if product.in_fp8
        else _ragged(rows, (depth, box))
        for name, rows, box in (("a", m, BLOCK), ("b", n, tiling.columns))
    }
    maps["out"] = _matrices((m, n), product.out_bytes, (BLOCK, piece))
    tiles = product.experts * ceil_div(m, BLOCK) * ceil_div(n, tiling.parts * tiling.columns)
    return _spec(multiply_expert_columns, tiling, tiles, product, scalars, maps)
