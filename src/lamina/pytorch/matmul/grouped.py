"""The experts' kernels. Their reference is the dense path, run for each expert."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.formats import PER_TENSOR, Usage, expert_tiles
from lamina.kernels.spec import KernelSpec
from lamina.pytorch.matmul.dense import packed
from lamina.pytorch.quantization.quantizer import NOTHING, Quantizer, new_amax
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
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
    return Blocks(
        _table(kernels.experts.tables.ends_of(sizes), like),
        experts,
        expert_tiles(like.shape[0], experts),
    )


def divide_at(bounds: Tensor, rows: int) -> Blocks:
    """Blocks that end at the int64 ``bounds``, on the device, which are at most ``rows``."""
    (ends,) = launch(kernels.experts.tables.ends_spec(len(bounds)), bounds)
    return Blocks(ends, len(bounds), expert_tiles(rows, len(bounds)))


def cast_rows(
    x: Tensor, blocks: Blocks, quantizer: Quantizer, step: int, sources: Tensor | None = None
) -> QuantizedStorage:
    """``x`` in the forms that expert 0's ``quantizer`` asks for. ``step`` separates the slots.

    With int64 ``sources``, which is for FP8, the matrix is ``x[sources]``.
    """
    ends, experts, tiles = blocks
    usage = quantizer.usage._replace(plain=None)
    if usage.format is None and usage.sums is None:
        return QuantizedStorage(x)
    _, rowwise, columnwise, sums = _produce(
        lambda *rest: kernels.experts.cast.rows_spec(tiles, x.shape[1], experts, *rest),
        (packed(x), ends, sources),
        quantizer.using(plain=None),
        step,
        experts,
    )
    if sums is not None:
        spec = kernels.experts.cast.sums_spec(x.shape[1], experts, len(sums) // tiles, usage.sums)
        (sums,) = launch(spec, sums, ends)
    return QuantizedStorage(x if quantizer.usage.plain else None, rowwise, columnwise, sums)


def cast_weights(
    weights: Matrices, dtype: torch.dtype, quantizer: Quantizer, step: int
) -> QuantizedStorage:
    """The same for the weights, rounded to ``dtype`` first. Each form is a stack."""
    shape, experts, weights = tuple(weights[0].shape), len(weights), _packed(weights)
    return _produce(
        lambda *rest: kernels.experts.cast.weights_spec(shape, experts, DTYPE_NAMES[dtype], *rest),
        _locate(weights),
        quantizer,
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
    matrices = _packed(b.data)  # the table holds only addresses, so copies must outlive the launch
    lowest, offsets = _locate(matrices)
    product = _product(a, b, blocks, fast, out)
    spec = kernels.experts.gemm.rows_spec(
        product, out.shape[1], tuple(lowest.shape[-2:]), transposed
    )
    bias = bias if bias is None else bias.contiguous()
    launch(spec, packed(a.data), lowest, out, blocks.ends, offsets, a.scale, b.scale, bias)


def multiply_columns(
    a: Operand, b: Operand, blocks: Blocks, out: Matrices, accumulate: bool, fast: bool
) -> None:
    """Write, or add, each expert's ``a.T @ b`` to its contiguous and aligned matrix of ``out``.

    FP8 operands are the transposes that a cast wrote.
    """
    lowest, offsets = _locate(out)
    spec = kernels.experts.gemm.columns_spec(
        _product(a, b, blocks, fast, lowest), *lowest.shape[-2:], accumulate
    )
    launch(spec, packed(a.data), packed(b.data), lowest, blocks.ends, offsets, a.scale, b.scale)


def _product(
    a: Operand, b: Operand, blocks: Blocks, fast: bool, out: Tensor
) -> "kernels.experts.gemm.Product":
    processors = capabilities(out.device).processors
    formats = (a.block, b.block), a.scale is not None
    return kernels.experts.gemm.Product(
        blocks.experts, blocks.tiles, *formats, fast, out.itemsize, processors
    )


def _table(numbers: list[int], like: Tensor) -> Tensor:
    size = kernels.experts.tables.table_size(len(numbers))
    numbers += numbers[-1:] * (size - len(numbers))
    table = like.new_empty(size, dtype=torch.int64)
    for start in range(0, size, kernels.experts.tables.CHUNK):
        part = table[start:] if start else table
        launch(
            kernels.experts.tables.WRITE_NUMBERS,
            part,
            tuple(numbers[start : start + kernels.experts.tables.CHUNK]),
        )
    return table


def _packed(matrices: Matrices) -> Matrices:
    """Each contiguous and aligned. Nearly always they are, and then no Python loop runs."""
    if isinstance(matrices, Tensor):
        return packed(matrices)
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
    spec_for: Callable[[Usage, int, int], KernelSpec],
    inputs: tuple[Any, ...],
    quantizer: Quantizer,
    step: int,
    experts: int,
) -> QuantizedStorage:
    usage, scales, slot, measured = quantizer.usage, quantizer.scales, quantizer.slot, None
    if quantizer.measures:
        measured = new_amax(inputs[0], experts)
        launch(spec_for(NOTHING, slot, step), *inputs, scales, measured, None)
    outputs = launch(spec_for(usage, slot, step), *inputs, scales, measured, quantizer.amax)
    return QuantizedStorage.of(outputs, usage.format.block if usage.format else PER_TENSOR)
