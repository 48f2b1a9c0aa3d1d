"""A linear layer on a few rows, with its norm, gate and residual."""

import torch

from lamina.common.formats import Sink
from lamina.common.prologue import Norm
from lamina.common.thin_problem import ThinProblem
from lamina.kernels.thin_linear import thin_spec
from lamina.pytorch.primitives.fused.norm import normalize
from lamina.pytorch.primitives.matmul import packed
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch


def thin_linear(
    problem: ThinProblem,
    x: torch.Tensor,
    weight: Operand,
    gain: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    """See :func:`lamina.pytorch.primitives.twins.thin_linear`. ``x`` has a 16-bit type."""
    dtype = DTYPE_NAMES[x.dtype]
    if gain is not None and len(x) > 1:
        normed, _ = normalize(x, gain, None, Norm(False, problem.eps, 0.0), Target(Sink(dtype)))
        x, gain = normed.operand().data, None
    data, capability = packed(weight.data), capabilities(x.device).capability
    spec = thin_spec(problem, (*x.shape,), data.shape[1], data.itemsize, dtype, capability)
    terms = (t if t is None else t.contiguous() for t in (gain, bias, addend))
    return launch(spec, x.contiguous(), data, weight.scale, *terms)[0]
