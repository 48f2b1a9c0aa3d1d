"""The one linear path: an optional norm, then up to two GEMMs with an activation between them.

A norm or an activation writes straight into its GEMM's FP8 input, and the activation's backward
into the previous GEMM's FP8 gradient. Both passes run on each device's shard, with the collectives
of tensor parallelism written out. Under sequence parallelism the input is gathered before its norm,
which can then still write the GEMM's input; the norm's backward pass runs on each shard's own rows.
With overlap, the whole norm does, and a :class:`Ring` runs each GEMM together with its collective.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lamina.common.formats import Usage
from lamina.jax.functional.activated import Product, activated, activated_backward
from lamina.jax.functional.linear_plan import GEMM_NAME, Inputs, LinearPlan, Outputs, Stage
from lamina.jax.functional.overlap import Ring, check_overlap
from lamina.jax.functional.scaling import GRADIENT, INPUT, measurements
from lamina.jax.functional.writer import Writer, marked, named
from lamina.jax.placement import (
    Placement,
    gathered,
    largest,
    own_part,
    restore,
    save,
    scattered,
    total,
)
from lamina.jax.primitives import reference
from lamina.jax.primitives.blocks import decode
from lamina.jax.primitives.dispatch import compute, matmul
from lamina.jax.primitives.storage import Operand, QuantizedStorage, Quantizer
from lamina.planning.mlp import Keeps, keeps_slopes


class _Saved(NamedTuple):
    """What one stage saves for backward."""

    source: Any
    """The activation's input, or its slopes."""
    input: QuantizedStorage
    kernel: QuantizedStorage
    amax: tuple[Any, Any]


def _writer(plan: LinearPlan, x: Array, scales: Array | None) -> Writer:
    return Writer(x.dtype.name, plan.place.axes, scales, plan.precision.undelayed)


def _matrix(x: Array, leading: int) -> Array:
    """``x`` with its first ``leading`` axes as rows, and the others as columns."""
    return jax.lax.collapse(jax.lax.collapse(x, leading), 0, leading)


def _normalized(
    plan: LinearPlan, writer: Writer, usage: Usage, x: Array, inputs: Inputs
) -> tuple[QuantizedStorage, Any]:
    norm, arrays = plan.norm, (x, inputs.gamma, inputs.beta)
    if plan.return_norm:
        usage = usage._replace(plain=writer.dtype)
    if usage.format is None or not usage.format.emitted:
        first = Quantizer(Usage(writer.dtype))
        found, statistics = compute(reference.measure_rows, (norm, first), *arrays)
        return writer.encoded(usage, found), statistics
    first = Quantizer(Usage(), not usage.format.blocked)
    found, statistics = compute(reference.measure_rows, (norm, first), *arrays)
    normed = writer.write(
        INPUT, usage, reference.normalize, norm, *arrays, *statistics, amax=found.amax
    )
    return normed, statistics


def _forward(plan: LinearPlan, training: bool, inputs: Inputs) -> tuple[Outputs, Any]:
    precision, dtype, batch = plan.precision, inputs.x.dtype.name, len(inputs.x)
    ring = Ring.of(plan, inputs.x)
    x = _matrix(gathered(inputs.x, sequence := () if ring else plan.sequence(0, "column")), 2)
    addend = None
    if plan.add_input or plan.add_residual:
        addend = _matrix(inputs.residual if plan.add_residual else inputs.x, 2)
    y: Any = None
    normed = statistics = None
    if not inputs.stages:
        operand, statistics = _normalized(plan, _writer(plan, x, None), Usage(), x, inputs)
        normed = operand.plain
    saved = []
    for index, stage in enumerate(inputs.stages):
        # Without gradients the history cannot learn of larger inputs, so it is not used.
        writer, source = _writer(plan, x, stage.scales if training else None), None
        override = precision.backward_override if training else None
        both = training and not override  # whether backward reads the other quantized form
        travels = bool(ring and plan.axes(index, "column"))  # the ring writes its transpose
        usage = writer.usage(precision.input, True, both and not travels)
        if override == "high_precision":
            usage = usage._replace(plain=dtype)
        if index > 0:
            assert plan.activation is not None
            keeps = _keeps(plan, len(stage.kernel)) if training else ""
            operand, source = activated(y, plan.activation, writer, usage, keeps)
        elif plan.norm is not None:
            operand, statistics = _normalized(plan, writer, usage, x, inputs)
            normed = operand.plain
        else:
            operand = writer.cast(INPUT, usage, x)
        kernel = writer.cast_kernel(precision.weight, both, _matrix(stage.kernel, 1))
        operand, kernel = map(named, (operand, kernel), plan.cast_names)
        amax = operand.amax, kernel.amax
        terms = addend if index == len(inputs.stages) - 1 else None
        names = GEMM_NAME, *plan.names[index : index + 1]
        if ring:
            gemm = kernel.transposed(), _matrix(stage.kernel, 1).shape[1], x.dtype
            y, operand = ring.multiply(
                travels, precision.input, operand, *gemm, precision.fast.fprop, stage.bias, terms
            )
            y = marked(y, *names)
        else:
            sides = operand.operand(), kernel.transposed()
            bias = None if stage.bias is None else stage.bias.reshape(-1)
            shape = len(x), _matrix(stage.kernel, 1).shape[1]
            y = Product(*sides, shape, dtype, precision.fast.fprop, bias, names)
            if index == len(inputs.stages) - 1:  # otherwise the activation runs it
                y = _project(plan, index, y, batch, terms)
        if override:
            operand, kernel = _unquantized(override, operand, kernel, stage, x)
        if training:
            saved.append(
                _Saved(source, _only(operand, "columnwise"), _only(kernel, "rowwise"), amax)
            )
    if sequence:
        own = partial(own_part, batch=batch, axes=sequence)
        normed, statistics = jax.tree.map(own, (normed, statistics))
    if y is not None:
        rows = len(y) // batch if batch else inputs.x.shape[1]
        y = y.reshape(batch, rows, *inputs.stages[-1].kernel.shape[1:])
    outputs = Outputs(
        y,
        normed.reshape(inputs.x.shape) if plan.return_norm and normed is not None else None,
        inputs.x if plan.return_input else None,
    )
    return outputs, save((statistics, saved)) if training else None


