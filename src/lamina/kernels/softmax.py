"""Cross entropy's passes over the logits, which keep no wider copy of them."""

import triton
import triton.language as tl

from lamina.kernels.quantize.emit import LARGEST
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two


@triton.jit
def _transformed(x: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    if scale is not None:
        x *= scale
    if cap is not None:
        x = cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)  # cap * tanh(x / cap)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def softmax_rows(
    logits: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    floor: tl.tensor,
    known_top: tl.tensor,
    known_log_sum: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    peak: tl.tensor,
    SUM: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    column = tl.load(target + row)
    column = tl.where((column >= 0) & (column < width), column, -1).to(tl.int32)
    block = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    if parts is not None:
        # Each lane has its own maximum, so that no warp waits for another inside the loop.
        tops = tl.full((LANES,), -LARGEST, tl.float32)
        sums = tl.zeros((LANES,), tl.float32)
        below, counts = sums, sums
        for done in range(0, padded, LANES * 8):
            columns = done + block
            x = _transformed(tl.load(logits + columns, columns < padded, 0.0), scale, cap)
            real = columns < width
            x = tl.where(real, x, float("-inf"))
            raised = tl.maximum(tops, tl.max(x, 1))
            x -= raised[:, None]
            sums = sums * tl.exp(tops - raised) + tl.sum(tl.exp(x), 1)
            if SUM:
                below += (tops - raised) * counts + tl.sum(tl.where(real, x, 0.0), 1)
                counts += tl.sum(real.to(tl.float32), 1)
            tops = raised
        picked = _transformed(tl.load(logits + column, column >= 0, 0.0), scale, cap)
        top = tl.max(tops)
        total = tl.sum(sums * tl.exp(tops - top))
        log_sum = tl.log(total)
        tl.store(parts + row, top)
        tl.store(parts + num_rows + row, total)
        tl.store(parts + 2 * num_rows + row, tl.sum(below + (tops - top) * counts) if SUM else 0.0)
        tl.store(parts + 3 * num_rows + row, picked)
        tl.debug_barrier()  # the gradient may overwrite the target's logit
    else:
        top, log_sum = tl.load(known_top + row), tl.load(known_log_sum + row)
    if grad is not None:
        weight, blocks = tl.load(factor + row), tl.cdiv(padded, LANES * 8)
        for step in range(blocks):  # backwards: the row's end is the likeliest to be in L2
            columns = (blocks - 1 - step) * (LANES * 8) + block
            x = tl.load(logits + columns, columns < padded, 0.0, eviction_policy="evict_first")
            x = _transformed(x, scale, cap)
            p = tl.exp(x - top - log_sum)
            p = tl.where(columns == column, 0.0 if peak is None else p - peak, p)
            if floor is not None:
                p -= tl.load(floor)
            if cap is not None:
                p *= 1 - x * x * (1 / (cap * cap))
            p = tl.where(weight == 0, 0.0, p * weight)
            if PADDED:
                p = tl.where(columns < width, p, 0.0)
            tl.store(grad + row * padded + columns, p.to(grad.dtype.element_ty), columns < padded)


@cached_spec
def rows_spec(
    shape: tuple[int, int],
    stride: int,
    width: int,
    transform: tuple[float, float],
    peak: float | None,
    statistics: bool,
    total: bool,
) -> KernelSpec:
    """One program for each row, whose first ``width`` columns count.

    A long row takes a whole multiprocessor, so that the rows in flight fit in L2 for the second
    pass. With ``statistics`` the output is ``[4, rows]``: the maximum; the sum of exponentials and,
    with ``total``, of the logits, both less the maximum; and the target's logit.
    """
    (num_rows, padded), (scale, cap) = shape, transform
    plain = not (cap or total or width < padded)  # the others need more registers for each logit
    lanes = min(max(power_of_two(padded) // 16, 128), 4096 if plain else 2048)
    scalars = {
        "num_rows": num_rows,
        "width": width,
        "padded": padded,
        "stride": stride,
        "scale": None if scale == 1 else scale,
        "cap": cap or None,
        "peak": peak,
        "SUM": total,
        "PADDED": width < padded,
        "LANES": lanes if padded % 16 == stride % 16 == 0 else min(lanes, 1024),
    }
    parts = Buffer((4, num_rows), "float32") if statistics else None
    options = {"num_warps": min(max(lanes // 64, 4), 32)}
    return KernelSpec(softmax_rows, (num_rows, 1, 1), (parts,), scalars, options)


@triton.jit(do_not_specialize=["num_rows", "stride", "size", "ignored"])
def row_terms(
    parts: tl.tensor,
    target: tl.tensor,
    grad: tl.tensor,
    terms: tl.tensor,
    log_sums: tl.tensor,
    num_rows: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    ignored: tl.tensor,
    smoothing: tl.tensor,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
    real, parts = rows < num_rows, parts + rows
    num_rows = num_rows.to(tl.int64)
    log_sum = tl.log(tl.load(parts + num_rows, real, 1.0))
    if grad is None:
        label = tl.load(parts + 3 * num_rows, real) - tl.load(parts, real)
        if smoothing is not None:
            below = tl.load(parts + 2 * num_rows, real)
            label = (1 - smoothing) * label + smoothing * (below / size)
        values = log_sum - label
    else:
        values = tl.load(grad + rows * stride, real)
        tl.store(log_sums + rows, log_sum, real)
    column = tl.load(target + rows, real)
    values = tl.where((column >= 0) & (column < size), values, float("nan"))
    tl.store(terms + rows, tl.where(column == ignored, 0.0, values), real)


@cached_spec
def terms_spec(
    num_rows: int, size: int, ignored: int, smoothing: float, stride: int | None
) -> KernelSpec:
    """From the statistics and the targets to the losses. Given the losses' gradient, which has a
    ``stride``, it writes the rows' factors and the logs of their sums instead."""
    scalars = {"num_rows": num_rows, "stride": stride or 0, "size": size, "ignored": ignored}
    rows, grid = Buffer((num_rows,), "float32"), (ceil_div(num_rows, 512), 1, 1)
    outputs = rows, None if stride is None else rows
    return KernelSpec(row_terms, grid, outputs, {**scalars, "smoothing": smoothing or None})


@triton.jit
def scale_gradient(sums: tl.tensor, factor: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)
    values = tl.load(sums + at, at < count) * tl.load(factor)
    tl.store(out + at, values.to(out.dtype.element_ty), at < count)


@cached_spec
def scale_spec(shape: tuple[int, ...], count: int, dtype: str) -> KernelSpec:
    """``count`` contiguous float32 values times one factor, as ``dtype``."""
    grid, out = (ceil_div(count, 4096), 1, 1), Buffer(shape, dtype)
    return KernelSpec(scale_gradient, grid, (out,), {"count": count}, {"num_warps": 8})
