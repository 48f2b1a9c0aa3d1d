"""The general attention kernels against the reference back end: one check for each kind."""

from functools import partial
from typing import Any

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.backends.comparison import compare
from lamina.pytorch.checks.check import Check


def _check(name: str, dtype: str, size: int, **options: Any) -> Check:
    problem = AttentionProblem(
        dtype, 2, 1, size, size, size**-0.5, "thd", "thd", 100, 0, padded=True, needs_grad=True
    )._replace(**options)
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    return Check(f"attention, {name}", partial(compare, "triton", problem), tolerance)


_RICH: dict[str, Any] = {
    "bias": "post_scale_bias",
    "needs_bias_grad": True,
    "softcap": 5.0,
    "dropout": 0.1,
}

CHECKS = [
    *(_check(f"head size {size}", "bfloat16", size) for size in (64, 128, 256)),
    _check("bias, softcap and dropout", "bfloat16", 128, **_RICH),
    _check("head size 512", "bfloat16", 512),
    _check("float32 with sinks", "float32", 64, sinks=True),
]
