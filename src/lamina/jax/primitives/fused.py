"""The layers' kernels, as programs for the bridge. Each one's contract is that of its reference."""

from functools import partial
from typing import Any

from lamina import kernels
from lamina.common.formats import Usage
from lamina.common.gemm_problem import SCALINGS, GemmProblem, Side
from lamina.common.prologue import Activation, Norm
from lamina.common.rope_problem import RopeProblem
from lamina.jax.bridge import Recorder, Ref
from lamina.jax.primitives.blocks import Forms
from lamina.jax.primitives.storage import Epilogue, Operand, QuantizedStorage, Quantizer, Slopes
from lamina.kernels.activation import activation_spec
from lamina.kernels.norm import norm_backward_spec, norm_rows_spec, norm_tiles_spec
from lamina.kernels.quantize import mxfp8, nvfp4
from lamina.kernels.quantize.cast import add_rows_spec, cast_spec
from lamina.kernels.spec import Buffer, KernelSpec


def cast(through: str, quantizer: Quantizer, gpu: Recorder, scale: Any, x: Ref) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.cast`."""
    return _produce(gpu, cast_spec(*_extents(x), through, quantizer.usage, 0), quantizer, scale, x)


def cast_mxfp8(quantizer: Quantizer, gpu: Recorder, x: Ref) -> Forms:
    """See :func:`lamina.jax.primitives.reference.cast_mxfp8`."""
    spec = mxfp8.cast_spec(*_extents(x), x.dtype, quantizer.usage, True)
    return _forms(quantizer.usage, *gpu.launch(spec, x))


def measure_nvfp4(quantizer: Quantizer, gpu: Recorder, x: Ref) -> Any:
    """See :func:`lamina.jax.primitives.reference.measure_nvfp4`."""
    return gpu.launch(nvfp4.measure_spec(*_extents(x), x.dtype, quantizer.usage), x)[0]


def cast_nvfp4(quantizer: Quantizer, gpu: Recorder, x: Ref, amax: Ref, seed: Ref | None) -> Forms:
    """See :func:`lamina.jax.primitives.reference.cast_nvfp4`."""
    spec = nvfp4.cast_spec(*_extents(x), x.dtype, quantizer.usage, True)
    return _forms(quantizer.usage, *gpu.launch(spec, x, amax, None, seed and seed.view("int64")))


def activate(
    activation: Activation, quantizer: Quantizer, gpu: Recorder, scale: Any, x: Ref
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.activate`."""
    rows, width = x.shape[0], x.shape[1] // (1 + activation.gated)
    spec = activation_spec(rows, width, activation, False, quantizer.usage, 0)
    return _produce(gpu, spec, quantizer, scale, x)


def activate_backward(
    activation: Activation, quantizer: Quantizer, gpu: Recorder, scale: Any, grad: Ref, x: Ref
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.activate_backward`."""
    rows, width = grad.shape
    fmt = quantizer.usage.format
    if activation.gated and fmt and fmt.data_shape(rows, width)[1] != width:
        # The kernel cannot pad between its two halves, so the cast is a pass of its own.
        wide = Quantizer(Usage("float32"))
        values = activate_backward(activation, wide, gpu, (None, None), grad, x).plain
        return cast("float32", quantizer, gpu, scale, values)
    spec = activation_spec(rows, width, activation, True, quantizer.usage, 0)
    return _produce(gpu, spec, quantizer, scale, grad, x)


