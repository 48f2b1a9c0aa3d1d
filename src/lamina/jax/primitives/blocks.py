"""The formats with a scale for each block, in jax.numpy: 128 values of FP8, MXFP8 and NVFP4.

Data and scales are laid out as :class:`~lamina.common.formats.QuantFormat` says.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lamina.common.formats import (
    BLOCK,
    FLOAT32_MAX,
    FP8_MAX,
    HADAMARD_NEGATED,
    NVFP4_BLOCK,
    NVFP4_TAIL,
    ROUNDING_ROUNDS,
    ROW_BLOCKS,
    QuantFormat,
    Usage,
)
from lamina.jax.primitives.philox import philox
from lamina.jax.primitives.storage import Operand

Forms = tuple[Operand | None, Operand | None]
"""A matrix and its transpose."""
_E4M3 = "float8_e4m3fn"
_SIGNS = (0.25 - 0.5 * (HADAMARD_NEGATED >> np.arange(NVFP4_BLOCK) & 1)).astype(np.float32)


def scale_for(amax: Array, fmt: QuantFormat) -> Array:
    """The scales that make ``amax`` fill the format; 1 where it is zero or not finite."""
    amax = jnp.maximum(amax, fmt.amax_floor) if fmt.amax_floor else amax
    amax = jnp.where((amax > 0) & jnp.isfinite(amax), amax, fmt.top)
    scale = jnp.minimum(fmt.top / amax, FLOAT32_MAX)
    if fmt.power_of_two:
        return (scale.view(jnp.int32) & 0x7F800000).view(jnp.float32)
    return scale


def convert(scaled: Array, dtype: str) -> Array:
    """Round to FP8, saturating as the hardware does."""
    # Without the barrier XLA may skip a conversion that the GEMM undoes, and its rounding with it.
    data: Array = jax.lax.optimization_barrier(
        jnp.clip(scaled, -FP8_MAX[dtype], FP8_MAX[dtype]).astype(dtype)
    )
    return data


def padded(values: Array, fmt: QuantFormat) -> Array:
    """``values`` in float32, with the zeros that pad them in that format."""
    extents = zip(fmt.padded_shape(*values.shape), values.shape, strict=True)
    return jnp.pad(values.astype(jnp.float32), [(0, whole - n) for whole, n in extents])


def encode_fp8(usage: Usage, values: Array) -> Forms:
    """Padded ``values`` in blocks of 128, or in MXFP8."""
    fmt: Any = usage.format
    encode = _mxfp8 if fmt.microscaled else _blockwise
    rowwise = encode(values, fmt) if usage.rowwise else None
    return rowwise, encode(values.T, fmt) if usage.columnwise else None


def measure_nvfp4(usage: Usage, values: Array) -> Array:
    """The amax of padded ``values``, and of their transpose, which only a rotation needs."""
    sides = values, _transposed(usage, values)
    return jnp.stack([abs(side).max(initial=0) for side in sides])


def encode_nvfp4(usage: Usage, values: Array, amax: Array, seed: Array | None) -> Forms:
    """Padded ``values`` in NVFP4. ``amax`` is what :func:`measure_nvfp4` found."""
    fmt: Any = usage.format
    whole = abs(values).max(1, initial=0) if fmt.row_scaled else amax[0]
    rowwise = _nvfp4(values, fmt, whole, seed, 0) if usage.rowwise else None
    flipped, whole = _transposed(usage, values), amax[int(fmt.rotated)]
    return rowwise, _nvfp4(flipped, fmt, whole, seed, 1) if usage.columnwise else None


def decode(operand: Operand) -> tuple[Array, Array | None]:
    """The padded matrix in float32, and a column of any factors that its rows still lack.

    bfloat16 holds that matrix exactly if the scales are bytes.
    """
    data, scale, (height, width) = operand.data, operand.scale, operand.block
    if not width:
        return data.astype(jnp.float32), scale[:, None]
    factors = None
    if width == NVFP4_BLOCK:
        data = unpacked(data)
        factors = scale[:, -NVFP4_TAIL:][:, :4].view(jnp.float32)
        scale = scale[:, :-NVFP4_TAIL].view(_E4M3).astype(jnp.float32)
    elif width < BLOCK:
        scale = _power(scale.astype(jnp.int32))
    else:
        scale = scale.T if height == 1 else scale[:, : data.shape[1] // BLOCK].repeat(BLOCK, 0)
    return jax.lax.collapse(_blocks(data.astype(jnp.float32), width) * scale[..., None], 1), factors


def unpacked(data: Array) -> Array:
    """The float32 values of a matrix of E2M1, two to a byte."""
    return jax.lax.collapse(_from_e2m1(jnp.stack([data, data >> 4], 2)), 1)


def unrotated(values: Array) -> Array:
    """A decoded, padded transpose as it was before its Hadamard transform."""
    return jax.lax.collapse(_hadamard(_blocks(values, NVFP4_BLOCK)) * _SIGNS, 1)


def _blocks(values: Array, size: int) -> Array:
    return values.reshape(len(values), values.shape[1] // size, size)


def _over_squares(rows: Array, fmt: QuantFormat, reduce: Any = jnp.max) -> Array:
    """Figures ``[row, column block]``, reduced over the rows of each square block."""
    height = fmt.block[0]
    squares: Array = reduce(rows.reshape(len(rows) // height, height, rows.shape[1]), 1)
    return squares.repeat(height, 0)


def _amax(blocks: Array, fmt: QuantFormat) -> Array:
    bits = abs(blocks).view(jnp.int32).max(2)  # these order like magnitudes, NaN highest
    return _over_squares(bits, fmt).view(jnp.float32)


def _blockwise(values: Array, fmt: QuantFormat) -> Operand:
    blocks = _blocks(values, BLOCK)
    scale = scale_for(_amax(blocks, fmt), fmt)
    data = convert(blocks * scale[..., None], fmt.dtype).reshape(values.shape)
    if fmt.block == ROW_BLOCKS:
        return Operand(data, 1 / scale.T, fmt.block)
    spare = fmt.scale_shape(*values.shape)[1] - scale.shape[1]
    return Operand(data, jnp.pad(1 / scale[::BLOCK], ((0, 0), (0, spare))), fmt.block)


def _mxfp8(values: Array, fmt: QuantFormat) -> Operand:
    blocks = _blocks(values, fmt.block[1])
    amax = _amax(blocks, fmt)
    # Subtracting the bits subtracts exponents, and what remains of the fractions rounds up.
    ratio = amax.view(jnp.int32) - np.float32(fmt.top).view(np.int32)
    exponent = jnp.maximum(((ratio + 0x7FFFFF) >> 23) + 127, 0)
    exponent = jnp.where(jnp.isnan(amax), 255, jnp.where(jnp.isinf(amax), 254, exponent))
    scaled = jnp.where(jnp.isinf(blocks), blocks, blocks * _power(254 - exponent)[..., None])
    data = jnp.where(jnp.isnan(amax)[..., None], 0x7F, convert(scaled, fmt.dtype).view(jnp.uint8))
    return Operand(data.view(fmt.dtype).reshape(values.shape), exponent.astype("uint8"), fmt.block)


def _power(exponent: Array) -> Array:
    """``2 ** (exponent - 127)``, or NaN outside 0 to 254."""
    values = jnp.maximum(exponent << 23, 0x00400000).view(jnp.float32)
    return jnp.where(exponent & 255 == 255, jnp.nan, values)


def _transposed(usage: Usage, values: Array) -> Array:
    """The transpose; if it is rotated, each 16 values times ``diag(signs) @ H / 4``."""
    if not (usage.format and usage.format.rotated and usage.columnwise):
        return values.T
    return jax.lax.collapse(_hadamard(_blocks(values.T, NVFP4_BLOCK) * _SIGNS), 1)


def _hadamard(blocks: Array) -> Array:
    for apart in (1, 2, 4, 8):
        first, second = jnp.unstack(blocks.reshape(*blocks.shape[:2], 8 // apart, 2, apart), axis=3)
        blocks = jnp.stack([first + second, first - second], 3).reshape(blocks.shape)
    return blocks


def _nvfp4(values: Array, fmt: QuantFormat, whole: Array, seed: Any, stream: int) -> Operand:
    blocks, whole = _blocks(values, NVFP4_BLOCK), jnp.broadcast_to(whole, len(values))[:, None]
    scale, amax = jax.lax.optimization_barrier(scale_for(whole, fmt)), _amax(blocks, fmt)
    draws = None if seed is None else _draws(seed, amax.shape, stream)
    own, codes = _codes(blocks, amax, scale, 6, draws)
    if fmt.four_over_six:
        other, other_codes = _codes(blocks, amax, scale, 4, draws)
        with jax.enable_x64(True):  # so that a square block and its transpose choose alike
            six = _error(blocks, own, codes, scale, fmt)
            better = _error(blocks, other, other_codes, scale, fmt) < six
        own, codes = jnp.where(better, other, own), jnp.where(better[..., None], other_codes, codes)
    data = jax.lax.collapse(codes[..., ::2] | (codes[..., 1::2] << 4), 1)
    tails = jnp.concatenate([1 / scale, whole], 1).view(jnp.uint8)
    return Operand(data, jnp.concatenate([own, tails], 1), fmt.block)


def _codes(
    blocks: Array, amax: Array, scale: Array, top: int, draws: Array | None
) -> tuple[Array, Array]:
    """The bytes of the block scales that map ``amax`` to ``top``, and the values' codes."""
    own = convert(amax * jax.lax.optimization_barrier(scale * (1 / top)), _E4M3)
    steps = own.astype(jnp.float32)
    factor = jnp.minimum(scale / jnp.where(steps > 0, steps, 1), FLOAT32_MAX / 2)
    fits = amax * factor <= 16  # always, unless the matrix has a NaN or an infinity
    blocks, factor = jnp.where((fits & (steps > 0))[..., None], blocks, 0), factor[..., None]
    if draws is None:
        with jax.enable_x64(True):  # the exact product decides a near tie
            size = abs(blocks).astype(jnp.float64) * factor
            place = jnp.minimum(jnp.minimum(2 * size, size + 2), size / 2 + 4)
            place = jnp.rint(place).astype(jnp.int32)
    else:  # such a float16 holds the code, above nine bits of fraction
        small = abs(blocks) * jax.lax.optimization_barrier(factor * 2.0**-14)
        place = (small.astype(jnp.float16).view(jnp.int16) + draws) >> 9
    codes = jnp.minimum(place, 7).astype(jnp.uint8) | (jnp.signbit(blocks).astype(jnp.uint8) << 3)
    return jnp.where(fits, own.view(jnp.uint8), 0x7F), codes


