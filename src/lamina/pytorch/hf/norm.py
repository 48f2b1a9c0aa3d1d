"""A converted RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lamina.common.prologue import Norm
from lamina.pytorch.fused.norm import apply_norm, normalize, normalize_backward
from lamina.pytorch.hf.families import NormForm
from lamina.pytorch.hf.override import fusable
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.inputs import as_matrix
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced


class RMSNorm:
    """One kernel in each direction, or a part of the GEMM that follows."""

    def __init__(self, form: NormForm) -> None:
        self.form = form

    def __call__(self, module: Any, own: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        norm, gamma = self.describe(module), module.weight
        if norm is None or len(args) != 1 or kwargs or args[0].shape[-1:] != gamma.shape:
            return own(module, *args, **kwargs)
        (x,) = args
        if self.form.widens and x.dtype != gamma.dtype:
            x = x.to(torch.promote_types(x.dtype, gamma.dtype))
        return apply_norm(x, gamma, None, norm)

    def describe(self, module: Any) -> Norm | None:
        """``None`` if the weight is another library's kind of tensor."""
        if type(module.weight) not in (nn.Parameter, Tensor):
            return None
        return Norm(False, float(getattr(module, self.form.eps)), self.form.gamma_offset)


def norm_of(module: Any) -> Norm | None:
    """What ``module`` computes, if it is a norm that need not be called."""
    part = fusable(module, RMSNorm)
    return None if part is None else part.describe(module)


def normed_and_input(module: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """``module(x)`` for a GEMM in ``dtype``; and ``x``, for a residual branch to start from."""
    norm = norm_of(module)
    alike = norm is not None and x.dtype == module.weight.dtype == dtype
    if not alike or not x.requires_grad or is_traced(x):
        return x if module is None else module(x), x
    normed, again = _OPERATOR(norm, x, module.weight)
    return normed, again


def _forward(
    norm: Norm, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, gamma = inputs
    output, (_, rstd) = normalize(as_matrix(x), gamma, None, norm, plain(x.dtype))
    return (output.plain.view(x.shape), x), (x, gamma, rstd)


def _backward(
    norm: Norm, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    (x, gamma, rstd), (grad, bypass) = saved, map(as_matrix, grads)
    if grad is None:
        return grads[1], None
    x_grad, gamma_grad, _ = normalize_backward(
        grad, as_matrix(x), gamma, (None, rstd), norm, bypass
    )
    return x_grad.view(x.shape), gamma_grad


_OPERATOR = Operator("normalize_branch", Norm, _forward, _backward, outputs=2)
