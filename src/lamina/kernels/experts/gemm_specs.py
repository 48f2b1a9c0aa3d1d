"""Launches of the grouped GEMM.

Rows in 16 bits are one contiguous matrix. In FP8 they are a stack with a matrix for each tile of
128 rows, or its transpose, and with that matrix's scales. Weights are ``[outputs, inputs]``.
"""

from typing import NamedTuple

from lamina.common.formats import (
    BLOCK,
    PER_TENSOR,
    ROW_BLOCKS,
    SQUARE_BLOCKS,
    BlockShape,
    QuantFormat,
)
from lamina.kernels.attention.hopper.shim import TensorDescriptor, gl
from lamina.kernels.experts.gemm import multiply_experts
from lamina.kernels.experts.gemm_loads import EDGE, Sizes
from lamina.kernels.spec import KernelSpec, TensorMap, cached_spec, ceil_div

Shape = tuple[int, int]
_OPTIONS = {"num_warps": 4, "maxnreg": 168}  # the warpgroups then trade their registers


class Product(NamedTuple):
    """What both forms need to know of a call."""

    experts: int
    tiles: int
    """The tiles of rows that there is room for."""
    blocks: tuple[BlockShape, BlockShape]
    bits: int
    out_bits: int
    fast: bool
    processors: int


def _map(shape: list[int], strides: list[int], box: Shape, bits: int) -> TensorMap:
    block, layout = [1] * (len(shape) - 2) + [*box], gl.NVMMASharedLayout(128, bits, len(shape))
    fields = {"shape": shape, "strides": strides, "block_shape": block, "layout": layout}
    return TensorMap(TensorDescriptor, fields)


def _ragged(width: int, box: Shape, bits: int) -> TensorMap:
    """Contiguous rows, any run of which has its own bound: see attention's ``ragged_map``."""
    edge = EDGE.value
    return _map([edge + 1, edge + 1, edge, width], [2**34 - width, width, width, 1], box, bits)


def _matrices(shape: Shape, box: Shape, bits: int) -> TensorMap:
    """Contiguous matrices anywhere above the pointer: two axes step by 2**34 and by 16 bytes."""
    strides = [2**37 // bits, 128 // bits, shape[1], 1]
    return _map([EDGE.value, EDGE.value, *shape], strides, box, bits)


def _tiles(count: int, shape: Shape, box_rows: int) -> TensorMap:
    return _map([count, *shape], [shape[0] * shape[1], shape[1], 1], (box_rows, 128), 8)


def _scale_steps(block: BlockShape, shape: Shape) -> tuple[int, int, int]:
    """The distances between the scales of matrices, of column blocks, and of blocks of 128 rows."""
    fmt = QuantFormat("", block)
    count, stride = fmt.scale_count(*shape), fmt.scale_shape(*shape)[-1]
    return (count, stride, BLOCK) if block == ROW_BLOCKS else (count, 1, stride)


def _spec(
    product: Product, sizes: Sizes, tiles: int, maps: dict[str, TensorMap], **constants: bool
) -> KernelSpec:
    a_block, b_block = product.blocks
    # Shared memory holds a fourth stage, or buffers for a whole tile on its way out.
    promotes = product.bits == 8 and (a_block != PER_TENSOR or not product.fast)
    whole = promotes and b_block != SQUARE_BLOCKS
    stages, buffers = (3, 4) if whole else (4, 2)
    if b_block == ROW_BLOCKS:
        matrices = product.tiles if constants["REDUCES"] else product.experts
        fields = {"shape": [matrices * sizes.b_matrix], "strides": [1], "block_shape": [BLOCK]}
        layout = gl.NVMMASharedLayout(0, 32, 1)
        maps = {**maps, "b_scales": TensorMap(TensorDescriptor, {**fields, "layout": layout})}
    scalars = {
        **sizes._asdict(),
        **constants,
        "PROMOTES": promotes,
        "A_ROWS": a_block[0],
        "B_ROWS": b_block[0],
        "STAGES": stages,
        "BUFFERS": buffers,
    }
    grid = min(tiles, product.processors), 1, 1
    return KernelSpec(multiply_experts, grid, (), scalars, _OPTIONS, maps)


@cached_spec
def rows_spec(product: Product, n: int, stored: Shape, transposed: bool) -> KernelSpec:
    """``a @ b.T + bias``, ``n`` columns wide, with each expert's ``b`` of the shape ``stored``.

    With ``transposed`` it is ``a @ b``, in 16 bits only. Without ``offsets``, ``b`` is a stack.
    """
    bits, k, depth = product.bits, stored[not transposed], 1024 // product.bits
    sizes = Sizes(
        product.experts,
        product.tiles,
        0,
        n,
        ceil_div(k, depth),
        stored[0] * stored[1] * bits // 128,
        *_scale_steps(product.blocks[0], (BLOCK, k)),
        *_scale_steps(product.blocks[1], stored),
    )
    maps = {
        "a": _tiles(product.tiles, (BLOCK, k), 64) if bits == 8 else _ragged(k, (64, 64), bits),
        "b": _matrices(stored, (depth, 256) if transposed else (256, depth), bits),
        "out": _ragged(n, (64, 1024 // product.out_bits), product.out_bits),
    }
    constants = {"REDUCES": False, "TRANSPOSED": transposed, "ACCUMULATE": False}
    return _spec(product, sizes, product.tiles * ceil_div(n, 256), maps, **constants)


@cached_spec
def columns_spec(product: Product, m: int, n: int, accumulate: bool) -> KernelSpec:
    """``a.T @ b`` over each expert's rows, into matrices ``[m, n]``. FP8 operands come transposed.

    Without ``offsets``, ``out`` is a stack.
    """
    (a_block, b_block), down = product.blocks, ceil_div(m, BLOCK)
    a, b = (
        QuantFormat("", a_block).data_shape(m, BLOCK),
        QuantFormat("", b_block).data_shape(n, BLOCK),
    )
    sizes = Sizes(
        product.experts,
        product.tiles,
        down,
        n,
        0,
        m * n * product.out_bits // 128,
        *_scale_steps(a_block, a),
        *_scale_steps(b_block, b),
    )
    in_fp8 = product.bits == 8
    maps = {
        "a": _tiles(product.tiles, a, 64) if in_fp8 else _ragged(m, (64, 64), 16),
        "b": _tiles(product.tiles, b, 256) if in_fp8 else _ragged(n, (64, 256), 16),
        "out": _matrices((m, n), (64, 1024 // product.out_bits), product.out_bits),
    }
    constants = {"REDUCES": True, "TRANSPOSED": not in_fp8, "ACCUMULATE": accumulate}
    return _spec(product, sizes, product.experts * down * ceil_div(n, 256), maps, **constants)
