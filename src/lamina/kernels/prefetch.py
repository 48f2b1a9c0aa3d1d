"""Asking for memory early, so that it is busy while a kernel waits for the one before it."""

import triton
import triton.language as tl


@triton.jit
def prefetch(rows: tl.tensor, sizes: tl.tensor) -> None:
    """Start to copy ``sizes`` bytes from each of ``rows`` into L2. Both are multiples of 16.

    Needs Hopper. L2 is coherent, so it does no harm if another kernel is writing these bytes.
    """
    count: tl.constexpr = rows.shape[0]
    tl.inline_asm_elementwise(
        # Threads repeat the elements of a small tensor; only the first of each may ask.
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r",
        [
            rows.to(tl.int64),
            tl.full((count,), 0, tl.int32) + sizes,
            tl.full((count,), count, tl.int32),
        ],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_unaligned(rows: tl.tensor, lengths: tl.tensor) -> None:
    """:func:`prefetch` for any ``rows`` of so many elements. It may leave out their last bytes."""
    sizes = lengths * (rows.dtype.element_ty.primitive_bitwidth // 8)
    prefetch(rows.to(tl.int64) & -16, sizes & -16)
