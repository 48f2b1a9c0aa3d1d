"""Activations and their gradients."""

import torch
import torch.nn.functional as F

from lamina.common.prologue import Activation
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.primitives.twins.sink import emit, widen

aten = torch.ops.aten


def activate(x: torch.Tensor, activation: Activation, target: Target) -> Produced:
    """Write the activation of the contiguous matrix ``x`` to ``target``."""
    if not activation.gated:
        return emit(_curve(widen(x), activation), target)
    first, second = widen(x).chunk(2, 1)
    return emit(_curve(first, activation) * _factor(second, activation), target)


def activate_backward(
    grad: torch.Tensor, x: torch.Tensor, activation: Activation, target: Target
) -> Produced:
    """Write the gradient of ``x`` to ``target``."""
    grad = widen(grad)
    if not activation.gated:
        return emit(_curve_backward(grad, widen(x), activation), target)
    first, second = widen(x).chunk(2, 1)
    first_grad = _curve_backward(grad * _factor(second, activation), first, activation)
    second_grad = grad * _curve(first, activation)
    if activation.function == "clamped":
        second_grad *= second.abs() <= activation.limit
    return emit(torch.cat([first_grad, second_grad], 1), target)


def _factor(second: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.function != "clamped":
        return second
    return second.clamp(-activation.limit, activation.limit) + activation.offset


def _curve(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.function:
        case "gelu":
            return F.gelu(x, approximate="tanh")
        case "qgelu":
            return x * (1.702 * x).sigmoid()
        case "relu":
            return x.relu()
        case "srelu":
            return x.relu().square()
        case "silu":
            return F.silu(x)
        case "sigmoid":
            return x.sigmoid()
    x = x.clamp(max=activation.limit)
    return x * (activation.alpha * x).sigmoid()


def _curve_backward(grad: torch.Tensor, x: torch.Tensor, activation: Activation) -> torch.Tensor:
    # Masks multiply, so that a NaN in the gradient is never dropped.
    match activation.function:
        case "gelu":
            return aten.gelu_backward(grad, x, approximate="tanh")
        case "qgelu":
            return aten.silu_backward(grad, 1.702 * x)
        case "relu":
            return grad * (x > 0)
        case "srelu":
            return grad * 2 * x.relu()
        case "silu":
            return aten.silu_backward(grad, x)
        case "sigmoid":
            return aten.sigmoid_backward(grad, x.sigmoid())
    inner = activation.alpha * x.clamp(max=activation.limit)
    return aten.silu_backward(grad, inner) * (x <= activation.limit)
