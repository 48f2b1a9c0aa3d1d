"""The one linear path: an optional norm, then up to two GEMMs with an activation between them.

A norm or an activation writes straight into its GEMM's FP8 input, and the activation's backward
into the previous GEMM's FP8 gradient. Both passes run on each device's shard, with the collectives
of tensor parallelism written out.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from lamina.common.formats import QuantFormat, Usage
from lamina.jax.functional.linear_plan import Chain, Inputs, Outputs, Stage
from lamina.jax.functional.scaling import GRADIENT, INPUT, KERNEL, measurements
from lamina.jax.placement import keep, kept, largest, total
from lamina.jax.primitives.engine import compute, matmul
from lamina.jax.primitives.produced import Operand, QuantizedStorage, Target


class _Kept(NamedTuple):
    """What one stage saves for backward."""

    source: Array | None
    """The activation's input."""
    input: QuantizedStorage
    kernel: QuantizedStorage
    amax: tuple[Any, Any]


class _Quantizer(NamedTuple):
    """Writes the matrices of one stage in the recipe's precision."""

    chain: Chain
    dtype: str
    scales: Array | None

    def usage(self, fmt: QuantFormat | None, rowwise: bool, columnwise: bool) -> Usage:
        return Usage(self.dtype) if fmt is None else Usage(None, fmt, rowwise, columnwise)

    def write(
        self, slot: int, usage: Usage, name: str, option: Any, *arrays: Any, amax: Any = None
    ) -> QuantizedStorage:
        """Run the producer ``name``. ``amax`` is its matrix's, if an earlier kernel found it."""
        scale = None
        if self.scales is not None and slot != KERNEL:  # a weight can change between any two steps
            scale = self.scales[slot : slot + 1]
        if usage.format is not None:
            if amax is None:  # this kernel returns at once if the delayed scale is known
                amax = compute(name, (option, Target(Usage(), True)), (scale, None), *arrays).amax
            amax = largest(amax, self.chain.place.axes)
        target = Target(usage, measure=scale is not None)
        stored: QuantizedStorage = compute(name, (option, target), (scale, amax), *arrays)
        return stored if target.measure else stored._replace(amax=amax)

    def cast(self, slot: int, usage: Usage, x: Array) -> QuantizedStorage:
        if usage.format is not None:
            return self.write(slot, usage, "cast", self.dtype, x)
        sums = x.sum(0, dtype=usage.sums) if usage.sums else None  # XLA fuses it with others
        return QuantizedStorage(x.astype(self.dtype), sums=sums)


def _matrix(x: Array, leading: int) -> Array:
    """``x`` with its first ``leading`` axes as rows, and the others as columns."""
    return jax.lax.collapse(jax.lax.collapse(x, leading), 0, leading)


def _normalized(
    quantizer: _Quantizer, usage: Usage, x: Array, inputs: Inputs
) -> tuple[QuantizedStorage, Any]:
    norm, arrays = quantizer.chain.norm, (x, inputs.gamma, inputs.beta)
    if quantizer.chain.return_norm:
        usage = usage._replace(plain=quantizer.dtype)
    if usage.format is None:
        return compute("measure_rows", (norm, Target(usage)), *arrays)
    found, statistics = compute("measure_rows", (norm, Target(Usage(), True)), *arrays)
    normed = quantizer.write(INPUT, usage, "normalize", norm, *arrays, *statistics, amax=found.amax)
    return normed, statistics


def _forward(chain: Chain, training: bool, inputs: Inputs) -> tuple[Outputs, Any]:
    x, precision, dtype = _matrix(inputs.x, 2), chain.precision, inputs.x.dtype.name
    addend = x if chain.add_input else None
    if chain.add_residual:
        addend = _matrix(inputs.residual, 2)
    y: Any = None
    normed = statistics = None
    if not inputs.stages:
        operand, statistics = _normalized(_Quantizer(chain, dtype, None), Usage(), x, inputs)
        normed = operand.plain
    saved = []
    for index, stage in enumerate(inputs.stages):
        # Without gradients the history cannot learn of larger inputs, so it is not used.
        quantizer, source = _Quantizer(chain, dtype, stage.scales if training else None), y
        usage = quantizer.usage(precision.input, True, training)
        if index > 0:
            operand = quantizer.write(INPUT, usage, "activate", chain.activation, source)
        elif chain.norm is not None:
            operand, statistics = _normalized(quantizer, usage, x, inputs)
            normed = operand.plain
        else:
            operand = quantizer.cast(INPUT, usage, x)
        usage = quantizer.usage(precision.weight, training, True)
        kernel = quantizer.cast(KERNEL, usage, _matrix(stage.kernel, 1))
        terms = addend if index == len(inputs.stages) - 1 else None
        y = _project(chain, index, stage, operand.operand(), kernel.transposed(), x, terms)
        if training:
            amax = operand.amax, kernel.amax
            saved.append(
                _Kept(source, _only(operand, "columnwise"), _only(kernel, "rowwise"), amax)
            )
    outputs = Outputs(
        None if y is None else y.reshape(*inputs.x.shape[:2], *inputs.stages[-1].kernel.shape[1:]),
        normed.reshape(inputs.x.shape) if chain.return_norm and normed is not None else None,
        inputs.x if chain.return_input else None,
    )
    return outputs, keep((statistics, saved)) if training else None


def _only(matrix: QuantizedStorage, form: str) -> QuantizedStorage:
    """The one form of ``matrix`` that backward reads."""
    form = form if getattr(matrix, form) else "plain"
    return QuantizedStorage(**{form: getattr(matrix, form)})


