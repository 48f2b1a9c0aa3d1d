"""How a ``QuantizedTensor`` enters the linear path, which takes only ordinary tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import BLOCK
from lamina.pytorch.primitives.transpose import transpose_fp8
from lamina.pytorch.quant.tensor import QuantizedTensor
from lamina.pytorch.runtime.operator import is_traced
from lamina.pytorch.runtime.scope import SETTINGS


def stage_inputs(
    weight: QuantizedTensor, key: str, upstream: Sequence[Tensor | None]
) -> tuple[Tensor, tuple[Any, ...]]:
    """A Stage's ``weight`` and its four ``cached`` fields, under the settings ``key``.

    ``upstream`` is all that the GEMM's input depends on. Where the GEMM cannot take the stored
    bytes, it gets the decoded weight, and treats it like any other.
    """
    dgrad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in upstream)
    if not _takes_bytes(key, weight._encoding.scaling, dgrad):
        return weight.dequantize(), (None,) * 4
    fp8, scale = weight._fp8, weight._scale
    transposed = (transpose_fp8(fp8), _transposed_scale(weight)) if dgrad else (None, None)
    return _Outline.apply(weight) if is_traced(fp8) else weight, (fp8, scale, *transposed)


@torch.compiler.assume_constant_result
def _takes_bytes(key: str, stored: str, dgrad: bool) -> bool:
    precision = SETTINGS[key].precision
    if precision.weight is None or (dgrad and (precision.gradient is None or stored == "rows")):
        return False
    return stored == (precision.weight.scaling if precision.weight.blocked else "current")


def _transposed_scale(weight: QuantizedTensor) -> Tensor:
    if not weight._encoding.blocked:
        return weight._scale.clone()
    scale = weight._scale[:, : weight._fp8.shape[1] // BLOCK].t()
    width = weight._encoding.scale_shape(weight.shape[1], weight.shape[0])[1]
    return F.pad(scale, (0, width - scale.shape[1])).contiguous()


class _Outline(torch.autograd.Function):
    """A tensor without values that has the weight's shape, and takes its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: QuantizedTensor) -> Tensor:
        return weight._scale.new_empty_strided(weight.shape, (0, 0), dtype=weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
