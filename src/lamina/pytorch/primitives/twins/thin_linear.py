"""A linear layer on a few rows, with its norm, gate and residual."""

import torch

from lamina.common.formats import Sink
from lamina.common.prologue import Activation, Norm
from lamina.common.thin_problem import ThinProblem
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.primitives.twins.activation import activate
from lamina.pytorch.primitives.twins.matmul import matmul
from lamina.pytorch.primitives.twins.norm import normalize
from lamina.pytorch.primitives.twins.sink import widen
from lamina.pytorch.runtime.device import DTYPE_NAMES


def thin_linear(
    problem: ThinProblem,
    x: torch.Tensor,
    weight: Operand,
    gain: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    """``gate(rms_norm(x) @ weight.T + bias) + addend``. An FP8 ``weight`` has one scale."""
    values: torch.Tensor = widen(x)
    wide = Target(Sink(DTYPE_NAMES[values.dtype]))
    if gain is not None:
        normed, _ = normalize(values, gain, None, Norm(False, problem.eps, 0.0), wide)
        values = normed.operand().data
    shape = len(x), problem.out_features * (2 if problem.gate else 1)
    weight = weight._replace(data=weight.data[:, : x.shape[1]])
    values = matmul(Operand(values), weight, shape, values.dtype, bias)
    if problem.gate:
        values = activate(values, Activation(problem.gate, True, 0, 0, 0), wide).operand().data
    return (values if addend is None else values + addend).to(x.dtype)
