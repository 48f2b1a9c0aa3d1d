"""The linear operator's forward pass: for each GEMM a prologue, a cast and the product.

=================  ===================
Linear             identity
LayerNormLinear    norm
LayerNormMLP       norm, activation
=================  ===================

A prologue writes straight into its GEMM's FP8 input, and its backward into the previous GEMM's FP8
gradient. FP8 tensors never cross an autograd edge, where their gradients would be cast to FP8.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lamina.common.formats import PER_TENSOR
from lamina.pytorch.fused.dropout import dropout_add
from lamina.pytorch.fused.norm import normalize
from lamina.pytorch.linear.plan import (
    GemmInputs,
    GemmSaved,
    Inputs,
    LinearPlan,
    Saved,
    unpack,
    wanted,
)
from lamina.pytorch.linear.tensor_parallel import leading_sizes, placement
from lamina.pytorch.matmul.activated import Keeps, activated
from lamina.pytorch.matmul.epilogues import Product
from lamina.pytorch.quantization.cast import cast, cast_stacked, cast_vector
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers, warn_if_emulated
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.quantization.storage import QuantizedStorage
from lamina.pytorch.runtime import replay
from lamina.pytorch.runtime.inputs import as_matrix
from lamina.pytorch.runtime.operator import Tensors

_NOTHING: tuple[Any, Any] = None, None
FP8_ALLOWANCE = 3
"""An FP8 call has about so many times the launches of a 16-bit one, for the same memory."""


def forward(
    plan: LinearPlan, tensors: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The output, the norm's output and the input. ``tensors`` is the inputs, and then amax."""
    *inputs, amax = tensors
    if not plan.recompute:
        return run(plan, inputs, amax, needs)
    return run(plan, inputs, amax, (False,) * len(needs))[0], (inputs[0], None, *inputs[2:])


def run(
    plan: LinearPlan, inputs: Tensors, amax: Any, needs: Sequence[bool], finish: bool = True
) -> tuple[Tensors, Tensors]:
    """The outputs and what backward needs; with ``finish`` off, the last GEMM is left out."""
    counts, dtype = (len(plan.rows), len(plan.in_features)), plan.dtype
    head, gemms = unpack(*counts, inputs)
    q = GemmQuantizers.of(plan.recipe_key, dtype, head.scales, amax, plan.first_gemm)
    if q.precision.input is not None:
        warn_if_emulated(head.x)
        replay.allow(FP8_ALLOWANCE)
    x: Any = as_matrix(head.x)
    rows, normed, normed_rows, gamma, beta, mean, rstd = x, *[None] * 6
    saved: list[Any] = []
    for index, (gemm, want) in enumerate(zip(gemms, wanted(*counts, needs), strict=True)):
        place, last = placement(plan.splits, index, q), index == len(gemms) - 1
        remade = index < plan.remakes and want.weight and (want.input or not plan.has_norm)
        quantizer = q.input(
            index, want.weight and not remade, plain=index == 0 and plan.return_norm
        )
        quantizer = place.input(quantizer, x.shape[0])
        height, source = x.shape[0], (x if want.input else None, None)
        if index > 0:
            keeps: Keeps = "" if not want.input else "slopes" if plan.slopes else "product"
            operand, x = activated(x, plan.activation, quantizer, keeps)
            source = x if keeps == "slopes" else (x, None)
        elif plan.has_norm:
            gamma, beta = (cast_vector([t], plan.norm_dtype) for t in (head.gamma, head.beta))
            operand, (mean, rstd) = normalize(x, gamma, beta, plan.norm, quantizer)
            if plan.return_norm:
                normed_rows, normed = operand.plain, operand.plain.view(head.x.shape)
        elif (extras := gemm.extras).input is not None:
            forms = extras.input, extras.input_scale, extras.input_t, extras.input_scale_t
            operand = QuantizedStorage.of((None, *forms, None), quantizer.format.block)
            source = None, None
        else:
            operand, source = cast(x, dtype, quantizer), (x if remade else None, None)
        keeps_weight = want.input and not plan.recast
        weight = _weight(q, index, gemm, keeps_weight)
        kept = kept_weight = _NOTHING
        if want.weight:
            kept = _scale_alone(operand) if remade else place.keep(q, operand)
        if keeps_weight:
            kept_weight = q.keep(weight)
        elif want.input and gemm.extras.cast is None:
            kept_weight = _scale_alone(weight)
        saved += GemmSaved(*source, *kept, *kept_weight)
        if finish or not last:
            width = gemm.weights[0].shape[0] if index else sum(plan.rows)
            bias, shape = cast_vector(gemm.biases, dtype), (height, width)
            addend = (rows if plan.add_input else as_matrix(head.residual)) if last else None
            if not (last or place.gathers):
                x = Product(
                    operand.operand(), weight.operand(), shape, dtype, q.precision.fast.fprop, bias
                )
            elif last and _ends_apart(plan, head, addend):
                x = place.fprop(q, operand, weight.operand(), shape, None, None)
                wide = plain(dtype if addend is None else addend.dtype)
                x = dropout_add(x, bias, addend, head.seed, plan.dropout, wide).plain
            else:
                x = place.fprop(q, operand, weight.operand(), shape, bias, addend)
    # Of two tensors that share memory, only one may leave an operator.
    saved = [head.x if t is rows else normed if t is normed_rows else t for t in saved]
    if plan.recast and wanted(*counts, needs)[-1].input:
        saved += [piece for gemm in gemms for piece in gemm.weights]
    output = x.view(*leading_sizes(plan.splits, head.x.shape), x.shape[1]) if finish else None
    beta = beta if plan.remakes else None
    outputs = output, normed, head.x if plan.return_input else None
    return outputs, (*Saved(head.handle, head.seed, gamma, beta, mean, rstd), *saved)


def _scale_alone(matrix: QuantizedStorage) -> tuple[Any, Any]:
    """What is kept of a matrix that backward casts again: its scale, if it has just one."""
    cast = matrix.rowwise
    return (None, cast.scale) if cast is not None and cast.block == PER_TENSOR else _NOTHING


def _ends_apart(plan: LinearPlan, head: Inputs, addend: Tensor | None) -> bool:
    """Whether the bias and the residual are beyond the last GEMM's own epilogue."""
    return head.seed is not None or (addend is not None and addend.dtype is not plan.dtype)


def _weight(q: GemmQuantizers, index: int, gemm: GemmInputs, dgrad: bool) -> QuantizedStorage:
    quantizer, extras = q.weight(index, dgrad), gemm.extras
    if extras.cast is None:
        return cast_stacked(gemm.weights, q.dtype, quantizer)
    assert q.precision.weight is not None
    if extras.cast_t is None or extras.cast_t.dim() == 3:  # stored, not cached
        quantizer.record_stored(extras.scale, q.dtype)
    copy = None
    if quantizer.usage.plain:
        copy = cast_stacked(gemm.weights, q.dtype, plain(q.dtype)).plain
    forms = extras.cast, extras.scale, extras.cast_t, extras.scale_t
    return QuantizedStorage.of((copy, *forms, None), q.precision.weight.block)
