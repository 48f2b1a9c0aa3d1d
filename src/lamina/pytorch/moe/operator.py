"""The linear path for all experts at once: each cast and each GEMM is one launch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import PER_TENSOR
from lamina.pytorch.linear.plan import Extras
from lamina.pytorch.linear.weight_grad import WeightGradMode
from lamina.pytorch.matmul import grouped, grouped_shapes
from lamina.pytorch.moe.weight_grad import WgradBatch
from lamina.pytorch.quantization.delayed.state import (
    BACKWARD_SLOTS,
    FORWARD_SLOTS,
    amax_to_record,
    gradient_scales,
)
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.device import capabilities, runs_kernels
from lamina.pytorch.runtime.operator import Operator, Tensors

_FORMS = len(Extras._fields) - 1
MOST_TILES = 65535
"""The longest second axis of a grid."""


class Options(NamedTuple):
    """The fields are those of a ``LinearPlan``, and the experts' numbers of rows."""

    recipe_key: str
    in_features: int
    wgrad_dtype: torch.dtype
    recast: bool
    traced: bool
    sizes: tuple[int, ...]


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device, dtype: torch.dtype, key: str) -> bool:
    """Whether the grouped kernels compute in this type, under these settings, on this device."""
    facts, precision = capabilities(device), SETTINGS[key].precision
    if facts.capability != (9, 0) or facts.no_kernels or dtype.itemsize != 2:
        return False
    if precision.input is None:
        return precision.rule is None
    return precision.gradient is not None and not facts.no_fp8


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: WeightGradMode
) -> tuple[Tensors, Tensors]:
    x, bias, scales, handle, *rest = inputs
    cached, rest = rest[:_FORMS], rest[_FORMS:]
    kernels: Any = grouped if runs_kernels(x) else grouped_shapes
    weights, dgrad, wgrad = rest[: len(options.sizes)], needs[0], needs[-1]
    q = GemmQuantizers.of(options.recipe_key, x.dtype, scales, amax_to_record(handle))
    blocks, fmt = kernels.divide(options.sizes, x), q.precision.weight
    rows = kernels.cast_rows(x, blocks, q.input(0, wgrad), FORWARD_SLOTS)
    keeps_cast = dgrad and not options.recast
    if fmt is None and weights[0].dtype is x.dtype:
        weight, keeps_cast = QuantizedStorage(weights), False
    elif fmt is None or cached[0] is None:
        weight = kernels.cast_weights(weights, x.dtype, q.weight(0, keeps_cast), FORWARD_SLOTS)
    else:
        weight = QuantizedStorage.of((None, *cached, None), fmt.block)
    y = x.new_empty(x.shape[0], weights[0].shape[0])
    kernels.multiply_rows(rows.operand(), weight.operand(), blocks, y, bias, q.precision.fast[0])
    kept_x = q.keep(rows) if wgrad else (None, None)
    kept_weight = q.keep(weight) if keeps_cast else (None, None, *(weights if dgrad else ()))
    return (y,), (handle, *kept_x, *kept_weight)


def _backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: WeightGradMode
) -> Tensors:
    if local is not None:
        local.check()
    grad, experts = grads[0], len(options.sizes)
    kernels: Any = grouped if runs_kernels(grad) else grouped_shapes
    handle, x, x_scale, *kept_weight = saved
    q = GemmQuantizers.of(
        options.recipe_key, grad.dtype, *gradient_scales(handle, options.recipe_key, grad)
    )
    blocks, dgrad, wgrad = kernels.divide(options.sizes, grad), needs[0], needs[-1]
    target = q.gradient(0, dgrad, wgrad, needs[1])
    incoming = kernels.cast_rows(grad.contiguous(), blocks, target, BACKWARD_SLOTS)
    x_grad: Tensor | None = None
    wgrads: Tensors = [None] * experts
    if dgrad:
        weight = _kept_weight(kernels, q, *kept_weight)
        x_grad, fast = grad.new_empty(grad.shape[0], options.in_features), q.precision.fast[1]
        transposed = weight.scale is None
        kernels.multiply_rows(incoming.operand(), weight, blocks, x_grad, None, fast, transposed)
        del weight
    if wgrad:
        left = incoming.columnwise or Operand(incoming.plain)
        right = Operand(x, x_scale, q.precision.input.block if q.precision.input else PER_TENSOR)
        multiply = partial(kernels.multiply_columns, left, right, blocks, fast=q.precision.fast[2])
        shape = (grad.shape[1], options.in_features)
        if local is None and not options.traced:
            stack = grad.new_empty(experts, *shape, dtype=options.wgrad_dtype)
            multiply(stack, False)
            wgrads = stack.unbind()
        else:  # a traced operator may return no views
            batch = WgradBatch(multiply, experts, shape, grad)
            asks = enumerate(partial(batch.ask, n) for n in range(experts))
            wgrads = [
                local.receive(n, ask, (left, right)) if local else ask(options.wgrad_dtype)
                for n, ask in asks
            ]
    return (x_grad, incoming.sums, *[None] * (len(needs) - 2 - experts), *wgrads)


def _kept_weight(
    kernels: Any, q: GemmQuantizers, data: Any, scale: Any, *weights: Tensor
) -> Operand:
    """What forward kept: the weights' transposes in FP8, or the weights to make them from."""
    fmt = q.precision.weight
    if data is None and fmt is None and weights[0].dtype is q.dtype:
        return Operand(weights)  # type: ignore[arg-type]
    if data is None:
        target = q.recast_weight(0)
        data, scale = q.keep(kernels.cast_weights(weights, q.dtype, target, FORWARD_SLOTS))
    return Operand(data, scale, fmt.block) if fmt else Operand(data)


grouped_linear = Operator("grouped_linear", Options, _forward, _backward, replays=False)
"""``(options, x, biases, scales, handle, *cached, *weights, *grad_proxies) -> (y,)``.

The inputs are the linear operator's. The biases and the four ``cached`` forms are stacks.
All weights train or none does, and the proxies are left out if there are none.
"""
