"""The ways to run one GEMM on a GPU, and which of them a problem takes."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import torch

from lamina.common.formats import BLOCK
from lamina.common.gemm_problem import GemmProblem, Side
from lamina.pytorch.primitives.operand import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES

Route = Callable[[Operand, Operand, torch.Tensor, torch.Tensor | None, torch.Tensor | None], object]
"""``route(a, b, out, bias, addend)`` fills the contiguous ``out``, which may be ``addend``."""


@cache
def cublaslt() -> ModuleType | None:
    """``lamina.vendor.cublaslt``, or ``None`` where nvmath-python is not installed."""
    try:
        from lamina.vendor import cublaslt
    except ImportError:
        return None
    return cublaslt


def through_torch(
    a: Operand,
    b: Operand,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> None:
    """PyTorch's own call. It takes any strides and alignment, except in FP8."""
    x, weight = a.data, b.data.t()
    if a.scale is not None:
        product = torch.empty_like(out) if addend is not None else out
        fused = bias if out.dtype is not torch.float32 else None
        scales = _torch_scale(a), _torch_scale(b).t()
        x, weight = x[: out.shape[0]], weight[:, : out.shape[1]]
        torch._scaled_mm(x, weight, *scales, fused, None, out.dtype, fast_accumulation, out=product)
        if addend is not None:
            torch.add(product, addend, out=out)
    elif x.dtype is torch.int8:
        torch._int_mm(x, weight, out=out)
        return
    else:
        wider: dict[str, Any] = {} if out.dtype is x.dtype else {"out_dtype": out.dtype}
        fused = bias if addend is None and not wider else addend
        if fused is None:
            torch.mm(x, weight, **wider, out=out)
        else:
            torch.addmm(fused, x, weight, **wider, out=out)
    if bias is not None and fused is not bias:
        out += bias


def _torch_scale(operand: Operand) -> torch.Tensor:
    assert operand.scale is not None
    if operand.scaling == "rows":
        return operand.scale.t()
    if operand.scaling == "tiles":
        return operand.scale[:, : operand.data.shape[1] // BLOCK]
    return operand.scale


def torch_route(problem: GemmProblem) -> Route:
    """The route through PyTorch."""
    return lambda *tensors: through_torch(*tensors, problem.fast_accumulation)  # type: ignore[call-arg]


def lt_route(plan: Any, algorithm: Any, device: int) -> Route:
    """The route through one cuBLASLt kernel. Where a pointer is unaligned, PyTorch's runs."""
    current_stream, unaligned = torch._C._cuda_getCurrentRawStream, torch_route(plan.problem)
    scratch_bytes, where = algorithm.workspace, torch.device("cuda", device)

    def run(a: Operand, b: Operand, out: torch.Tensor, bias: Any, addend: Any) -> None:
        x, weight, result = a.data.data_ptr(), b.data.data_ptr(), out.data_ptr()
        summand = result if addend is None else addend.data_ptr()
        offsets = 0 if bias is None else bias.data_ptr()
        if (x | weight | result | summand | offsets) & 15:
            unaligned(a, b, out, bias, addend)
            return
        if a.scale is not None and b.scale is not None:
            plan.point_at(a.scale.data_ptr(), b.scale.data_ptr(), offsets)
        elif offsets:
            plan.point_at(0, 0, offsets)
        workspace = 0
        if scratch_bytes:  # PyTorch's allocator keeps it safe across streams and CUDA graphs
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=where)
            workspace = scratch.data_ptr()
        plan.run(algorithm, x, weight, summand, result, workspace, current_stream(device))

    return run


def default_route(problem: GemmProblem, device: int) -> Route:
    """cuBLASLt's first suggestion; PyTorch's call where it has none."""
    library = cublaslt()
    if library is not None and problem.a.dtype != "float32":  # PyTorch knows its TF32 switches
        plan = library.Plan(problem, device)
        for algorithm in plan.suggestions(1):
            return lt_route(plan, algorithm, device)
    return torch_route(problem)


def _side(
    dtype: torch.dtype, scaling: str, rows: int, k: int, strides: tuple[int, ...]
) -> Side | None:
    """``None`` if the strides are not those of a matrix that BLAS can read."""
    name, scaling = DTYPE_NAMES[dtype], "tensor" if scaling in ("delayed", "current") else scaling
    for transposed in (False, True):
        (outer, inner), (pitch, step) = (
            ((k, rows), strides[::-1]) if transposed else ((rows, k), strides)
        )
        if (step == 1 or inner == 1) and (pitch >= inner or outer == 1):
            return Side(name, transposed, scaling, 0 if pitch == inner or outer == 1 else pitch)
    return None


def _choose(
    device: int,
    shape: tuple[int, int],
    k: int,
    a: tuple[torch.dtype, str, tuple[int, ...]],
    b: tuple[torch.dtype, str, tuple[int, ...]],
    dtype: torch.dtype,
    *options: bool,
) -> Route:
    # cuBLASLt needs a CUDA context, which a new thread lacks until it sets its device.
    torch.cuda.set_device(device)
    m, n = shape
    left, right = _side(a[0], a[1], m, k, a[2]), _side(b[0], b[1], n, k, b[2])
    if left is None or right is None:
        return through_torch
    return default_route(GemmProblem(m, k, n, left, right, DTYPE_NAMES[dtype], *options), device)


class _Routes(threading.local):
    """Each thread's own routes, because a run writes to its plan."""

    def __init__(self) -> None:
        self.find = lru_cache(maxsize=4096)(_choose)


ROUTES = _Routes()
