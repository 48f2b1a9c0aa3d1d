"""How a ``QuantizedTensor`` enters the linear path, which takes only ordinary tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import ROW_BLOCKS, BlockShape
from lamina.pytorch.quantization.registry import quantizer_of
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.operator import is_traced


def stage_inputs(
    weight: QuantizedTensor, key: str, upstream: Sequence[Tensor | None]
) -> tuple[Tensor, tuple[Any, ...]]:
    """A Stage's ``weight`` and its four ``cached`` fields, under the settings ``key``.

    ``upstream`` is all that the GEMM's input depends on. Where the GEMM cannot take the stored
    bytes, it gets the decoded weight, and treats it like any other.
    """
    dgrad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in upstream)
    if not _takes_bytes(key, weight._format.block, dgrad):
        return weight.dequantize(), (None,) * 4
    fp8, scale = weight._fp8, weight._scale
    transposed: Any = None, None
    if dgrad:
        operand = weight._operand._replace(scale=scale.clone())
        transposed = quantizer_of(operand).transpose(operand)
    return _Outline.apply(weight) if is_traced(fp8) else weight, (fp8, scale, *transposed[:2])


@torch.compiler.assume_constant_result
def _takes_bytes(key: str, stored: BlockShape, dgrad: bool) -> bool:
    precision = SETTINGS[key].precision
    if precision.weight is None or (dgrad and (precision.gradient is None or stored == ROW_BLOCKS)):
        return False
    return stored == precision.weight.block


class _Outline(torch.autograd.Function):
    """A tensor without values that has the weight's shape, and takes its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: QuantizedTensor) -> Tensor:
        return weight._scale.new_empty_strided(weight.shape, (0, 0), dtype=weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