def _error(blocks: Array, own: Array, codes: Array, scale: Array, fmt: QuantFormat) -> Array:
    decoded = _from_e2m1(codes) * own.view(_E4M3).astype(jnp.float32)[..., None]
    error = abs(decoded - blocks.astype(jnp.float64) * scale[..., None])
    return _over_squares((error if fmt.four_over_six == "MAE" else error**2).sum(2), fmt, jnp.sum)


def _draws(seed: Array, shape: tuple[int, ...], stream: int) -> Array:
    """Nine random bits for each value, from one call of Philox for each block."""
    counters = jnp.arange(shape[1]), jnp.arange(shape[0])[:, None], jnp.int32(stream), jnp.int32(0)
    words = jnp.stack(philox(seed, *counters, rounds=ROUNDING_ROUNDS), 2)
    n = np.arange(NVFP4_BLOCK, dtype=np.uint32)
    bits = words[..., n // 8 * 2 + n % 4 // 2] >> (n % 2 * 7 + n % 8 // 4 * 16)
    return (bits & 511).astype(jnp.int32)


def _from_e2m1(codes: Array) -> Array:
    """The values of the low four bits of each byte."""
    place = (codes & 7).astype(jnp.float32)
    size = jnp.maximum(jnp.maximum(place / 2, place - 2), 2 * place - 8)
    return jnp.where(codes & 8, -size, size)
