"""An activation on its own."""

from collections.abc import Sequence

from torch import Tensor

from lamina.common.formats import Sink
from lamina.common.prologue import Activation
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.operator import Operator, Tensors


def _plain(x: Tensor) -> Target:
    return Target(Sink(DTYPE_NAMES[x.dtype]))


def _forward(
    activation: Activation, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    (x,) = inputs
    return (engine_for(x).activate(x, activation, _plain(x)).plain,), (x,)


def _backward(
    activation: Activation, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    (x,) = saved
    return (engine_for(x).activate_backward(grads[0].contiguous(), x, activation, _plain(x)).plain,)


activate = Operator("activate", Activation, _forward, _backward)
"""``(activation, x) -> (output,)``, on a contiguous matrix."""
