"""The Gluon attention kernels against the reference back end."""

from functools import partial

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.backends.comparison import compare
from lamina.pytorch.checks.check import Check


def _check(dtype: str, size: int, layout: str, left: int, heads: int) -> Check:
    problem = AttentionProblem(
        dtype, heads, 2, size, size, size**-0.5, layout, layout, left, 0, padded=layout == "thd"
    )
    run = partial(compare, "hopper", problem._replace(needs_grad=True))
    return Check(f"Hopper attention, {dtype} {layout}, head size {size}", run, 1e-2, (9, 0), (9, 0))


# The second has groups so large that they are split.
CHECKS = [_check("bfloat16", 128, "bshd", -1, 4), _check("float16", 64, "thd", 100, 32)]
