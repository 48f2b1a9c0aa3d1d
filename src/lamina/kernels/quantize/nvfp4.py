"""NVFP4: E2M1 values in blocks of 16, each with an E4M3 scale, under a float32 scale.

The cast reads the matrix twice: :func:`measure_nvfp4` finds the amax that gives the float32 scale.
"""

from typing import Any

import triton
import triton.language as tl

from lamina.common.formats import HADAMARD_NEGATED, NVFP4_TAIL, ROUNDING_ROUNDS, Usage
from lamina.kernels.quantize.blocks import (
    INTERPRETED,
    block_amax,
    column_blocks,
    corner,
    form,
    from_fp8,
    magnitude,
    row_blocks,
    squared,
    tile_grid,
    to_fp8,
)
from lamina.kernels.quantize.emit import LARGEST, record_amax, scale_for
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

TILE, WARPS = (64, 128), 4
_NEGATED = tl.constexpr(HADAMARD_NEGATED)
_TAIL, _ROUNDS = tl.constexpr(NVFP4_TAIL), tl.constexpr(ROUNDING_ROUNDS)


@triton.jit
def _mixed(values: tl.tuple) -> tl.tuple:
    """Three of the four rounds of sums and differences that multiply by ``diag(signs) @ H / 4``."""
    mixed: tl.tuple = ()
    for n in tl.static_range(0, 16, 2):
        first = values[n] * (0.25 - 0.5 * (_NEGATED >> n & 1))
        mixed += (
            tl.fma(values[n + 1], 0.25 - 0.5 * (_NEGATED >> n & 2) / 2, first),
            tl.fma(values[n + 1], 0.5 * (_NEGATED >> n & 2) / 2 - 0.25, first),
        )
    return _butterflies(_butterflies(mixed, 2), 4)


@triton.jit
def _butterflies(values: tl.tuple, APART: tl.constexpr) -> tl.tuple:
    mixed: tl.tuple = ()
    for n in tl.static_range(16):
        if n & APART:
            mixed += (values[n - APART] - values[n],)
        else:
            mixed += (values[n] + values[n + APART],)
    return mixed