def _unquantized(
    override: str, operand: QuantizedStorage, kernel: QuantizedStorage, stage: Stage, x: Array
) -> tuple[QuantizedStorage, QuantizedStorage]:
    """A stage's input and kernel, for a backward pass in high precision."""
    weight = _matrix(stage.kernel, 1)
    if override == "high_precision":
        return QuantizedStorage(operand.plain), QuantizedStorage(weight.astype(x.dtype))

    def decoded(side: Operand, rows: int) -> Array:
        values, factors = decode(side)
        values = values if factors is None else values * factors
        return values[:rows, : len(weight)].astype(x.dtype)

    sides = decoded(operand.operand(), len(x)), decoded(kernel.transposed(), weight.shape[1]).T
    return QuantizedStorage(sides[0]), QuantizedStorage(sides[1])


def _only(matrix: QuantizedStorage, form: str) -> QuantizedStorage:
    """The one form of ``matrix`` that backward reads."""
    form = form if getattr(matrix, form) else "plain"
    return QuantizedStorage(**{form: getattr(matrix, form)})


def _keeps(plan: LinearPlan, width: int) -> Keeps:
    """As in PyTorch, a wide activation whose gradient is cast to FP8 keeps its slopes."""
    in_fp8 = plan.precision.gradient is not None and plan.precision.fused
    return "slopes" if in_fp8 and keeps_slopes(width) else "product"


def _project(plan: LinearPlan, index: int, product: Product, batch: int, addend: Any) -> Any:
    if not plan.axes(index, "row"):
        return product.run(addend)
    y = _added_up(plan.place, product._replace(bias=None, names=()).run(), batch)
    terms = (term.astype(y.dtype) for term in (product.bias, addend) if term is not None)
    return marked(sum(terms, y), *product.names)


def _added_up(place: Placement, product: Array, batch: int) -> Array:
    """The sum of the products of a GEMM whose reduction is split."""
    if place.sequence:
        return scattered(product, batch, place.sequence)
    return jnp.asarray(total(product, place.tensor))


