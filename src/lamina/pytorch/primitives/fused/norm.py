"""LayerNorm and RMSNorm."""

import torch

from lamina.common.prologue import Norm
from lamina.kernels.norm import WIDEST, norm_backward_spec, norm_rows_spec, norm_tiles_spec
from lamina.pytorch.primitives import twins
from lamina.pytorch.primitives.fused.sink import add_rows, new_amax, produce, rows_of
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.primitives.twins.norm import Statistics
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch


def normalize(
    x: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor | None, norm: Norm, target: Target
) -> tuple[Produced, Statistics]:
    """See :func:`lamina.pytorch.primitives.twins.normalize`."""
    if x.shape[1] > WIDEST:
        return twins.normalize(x, gain, shift, norm, target)
    x = rows_of(x)
    inputs = (x, rows_of(gain), None if shift is None else rows_of(shift))
    shape, encoding = (*x.shape, x.stride(0), norm), target.sink.encoding
    if encoding is None:
        spec = norm_rows_spec(*shape, target.sink.plain, target.slot)
        plain, mean, rstd = launch(spec, *inputs, target.amax)
        return Produced(plain), (mean, rstd)
    measured = new_amax(x) if encoding.scaling == "current" else None
    _, mean, rstd = launch(norm_rows_spec(*shape, None, 0), *inputs, measured)
    produced = produce(
        lambda sink, slot: norm_tiles_spec(*shape, sink, slot),
        (*inputs, mean, rstd),
        target,
        measured,
    )
    return produced, (mean, rstd)


def normalize_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gain: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    addend: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """See :func:`lamina.pytorch.primitives.twins.normalize_backward`."""
    if x.shape[1] > WIDEST:
        return twins.normalize_backward(grad, x, gain, statistics, norm, addend)
    grad, x, addend = rows_of(grad), rows_of(x), None if addend is None else rows_of(addend)
    strides = (grad.stride(0), x.stride(0), 0 if addend is None else addend.stride(0))
    processors = capabilities(x.device).processors
    spec = norm_backward_spec(*x.shape, strides, DTYPE_NAMES[x.dtype], norm, processors)
    x_grad, gains, shifts = launch(spec, grad, x, rows_of(gain), *statistics, addend)
    dtype = DTYPE_NAMES[gain.dtype]
    return x_grad, add_rows(gains, dtype), None if shifts is None else add_rows(shifts, dtype)