@triton.jit
def _rotated_amax(mixed: tl.tuple) -> tl.tensor:
    """The amax after the last round: the larger of a sum and a difference adds the magnitudes.

    Where that round would give NaN, this may be infinity.
    """
    bits = tl.zeros(mixed[0].shape, tl.uint32)
    for n in tl.static_range(8):
        size = tl.abs(mixed[n]) + tl.abs(mixed[n + 8])
        bits = tl.maximum(bits, size.to(tl.uint32, bitcast=True))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _saturated(codes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Eight magnitudes of four bits cut down to three, each under the top bit of a sign."""
    over = codes & 0x88888888
    return ((codes | (over - (over >> 3))) & 0x77777777) | (signs & 0x88888888)


@triton.jit
def _least(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Kept together, the two become one instruction on Hopper."""
    if INTERPRETED:
        least = tl.minimum(tl.minimum(a, b), c)
    else:
        code: tl.constexpr = "{ .reg .u32 t; min.u32 t, $1, $2; min.u32 $0, t, $3; }"
        least = tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return least


@triton.jit
def _nearest(values: tl.tuple, factor: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The eight codes of one half of each block.

    Codes rise by 2, 1 and 1/2 for each unit, so they are the least of three lines. Adding 2**23
    rounds a line's value, once, into the low bits.
    """
    codes = tl.zeros(factor.shape, tl.uint32)
    signs = codes
    for n in tl.static_range(8):
        value = values[8 * HALF + 7 - n]
        size = magnitude(value)
        large = 8388608.0 + (0x50 if n == 2 else 0)  # the exponents then add up to nothing
        low = tl.fma(size, factor * 2, large).to(tl.uint32, bitcast=True)
        middle = tl.fma(size, factor, large + 2).to(tl.uint32, bitcast=True)
        high = tl.fma(size, factor * 0.5, large + 4).to(tl.uint32, bitcast=True)
        codes = codes * 16 + _least(low, middle, high)
        signs = (signs << 4) | (value.to(tl.uint32, bitcast=True) >> 28)
    return _saturated(codes, signs)


@triton.jit
def _float16_pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        pair = high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        pair |= low.to(tl.float16).to(tl.uint16, bitcast=True)
    else:
        code: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
        pair = tl.inline_asm_elementwise(code, "=r,f,f", [low, high], tl.uint32, True, 1)
    return pair


@triton.jit
def _high_bytes(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Those of two pairs, in turn."""
    if INTERPRETED:
        word = ((first >> 8) & 0x00FF00FF) | (second & 0xFF00FF00)
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7351;"
        word = tl.inline_asm_elementwise(code, "=r,r,r", [first, second], tl.uint32, True, 1)
    return word


@triton.jit
def _nibbles(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Bytes whose halves come from ``low`` and ``high``."""
    if INTERPRETED:
        word = (low & 0x0F0F0F0F) | (high & 0xF0F0F0F0)
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, 0x0F0F0F0F, 0xE4;"
        word = tl.inline_asm_elementwise(code, "=r,r,r", [low, high], tl.uint32, True, 1)
    return word


@triton.jit
def _stochastic(
    values: tl.tuple, factor: tl.tensor, draws: tl.tuple, HALF: tl.constexpr
) -> tl.tensor:
    """The same, rounded at random.

    A float16 that is 2**14 times too small has the code in bits 9 to 12, above nine bits of
    fraction. Nine random bits are added to those, for two values at once.
    """
    factor *= 1 / 16384
    pairs: tl.tuple = ()
    for n in tl.static_range(4):
        pair = _float16_pair(values[8 * HALF + n] * factor, values[8 * HALF + n + 4] * factor)
        pairs += (pair + ((draws[2 * HALF + n // 2] >> (n % 2 * 7)) & 0x01FF01FF),)
    even, odd = _high_bytes(pairs[0], pairs[2]), _high_bytes(pairs[1], pairs[3])
    return _saturated(_nibbles(even >> 1, odd << 3), _nibbles(even >> 4, odd))


@triton.jit
def _philox(seed: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor) -> tl.tuple:
    """``tl.philox``, with one multiplication where that has two."""
    k0, k1, c3 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), tl.zeros_like(c0)
    for _ in tl.static_range(_ROUNDS):
        a, b = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c1 = (b >> 32).to(tl.uint32) ^ c1 ^ k0, b.to(tl.uint32)
        c2, c3 = (a >> 32).to(tl.uint32) ^ c3 ^ k1, a.to(tl.uint32)
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def _quotient(scale: tl.tensor, own: tl.tensor) -> tl.tensor:
    """``scale / own``, rounded to nearest and capped, without the branch of ``div_rn``.

    ``own`` has four bits, so no quotient lies near a tie, and one correction is exact.
    """
    inverse = tl.rsqrt(own * own)
    guess = tl.minimum(scale * inverse, LARGEST)
    return tl.minimum(tl.fma(tl.fma(-guess, own, scale), inverse, guess), LARGEST / 2)


@triton.jit
def _write(
    values: tl.tuple,
    amax: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tuple,
    place: tl.tuple,
    seed: tl.tensor,
    NATIVE: tl.constexpr,
) -> None:
    """Write blocks whose own amax is ``amax``, under the matrix's or each row's ``scale``."""
    data, scales = outputs
    rows, blocks, across, stream = place
    byte = to_fp8(amax * (scale * (1 / 6)), False, NATIVE)
    if NATIVE:
        own = byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        own = from_fp8(byte, False)
    factor = _quotient(scale + tl.zeros_like(own), tl.maximum(own, 1 / 512))
    fits = amax * factor <= 16  # always, unless the matrix has a NaN or an infinity
    if seed is None:
        low, high = _nearest(values, factor, 0), _nearest(values, factor, 1)
    else:
        zero = amax.to(tl.uint32, bitcast=True) >> 31  # and so in the threads that hold the blocks
        counter = zero + blocks.to(tl.uint32), zero + rows.to(tl.uint32)
        draws = _philox(tl.load(seed), counter[0], counter[1], tl.zeros_like(zero) + stream)
        low, high = _stochastic(values, factor, draws, 0), _stochastic(values, factor, draws, 1)
    codes = tl.where(fits & (own > 0), low.to(tl.uint64) | (high.to(tl.uint64) << 32), 0)
    rows = rows.to(tl.int64)
    tl.store(data.to(tl.pointer_type(tl.uint64)) + rows * across + blocks, codes)
    tl.store(scales + rows * (across + _TAIL) + blocks, tl.where(fits, byte, 0x7F))


@triton.jit
def _write_tails(
    scales: tl.tensor, rows: tl.tensor, across: tl.tensor, whole: tl.tensor, top: tl.tensor
) -> None:
    tails = (scales + rows.to(tl.int64) * (across + _TAIL) + across).to(tl.pointer_type(tl.float32))
    whole += tl.zeros(rows.shape, tl.float32)
    tl.store(tails, tl.div_rn(tl.full(rows.shape, 1.0, tl.float32), scale_for(whole, top, False)))
    tl.store(tails + 1, whole)


@triton.jit(do_not_specialize=["num_rows"])
def measure_nvfp4(
    x: tl.tensor,
    amax: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    THROUGH: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the cast then starts on what is in cache
    first_row, first_column = corner(tile, width, ROWS, COLUMNS)
    rows = first_row + tl.arange(0, ROWS // 16)[:, None] * 16
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    values, own = column_blocks(x, rows, columns, (num_rows, width, stride), 16, THROUGH, False)
    record_amax(amax, own)
    if ROTATED:
        record_amax(amax + 1, block_amax(_butterflies(_mixed(values), 8), 16, False))


@triton.jit(do_not_specialize=["num_rows"])
def cast_nvfp4(
    x: tl.tensor,
    amax: tl.tensor,
    row_amax: tl.tensor,
    seed: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    top: tl.tensor,
    THROUGH: tl.constexpr,
    ROTATED: tl.constexpr,
    SQUARE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_row, first_column = corner(tl.program_id(0), width, ROWS, COLUMNS)
    bounds, EACH = (num_rows, width, stride), COLUMNS // 16
    if columnwise is not None:
        blocks = first_row // 16 + tl.arange(0, ROWS // 16)[:, None]
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        whole = tl.load(amax + ROTATED)
        scale = scale_for(whole, top, False)  # it has a branch, which would keep values waiting
        values, own = column_blocks(x, blocks * 16, columns, bounds, 16, THROUGH, NATIVE)
        if ROTATED:
            values = _mixed(values)
            values, own = _butterflies(values, 8), _rotated_amax(values)
        own = squared(own, 16, 1) if SQUARE else own
        down = tl.cdiv(num_rows, 128) * 8
        place = columns, blocks, down, 1
        _write(values, own, scale, (columnwise, column_scale), place, seed, NATIVE)
        if first_row == 0:
            _write_tails(column_scale, first_column + tl.arange(0, COLUMNS), down, whole, top)
    if rowwise is not None:
        numbers = tl.arange(0, ROWS * COLUMNS // 16)
        rows, blocks = first_row + numbers // EACH, first_column // 16 + numbers % EACH
        scale = scale_for(_amax_of(rows, amax, row_amax, num_rows), top, False)
        values, own = row_blocks(x, rows, blocks * 16, bounds, THROUGH, NATIVE)
        across = tl.cdiv(width, 128) * 8
        own = squared(own, 16, COLUMNS // 16) if SQUARE else own
        place = rows, blocks, across, 0
        _write(values, own, scale, (rowwise, row_scale), place, seed, NATIVE)
        if first_column == 0:
            each = first_row + tl.arange(0, ROWS)
            _write_tails(row_scale, each, across, _amax_of(each, amax, row_amax, num_rows), top)


@triton.jit
def _amax_of(
    rows: tl.tensor, amax: tl.tensor, row_amax: tl.tensor, num_rows: tl.tensor
) -> tl.tensor:
    return tl.load(amax) if row_amax is None else tl.load(row_amax + rows, rows < num_rows, 0.0)


def _scalars(num_rows: int, width: int, stride: int, through: str, usage: Usage) -> dict[str, Any]:
    assert usage.format is not None
    return {
        "num_rows": num_rows,
        "width": width,
        "stride": stride,
        "THROUGH": getattr(tl, through),
        "ROTATED": int(usage.format.rotated and usage.columnwise),
        "ROWS": TILE[0],
        "COLUMNS": TILE[1],
    }


@cached_spec
def measure_spec(num_rows: int, width: int, stride: int, through: str, usage: Usage) -> KernelSpec:
    """The output is the matrix's amax, and that of its rotated transpose if there is one."""
    scalars = _scalars(num_rows, width, stride, through, usage)
    grid, outputs = tile_grid(num_rows, width, TILE), (Buffer((2,), "float32", zeroed=True),)
    return KernelSpec(measure_nvfp4, grid, outputs, scalars, {"num_warps": WARPS})


@cached_spec
def cast_spec(
    num_rows: int, width: int, stride: int, through: str, usage: Usage, native: bool
) -> KernelSpec:
    """Inputs: the matrix, what was measured, and perhaps each row's amax and an int64 seed."""
    fmt = usage.format
    assert fmt is not None
    outputs = (
        *form(fmt, usage.rowwise, num_rows, width, "uint8"),
        *form(fmt, usage.columnwise, width, num_rows, "uint8"),
    )
    scalars = _scalars(num_rows, width, stride, through, usage)
    scalars |= {"top": fmt.top, "SQUARE": fmt.block[0] > 1, "NATIVE": native}
    options = {"num_warps": WARPS, "enable_fp_fusion": False}
    if fmt.stochastic and through == "bfloat16":
        options["maxnreg"] = 96  # a few registers less make room for a fifth program
    return KernelSpec(cast_nvfp4, tile_grid(num_rows, width, TILE), outputs, scalars, options)


@triton.jit
def _from_e2m1(code: tl.tensor) -> tl.tensor:
    bits = ((code & 7) << 9) | ((code & 8) << 12)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit(do_not_specialize=["num_rows", "across"])
def decode_nvfp4(
    data: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    num_rows: tl.tensor,
    across: tl.tensor,
) -> None:
    first_row, first_column = corner(tl.program_id(0), across * 16, 32, 128)
    numbers = tl.arange(0, 256)[:, None]
    rows, blocks = (first_row + numbers // 8).to(tl.int64), first_column // 16 + numbers % 8
    at, real, scales = rows * across + blocks, rows < num_rows, scales + rows * (across + _TAIL)
    codes = tl.load(data + at * 8 + tl.arange(0, 8)[None, :], real).to(tl.int32)
    decoded = tl.join(_from_e2m1(codes), _from_e2m1(codes >> 4)).reshape(256, 16)
    decoded *= from_fp8(tl.load(scales + blocks, real), False)
    tl.store(values + at * 16 + tl.arange(0, 16)[None, :], decoded.to(tl.bfloat16), real)
    if first_column == 0:
        tails = (scales + across).to(tl.pointer_type(tl.float32))
        tl.store(factors + rows, tl.load(tails, real), real)


@cached_spec
def decode_spec(rows: int, columns: int) -> KernelSpec:
    """The first ``rows`` rows in bfloat16, and the float32 factor that each of them still lacks."""
    outputs = Buffer((rows, columns), "bfloat16"), Buffer((rows,), "float32")
    grid = ceil_div(rows, 32) * (columns // 128), 1, 1
    return KernelSpec(decode_nvfp4, grid, outputs, {"num_rows": rows, "across": columns // 16})
