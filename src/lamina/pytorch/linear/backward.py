"""The linear operator's backward pass, which walks the GEMMs in reverse."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lamina.pytorch.fused.activation import activate
from lamina.pytorch.fused.dropout import dropout_add
from lamina.pytorch.fused.norm import normalize, normalize_backward
from lamina.pytorch.fused.pack import Parts, pack
from lamina.pytorch.fused.slopes import Slopes
from lamina.pytorch.linear.forward import FP8_ALLOWANCE, run
from lamina.pytorch.linear.plan import (
    Extras,
    GemmSaved,
    Inputs,
    LinearPlan,
    Saved,
    Wanted,
    wanted,
)
from lamina.pytorch.linear.tensor_parallel import Whole, leading_sizes, placement
from lamina.pytorch.linear.weight_grad import DelayedGrads
from lamina.pytorch.matmul.activated import activated_backward
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.matmul.epilogues import Product
from lamina.pytorch.quantization.cast import cast, cast_stacked
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime import replay
from lamina.pytorch.runtime.inputs import as_matrix
from lamina.pytorch.runtime.operator import Tensors

_SAVED, _GEMM_SAVED = len(Saved._fields), len(GemmSaved._fields)
_PARTS = len(Parts._fields)


class _Pass(NamedTuple):
    plan: LinearPlan
    q: GemmQuantizers
    gemms: list[GemmSaved]
    weights: Tensors
    """With ``recast``, the pieces of all weights."""
    main_grads: Tensors
    delayed: DelayedGrads | None
    own: Saved


def backward(
    plan: LinearPlan,
    tensors: Tensors,
    grads: Tensors,
    needs: Sequence[bool],
    delayed: DelayedGrads | None,
) -> Tensors:
    """The gradient of each of the operator's inputs.

    ``tensors`` is the gradients' delayed scales and their amax, the ``Parts`` if the plan has
    ``packing``, each ``main_grad`` if it has ``overwrite``, and then what forward saved. With
    ``Parts``, only the leading sizes of the output's gradient count.
    """
    count, (scales, amax, *rest) = len(plan.in_features), tensors
    parts = None
    if plan.packing.groups:
        parts, rest = Parts(*rest[:_PARTS]), rest[_PARTS:]
    main_grads, saved = rest[: len(plan.overwrite)], rest[len(plan.overwrite) :]
    output_grad, normed_grad, input_grad = grads
    if plan.recompute:
        saved = [*run(plan, saved, None, needs, finish=False)[1]]
    own, end = Saved(*saved[:_SAVED]), _SAVED + count * _GEMM_SAVED
    gemms = [GemmSaved(*saved[at : at + _GEMM_SAVED]) for at in range(_SAVED, end, _GEMM_SAVED)]
    grad, found = as_matrix(normed_grad), [(None, None)] * count
    if output_grad is not None:
        q = GemmQuantizers.of(plan.recipe_key, plan.dtype, scales, amax, plan.first_gemm)
        if q.precision.gradient is not None:
            replay.allow(FP8_ALLOWANCE)
        step = _Pass(plan, q, gemms, saved[end:], main_grads, delayed, own)
        wants = wanted(len(plan.rows), count, needs)
        grad, found = _through_gemms(step, wants, parts or as_matrix(output_grad), grad)
    gamma_grad = beta_grad = None
    bypass, x = output_grad if plan.add_input else input_grad, gemms[0].source
    if grad is None:
        grad = bypass
    elif x is not None and plan.has_norm:
        arguments = as_matrix(x), own.gamma, (own.mean, own.rstd), plan.norm, as_matrix(bypass)
        grad, gamma_grad, beta_grad = normalize_backward(grad, *arguments)
        grad = grad.view(x.shape)
    elif output_grad is not None:
        grad = grad.view(*leading_sizes(plan.splits, output_grad.shape, True), grad.shape[1])
    flat = [*Inputs(grad, output_grad, gamma=gamma_grad, beta=beta_grad)]
    for index, both in enumerate(found):
        flat += [piece for whole in both for piece in _pieces(whole, () if index else plan.rows)]
    if len(flat) < len(needs):
        flat += [field for wgrad, _ in found for field in Extras(grad_proxy=wgrad)]
    return [grad if need else None for grad, need in zip(flat, needs, strict=True)]


def _pieces(whole: Tensor | None, rows: Sequence[int]) -> Tensors:
    if len(rows) < 2:
        return (whole,)
    return [None] * len(rows) if whole is None else whole.split(list(rows))


def _through_gemms(
    step: _Pass, wants: list[Wanted], grad: Any, normed_grad: Any
) -> tuple[Any, list[Any]]:
    """The gradient of the first GEMM's input if it is wanted, and each weight's and bias's."""
    plan, q, gemms = step.plan, step.q, step.gemms
    found: list[Any] = [(None, None)] * len(gemms)
    for index in reversed(range(len(gemms))):
        want, saved = wants[index], gemms[index]
        if saved.input_scale is None:
            saved = saved._replace(input=as_matrix(saved.input))
        place, shape = placement(plan.splits, index, q), (grad.shape[0], plan.in_features[index])
        if want.weight and saved.input is None and place.gathers:
            saved = _remade(step, index, saved, place)
        quantizer = q.gradient(index, want.input, want.weight, want.bias)
        quantizer = place.gradient(quantizer, shape[0], saved, shape[1])
        incoming, outputs = _incoming(step, index, grad, quantizer)
        grad = wgrad = None
        if want.input:
            weight = _transposed_weight(step, index, (outputs, shape[1]))
            if index and not place.gathers:
                grad = Product(incoming.operand(), weight, shape, q.dtype, q.precision.fast.dgrad)
            else:
                grad = place.dgrad(q, incoming, weight, shape, None if index else normed_grad)
            del weight
        if want.weight:
            if saved.input is None:
                saved = _remade(step, index, saved, place)
            operands = place.wgrad_operands(q, incoming, saved, shape)
            wgrad = _wgrad(step, index, operands, (outputs, shape[1]))
            del operands, saved
        found[index] = wgrad, incoming.sums
        del incoming  # before the next GEMM allocates its own
        if grad is None:
            break
        grad = place.finish(grad)
    return grad, found


