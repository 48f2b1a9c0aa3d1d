"""The experts' kernels on PyTorch tensors. Their twin is the dense path, run for each expert."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import Sink, expert_tiles
from lamina.kernels.experts import cast, gemm
from lamina.kernels.experts.tables import CHUNK, WRITE_NUMBERS, ends_of, table_size
from lamina.kernels.spec import KernelSpec
from lamina.pytorch.primitives.matmul import packed
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch

Matrices = Tensor | Sequence[Tensor]
"""One for each expert: a contiguous stack, or tensors of their own."""


class Blocks(NamedTuple):
    """How the rows are divided among the experts."""

    ends: Tensor
    experts: int
    tiles: int


def divide(sizes: Sequence[int], like: Tensor) -> Blocks:
    """Blocks of these sizes, on the device of ``like``."""
    experts = len(sizes)
    return Blocks(_table(ends_of(sizes), like), experts, expert_tiles(like.shape[0], experts))


def cast_rows(x: Tensor, blocks: Blocks, target: Target, step: int) -> Produced:
    """``x`` in the forms that expert 0's ``target`` asks for. ``step`` separates the slots."""
    ends, experts, tiles = blocks
    sink = target.sink._replace(plain=None)
    if sink.encoding is None and sink.sums is None:
        return Produced(x)
    _, rowwise, columnwise, sums = _produce(
        lambda *rest: cast.rows_spec(tiles, x.shape[1], experts, *rest),
        (packed(x), ends),
        target._replace(sink=sink),
        step,
        experts,
    )
    if sums is not None:
        spec = cast.sums_spec(x.shape[1], experts, len(sums) // tiles, sink.sums)
        (sums,) = launch(spec, sums, ends)
    return Produced(x if target.sink.plain else None, rowwise, columnwise, sums)


def cast_weights(
    weights: Sequence[Tensor], dtype: torch.dtype, target: Target, step: int
) -> Produced:
    """The same for the weights, rounded to ``dtype`` first. Each form is a stack."""
    shape, experts, weights = tuple(weights[0].shape), len(weights), _packed(weights)
    return _produce(
        lambda *rest: cast.weights_spec(shape, experts, DTYPE_NAMES[dtype], *rest),
        _locate(weights),
        target,
        step,
        experts,
    )


def multiply_rows(
    a: Operand,
    b: Any,
    blocks: Blocks,
    out: Tensor,
    bias: Tensor | None = None,
    fast: bool = False,
    transposed: bool = False,
) -> None:
    """Fill ``out`` with each block of ``a`` times the transpose of its expert's matrix.

    ``b`` is an Operand whose data are :data:`Matrices`. With ``transposed``, which is for 16 bits,
    the matrices are taken as they stand.
    """
    matrices = b.data if isinstance(b.data, Tensor) else _packed(b.data)
    lowest, offsets = _locate(matrices)
    product = _product(a, b, blocks, fast, out)
    spec = gemm.rows_spec(product, out.shape[1], tuple(lowest.shape[-2:]), transposed)
    bias = bias if bias is None else bias.contiguous()
    launch(spec, packed(a.data), lowest, out, blocks.ends, offsets, a.scale, b.scale, bias)


def multiply_columns(
    a: Operand, b: Operand, blocks: Blocks, out: Matrices, accumulate: bool, fast: bool
) -> None:
    """Write, or add, each expert's ``a.T @ b`` to its contiguous and aligned matrix of ``out``.

    FP8 operands are the transposes that a cast wrote.
    """
    lowest, offsets = _locate(out)
    spec = gemm.columns_spec(_product(a, b, blocks, fast, lowest), *lowest.shape[-2:], accumulate)
    launch(spec, packed(a.data), packed(b.data), lowest, blocks.ends, offsets, a.scale, b.scale)


def _product(a: Operand, b: Operand, blocks: Blocks, fast: bool, out: Tensor) -> gemm.Product:
    processors = capabilities(out.device).processors
    scalings = a.scaling, b.scaling
    return gemm.Product(blocks.experts, blocks.tiles, scalings, fast, out.itemsize, processors)


def _table(numbers: list[int], like: Tensor) -> Tensor:
    size = table_size(len(numbers))
    numbers += numbers[-1:] * (size - len(numbers))
    table = like.new_empty(size, dtype=torch.int64)
    for start in range(0, size, CHUNK):
        part = table[start:] if start else table
        launch(WRITE_NUMBERS, part, tuple(numbers[start : start + CHUNK]))
    return table


def _packed(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each contiguous and aligned. Nearly always they are, and then no Python loop runs."""
    aligned = math.gcd(*map(Tensor.data_ptr, matrices)) % 16 == 0
    if aligned and all(map(Tensor.is_contiguous, matrices)):
        return matrices
    return [*map(packed, matrices)]


def _locate(matrices: Matrices) -> tuple[Tensor, Tensor | None]:
    """The matrix with the lowest address, and the table of offsets from it, unless a stack."""
    if isinstance(matrices, Tensor):
        return matrices, None
    addresses = [*map(Tensor.data_ptr, matrices)]
    least = min(addresses)
    lowest = matrices[addresses.index(least)]
    return lowest, _table([(address - least) >> 4 for address in addresses], lowest)


def _produce(
    spec_for: Callable[[Sink, int, int], KernelSpec],
    inputs: tuple[Any, ...],
    target: Target,
    step: int,
    experts: int,
) -> Produced:
    sink, scales, amax, slot, _ = target
    scaling = sink.encoding.scaling if sink.encoding else ""
    if scaling == "current":
        scales, step = inputs[0].new_zeros(experts, dtype=torch.float32), 1
        launch(spec_for(Sink(), 0, step), *inputs, None, scales)
    return Produced.of(launch(spec_for(sink, slot, step), *inputs, scales, amax), scaling)
