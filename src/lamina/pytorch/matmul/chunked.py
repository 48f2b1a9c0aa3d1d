"""One GEMM in chunks of rows, which run side by side on several streams.

A chunk may take only microseconds, so the host decides everything once for all of them.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lamina.common.formats import PER_TENSOR
from lamina.common.gemm_problem import DEFAULT, GemmProblem
from lamina.pytorch.matmul.dense import matmul, packed
from lamina.pytorch.matmul.routes import Route, Router, _side
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities

_MANY = 8
_NARROW = (torch.bfloat16, torch.float16)


def chunked_matmul(
    a: Operand,
    b: Operand,
    heights: tuple[int, ...],
    width: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accumulation: bool,
) -> Callable[[Operand, Tensor], object]:
    """A function ``(rows, out)`` that computes one chunk of a ``matmul`` so cut.

    The rows have the type, scale and strides of ``a``; ``out`` is contiguous and aligned.
    """
    x, weight = a.data, b.data
    sides = (x.dtype, a.block, x.stride()), (weight.dtype, b.block, weight.stride())

    def general(rows: Operand, out: Tensor) -> Tensor:
        options: dict[str, Any] = {"bias": bias, "out": out, "fast_accumulation": fast_accumulation}
        return matmul(rows, b, (out.shape[0], width), dtype, **options)

    if not (x.is_cuda and dtype in _NARROW and width % 16 == 0 and _is_plain(a, b)):
        return general
    bias = None if bias is None else packed(bias)
    options = fast_accumulation and a.scale is not None, bias is not None, False
    routes = _ROUTES.find(x.get_device(), heights, width, x.shape[1], *sides, dtype, options)
    if routes is None:
        return general
    return lambda rows, out: routes(out.shape[0])(rows, b, out, bias, None)


def _is_plain(a: Operand, b: Operand) -> bool:
    """Whether cuBLASLt takes any rows of these operands as they are."""
    if a.scale is None or b.scale is None:
        return True
    per_tensor = a.block == b.block == PER_TENSOR
    aligned = not (a.scale.data_ptr() | b.scale.data_ptr() | b.data.data_ptr()) & 15
    return per_tensor and aligned and not capabilities(a.data.device).no_fp8


def _routes(
    device: int,
    heights: tuple[int, ...],
    n: int,
    k: int,
    a: Any,
    b: Any,
    dtype: torch.dtype,
    options: Any,
) -> Callable[[int], Route] | None:
    """The route for a chunk of each height, through the whole matrix's kernel if its tiles fit.

    Asked about one chunk, cuBLASLt picks small, slow tiles so that the chunk fills the GPU alone.
    """
    torch.cuda.set_device(device)
    m = sum(heights)
    left, right = _side(a[0], a[1], m, k, a[2]), _side(b[0], b[1], n, k, b[2])
    if left is None or right is None or left.transposed:
        return None
    problem = GemmProblem(m, k, n, left, right, DTYPE_NAMES[dtype], *options)
    whole = Router(problem, device).untuned()

    # On half of the SMs a chunk has twice the tiles for each, which hide each other's epilogues.
    # That pays only where chunks are sure to run in pairs.
    in_pairs = len(heights) >= _MANY and len(set(heights)) == 1

    @lru_cache(maxsize=8)
    def route(rows: int) -> Any:
        router = Router(problem._replace(m=rows), device)
        if router.plan and in_pairs:
            router.plan.limit_processors(capabilities(router.device).processors // 2)
        fits = whole and not any(rows % edge for edge in router.library.tile_edges(whole.config()))
        return (fits and router.route(whole.config())) or router.route(DEFAULT)

    return route


class _Routes(threading.local):
    """Each thread's own, because a run writes to its plan."""

    def __init__(self) -> None:
        self.find = lru_cache(maxsize=256)(_routes)


_ROUTES = _Routes()