def _incoming(
    step: _Pass, index: int, grad: Any, quantizer: Quantizer
) -> tuple[QuantizedStorage, int]:
    """The gradient of a GEMM's product, and its width."""
    plan, seed = step.plan, step.own.seed
    if isinstance(grad, Parts):
        return pack(grad.q, grad[1:], plan.packing, quantizer), grad.shape[1]
    if index == len(step.gemms) - 1:
        if seed is None:
            return cast(grad, plan.dtype, quantizer), grad.shape[1]
        return dropout_add(grad, None, None, seed, plan.dropout, quantizer), grad.shape[1]
    after = step.gemms[index + 1]
    kept = Slopes(after.source, after.source_scale) if plan.slopes else after.source
    is_spare = plan.in_place and step.delayed is None and step.q.precision.input is None
    arguments = plan.activation, quantizer, plan.in_place, after.input if is_spare else None
    return activated_backward(grad, kept, *arguments), after.source.shape[1]


def _remade(step: _Pass, index: int, saved: GemmSaved, place: Whole) -> GemmSaved:
    """With the input that forward did not keep. Its scale spares a search for the amax."""
    plan, q, own, x = step.plan, step.q, step.own, as_matrix(saved.source)
    quantizer = q._replace(scales=None, amax=None).input(index, for_backward=True)
    if q.precision.gradient is not None:
        quantizer = quantizer.using(rowwise=place.gathers).again(saved.input_scale)
    quantizer = place.input(quantizer, x.shape[0])
    if index:
        matrix = activate(x, plan.activation, quantizer)
    elif plan.has_norm:
        matrix = normalize(x, own.gamma, own.beta, plan.norm, quantizer, (own.mean, own.rstd))[0]
    else:
        matrix = cast(x, plan.dtype, quantizer)
    data, scale = place.keep(q, matrix)
    return saved._replace(input=data, input_scale=scale)


def _transposed_weight(step: _Pass, index: int, shape: tuple[int, int]) -> Operand:
    q, saved = step.q, step.gemms[index]
    data, scale = saved.weight, saved.weight_scale
    if step.plan.recast:
        pieces = step.weights[-1:] if index else step.weights[: len(step.plan.rows)]
        data, scale = q.keep(cast_stacked(pieces, q.dtype, q.recast_weight(index).again(scale)))
    return q.transposed(data, scale, q.precision.weight, shape)


def _wgrad(
    step: _Pass, index: int, operands: tuple[Operand, Operand], shape: tuple[int, int]
) -> Tensor | None:
    """What autograd receives for a weight."""
    multiply = partial(matmul, *operands, shape, fast_accumulation=step.q.precision.fast.wgrad)
    if step.delayed is not None:
        step.delayed.receive(index, multiply, operands)
    elif step.main_grads:
        out = step.main_grads[index]
        multiply(out.dtype, addend=None if step.plan.overwrite[index] else out, out=out)
    else:
        return multiply(step.plan.wgrad_dtype)
    return None
