"""A linear layer on a few rows, with its norm, gate and residual."""

from collections.abc import Sequence

import torch

from lamina import kernels
from lamina.common.prologue import Activation, Norm
from lamina.common.skinny_problem import SkinnyProblem
from lamina.pytorch.fused.activation import activate
from lamina.pytorch.fused.norm import normalize
from lamina.pytorch.matmul.dense import packed
from lamina.pytorch.matmul.reference import matmul
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities, widen
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import launch


def _skinny_linear(
    x: torch.Tensor,
    problem: SkinnyProblem,
    weights: Sequence[Operand],
    gamma: torch.Tensor | None = None,
    biases: Sequence[torch.Tensor] = (),
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    """``gate(rms_norm(x) @ cat(weights).T + cat(biases)) + addend``.

    There are up to three ``weights``, of one type. Each has one scale if that is FP8.
    All have a bias, or none.
    """
    values: torch.Tensor = widen(x)
    wide = plain(values.dtype)
    if gamma is not None:
        norm = Norm(False, problem.eps, problem.gamma_offset)
        normed, _ = normalize.reference(values, gamma, None, norm, wide)
        values = normed.operand().data
    edges = 0, *problem.starts, problem.weight_rows
    parts = [
        matmul(
            Operand(values),
            w._replace(data=w.data[:, : x.shape[1]]),
            (len(x), end - start),
            values.dtype,
        )
        for w, start, end in zip(weights, edges, edges[1:], strict=False)
    ]
    values = torch.cat(parts, 1) + (torch.cat(tuple(biases)) if biases else 0)
    if problem.gate:
        values = (
            activate.reference(values, Activation(problem.gate, True, 0, 0, 0), wide).operand().data
        )
    return (values if addend is None else values + addend).to(x.dtype)


@kernel_for(_skinny_linear)
def skinny_linear(
    x: torch.Tensor,
    problem: SkinnyProblem,
    weights: Sequence[Operand],
    gamma: torch.Tensor | None = None,
    biases: Sequence[torch.Tensor] = (),
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    pieces = [t for weight in weights for t in (packed(weight.data), weight.scale)]
    x = x.contiguous()
    gamma, *terms = [t if t is None else t.contiguous() for t in (gamma, addend, *biases)]
    rest = *[*pieces, *[None] * 4][:6], *[*terms, *[None] * 3][:4]
    data, facts = weights[0].data, capabilities(x.device)
    kind = data.shape[1], data.itemsize, DTYPE_NAMES[x.dtype], facts.capability, facts.processors
    if len(x) == 1:
        return launch(kernels.skinny.one_row_spec(problem, x.shape[1], *kind), x, gamma, *rest)[0]
    stage, product = kernels.skinny.several_rows_specs(
        problem, (*x.shape,), gamma is not None, *kind
    )
    staged = (x, None, None) if stage is None else launch(stage, x, gamma)
    return launch(product, *staged, *rest)[0]
