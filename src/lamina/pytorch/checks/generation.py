"""The decoding step's linear layer against its twin."""

from functools import partial

import torch

from lamina.common.thin_problem import ThinProblem
from lamina.pytorch.checks.check import Check, Results
from lamina.pytorch.primitives import fused, twins
from lamina.pytorch.primitives.operand import Operand


def _thin(rows: int, gate: str, in_fp8: bool, device: torch.device) -> tuple[Results, Results]:
    k, n = 1040, 42
    height = n * (2 if gate else 1)
    x, weight, gain, bias, addend = (
        torch.randn(shape, device=device).bfloat16()
        for shape in ((rows, k), (height, k), (k,), (height,), (rows, n))
    )
    operand = Operand(weight / 32)
    if in_fp8:
        scale = torch.full((1,), 1 / 32, device=device)
        operand = Operand(weight.to(torch.float8_e4m3fn), scale, "current")
    arguments = ThinProblem(n, 1e-5, gate), x, operand, gain if gate else None, bias, addend
    return [fused.thin_linear(*arguments)], [twins.thin_linear(*arguments)]


CHECKS = [
    Check("decoding MLP, one row", partial(_thin, 1, "silu", False), 2e-3),
    Check("decoding MLP, few rows", partial(_thin, 5, "silu", False), 6e-3),
    Check("decoding with an FP8 weight, one row", partial(_thin, 1, "", True), 2e-3, (8, 9)),
    Check("decoding with an FP8 weight, few rows", partial(_thin, 19, "", True), 2e-3, (8, 9)),
]
