"""FP8 as an operand of float16 products, read as int16, two channels at a time."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_SORT_BYTES = tl.constexpr(
    "{ .reg .b32 both; .reg .b16 even, odd; prmt.b32 both, $1, 0, 0x3120;"
    " mov.b32 {even, odd}, both; cvt.rn.f16x2."
)


@triton.jit
def widen(pairs: tl.tensor, ODD: tl.constexpr, FP8: tl.constexpr = tl.float8e4nv) -> tl.tensor:
    """One byte of each pair as float16. Triton's own code takes four times the instructions."""
    if _INTERPRETED:
        values = (pairs >> 8 * ODD).to(tl.int8).to(FP8, bitcast=True).to(tl.float16)
    else:
        name: tl.constexpr = "e4m3x2" if FP8.is_fp8e4nv() else "e5m2x2"
        code: tl.constexpr = _SORT_BYTES + name + (" $0, odd; }" if ODD else " $0, even; }")
        values = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, True, 2)
    return values


@triton.jit
def float16_unit(largest: tl.tensor) -> tl.tensor:
    """The power of two, in units of which values up to ``largest`` fill float16's range."""
    least = tl.maximum(largest * 2.0**-14, 2.0**-100)
    return (least.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
