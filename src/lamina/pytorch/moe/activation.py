"""Activations between two grouped GEMMs, whose casts compute them and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lamina.common.prologue import Activation
from lamina.pytorch.fused.activation import activate, activation_operator
from lamina.pytorch.matmul.grouped import Rows
from lamina.pytorch.moe.deferred import cast_unit, defer
from lamina.pytorch.moe.gate import Gate, weighted_gate
from lamina.pytorch.moe.pending import placeholder, produce
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.operator import Operator, Tensors


class _Options(NamedTuple):
    gate: Gate
    waits: bool


def apply_activation(activation: Activation, x: Tensor) -> Tensor:
    """The activation of ``x``, along its last dimension."""
    unit = cast_unit(x)
    if not unit or (activation.gated and x.shape[1] // 2 % unit):  # the halves take no padding
        return activation_operator(activation, x)[0]
    return apply_gate(Gate(activation, 0), x, None)


def apply_gate(gate: Gate, x: Tensor, weights: Tensor | None) -> Tensor:
    """The activation of the rows ``x``, each times its entry of the float32 ``weights``."""

    def run(waits: bool) -> Tensor:
        return _OPERATOR(_Options(gate, waits), x, weights)[0]

    if gate.interleave or not cast_unit(x):
        return run(False)
    return produce(Rows(x, weights=weights, activation=gate.activation), run)


def _forward(
    options: _Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    (x, weights), activation = inputs, options.gate.activation
    if options.waits:
        y = placeholder(x, x.shape[0], x.shape[1] // (1 + activation.gated))
    elif weights is None:
        y = activate(x, activation, plain(x.dtype)).plain
    else:
        y = weighted_gate(x, weights, None, options.gate)[0]
    return (y,), inputs


def _backward(
    options: _Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    x, weights = saved
    if weights is not None:
        return weighted_gate(x, weights, grads[0], options.gate)
    rows = Rows(grads[0], source=x, activation=options.gate.activation)
    return defer(rows, x.shape, x.dtype), None


_OPERATOR = Operator("moe_activation", _Options, _forward, _backward, replays=False)
