"""The passes before and after the backward kernel. All run at the speed of memory."""

import math

import triton
import triton.language as tl

from lamina.common.attention_problem import AttentionProblem, Sizes, lse_shape
from lamina.kernels.attention.hopper.plan import token_steps
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_ELEMENTS = 4096
_VARYING = ["rows", "heads", "batch_step", "row_step"]


@triton.jit
def _rows(
    rows: tl.tensor,
    heads: tl.tensor,
    batch_step: tl.tensor,
    row_step: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """This program's rows: their places in q's order and in ``lse``'s, and which of them exist."""
    # In reverse, so that one kernel ends where the next begins, with that part still in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head, block = program % heads, program // heads
    batch = (block // tl.cdiv(rows, ROWS)).to(tl.int64)
    row = block % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    token = batch * batch_step + row.to(tl.int64) * row_step
    return token * heads + head, (batch * heads + head) * rows + row, row < rows


@triton.jit(do_not_specialize=_VARYING)
def _before_backward(
    out: tl.tensor,
    dout: tl.tensor,
    delta: tl.tensor,
    sums: tl.tensor,
    counter: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    batch_step: tl.tensor,
    row_step: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    by_token, by_head, real = _rows(rows, heads, batch_step, row_step, ROWS)
    columns = tl.arange(0, SIZE)[None, :]
    at = by_token[:, None] * SIZE + columns
    products = tl.load(out + at, real[:, None]).to(tl.float32) * tl.load(dout + at, real[:, None])
    tl.store(sums + by_head[:, None] * SIZE + columns, 0.0, real[:, None])
    tl.store(delta + by_head, tl.sum(products, 1), real)
    if tl.program_id(0) == 0:
        tl.store(counter, 0)


@triton.jit(do_not_specialize=_VARYING)
def _after_backward(
    sums: tl.tensor,
    dq: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    batch_step: tl.tensor,
    row_step: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    by_token, by_head, real = _rows(rows, heads, batch_step, row_step, ROWS)
    columns = tl.arange(0, SIZE)[None, :]
    x = tl.load(sums + by_head[:, None] * SIZE + columns, real[:, None]) * scale
    x = x.to(dq.dtype.element_ty).reshape(ROWS, SIZE // 8, 2, 4).permute(0, 1, 3, 2)
    tl.store(dq + by_token[:, None] * SIZE + columns, x.reshape(ROWS, SIZE), real[:, None])


def _pass_spec(
    kernel: object,
    problem: AttentionProblem,
    sizes: Sizes,
    outputs: tuple[Buffer, ...],
    **more: float,
) -> KernelSpec:
    batch = 1 if problem.q_format == "thd" else sizes.batch
    rows = _ELEMENTS // problem.qk_size
    scalars = {"rows": sizes.q_rows, "heads": problem.heads, "SIZE": problem.qk_size, "ROWS": rows}
    scalars |= token_steps(problem.q_format, batch, sizes.q_rows)
    grid = (batch * ceil_div(sizes.q_rows, rows) * problem.heads, 1, 1)
    return KernelSpec(kernel, grid, outputs, scalars | more)


@cached_spec
def before_spec(problem: AttentionProblem, sizes: Sizes) -> KernelSpec:
    """Takes ``out`` and ``dout``; gives their row sums, zeros to add dQ to, and a zero counter."""
    shape = lse_shape(problem, sizes)
    sums = Buffer((*shape, problem.qk_size), "float32")
    outputs = (Buffer(shape, "float32"), sums, Buffer((1,), "int32"))
    return _pass_spec(_before_backward, problem, sizes, outputs)


@cached_spec
def after_spec(problem: AttentionProblem, sizes: Sizes, q_shape: tuple[int, ...]) -> KernelSpec:
    """Takes the sums that the backward kernel left, and gives dQ."""
    outputs = (Buffer(q_shape, problem.dtype),)
    return _pass_spec(_after_backward, problem, sizes, outputs, scale=problem.scale)


@triton.jit(do_not_specialize=["rows", "share"])
def _add_shares(
    dk_shares: tl.tensor,
    dv_shares: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    dk_sum = tl.zeros([ROWS, SIZE], tl.float32)
    dv_sum = tl.zeros([ROWS, SIZE], tl.float32)
    for part in range(share):
        at = (row * share + part) * SIZE + columns
        dk_sum += tl.load(dk_shares + at, row < rows)
        dv_sum += tl.load(dv_shares + at, row < rows)
    tl.store(dk + row * SIZE + columns, dk_sum, row < rows)
    tl.store(dv + row * SIZE + columns, dv_sum, row < rows)


@cached_spec
def add_shares_spec(k_shape: tuple[int, ...], dtype: str, lanes: int) -> KernelSpec:
    """Takes dK and dV with ``lanes`` heads, and adds neighbouring heads up to give ``k_shape``."""
    rows, block = math.prod(k_shape[:-1]), 2048 // k_shape[-1]
    scalars = {"rows": rows, "share": lanes // k_shape[-2], "SIZE": k_shape[-1], "ROWS": block}
    outputs = (Buffer(k_shape, dtype),) * 2
    return KernelSpec(_add_shares, (ceil_div(rows, block), 1, 1), outputs, scalars)
