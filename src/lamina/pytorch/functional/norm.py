"""LayerNorm and RMSNorm on their own."""

from collections.abc import Sequence

from lamina.common.formats import Sink
from lamina.common.prologue import Norm
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.operator import Operator, Tensors


def _forward(
    norm: Norm, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    x, gain, shift = inputs
    target = Target(Sink(DTYPE_NAMES[x.dtype]))
    output, statistics = engine_for(x).normalize(x, gain, shift, norm, target)
    return (output.plain,), (x, gain, *statistics)


def _backward(
    norm: Norm, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    x, gain, *statistics = saved
    return engine_for(x).normalize_backward(grads[0], x, gain, statistics, norm)


normalize = Operator("normalize", Norm, _forward, _backward)
"""``(norm, x, gain, shift) -> (output,)``, over the rows of a matrix."""
