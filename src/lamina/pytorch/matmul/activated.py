"""A GEMM and the activation after it, or that activation's backward: one kernel where that pays."""

from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import PER_TENSOR
from lamina.common.prologue import Activation
from lamina.planning.mlp import Keeps, epilogue_pays
from lamina.pytorch.fused.activation import activate, activate_backward, overwrite_with_gradient
from lamina.pytorch.fused.slopes import Slopes, activate_with_slopes, slopes_backward
from lamina.pytorch.matmul.comparison import Variant, compare
from lamina.pytorch.matmul.epilogues import (
    Product,
    fused_backward,
    fused_forward,
    has_delayed_scale,
    plain_backward,
    plain_forward,
)
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import QuantizedStorage
from lamina.pytorch.runtime.device import capabilities, runs_kernels
from lamina.pytorch.runtime.dry_run import DRY_RUN, by_length
from lamina.pytorch.runtime.self_check import require_near, self_check

_TOLERANCE = 0.05
"""Current scaling rounds twice, which moves some results to the next FP8 number."""


def activated(
    x: Product | Tensor, activation: Activation, quantizer: Quantizer, keeps: Keeps
) -> tuple[QuantizedStorage, Any]:
    """Write the activation of ``x`` to ``quantizer``, and give what it ``keeps``."""
    if isinstance(x, Product):
        if keeps != "slopes" and _fuses_plain(x, activation, quantizer, False, bool(keeps)):
            return plain_forward(x, activation, bool(keeps))
        if keeps != "product" and _fuses_forward(x, activation, quantizer, keeps == "slopes"):
            return fused_forward(x, activation, quantizer, keeps == "slopes")
        x = x.run()
    if keeps == "slopes":
        return activate_with_slopes(x, activation, quantizer)
    return activate(x, activation, quantizer), x if keeps else None


def activated_backward(
    grad: Product | Tensor,
    kept: Tensor | Slopes,
    activation: Activation,
    quantizer: Quantizer,
    in_place: bool = False,
    spare: Tensor | None = None,
) -> QuantizedStorage:
    """Write the gradient of the activation's input to ``quantizer``.

    With ``in_place``, a high-precision result replaces ``kept``. ``spare`` is memory for ``grad``.
    """
    if isinstance(grad, Product):
        if isinstance(kept, Slopes) and _fuses_backward(grad, activation, quantizer):
            return fused_backward(grad, kept, activation, quantizer)
        if isinstance(kept, Tensor) and _fuses_plain(grad, activation, quantizer, True, True):
            return plain_backward(grad, kept, activation, quantizer.usage.sums, in_place)
        grad = grad.run(spare)
    if isinstance(kept, Slopes):
        return slopes_backward(grad, kept, quantizer)
    if in_place and quantizer.usage.format is None:
        return overwrite_with_gradient(grad, kept, activation, quantizer)
    return activate_backward(grad, kept, activation, quantizer)


def _suits(x: Product, width: int, transposed: bool = False) -> bool:
    """Whether the sizes pay and the kernels can read both factors, the second ``transposed``."""
    a, b = x.a.data, x.b.data.t() if transposed else x.b.data
    if not runs_kernels(a) or x.dtype.itemsize != 2:
        return False
    facts = capabilities(a.device)
    pays = epilogue_pays(x.shape, a.shape[1], width, facts.processors)
    if DRY_RUN.device:  # beside a long enough call, the multiprocessors are as good as none
        pays = by_length("epilogue", pays, False, epilogue_pays(x.shape, a.shape[1], width, 0))
    if not pays:
        return False
    aligned = not (a.data_ptr() | b.data_ptr() | a.shape[1] * a.itemsize) & 15
    return aligned and a.is_contiguous() and b.is_contiguous() and facts.capability == (9, 0)


def _has_one_scale(x: Product, quantizer: Quantizer) -> bool:
    """Whether both factors do, and the result."""
    if (fmt := quantizer.usage.format) is None or not fmt.emitted or fmt.blocked:
        return False
    return all(side.scale is not None and side.block == PER_TENSOR for side in (x.a, x.b))


def _fuses_plain(
    x: Product, activation: Activation, quantizer: Quantizer, backward: bool, keeps: bool
) -> bool:
    usage, width = quantizer.usage, x.shape[1] // (1 + (activation.gated and not backward))
    if usage.format is not None or quantizer.amax is not None or x.a.data.dtype is not x.dtype:
        return False
    return _suits(x, width, backward) and _works(x, activation, quantizer, backward, keeps)


def _fuses_forward(x: Product, activation: Activation, quantizer: Quantizer, slopes: bool) -> bool:
    width = x.shape[1] // (1 + activation.gated)
    suits = x.fast and quantizer.usage.plain is None and _has_one_scale(x, quantizer)
    return suits and _suits(x, width) and _works(x, activation, quantizer, False, slopes)


def _fuses_backward(grad: Product, activation: Activation, quantizer: Quantizer) -> bool:
    suits = quantizer.usage.rowwise and _has_one_scale(grad, quantizer)
    return suits and _suits(grad, grad.shape[1]) and _works(grad, activation, quantizer, True, True)


def _works(
    x: Product, activation: Activation, quantizer: Quantizer, backward: bool, keeps: bool
) -> bool:
    import triton

    if triton.knobs.runtime.interpret:  # which cannot run Gluon
        return False
    types = (x.a.data.dtype, x.b.data.dtype), x.dtype
    options = backward, x.fast, has_delayed_scale(quantizer), x.bias is not None, keeps
    variant = Variant(activation, *types, quantizer.usage, *options)
    return not self_check("MLP's fused GEMM", _try, variant, x.a.data.device)


def _try(variant: Variant, device: torch.device) -> None:
    require_near(*compare(variant, device), _TOLERANCE)
