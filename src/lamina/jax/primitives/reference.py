"""The layers' kernels in jax.numpy, with the rounding of the hardware.

A producer computes a matrix in float32 and writes it as its quantizer asks. Its ``scale`` is a pair
of float32 ``[1]`` or ``None``: the delayed scale, and the matrix's amax, which counts unless there
is a delayed scale other than 1. Given such a scale, a pass that writes no FP8 need not measure.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lamina.common.formats import BLOCK, Usage
from lamina.common.prologue import SLOPE_BLOCK, Activation, Norm
from lamina.common.rope_problem import RopeProblem
from lamina.jax.primitives import blocks
from lamina.jax.primitives.storage import Epilogue, Operand, QuantizedStorage, Quantizer, Slopes

Statistics = tuple[Array | None, Array]
"""Each row's mean (``None`` for RMSNorm) and inverse standard deviation."""

_CURVES: dict[str, Any] = {
    "gelu": jax.nn.gelu,
    "qgelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "srelu": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
}


def widen(x: Array) -> Array:
    """``x`` in the type that kernels compute in: float32, or float64 if it is that already."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def cast(through: str, quantizer: Quantizer, scale: Any, x: Array) -> QuantizedStorage:
    """Write ``x``, rounded to the type ``through`` first."""
    return _emit(widen(x.astype(through)), quantizer, scale)


def cast_mxfp8(quantizer: Quantizer, x: Array) -> blocks.Forms:
    """Write ``x`` in MXFP8."""
    return blocks.encode_fp8(quantizer.usage, _padded(quantizer.usage, x))


def measure_nvfp4(quantizer: Quantizer, x: Array) -> Array:
    """The two amax values that :func:`cast_nvfp4` needs."""
    return blocks.measure_nvfp4(quantizer.usage, _padded(quantizer.usage, x))


def cast_nvfp4(quantizer: Quantizer, x: Array, amax: Array, seed: Array | None) -> blocks.Forms:
    """Write ``x`` in NVFP4. Stochastic rounding draws from ``seed``, which is uint32 ``[2]``."""
    return blocks.encode_nvfp4(quantizer.usage, _padded(quantizer.usage, x), amax, seed)


def _padded(usage: Usage, x: Array) -> Array:
    assert usage.format is not None
    # The barrier keeps XLA from skipping the rounding of x to its own type.
    return blocks.padded(jax.lax.optimization_barrier(x), usage.format)


def activate(
    activation: Activation, quantizer: Quantizer, scale: Any, x: Array
) -> QuantizedStorage:
    """Write the activation of ``x``."""
    return _emit(activated(activation, widen(x)), quantizer, scale)


def activate_backward(
    activation: Activation, quantizer: Quantizer, scale: Any, grad: Array, x: Array
) -> QuantizedStorage:
    """Write the gradient of ``x``."""
    (values,) = jax.vjp(partial(activated, activation), widen(x))[1](widen(grad))
    return _emit(values + 0 * _tiled(widen(grad), activation), quantizer, scale)  # keeps a NaN


def activate_with_slopes(
    activation: Activation, quantizer: Quantizer, scale: Any, x: Array
) -> QuantizedStorage:
    """Write the activation of ``x``, whose width is a multiple of 128, and its slopes."""
    values, backward = jax.vjp(partial(activated, activation), widen(x))
    slopes = backward(jnp.ones_like(values))[0].astype(jnp.float32)
    slopes = slopes.reshape(len(x), x.shape[1] // SLOPE_BLOCK, SLOPE_BLOCK)
    exponent = jnp.maximum(abs(slopes).max(2).view(jnp.int32) & 0x7F800000, 8 << 23)
    inverse = exponent.view(jnp.float32) / 128
    data = blocks.convert((slopes / inverse[..., None]).reshape(x.shape), "float8_e4m3fn")
    kept = Slopes(data, inverse.T.astype(jnp.bfloat16))
    return _emit(values, quantizer, scale)._replace(slopes=kept)


def slopes_backward(
    activation: Activation, quantizer: Quantizer, scale: Any, grad: Array, slopes: Slopes
) -> QuantizedStorage:
    """Write the gradient of the activation's input."""
    return _emit(_tiled(widen(grad), activation) * decoded(slopes), quantizer, scale)


