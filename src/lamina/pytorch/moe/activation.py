"""An activation that may follow a ``GroupedLinear``, whose cast then computes its gradient."""

from collections.abc import Sequence

from torch import Tensor

from lamina.common.prologue import Activation
from lamina.pytorch.fused.activation import activate, activation_operator
from lamina.pytorch.matmul.grouped import Rows
from lamina.pytorch.moe.deferred import cast_unit, defer
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.operator import Operator, Tensors


def apply_activation(activation: Activation, x: Tensor) -> Tensor:
    """The activation of ``x``, along its last dimension."""
    unit = cast_unit(x)
    fuses = unit and not (activation.gated and x.shape[1] // 2 % unit)  # the halves take no padding
    return (_OPERATOR if fuses else activation_operator)(activation, x)[0]


def _forward(
    activation: Activation, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (activate(inputs[0], activation, plain(inputs[0].dtype)).plain,), inputs


def _backward(
    activation: Activation, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    (x,) = saved
    return (defer(Rows(grads[0], source=x, activation=activation), x.shape, x.dtype),)


_OPERATOR = Operator("moe_activation", Activation, _forward, _backward, replays=False)