def _project(
    chain: Chain, index: int, stage: Stage, a: Operand, b: Operand, x: Array, addend: Any
) -> Array:
    bias = None if stage.bias is None else stage.bias.reshape(-1)
    shape = len(x), stage.kernel.shape[1] * stage.kernel.shape[2]
    multiply = partial(matmul, a, b, shape, x.dtype, chain.precision.fast[0])
    if axes := chain.axes(index, "row"):
        terms = (term.astype(x.dtype) for term in (bias, addend) if term is not None)
        y = sum(terms, total(multiply(), axes))
    else:
        y = multiply(bias, addend)
    return checkpoint_name(y, chain.names[index]) if chain.names else y


def _backward(chain: Chain, inputs: Inputs, saved: Any, grads: Outputs) -> Inputs:
    statistics, stages = kept(saved)
    x = _matrix(inputs.x, 2)
    y_grad, normed_grad, x_grad = jax.tree.map(lambda grad: _matrix(grad, 2), grads)
    bypass = y_grad if chain.add_input else x_grad
    addend = normed_grad if chain.norm else bypass
    grad, stage_grads = y_grad if stages else normed_grad, []
    for index, stage in reversed(list(enumerate(inputs.stages))):
        quantizer = _Quantizer(chain, x.dtype.name, stage.scales)
        usage = quantizer.usage(chain.precision.gradient, True, True)
        if stage.bias is not None:
            usage = usage._replace(sums=jnp.promote_types(x.dtype, jnp.float32).name)
        if index == len(stages) - 1:
            incoming = quantizer.cast(GRADIENT, usage, grad)
        else:
            arrays: Any = grad, stages[index + 1].source
            incoming = quantizer.write(
                GRADIENT, usage, "activate_backward", chain.activation, *arrays
            )
        grad = _input_grad(
            chain, index, stage, incoming, stages[index], x, None if index else addend
        )
        stage_grads.append(_stage_grads(chain, stage, incoming, stages[index]))
    gamma_grad = beta_grad = None
    if chain.norm is not None:
        arrays = grad, x, inputs.gamma, *statistics, bypass
        grad, *parameter_grads = compute("normalize_backward", (chain.norm,), *arrays)
        gamma_grad, beta_grad = total(parameter_grads, chain.place.data)
    return Inputs(
        grad.reshape(inputs.x.shape),
        gamma_grad,
        None if inputs.beta is None else jnp.asarray(beta_grad, inputs.beta.dtype),
        tuple(reversed(stage_grads)),
    )


def _input_grad(
    chain: Chain,
    index: int,
    stage: Stage,
    grad: QuantizedStorage,
    saved: _Kept,
    x: Array,
    addend: Any,
) -> Array:
    a, b, shape = grad.operand(), saved.kernel.operand(), (len(x), len(stage.kernel))
    multiply = partial(matmul, a, b, shape, x.dtype, chain.precision.fast[1])
    if axes := chain.axes(index, "column"):
        summed: Array = total(multiply(), axes)
        return summed if addend is None else summed + addend
    return multiply(None, addend)


def _stage_grads(chain: Chain, stage: Stage, grad: QuantizedStorage, saved: _Kept) -> Stage:
    kernel, bias, scales = stage
    a, b, shape = saved.input.transposed(), grad.transposed(), _matrix(kernel, 1).shape
    product = matmul(a, b, (shape[0], shape[1]), kernel.dtype, chain.precision.fast[2])
    if bias is not None:
        bias = total(grad.sums, chain.place.data).astype(bias.dtype).reshape(bias.shape)
    if scales is not None:
        amax = jnp.concatenate([*saved.amax, grad.amax])
        scales = measurements(largest(jnp.where(jnp.isnan(amax), jnp.inf, amax), chain.place.axes))
    return Stage(total(product, chain.place.data).reshape(kernel.shape), bias, scales)


def _sharded_forward(chain: Chain, training: bool, inputs: Inputs) -> tuple[Outputs, Any]:
    takes, gives = (chain.input_specs(),), (chain.output_specs(), chain.place.private)
    outputs, saved = chain.place.on_shards(partial(_forward, chain, training), takes, gives)(inputs)
    return outputs, saved


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(chain: Chain, inputs: Inputs) -> Outputs:
    return _sharded_forward(chain, False, inputs)[0]


def _chain_forward(chain: Chain, inputs: Inputs) -> tuple[Outputs, Any]:
    outputs, saved = _sharded_forward(chain, True, inputs)
    # Backward reads only the shapes of most inputs, and XLA frees what is not read.
    return outputs, (inputs._replace(residual=None), saved)


def _chain_backward(chain: Chain, residuals: Any, grads: Outputs) -> tuple[Inputs]:
    inputs, saved = residuals
    specs = chain.input_specs()
    takes = specs, chain.place.private, chain.output_specs()
    result = chain.place.on_shards(partial(_backward, chain), takes, specs)(inputs, saved, grads)
    return (result._replace(residual=grads.y if chain.add_residual else None),)


_chain.defvjp(_chain_forward, _chain_backward)


@partial(jax.jit, static_argnums=0)
def linear_chain(chain: Chain, inputs: Inputs) -> Outputs:
    """Run the stages. Without any, the norm's output is the only result."""
    outputs: Outputs = _chain(chain, chain.place.admit(inputs, chain.input_specs()))
    return outputs
