"""The backward pass of the linear path, which walks the stages in reverse."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lamina.pytorch.fused.activation import activate_backward
from lamina.pytorch.fused.norm import normalize_backward
from lamina.pytorch.linear.plan import Chain, Head, Kept, Route, Stage, wanted
from lamina.pytorch.linear.tensor_parallel import placement
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.operator import Tensors

_KEPT = len(Kept._fields)


def backward(
    chain: Chain, saved: Tensors, grads: Tensors, needs: Sequence[bool], main: Route
) -> Tensors:
    """The gradient of each of the operator's inputs."""
    handle, gamma, mean, rstd, *rest = saved
    stages = [Kept(*rest[start : start + _KEPT]) for start in range(0, len(rest), _KEPT)]
    output_grad, normed_grad, input_grad = grads
    if output_grad is None:
        grad, stage_grads = normed_grad, [Stage()] * len(stages)
    else:
        quantizers = GemmQuantizers.for_backward(
            chain.key, output_grad, handle, len(stages), chain.first_gemm
        )
        grad, stage_grads = _through_stages(chain, quantizers, stages, grads, needs, main)
    gamma_grad = beta_grad = None
    bypass = output_grad if chain.add_input else input_grad
    if grad is None:
        grad = bypass
    elif (x := stages[0].source) is not None:
        statistics = (mean, rstd)
        grad, gamma_grad, beta_grad = normalize_backward(
            grad, x, gamma, statistics, chain.norm, bypass
        )
    flat = [*Head(grad, output_grad, gamma_grad, beta_grad), *(g for s in stage_grads for g in s)]
    return [grad if need else None for grad, need in zip(flat, needs, strict=True)]


def _through_stages(
    chain: Chain,
    quantizers: GemmQuantizers,
    stages: list[Kept],
    grads: Tensors,
    needs: Sequence[bool],
    main: Route,
) -> tuple[Any, list[Stage]]:
    """The gradient of the first GEMM's input, if it is wanted, and those of each stage's inputs."""
    grad, normed_grad, _ = grads
    stage_needs, dgrads, wgrads = wanted(needs)
    stage_grads = [Stage()] * len(stages)
    for index in reversed(range(len(stages))):
        kept, place = stages[index], placement(chain.splits, index, quantizers)
        tokens, inputs = grad.shape[0], chain.hidden_features if index else chain.in_features
        target = quantizers.gradient(index, dgrads[index], wgrads[index], stage_needs[index].bias)
        target = place.gradient(target, tokens, kept, inputs)
        if index == len(stages) - 1:
            incoming, outputs = cast(grad, grad.dtype, target), grad.shape[1]
        else:
            source = stages[index + 1].source
            incoming = activate_backward(grad, source, chain.activation, target)
            outputs = source.shape[1]
        grad = wgrad = None
        if dgrads[index]:
            weight = _transposed_weight(chain, quantizers, kept, (outputs, inputs), index)
            addend = None if index else normed_grad
            grad = place.dgrad(quantizers, incoming, weight, (tokens, inputs), addend)
            del weight
        if wgrads[index]:
            operands = place.wgrad_operands(quantizers, incoming, kept, (tokens, inputs))
            wgrad = _wgrad(chain, quantizers, operands, (outputs, inputs), main, index)
            del operands
        stage_grads[index] = Stage(weight=wgrad, bias=incoming.sums, stand_in=wgrad)
        del incoming  # before the next stage allocates its own
        if grad is None:
            break
        grad = place.finish(grad)
    return grad, stage_grads


def _transposed_weight(
    chain: Chain, quantizers: GemmQuantizers, kept: Kept, shape: tuple[int, int], index: int
) -> Operand:
    data, scale = kept.weight, kept.weight_scale
    if chain.recast:
        target = quantizers.recast_weight(index)
        data, scale = quantizers.keep(cast(data, quantizers.dtype, target))
    return quantizers.transposed(data, scale, quantizers.precision.weight, shape)


def _wgrad(
    chain: Chain,
    quantizers: GemmQuantizers,
    operands: tuple[Operand, Operand],
    shape: tuple[int, int],
    main: Route,
    index: int,
) -> torch.Tensor | None:
    """What autograd receives for the weight of stage ``index``."""
    multiply = partial(matmul, *operands, shape, fast_accumulation=quantizers.precision.fast[2])
    return main.receive(index, multiply) if main else multiply(chain.wgrad_dtype)
