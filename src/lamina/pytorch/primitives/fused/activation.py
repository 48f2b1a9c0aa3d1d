"""Activations and their gradients."""

from functools import partial

import torch

from lamina.common.prologue import Activation
from lamina.kernels.activation import activation_spec
from lamina.pytorch.primitives.fused.sink import FLOAT32, cast, produce
from lamina.pytorch.primitives.produced import Produced, Target


def activate(x: torch.Tensor, activation: Activation, target: Target) -> Produced:
    """See :func:`lamina.pytorch.primitives.twins.activate`."""
    width = x.shape[1] // (1 + activation.gated)
    spec_for = partial(activation_spec, x.shape[0], width, activation, False)
    return produce(spec_for, (x.contiguous(),), target)


def activate_backward(
    grad: torch.Tensor, x: torch.Tensor, activation: Activation, target: Target
) -> Produced:
    """See :func:`lamina.pytorch.primitives.twins.activate_backward`."""
    spec_for = partial(activation_spec, *grad.shape, activation, True)
    inputs, encoding, width = (
        (grad.contiguous(), x.contiguous()),
        target.sink.encoding,
        grad.shape[1],
    )
    if activation.gated and encoding and encoding.data_shape(0, width)[1] != width:
        # The halves would meet inside a block, so the cast gets tiles of its own.
        return cast(produce(spec_for, inputs, FLOAT32).plain, torch.float32, target)  # type: ignore[arg-type]
    return produce(spec_for, inputs, target)
