"""The split-K GEMM, the MLP's GEMMs and the int8 scaling kernel against their references."""

from functools import partial

import torch

from lamina.common.formats import FP8_MAX, QuantFormat, Usage
from lamina.common.prologue import activation_of
from lamina.planning.gemm.candidates import split_k_configs
from lamina.planning.gemm.shapes import Shape
from lamina.pytorch.checks.check import Check, Results
from lamina.pytorch.matmul import reference
from lamina.pytorch.matmul.comparison import Variant, compare
from lamina.pytorch.matmul.dense import rescale
from lamina.pytorch.matmul.routes import split_k_route
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES


def _split_k(name: str, splits: int, device: torch.device) -> tuple[Results, Results]:
    problem = Shape(13, 1552, 80, name).problem()
    m, k, n, dtype = *problem.sizes, DTYPES[problem.out]
    config = next(config for config in split_k_configs(problem) if config.splits == splits)
    scale = (torch.full((1,), 0.25, device=device),) if name == "fp8" else ()
    a, b = (
        Operand((torch.randn(rows, k, device=device) * 8).to(DTYPES[problem.a.dtype]), *scale)
        for rows in (m, n)
    )
    bias = addend = None
    if name != "int8":
        bias, addend = (torch.randn(size, device=device).to(dtype) * 500 for size in ((n,), (m, n)))
    out = torch.empty(m, n, dtype=dtype, device=device)
    split_k_route(problem, config)(a, b, out, bias, addend)
    return [out], [reference.matmul(a, b, (m, n), dtype, bias, addend)]


def _rescale(device: torch.device) -> tuple[Results, Results]:
    sums = torch.randint(-(2**20), 2**20, (5, 700), dtype=torch.int32, device=device)
    arguments = sums, torch.rand(5, device=device), torch.rand(700, device=device), torch.float32
    return [rescale(*arguments)], [reference.rescale(*arguments)]


def _mlp(name: str, fp8: bool, device: torch.device) -> tuple[Results, Results]:
    actual, expected, activation = [], [], activation_of(name, None)
    for backward, kind in enumerate(FP8_MAX):
        factors = (DTYPES[kind], torch.float8_e4m3fn) if fp8 else (torch.bfloat16,) * 2
        usage = Usage(None, QuantFormat(kind), True, True) if fp8 else Usage("bfloat16")
        got, wanted = compare(
            Variant(activation, factors, torch.bfloat16, usage, bool(backward), not backward),
            device,
        )
        actual += got
        expected += wanted
    return actual, expected


CHECKS = [
    Check("MLP GEMMs, swiglu", partial(_mlp, "swiglu", True), 5e-3, (9, 0), (9, 0)),
    Check("MLP GEMMs, gelu", partial(_mlp, "gelu", True), 5e-3, (9, 0), (9, 0)),
    Check("MLP GEMMs, swiglu, bf16", partial(_mlp, "swiglu", False), 1e-3, (9, 0), (9, 0)),
    Check("int8 GEMM, split K", partial(_split_k, "int8", 3), 0),
    Check("bf16 GEMM, few rows", partial(_split_k, "bf16", 1), 2e-3),
    Check("FP8 GEMM, split K", partial(_split_k, "fp8", 2), 4e-3, oldest=(8, 9)),
    Check("int8 row and column scales", _rescale, 1e-6),
]