def decoded(slopes: Slopes) -> Array:
    """In float32."""
    return slopes.data.astype(jnp.float32) * jnp.repeat(slopes.scale.T, SLOPE_BLOCK, 1)


def multiply_activate(
    epilogue: Epilogue, quantizer: Quantizer, scale: Any, a: Operand, b: Operand, bias: Any
) -> QuantizedStorage:
    """Write the activation of ``a @ b.T + bias``, and perhaps its slopes.

    Beside a copy in high precision, the amax is that copy's.
    """
    x = multiply(epilogue.dtype, epilogue.fast, a, b, bias, None)[: epilogue.rows]
    producer = activate_with_slopes if epilogue.slopes else activate
    stored = producer(epilogue.activation, quantizer, scale, x)
    if stored.plain is None:
        return stored
    return stored._replace(amax=abs(stored.plain).max().astype(jnp.float32)[None])


def multiply_slopes(
    epilogue: Epilogue, quantizer: Quantizer, scale: Any, a: Operand, b: Operand, slopes: Slopes
) -> QuantizedStorage:
    """Write the gradient of the activation's input, given that of its output as ``a @ b.T``."""
    grad = multiply(epilogue.dtype, epilogue.fast, a, b, None, None)[: epilogue.rows]
    return slopes_backward(epilogue.activation, quantizer, scale, grad, slopes)


def rotate(problem: RopeProblem, angles: Array, x: Array) -> list[Array]:
    """Those of q, k and v that ``x [outer, inner, heads, size]`` holds, with q and k turned.

    ``angles [inner, size]`` has each pair's angle in both of its channels.
    """
    heads, keys = x.shape[2], problem.kv_heads
    q, k, v = jnp.split(x, [heads - 2 * keys, heads - keys], 2)
    parts = _turned(problem, angles, q), _turned(problem, angles, k), v
    return [part for part in parts if part.shape[2]]


def rotate_backward(problem: RopeProblem, angles: Array, grads: list[Array]) -> Array:
    """The gradient of that ``x``."""
    count = len(grads) - bool(problem.kv_heads)
    turned = (_turned(problem, -angles, grad) for grad in grads[:count])
    return jnp.concatenate([*turned, *grads[count:]], 2)


def _turned(problem: RopeProblem, angles: Array, x: Array) -> Array:
    half = x.shape[3] // 2
    axis, shape = (-1, (half, 2)) if problem.interleaved else (-2, (2, half))
    a, b = jnp.unstack(widen(x).reshape(*x.shape[:3], *shape), axis=axis)
    angles = jnp.unstack(angles.reshape(len(angles), 1, *shape), axis=axis)[0]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(x.shape).astype(x.dtype)


def measure_rows(
    norm: Norm, quantizer: Quantizer, x: Array, gamma: Array, beta: Array | None
) -> tuple[QuantizedStorage, Statistics]:
    """The norm's statistics, and if asked its output in high precision and that one's amax."""
    values = widen(x)
    mean = values.mean(1) if norm.centered else None
    centered = values if mean is None else values - mean[:, None]
    statistics = mean, jax.lax.rsqrt(jnp.square(centered).mean(1) + norm.eps)
    return normalize(norm, quantizer, None, x, gamma, beta, *statistics), statistics


def normalize(
    norm: Norm,
    quantizer: Quantizer,
    scale: Any,
    x: Array,
    gamma: Array,
    beta: Any,
    *statistics: Any,
) -> QuantizedStorage:
    """Write the norm's output, from statistics that are already known."""
    values = _unit(x, *statistics) * (widen(gamma) + norm.gamma_offset)
    return _emit(values if beta is None else values + beta, quantizer, scale)


