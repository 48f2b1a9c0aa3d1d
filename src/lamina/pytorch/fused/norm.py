"""LayerNorm and RMSNorm over the rows of a matrix."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.formats import QuantFormat, Usage
from lamina.common.prologue import Norm
from lamina.kernels.spec import Buffer
from lamina.pytorch.quantization.cast import cast_vector
from lamina.pytorch.quantization.quantizer import Quantizer, add_rows, new_amax, plain
from lamina.pytorch.quantization.storage import QuantizedStorage
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch, new_buffer, rows_of
from lamina.pytorch.runtime.operator import Operator, Tensors

Statistics = tuple[torch.Tensor | None, torch.Tensor]
"""Each row's mean (``None`` for RMSNorm) and inverse standard deviation."""


def _normalize(
    x: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor | None,
    norm: Norm,
    quantizer: Quantizer,
    known: Statistics | None = None,
) -> tuple[QuantizedStorage, Statistics]:
    """Write the normalised rows to ``quantizer``. ``known`` statistics may spare a pass."""
    values, mean = widen(x), None
    if norm.centered:
        mean = values.mean(1)
        values = values - mean[:, None]
    rstd = (values.square().mean(1) + norm.eps).rsqrt()
    values = values * rstd[:, None] * (widen(gamma) + norm.gamma_offset)
    return quantizer.reference(values if beta is None else values + beta), (mean, rstd)


def _normalize_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gamma: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    addend: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The gradients of the input (plus ``addend``), the gamma and, for LayerNorm, the beta."""
    mean, rstd = statistics
    grad, unit = widen(grad), widen(x)
    unit = (unit if mean is None else unit - mean[:, None]) * rstd[:, None]
    scaled = grad * (widen(gamma) + norm.gamma_offset)
    x_grad = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if mean is not None:
        x_grad -= scaled.mean(1, keepdim=True)
    x_grad *= rstd[:, None]
    if addend is not None:
        x_grad += addend
    beta_grad = None if mean is None else grad.sum(0).to(gamma.dtype)
    return x_grad.to(x.dtype).contiguous(), (grad * unit).sum(0).to(gamma.dtype), beta_grad


@kernel_for(_normalize)
def normalize(
    x: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor | None,
    norm: Norm,
    quantizer: Quantizer,
    known: Statistics | None = None,
) -> tuple[QuantizedStorage, Statistics]:
    if x.shape[1] > kernels.norm.WIDEST:
        return _normalize(x, gamma, beta, norm, quantizer)
    x = rows_of(x)
    inputs = (x, rows_of(gamma), None if beta is None else rows_of(beta))
    shape, usage = (*x.shape, x.stride(0), norm), quantizer.usage
    if usage.format is None:
        spec = kernels.norm.norm_rows_spec(*shape, usage.plain, quantizer.slot)
        output, mean, rstd = launch(spec, *inputs, quantizer.amax)
        return QuantizedStorage(output), (mean, rstd)
    if _casts_rows(quantizer, x):
        statistic = Buffer(x.shape[:1], "float32")
        mean = new_buffer(statistic, x.device) if norm.centered else None
        rstd = new_buffer(statistic, x.device)
        spec_for = partial(kernels.norm.norm_cast_spec, *shape)
        return quantizer.launch(spec_for, (*inputs, mean, rstd)), (mean, rstd)
    measured = new_amax(x) if quantizer.measures else None
    if known is None or measured is not None:
        _, mean, rstd = launch(kernels.norm.norm_rows_spec(*shape, None, 0), *inputs, measured)
    else:
        mean, rstd = known
    spec_for = partial(kernels.norm.norm_tiles_spec, *shape)
    return quantizer.launch(spec_for, (*inputs, mean, rstd), measured), (mean, rstd)


def _casts_rows(quantizer: Quantizer, x: Tensor) -> bool:
    """Whether one pass will do: the scale is a delayed one, and no transpose is wanted."""
    fmt = quantizer.format
    alone = quantizer.usage == Usage(None, QuantFormat(fmt.dtype), rowwise=True)
    return alone and quantizer.scales is not None and not capabilities(x.device).no_fp8


@kernel_for(_normalize_backward)
def normalize_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gamma: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    addend: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if x.shape[1] > kernels.norm.WIDEST:
        return _normalize_backward(grad, x, gamma, statistics, norm, addend)
    grad, x, addend = rows_of(grad), rows_of(x), None if addend is None else rows_of(addend)
    strides = (grad.stride(0), x.stride(0), 0 if addend is None else addend.stride(0))
    processors = capabilities(x.device).processors
    spec = kernels.norm.norm_backward_spec(
        *x.shape, strides, DTYPE_NAMES[x.dtype], norm, processors
    )
    x_grad, gammas, betas = launch(spec, grad, x, rows_of(gamma), *statistics, addend)
    dtype = DTYPE_NAMES[gamma.dtype]
    return x_grad, add_rows(gammas, dtype), None if betas is None else add_rows(betas, dtype)


def apply_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm) -> Tensor:
    """Normalise the last dimensions of ``x``, those that ``gamma`` has, in the type of ``x``."""
    return _OPERATOR(norm, x, gamma, beta)[0]


def norm_with_statistics(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm) -> Tensors:
    """:func:`apply_norm` outside autograd, and each row's mean and inverse deviation."""
    inputs = [t if t is None else t.detach() for t in (x, gamma, beta)]
    (y,), (_, _, *statistics) = _OPERATOR.forward(norm, inputs, (False,) * 3, None)
    return y, *statistics


def _forward(
    norm: Norm, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, gamma, beta = inputs
    vectors = [cast_vector([t if t is None else t.flatten()], x.dtype) for t in (gamma, beta)]
    output, statistics = normalize(_rows(x, gamma), vectors[0], vectors[1], norm, plain(x.dtype))
    return (output.plain.view(x.shape),), (x, gamma, *statistics)


def _backward(
    norm: Norm, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    x, gamma, mean, rstd = saved
    arguments = _rows(x, gamma), cast_vector([gamma.flatten()], x.dtype), (mean, rstd), norm
    x_grad, *others = normalize_backward(_rows(grads[0], gamma), *arguments)
    return x_grad.view(x.shape), *(t if t is None else t.view(gamma.shape) for t in others)


def _rows(x: Tensor, gamma: Tensor) -> Tensor:
    return x.reshape(-1, gamma.numel())


_OPERATOR = Operator("normalize", Norm, _forward, _backward)
