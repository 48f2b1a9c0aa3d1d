"""Bias, dropout and residual in one pass. Backward makes the mask again from its seed."""

from collections.abc import Sequence

import torch

from lamina.common.dropout import Rate
from lamina.common.formats import Sink
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.operator import Operator, Tensors
from lamina.pytorch.runtime.rng import draw_seed


def bias_dropout_add(
    x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None, probability: float
) -> torch.Tensor:
    """``residual + dropout(x + bias)``. The tensors share one type; ``bias`` is a vector."""
    seed = draw_seed(x.device) if probability > 0 else None
    if bias is None and seed is None:
        return x if residual is None else x + residual
    rows = x.reshape(-1, x.shape[-1])
    residual = None if residual is None else residual.reshape(rows.shape)
    return _dropout_add(Rate.of(probability), rows, bias, residual, seed)[0].view(x.shape)


def _forward(
    rate: Rate, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, *_, seed = inputs
    output = engine_for(x).dropout_add(*inputs, rate, Target(Sink(DTYPE_NAMES[x.dtype])))
    return (output.plain,), (seed,)


def _backward(
    rate: Rate, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    (seed,), (grad,) = saved, grads
    engine, name = engine_for(grad), DTYPE_NAMES[grad.dtype]
    target = Target(Sink(name, sums=name if needs[1] else None))
    if seed is None:
        masked = engine.cast(grad, grad.dtype, target)
    else:
        masked = engine.dropout_add(grad, None, None, seed, rate, target)
    return masked.plain, masked.sums, grad if needs[2] else None, None


_dropout_add = Operator("dropout_add", Rate, _forward, _backward)