def normalize_backward(
    norm: Norm, grad: Array, x: Array, gamma: Array, mean: Any, rstd: Array, addend: Any
) -> tuple[Array, Array, Array | None]:
    """The gradients of the input (plus ``addend``), the gamma and, for LayerNorm, the beta."""
    grad, unit = widen(grad), _unit(x, mean, rstd)
    scaled = grad * (widen(gamma) + norm.gamma_offset)
    level = scaled.mean(1, keepdims=True) if norm.centered else 0
    x_grad = (scaled - level - unit * (scaled * unit).mean(1, keepdims=True)) * rstd[:, None]
    return (
        (x_grad if addend is None else x_grad + addend).astype(x.dtype),
        (grad * unit).sum(0).astype(gamma.dtype),
        grad.sum(0).astype(gamma.dtype) if norm.centered else None,
    )


def multiply(dtype: str, fast: bool, a: Operand, b: Operand, bias: Any, addend: Any) -> Array:
    """``a @ b.T + bias + addend`` for quantized operands, padding included."""
    (x, rows), (y, columns) = blocks.decode(a), blocks.decode(b)
    depth = min(x.shape[1], y.shape[1])  # formats differ in their padding
    x, y = x[:, :depth], y[:, :depth]
    if a.scale.dtype == b.scale.dtype == jnp.uint8:
        x, y = x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)
    precision = "highest" if BLOCK in (a.block[1], b.block[1]) else None
    product = jnp.matmul(x, y.T, precision=precision, preferred_element_type=jnp.float32)
    product = product if rows is None else product * rows
    product = product if columns is None else product * columns.T
    return sum((term for term in (bias, addend) if term is not None), product).astype(dtype)


def activated(activation: Activation, x: Array) -> Array:
    """The activation along the last axis, whose two halves a gated one multiplies."""
    if not activation.gated:
        result: Array = _CURVES[activation.function](x)
        return result
    first, second = jnp.split(x, 2, -1)
    if activation.function != "clamped":
        return activated(activation._replace(gated=False), first) * second
    # Unlike clip, where gives a value that lies on the limit its whole gradient.
    limit = activation.limit
    first = jnp.where(first > limit, limit, first)
    second = jnp.where(abs(second) > limit, jnp.copysign(limit, second), second)
    return first * jax.nn.sigmoid(activation.alpha * first) * (second + activation.offset)


def _tiled(grad: Array, activation: Activation) -> Array:
    return jnp.tile(grad, (1, 1 + activation.gated))


def _unit(x: Array, mean: Array | None, rstd: Array) -> Array:
    return (widen(x) if mean is None else widen(x) - mean[:, None]) * rstd[:, None]


def _emit(values: Array, quantizer: Quantizer, scale: Any) -> QuantizedStorage:
    usage, fmt = quantizer.usage, quantizer.usage.format
    stored = QuantizedStorage(
        plain=values.astype(usage.plain) if usage.plain else None,
        sums=values.sum(0).astype(usage.sums) if usage.sums else None,
        amax=abs(values).max(initial=0).astype(jnp.float32)[None] if quantizer.measure else None,
    )
    if fmt is None:
        return stored
    values = blocks.padded(values, fmt)
    values = jnp.where(jnp.isinf(values), jnp.nan, values)
    if fmt.blocked:
        rowwise, columnwise = blocks.encode_fp8(usage, values)
        return stored._replace(rowwise=rowwise, columnwise=columnwise)
    delayed, scale = scale[0], blocks.scale_for(scale[1], fmt)
    if delayed is not None:
        scale = jnp.where(delayed == 1, scale, delayed)
    data = blocks.convert(values * scale, fmt.dtype)
    return stored._replace(
        rowwise=Operand(data, 1 / scale) if usage.rowwise else None,
        columnwise=Operand(data.T, 1 / scale) if usage.columnwise else None,
    )
