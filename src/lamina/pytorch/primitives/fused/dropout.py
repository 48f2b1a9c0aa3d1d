"""Bias, dropout and residual."""

from functools import partial

import torch

from lamina.common.dropout import Rate
from lamina.kernels.dropout import dropout_spec
from lamina.pytorch.primitives.fused.sink import produce, rows_of
from lamina.pytorch.primitives.produced import Produced, Target


def dropout_add(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    seed: torch.Tensor | None,
    rate: Rate,
    target: Target,
) -> Produced:
    """See :func:`lamina.pytorch.primitives.twins.dropout_add`."""
    x = rows_of(x)
    bias, residual = (None if t is None else rows_of(t) for t in (bias, residual))
    strides = (x.stride(0), 0 if residual is None else residual.stride(0))
    return produce(
        partial(dropout_spec, *x.shape, strides, rate), (x, bias, residual, seed), target
    )
