"""The choice of ``skinny_linear`` for a projection of few tokens, as in a decoding step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from lamina.common.skinny_problem import MOST_ROWS, SkinnyProblem
from lamina.pytorch.hf.norm import norm_of
from lamina.pytorch.matmul.skinny import skinny_linear
from lamina.pytorch.quantization.recompute import may_be_replayed
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import capabilities, runs_kernels
from lamina.pytorch.runtime.dry_run import dry_run, for_other_lengths, wants_dry_run
from lamina.pytorch.runtime.inputs import autocast_dtype
from lamina.pytorch.runtime.operator import is_traced

_MOST_PLAIN_ROWS, _MOST_ROWS_OF_PIECES = 32, 128
"""Beyond these, a 16-bit weight is left to cuBLASLt, which takes a launch for each piece."""
_HEIGHTS = 1, 16, 32, 64, 128, MOST_ROWS
"""One number of rows for each tile that the kernels have."""
_seen: set[tuple[Any, ...]] = set()


def takes(x: Tensor, weights: Sequence[Any], biases: Sequence[Any], norm: Any = None) -> bool:
    """Whether this is inference in one 16-bit type, which costs what reading the weights does."""
    if is_traced(x) or may_be_replayed() or not 0 < x.numel() <= MOST_ROWS * x.shape[-1]:
        return False
    if type(x) is not Tensor or x.itemsize != 2 or not runs_kernels(x) or autocast_dtype(x):
        return False
    terms = [t for t in (*weights, *biases, getattr(norm, "weight", None)) if t is not None]
    if any(t.dtype != x.dtype or t.device != x.device for t in terms):
        return False
    if any(weight.shape[1] != x.shape[-1] for weight in weights):
        return False
    stored = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
    if not stored:
        return x.numel() <= _most_plain_rows(x, weights) * x.shape[-1]
    formats = {weight._format for weight in stored}
    alike = len(stored) == len(weights) and len(formats) == 1
    return alike and not formats.pop().blocked and not capabilities(x.device).no_fp8


def _most_plain_rows(x: Tensor, weights: Sequence[Any]) -> int:
    tuned = len(weights) > 1 and capabilities(x.device).capability == (9, 0)
    return _MOST_ROWS_OF_PIECES if tuned else _MOST_PLAIN_ROWS


def multiply(
    x: Tensor,
    weights: Sequence[Any],
    biases: Sequence[Any],
    norm: Any = None,
    gate: str = "",
    addend: Tensor | None = None,
) -> Tensor:
    """``gate(norm(x) @ cat(weights).T + cat(biases)) + addend``, for what :func:`takes` took."""
    *starts, rows = accumulate(weight.shape[0] for weight in weights)
    problem, gamma = SkinnyProblem(rows // (2 if gate else 1), 0.0, gate, (*starts,)), None
    if (kind := norm_of(norm)) is not None and norm.weight.shape == x.shape[-1:]:
        problem, gamma = problem._replace(eps=kind.eps, gamma_offset=kind.gamma_offset), norm.weight
    elif norm is not None:
        x = norm(x)
    shape = *x.shape[:-1], problem.out_features
    late = addend is not None and (addend.dtype != x.dtype or addend.shape != shape)
    call = (
        x.reshape(-1, x.shape[-1]),
        problem,
        [w._operand if isinstance(w, QuantizedTensor) else Operand(w) for w in weights],
        gamma,
        () if biases[0] is None else biases,
        None if addend is None or late else addend.reshape(-1, shape[-1]),
    )
    if (key := (problem, x.shape[-1], x.dtype, type(weights[0]))) not in _seen and wants_dry_run(x):
        _seen.add(key)
        dry_run(x.device, _at_every_height, *call)
    output = skinny_linear(*call).view(shape)
    return output if addend is None or not late else addend + output


def _at_every_height(x: Tensor, problem: SkinnyProblem, weights: list[Operand], *rest: Any) -> None:
    """A dry run of ``skinny_linear``, and then of the other numbers of rows that it may get."""
    skinny_linear(x, problem, weights, *rest)
    gamma, biases, addend = rest
    most = _most_plain_rows(x, weights) if weights[0].scale is None else MOST_ROWS
    with for_other_lengths():
        for rows in filter(most.__ge__, _HEIGHTS):
            term = None if addend is None else addend.new_empty(rows, addend.shape[1])
            skinny_linear(x.new_empty(rows, x.shape[1]), problem, weights, gamma, biases, term)
