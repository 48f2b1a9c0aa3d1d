"""The choice between the layers' kernels and their references, which have the same names."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from lamina.common.formats import BLOCK, FP4, PER_TENSOR, SQUARE_BLOCKS, Usage
from lamina.common.gemm_problem import DEEPEST, reduction_slices
from lamina.jax import bridge
from lamina.jax.primitives import reference
from lamina.jax.primitives.blocks import Forms
from lamina.jax.primitives.storage import Operand, Quantizer

Result = TypeVar("Result")
KERNELS = jax.make_user_context(True)
"""Inside ``KERNELS(False)``, only references run."""
_ALWAYS_FP8 = reference.multiply, reference.activate_with_slopes, reference.slopes_backward


def compute(function: Callable[..., Result], options: tuple[Any, ...], *arrays: Any) -> Result:
    """A ``function`` of :mod:`~lamina.jax.primitives.reference`, as a kernel if it can be."""
    plain = partial(function, *options)
    if not (KERNELS.value and bridge.takes(*arrays)):
        return plain(*arrays)
    from lamina.jax.primitives import fused  # imports Triton
    from lamina.kernels.norm import WIDEST

    in_fp8 = any(isinstance(option, Quantizer) and option.usage.format for option in options)
    if (in_fp8 or function in _ALWAYS_FP8) and _no_fp8():
        return plain(*arrays)
    holds_rows = function in (reference.measure_rows, reference.normalize_backward)
    if holds_rows and arrays[0].shape[1] > WIDEST:
        return plain(*arrays)
    program = partial(getattr(fused, function.__name__), *options)
    result: Result = bridge.either(partial(bridge.run, program), plain, *arrays)
    return result


def microscale(usage: Usage, x: Array, share: Callable[[Array], Array]) -> Forms:
    """``x`` in MXFP8 or NVFP4. ``share`` gives the maximum over the shards of the matrix."""
    fmt, quantizer = usage.format, Quantizer(usage)
    assert fmt is not None
    if fmt.dtype != FP4:
        return compute(reference.cast_mxfp8, (quantizer,), x)
    amax = share(compute(reference.measure_nvfp4, (quantizer,), x))
    seed = _seed_from(x) if fmt.stochastic else None
    untried = fmt.block[0] > 1 and (fmt.rotated or fmt.stochastic)  # no recipe asks the kernel this
    if fmt.four_over_six or fmt.row_scaled or untried:
        return reference.cast_nvfp4(quantizer, x, amax, seed)
    return compute(reference.cast_nvfp4, (quantizer,), x, amax, seed)


def _seed_from(x: Array) -> Array:
    """A checksum. It changes with each step and shard, and so no key has to reach backward."""
    words = x.astype(jnp.float32).view(jnp.uint32)
    rows = ((words ^ (words >> 16)) * jnp.uint32(0x9E3779B9)).sum(1, dtype=jnp.uint32)
    weighted = rows * jnp.arange(1, len(rows) + 1, dtype=jnp.uint32)
    return jnp.stack([rows, weighted]).sum(1, dtype=jnp.uint32)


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
    elif a.data.shape[1] > DEEPEST and a.block == b.block == PER_TENSOR:
        product = _in_slices(fast_accumulation, a, b)[: shape[0], : shape[1]]
    elif shape == (len(a.data), len(b.data)) and (dtype.itemsize == 2 or bias is None):
        return _multiply(dtype.name, fast_accumulation, a, b, bias, addend)
    else:  # cuBLASLt has no float32 bias for FP8 operands
        product = _multiply("float32", fast_accumulation, a, b, None, None)[: shape[0], : shape[1]]
    return sum((term for term in (bias, addend) if term is not None), product).astype(dtype)


def _in_slices(fast: bool, a: Operand, b: Operand) -> Array:
    """The float32 product, a slice of the reduction at a time."""
    total: Any = None
    for part in reduction_slices(a.data.shape[1]):
        sides = (Operand(side.data[:, part], side.scale) for side in (a, b))
        total = _multiply("float32", fast, *sides, None, total)
    return jnp.asarray(total)


def _multiply(dtype: str, fast: bool, a: Operand, b: Operand, *terms: Any) -> Array:
    if reason := _no_fp8() or _no_pair(a, b) or _no_gemm(a.block[1]):
        _warn_of_emulation(reason)
    if reason or dtype == "float64":
        return reference.multiply(dtype, fast, a, b, *terms)
    return compute(reference.multiply, (dtype, fast), a, b, *terms)


def _no_pair(a: Operand, b: Operand) -> str:
    """Why no GEMM takes these two formats together; empty if one does."""
    if a.block[1] != b.block[1] or a.block == b.block == SQUARE_BLOCKS:
        return f"no GEMM pairs blocks of {a.block} with blocks of {b.block}"
    return "no GEMM pairs E5M2 with E5M2" if a.data.dtype == b.data.dtype == "float8_e5m2" else ""


def _no_gemm(width: int) -> str:
    """Why a GPU with FP8 does not multiply blocks of that width; empty if it does."""
    facts = bridge.gpu()
    if 0 < width < BLOCK:
        return "MXFP8 and NVFP4 are multiplied in bfloat16"
    if width and (facts is None or facts.capability != (9, 0)):
        return "block scaling needs a GPU of compute capability 9.0"
    if width and facts is not None and facts.platform == "cuda":
        from lamina.vendor.cublaslt import version

        return "block scaling needs cuBLASLt 12.9 or later" if version() < 120900 else ""
    return ""


def _no_fp8() -> str:
    facts = bridge.gpu()
    return "there is no GPU that runs Lamina's kernels" if facts is None else facts.no_fp8


@cache
def _warn_of_emulation(reason: str) -> None:
    message = f"FP8 is emulated on {jax.default_backend()}, with the same rounding and no gain"
    warnings.warn(f"{message} in speed: {reason}", stacklevel=2)
