"""The shapes that the experts' kernels give, for tracing. Real tensors take the dense path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import BLOCK, expert_tiles
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage


def divide(sizes: Sequence[int], like: Tensor) -> int:
    """All that shapes depend on: the number of experts."""
    return len(sizes)


def cast_rows(x: Tensor, experts: int, quantizer: Quantizer, step: int) -> QuantizedStorage:
    """One padded matrix, with a scale and a row of sums for each expert."""
    room = x.new_empty(expert_tiles(x.shape[0], experts) * BLOCK, x.shape[1])
    plain, rowwise, columnwise, sums = quantizer.reference(room)
    if columnwise is not None and quantizer.measures:
        columnwise = columnwise._replace(scale=x.new_empty(experts, dtype=torch.float32))
    return QuantizedStorage(
        None if plain is None else x, rowwise, columnwise, _stack(sums, experts)
    )


def cast_weights(
    weights: Sequence[Tensor], dtype: torch.dtype, quantizer: Quantizer, step: int
) -> QuantizedStorage:
    """A stack of each form."""
    (plain, *fp8, _), count = quantizer.reference(weights[0]), len(weights)
    stacks = (o and Operand(_stack(o.data, count), _stack(o.scale, count)) for o in fp8)
    return QuantizedStorage(_stack(plain, count), *stacks)  # type: ignore[arg-type]


def _fill(*arguments: Any, **options: Any) -> None:
    """The GEMMs write into tensors that their caller allocates."""


multiply_rows = multiply_columns = _fill


def _stack(one: Any, count: int) -> Any:
    return one if one is None else one.new_empty(count, *one.shape)
