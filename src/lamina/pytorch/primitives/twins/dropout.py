"""Bias, dropout and residual."""

import torch

from lamina.common.dropout import Rate
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.primitives.twins.philox import philox
from lamina.pytorch.primitives.twins.sink import emit, widen


def dropout_add(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    seed: torch.Tensor | None,
    rate: Rate,
    target: Target,
) -> Produced:
    """Write ``residual + dropout(x + bias)`` to ``target``. Without a seed nothing is dropped."""
    values = widen(x) if bias is None else widen(x) + bias
    if seed is not None:
        rows = torch.arange(x.shape[0], device=x.device)[:, None]
        quads = torch.arange((x.shape[1] + 3) // 4, device=x.device)
        draws = philox(seed[0], quads, rows, 0, 0).flatten(1)[:, : x.shape[1]] >> 8
        values = values * (draws >= rate.threshold) * rate.gain
    return emit(values if residual is None else values + residual, target)