def activate_with_slopes(
    activation: Activation, quantizer: Quantizer, gpu: Recorder, scale: Any, x: Ref
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.activate_with_slopes`."""
    rows, width = x.shape[0], x.shape[1] // (1 + activation.gated)
    slopes = Slopes(*map(gpu.allocate, kernels.slopes.slope_buffers(*x.shape)))
    spec = kernels.slopes.forward_spec(rows, width, activation, quantizer.usage, 0)
    return _produce(gpu, spec, quantizer, scale, x, *slopes)._replace(slopes=slopes)


def slopes_backward(
    activation: Activation, quantizer: Quantizer, gpu: Recorder, scale: Any, grad: Ref, kept: Slopes
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.slopes_backward`."""
    spec = kernels.slopes.backward_spec(*grad.shape, 1 + activation.gated, quantizer.usage, 0)
    return _produce(gpu, spec, quantizer, scale, grad, *kept)


def multiply_activate(
    epilogue: Epilogue, quantizer: Quantizer, gpu: Recorder, scale: Any, *arrays: Any
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.multiply_activate`."""
    (a, b, bias), usage = arrays, epilogue.usage
    problem = _problem(epilogue, gpu, b, 1 + epilogue.activation.gated)
    spec_for = partial(kernels.mlp.specs.forward_spec, problem, usage, epilogue.slopes)
    (*forms, data, inverses), amax = _ended(gpu, spec_for, quantizer, scale, a, b, bias)
    slopes = data and Slopes(data, inverses)
    if usage.format is None:
        return QuantizedStorage(forms[0], amax=amax, slopes=slopes)
    return QuantizedStorage(None, *_forms(quantizer.usage, *forms), None, amax, slopes)


def multiply_slopes(
    epilogue: Epilogue, quantizer: Quantizer, gpu: Recorder, scale: Any, *arrays: Any
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.multiply_slopes`."""
    (a, b, slopes), usage = arrays, quantizer.usage
    problem = _problem(epilogue, gpu, b, 1)
    spec_for = partial(kernels.mlp.specs.backward_spec, problem, epilogue.usage, not epilogue.fast)
    (*forms, sums), amax = _ended(gpu, spec_for, quantizer, scale, a, b, *slopes)
    sums = usage.sums and _add_rows(gpu, sums, usage.sums)
    return QuantizedStorage(None, *_forms(usage, *forms), sums, amax)


def rotate(problem: RopeProblem, gpu: Recorder, angles: Ref, x: Ref) -> list[Ref]:
    """See :func:`lamina.jax.primitives.reference.rotate`."""
    spec = kernels.rope.rope_spec(problem, x.shape, x.stride(), x.dtype, *[angles.shape] * 2)
    return [part for part in gpu.launch(spec, angles, None, None, x, None, None, None) if part]


def rotate_backward(problem: RopeProblem, gpu: Recorder, angles: Ref, grads: list[Ref]) -> Any:
    """See :func:`lamina.jax.primitives.reference.rotate_backward`."""
    outer, inner, _, size = grads[0].shape
    shape = outer, inner, sum(grad.shape[2] for grad in grads), size
    spec = kernels.rope.rope_spec(problem, shape, None, grads[0].dtype, *[angles.shape] * 2)
    parts = (None, None, *grads)[-3:] if problem.kv_heads else (*grads, None, None)
    return gpu.launch(spec, angles, None, None, None, *parts)[0]


def measure_rows(
    norm: Norm, quantizer: Quantizer, gpu: Recorder, x: Ref, gamma: Ref, beta: Ref | None
) -> tuple[QuantizedStorage, tuple[Ref | None, Ref]]:
    """See :func:`lamina.jax.primitives.reference.measure_rows`."""
    amax, spec = _amax(gpu, quantizer), norm_rows_spec(*_extents(x), norm, quantizer.usage.plain, 0)
    plain, mean, rstd = gpu.launch(spec, x, gamma, beta, amax)
    return QuantizedStorage(plain, amax=amax), (mean, rstd)


def normalize(
    norm: Norm, quantizer: Quantizer, gpu: Recorder, scale: Any, x: Ref, *rest: Ref | None
) -> QuantizedStorage:
    """See :func:`lamina.jax.primitives.reference.normalize`."""
    spec = norm_tiles_spec(*_extents(x), norm, quantizer.usage, 0)
    return _produce(gpu, spec, quantizer, scale, x, *rest)


def normalize_backward(
    norm: Norm, gpu: Recorder, grad: Ref, x: Ref, gamma: Ref, *rest: Ref | None
) -> tuple[Ref, Ref, Ref | None]:
    """See :func:`lamina.jax.primitives.reference.normalize_backward`."""
    rows, width = x.shape
    spec = norm_backward_spec(rows, width, (width,) * 3, x.dtype, norm, gpu.facts.processors)
    x_grad, gammas, betas = gpu.launch(spec, grad, x, gamma, *rest)
    return x_grad, _add_rows(gpu, gammas, gamma.dtype), _add_rows(gpu, betas, gamma.dtype)


def multiply(dtype: str, fast: bool, gpu: Recorder, a: Operand, b: Operand, *terms: Any) -> Ref:
    """See :func:`lamina.jax.primitives.reference.multiply`."""
    (m, k), n = a.data.shape, b.data.shape[0]
    left, right = (Side(side.data.dtype, scaling=SCALINGS[side.block]) for side in (a, b))
    problem = GemmProblem(m, k, n, left, right, dtype, fast, *(t is not None for t in terms))
    return gpu.multiply(problem, a.data, b.data, a.scale, b.scale, *terms)


def _extents(x: Ref) -> tuple[int, int, int]:
    """The rows, the columns and the stride of a contiguous matrix."""
    return x.shape[0], x.shape[1], x.shape[1]


def _amax(gpu: Recorder, quantizer: Quantizer) -> Ref | None:
    return gpu.allocate(Buffer((1,), "float32", zeroed=True)) if quantizer.measure else None


def _add_rows(gpu: Recorder, partial: Any, dtype: Any) -> Any:
    return partial and gpu.launch(add_rows_spec(*partial.shape, dtype), partial)[0]


def _produce(
    gpu: Recorder, spec: KernelSpec, quantizer: Quantizer, scale: Any, *inputs: Any
) -> QuantizedStorage:
    amax = _amax(gpu, quantizer)
    plain, *forms, sums = gpu.launch(spec, *inputs, *scale, amax)
    usage = quantizer.usage
    return QuantizedStorage(plain, *_forms(usage, *forms), _add_rows(gpu, sums, usage.sums), amax)


def _problem(epilogue: Epilogue, gpu: Recorder, b: Operand, parts: int) -> Any:
    sizes = epilogue.rows, b.data.shape[0] // parts, b.data.shape[1]
    options = epilogue.dtype, epilogue.activation, gpu.facts.processors
    return kernels.mlp.specs.Problem(*sizes, *options)


def _ended(
    gpu: Recorder, spec_for: Any, quantizer: Quantizer, scale: Any, *inputs: Any
) -> tuple[list[Any], Ref | None]:
    """The outputs of a GEMM with an epilogue, and their amax."""
    (a, b, *more), amax, seldom = inputs, _amax(gpu, quantizer), quantizer.usage.seldom
    spec, measured = spec_for(kernels.mlp.specs.Pass(seldom=seldom)), amax if seldom else scale[1]
    return gpu.launch(spec, a.data, b.data, a.scale, b.scale, *more, scale[0], measured, amax), amax


def _forms(usage: Usage, data: Any, scale: Any, data_t: Any, scale_t: Any) -> Forms:
    if usage.format is None:
        return None, None
    block = usage.format.block
    return data and Operand(data, scale, block), data_t and Operand(data_t, scale_t, block)
