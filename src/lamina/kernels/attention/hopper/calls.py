"""The launches that make up forward and backward, for any framework.

``launch(spec, *tensors)`` runs a spec and returns its outputs. ``inputs`` has ``q``, ``k``, ``v``,
``cu_q``, ``cu_kv``, ``starts_q`` and ``starts_kv``. Only a tensor's ``shape`` and ``stride()`` are
read here.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper.passes import add_shares_spec, after_spec, before_spec
from lamina.kernels.attention.hopper.plan import clear_spec
from lamina.kernels.attention.hopper.specs import backward_specs, forward_specs

Launch = Callable[..., Sequence[Any]]

FEATURES = frozenset({"thd", "padding", "window", "bottom_right"})
TRIED_TRITONS = ("3.6.0",)
"""The releases on which these kernels have passed their tests on a GPU."""
MOST_COLUMNS = 2**31 - 1
"""The most that a tensor's head count times its head stride may be."""
_MOST_ROWS = 2**28  # Sums of a few row numbers must fit in 32 bits.


def declines(problem: AttentionProblem, sizes: Sizes) -> list[str]:
    """The types and sizes that the kernels lack."""
    reasons = []
    if problem.dtype not in ("float16", "bfloat16"):
        reasons.append(f"it takes float16 and bfloat16, not {problem.dtype}")
    if problem.qk_size not in (64, 128):
        reasons.append(f"it takes head sizes 64 and 128, not {problem.qk_size}")
    if max(sizes.q_rows, sizes.kv_rows) > _MOST_ROWS:
        reasons.append(f"it takes at most {_MOST_ROWS} rows")
    if sizes.batch == 0:
        reasons.append("it needs at least one sequence")
    return reasons


def forward(
    launch: Launch, problem: AttentionProblem, sizes: Sizes, processors: int, inputs: Any
) -> tuple[Any, Any]:
    """``out`` and ``lse``."""
    q, k, v = inputs.q, inputs.k, inputs.v
    planner, main = forward_specs(problem, sizes, (q.stride(), k.stride(), v.stride()), processors)
    own, other = (inputs.cu_q, inputs.starts_q), (inputs.cu_kv, inputs.starts_kv)
    plan = launch(planner, *own, *other)[0] if planner else None
    out, lse, _ = launch(main, q, k, v, plan)
    if planner:
        shape = (sizes.batch, sizes.q_rows, problem.heads, problem.v_size)
        launch(clear_spec(problem.q_format, *shape), out, None, lse, *own)
    return out, lse


def backward(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    out: Any,
    lse: Any,
    dout: Any,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v."""
    q, k, v = inputs.q, inputs.k, inputs.v
    planner, main = backward_specs(problem, sizes, (q.stride(), k.stride(), v.stride()), processors)
    own, other = (inputs.cu_kv, inputs.starts_kv), (inputs.cu_q, inputs.starts_q)
    delta, sums, counter = launch(before_spec(problem, sizes), out, dout)
    plan = launch(planner, *own, *other)[0] if planner else None
    dk, dv = launch(main, q, k, v, dout, lse, delta, plan, counter, sums)
    if dk.shape[-2] > problem.kv_heads:
        dk, dv = launch(add_shares_spec(k.shape, problem.dtype, dk.shape[-2]), dk, dv)
    (dq,) = launch(after_spec(problem, sizes, q.shape), sums)
    if planner:
        shape = (sizes.batch, sizes.kv_rows, problem.kv_heads, problem.qk_size)
        launch(clear_spec(problem.kv_format, *shape), dk, dv, None, *own)
    return dq, dk, dv