def _backward(plan: LinearPlan, inputs: Inputs, saved: Any, grads: Outputs) -> Inputs:
    statistics, stages = restore(saved)
    x = _matrix(inputs.x, 2)
    y_grad, normed_grad, x_grad = jax.tree.map(lambda grad: _matrix(grad, 2), grads)
    bypass = y_grad if plan.add_input else x_grad
    addend = normed_grad if plan.norm else bypass
    grad, stage_grads = y_grad if stages else normed_grad, []
    ring = Ring.of(plan, inputs.x)
    if not ring and (sequence := plan.sequence(-1, "row")):
        grad = _matrix(gathered(grads.y, sequence), 2)
    rows = len(grad)
    for index, stage in reversed(list(enumerate(inputs.stages))):
        writer = _writer(plan, x, stage.scales)
        travels = bool(ring and plan.axes(index, "row"))
        usage = writer.usage(plan.precision.gradient, True, not travels)
        if stage.bias is not None:
            usage = usage._replace(sums=jnp.promote_types(x.dtype, jnp.float32).name)
        if index == len(stages) - 1:
            incoming = writer.cast(GRADIENT, usage, grad)
        else:
            assert plan.activation is not None
            kept = stages[index + 1].source
            incoming = activated_backward(grad, kept, plan.activation, writer, usage)
        a, b = incoming.operand(), stages[index].kernel.operand()
        shape, terms = (rows, len(stage.kernel)), None if index else addend
        product = Product(a, b, shape, x.dtype.name, plan.precision.fast.dgrad)
        if ring:
            fmt, fast = plan.precision.gradient, plan.precision.fast.dgrad
            grad, incoming = ring.multiply(
                travels, fmt, incoming, b, len(stage.kernel), x.dtype, fast, None, terms
            )
        elif plan.axes(index, "column"):
            grad = _added_up(plan.place, product.run(), len(inputs.x))
            grad = grad if terms is None else grad + terms
        else:  # the activation's backward runs the second stage's
            grad = product if index else product.run(terms)
        stage_grads.append(_stage_grads(plan, writer, stage, incoming, stages[index]))
    gamma_grad = beta_grad = None
    if plan.norm is not None:
        arrays = grad, x, inputs.gamma, *statistics, bypass
        grad, *parameter_grads = compute(reference.normalize_backward, (plan.norm,), *arrays)
        gamma_grad, beta_grad = total(parameter_grads, plan.place.tokens + plan.place.sequence)
    return Inputs(
        grad.reshape(inputs.x.shape),
        gamma_grad,
        None if inputs.beta is None else jnp.asarray(beta_grad, inputs.beta.dtype),
        tuple(reversed(stage_grads)),
    )


def _stage_grads(
    plan: LinearPlan, writer: Writer, stage: Stage, grad: QuantizedStorage, saved: _Saved
) -> Stage:
    kernel, bias, scales = stage
    a, b, shape = saved.input.transposed(), grad.transposed(), _matrix(kernel, 1).shape
    product = matmul(a, b, (shape[0], shape[1]), kernel.dtype, plan.precision.fast.wgrad)
    if bias is not None:
        bias = total(grad.sums, plan.place.tokens).astype(bias.dtype).reshape(bias.shape)
    if scales is not None:
        found, nothing = enumerate([*saved.amax, grad.amax]), jnp.zeros(1, jnp.float32)
        amax = jnp.concatenate([x if writer.delays(slot) else nothing for slot, x in found])
        scales = measurements(largest(jnp.where(jnp.isnan(amax), jnp.inf, amax), plan.place.axes))
    return Stage(total(product, plan.place.tokens).reshape(kernel.shape), bias, scales)


def _sharded_forward(plan: LinearPlan, training: bool, inputs: Inputs) -> tuple[Outputs, Any]:
    takes, gives = (plan.input_specs(),), (plan.output_specs(), plan.place.private)
    outputs, saved = plan.place.on_shards(partial(_forward, plan, training), takes, gives)(inputs)
    return outputs, saved


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(plan: LinearPlan, inputs: Inputs) -> Outputs:
    return _sharded_forward(plan, False, inputs)[0]


def _linear_forward(plan: LinearPlan, inputs: Inputs) -> tuple[Outputs, Any]:
    outputs, saved = _sharded_forward(plan, True, inputs)
    # Backward reads only the shapes of most inputs, and XLA frees what is not read.
    return outputs, (inputs._replace(residual=None), saved)


def _linear_backward(plan: LinearPlan, residuals: Any, grads: Outputs) -> tuple[Inputs]:
    inputs, saved = residuals
    specs = plan.input_specs()
    takes = specs, plan.place.private, plan.output_specs()
    result = plan.place.on_shards(partial(_backward, plan), takes, specs)(inputs, saved, grads)
    return (result._replace(residual=grads.y if plan.add_residual else None),)


_linear.defvjp(_linear_forward, _linear_backward)


@partial(jax.jit, static_argnums=0)
def linear(plan: LinearPlan, inputs: Inputs) -> Outputs:
    """Run the stages. Without any, the norm's output is the only result."""
    check_overlap(plan, inputs.x)
    if (place := plan.place).sequence and not any(plan.splits):  # its shards differ only in tokens
        place = place._replace(context=place.context + place.sequence, tensor=(), sequence=())
        plan = plan._replace(place=place)
    outputs: Outputs = _linear(plan, plan.place.admit(inputs, plan.input_specs()))
    return outputs
