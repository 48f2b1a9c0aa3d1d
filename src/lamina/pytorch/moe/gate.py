"""The experts' activation, times each row's routing weight.

Weighting here, and not after the second GEMM, spares backward that GEMM's output.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lamina import kernels
from lamina.common.prologue import Activation
from lamina.pytorch.fused.activation import activate, activate_backward
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.operator import Operator, Tensors


class Gate(NamedTuple):
    """An activation. Gates and values alternate in blocks of ``interleave``, or are halves."""

    activation: Activation
    interleave: int


def _weighted_gate(x: Tensor, weights: Tensor, grad: Tensor | None, gate: Gate) -> Tensors:
    """The output and ``None``; or with the output's ``grad``, the gradients of both inputs."""
    size = gate.interleave
    blocks = x.shape[1] // (2 * size) if size else 1
    halves = x.unflatten(1, (blocks, 2, size)).transpose(1, 2).flatten(1) if size else x
    wide, factor = plain(weights.dtype), weights[:, None]
    values = activate.reference(halves, gate.activation, wide).plain
    if grad is None:
        return (values * factor).to(x.dtype), None
    x_grad = activate_backward.reference(grad * factor, halves, gate.activation, wide).plain
    if size:
        x_grad = x_grad.unflatten(1, (2, blocks, size)).transpose(1, 2).flatten(1)
    return x_grad.to(x.dtype), (values * grad).sum(1)


@kernel_for(_weighted_gate)
def weighted_gate(x: Tensor, weights: Tensor, grad: Tensor | None, gate: Gate) -> Tensors:
    sizes = len(x), x.shape[1] // (1 + gate.activation.gated), DTYPE_NAMES[x.dtype]
    spec = kernels.experts.gate.gate_spec(*sizes, *gate, grad is not None)
    return launch(spec, *(t if t is None else t.contiguous() for t in (x, weights, grad)))


def _forward(
    gate: Gate, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return weighted_gate(inputs[0], inputs[1], None, gate)[:1], inputs


def _backward(
    gate: Gate, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return weighted_gate(saved[0], saved[1], grads[0], gate)


gate_operator = Operator("moe_gate", Gate, _forward, _backward, replays=False)
"""``(gate, x [rows, features], float32 weights [rows]) -> (y,)``."""
