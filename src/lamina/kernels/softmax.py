"""Cross entropy's two passes over the logits: each reads them once, and keeps no wider copy."""

import triton
import triton.language as tl

from lamina.kernels.quantize.emit import LARGEST
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two


@triton.jit(do_not_specialize=["num_rows"])
def softmax_statistics(
    logits: tl.tensor,
    parts: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((), -LARGEST, tl.float32)
    exponentials, below = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for done in range(0, width, BLOCK):
        columns = done + tl.arange(0, BLOCK)
        x = tl.load(logits + row * stride + columns, columns < width, float("-inf")).to(tl.float32)
        raised = tl.maximum(top, tl.max(x))
        exponentials = exponentials * tl.exp(top - raised) + tl.exp(x - raised)
        if MEAN:
            below += tl.where(done > 0, (top - raised) * (done // BLOCK), 0.0)
            below += tl.where(columns < width, x - raised, 0.0)
        top = raised
    tl.store(parts + row, top)
    tl.store(parts + num_rows + row, tl.sum(exponentials))
    tl.store(parts + num_rows + num_rows + row, tl.sum(below) / width)


@cached_spec
def statistics_spec(num_rows: int, width: int, stride: int, mean: bool) -> KernelSpec:
    """Writes ``[3, rows]``: the maximum, the sum of exponentials and the mean, both less it."""
    block = min(max(power_of_two(width), 256), 4096)
    scalars = {"num_rows": num_rows, "width": width, "stride": stride, "MEAN": mean, "BLOCK": block}
    parts = Buffer((3, num_rows), "float32")
    return KernelSpec(softmax_statistics, (num_rows, 1, 1), (parts,), scalars, {"num_warps": 8})


@triton.jit
def softmax_gradient(
    logits: tl.tensor,
    target: tl.tensor,
    top: tl.tensor,
    log_sum: tl.tensor,
    factor: tl.tensor,
    ignored: tl.tensor,
    grad: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + columns, columns < width).to(tl.float32)
    p = tl.exp(x - tl.load(top + row) - tl.load(log_sum + row))
    p = tl.where(columns == tl.load(target + row), p - peak, p) - floor
    p = tl.where(tl.load(ignored + row), 0.0, p * tl.load(factor + row))
    tl.store(grad + row * width + columns, p.to(grad.dtype.element_ty), columns < width)


@cached_spec
def gradient_spec(
    num_rows: int, width: int, stride: int, dtype: str, peak: float, floor: float
) -> KernelSpec:
    """Inputs: the logits, then one value a row of each of the other five."""
    scalars = {"width": width, "stride": stride, "peak": peak, "floor": floor, "BLOCK": 4096}
    grid, grad = (num_rows * ceil_div(width, 4096), 1, 1), Buffer((num_rows, width), dtype)
    return KernelSpec(softmax_gradient, grid, (grad,), scalars, {"num_warps": 8})
