"""Quantized tensors at the edges of a call: its input, its output and its input's gradient."""

from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import QuantFormat
from lamina.pytorch.linear.plan import LinearPlan
from lamina.pytorch.linear.tensor_parallel import gathers_input
from lamina.pytorch.quantization.delayed.state import amax_to_record, gradient_scales
from lamina.pytorch.quantization.encoding import Encoding
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import SETTINGS


def input_forms(x: QuantizedTensor, plan: LinearPlan) -> tuple[Any, ...]:
    """The data and scales of ``x`` and of its transpose; nothing if the GEMM cannot take them."""
    if plan.has_norm or plan.add_input or gathers_input(plan.splits) or x._fp8 is None:
        return ()
    if not _is_input_format(plan.recipe_key, x._format.dtype, *map(int, x._format.block)):
        return ()
    data, scale, _ = x._operand
    if x._fp8_t is not None and _is_rotated(plan.recipe_key) == x._format.rotated:
        return data, scale, *x._transposed()[:2]
    return data, scale, data[None], scale  # backward makes the copy


@torch.compiler.assume_constant_result
def _is_input_format(recipe_key: str, dtype: str, *block: int) -> bool:
    precision = SETTINGS[recipe_key].precision
    fmt: QuantFormat | None = precision.gradient and precision.input
    return fmt is not None and (fmt.dtype, fmt.block) == (dtype, block)


@torch.compiler.assume_constant_result
def _is_rotated(recipe_key: str) -> bool:
    fmt = SETTINGS[recipe_key].precision.input
    return fmt is not None and fmt.rotated


def _encoded(values: Tensor, quantizer: Quantizer) -> Tensor:
    if quantizer.usage.format is None:
        return values
    encoding = Encoding.of(values, values.dtype, quantizer)
    return QuantizedTensor.around(encoding, values.shape, values.dtype)


def quantized_output(y: Tensor, plan: LinearPlan, scales: Any, handle: Any) -> Tensor:
    """``y`` in the format of the GEMM's input. Its gradient passes straight through."""
    scaling = scales, amax_to_record(handle), plan.first_gemm
    return _Output.apply(y, GemmQuantizers.of(plan.recipe_key, plan.dtype, *scaling).output(0))


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, quantizer: Quantizer) -> Tensor:
        return _encoded(y, quantizer.using(plain=None))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class QuantizedGradient(torch.autograd.Function):
    """The identity, whose gradient is quantized."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: LinearPlan, handle: Any) -> Tensor:
        ctx.plan, ctx.handle = plan, handle
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        plan = ctx.plan
        scaling = *gradient_scales(ctx.handle, plan.recipe_key, grad), plan.first_gemm
        q = GemmQuantizers.of(plan.recipe_key, plan.dtype, *scaling)
        return _encoded(grad, q.input_gradient(0)), None, None
