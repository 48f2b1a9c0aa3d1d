"""LayerNorm and RMSNorm over the rows of a matrix."""

import torch

from lamina.common.prologue import Norm
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.primitives.twins.sink import emit, widen

Statistics = tuple[torch.Tensor | None, torch.Tensor]
"""Each row's mean (``None`` for RMSNorm) and inverse standard deviation."""


def normalize(
    x: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor | None, norm: Norm, target: Target
) -> tuple[Produced, Statistics]:
    """Write the normalised rows to ``target``."""
    values, mean = widen(x), None
    if norm.centered:
        mean = values.mean(1)
        values = values - mean[:, None]
    rstd = (values.square().mean(1) + norm.eps).rsqrt()
    values = values * rstd[:, None] * (widen(gain) + norm.gain_offset)
    return emit(values if shift is None else values + shift, target), (mean, rstd)


def normalize_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gain: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    addend: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The gradients of the input (plus ``addend``), the gain and, for LayerNorm, the shift."""
    mean, rstd = statistics
    grad, unit = widen(grad), widen(x)
    unit = (unit if mean is None else unit - mean[:, None]) * rstd[:, None]
    scaled = grad * (widen(gain) + norm.gain_offset)
    x_grad = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if mean is not None:
        x_grad -= scaled.mean(1, keepdim=True)
    x_grad *= rstd[:, None]
    if addend is not None:
        x_grad += addend
    shift_grad = None if mean is None else grad.sum(0).to(gain.dtype)
    return x_grad.to(x.dtype).contiguous(), (grad * unit).sum(0).to(gain.dtype), shift_grad
