"""The choice between the layers' kernels and their references, which have the same names."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from lamina.jax import bridge
from lamina.jax.primitives import reference
from lamina.jax.primitives.storage import Operand, Quantizer

Result = TypeVar("Result")


def compute(function: Callable[..., Result], options: tuple[Any, ...], *arrays: Any) -> Result:
    """A ``function`` of :mod:`~lamina.jax.primitives.reference`, as a kernel if it can be."""
    plain = partial(function, *options)
    if not bridge.takes(*arrays):
        return plain(*arrays)
    from lamina.jax.primitives import fused  # imports Triton
    from lamina.kernels.norm import WIDEST

    in_fp8 = any(isinstance(option, Quantizer) and option.usage.format for option in options)
    if (in_fp8 or function is reference.multiply) and _no_fp8():
        return plain(*arrays)
    holds_rows = function in (reference.measure_rows, reference.normalize_backward)
    if holds_rows and arrays[0].shape[1] > WIDEST:
        return plain(*arrays)
    program = partial(getattr(fused, function.__name__), *options)
    result: Result = bridge.either(partial(bridge.run, program), plain, *arrays)
    return result


def matmul(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: Any,
    fast_accumulation: bool,
    bias: Array | None = None,
    addend: Array | None = None,
) -> Array:
    """``a @ b.T + bias + addend``. ``shape`` leaves out the padding of FP8 operands."""
    dtype = jnp.dtype(dtype)
    bias = None if bias is None else bias.astype(dtype)
    if a.scale is None:
        wider = jnp.promote_types(a.data.dtype, dtype)
        product = jnp.matmul(a.data, b.data.T, preferred_element_type=wider)
    elif shape == (len(a.data), len(b.data)) and (dtype.itemsize == 2 or bias is None):
        return _multiply(dtype.name, fast_accumulation, a, b, bias, addend)
    else:  # cuBLASLt has no float32 bias for FP8 operands
        product = _multiply("float32", fast_accumulation, a, b, None, None)[: shape[0], : shape[1]]
    return sum((term for term in (bias, addend) if term is not None), product).astype(dtype)


def _multiply(dtype: str, fast: bool, *arrays: Any) -> Array:
    if reason := _no_fp8():
        _warn_of_emulation(reason)
    if dtype == "float64":
        return reference.multiply(dtype, fast, *arrays)
    return compute(reference.multiply, (dtype, fast), *arrays)


def _no_fp8() -> str:
    facts = bridge.gpu()
    return "there is no GPU that runs Lamina's kernels" if facts is None else facts.no_fp8


@cache
def _warn_of_emulation(reason: str) -> None:
    message = f"FP8 is emulated on {jax.default_backend()}, with the same rounding and no gain"
    warnings.warn(f"{message} in speed: {reason}", stacklevel=2)
