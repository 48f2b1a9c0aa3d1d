"""The launches that make up forward and backward, for any framework.

``launch(spec, *tensors)`` runs a spec and returns its outputs. ``inputs`` has the fields of
``AttentionInputs``. Only a tensor's ``shape`` and ``stride()`` are read here, so the bias's type
comes apart: float16, bfloat16 or float32. The bias is laid out as ``specs.Bias`` says.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.hopper.forms import WIDTHS
from lamina.kernels.attention.hopper.passes import add_shares_spec, after_spec, before_spec
from lamina.kernels.attention.hopper.plan import clear_spec
from lamina.kernels.attention.hopper.specs import Bias, Layouts, backward_specs, forward_specs

Launch = Callable[..., Sequence[Any]]

FEATURES = frozenset(
    {"thd", "padding", "window", "bottom_right", "unequal_head_sizes"}
    | {"bias", "alibi", "sinks", "softcap", "dropout"}
)
MOST_ELEMENTS = 2**34 - 8
"""The most that may lie between the first rows of two heads of a tensor."""
_MOST_ROWS = 2**28  # Sums of a few row numbers must fit in 32 bits.


def declines(problem: AttentionProblem, sizes: Sizes) -> list[str]:
    """The types, sizes and combinations that the kernels lack."""
    reasons, head_sizes = [], sorted({problem.qk_size, problem.v_size})
    if problem.dtype not in ("float16", "bfloat16"):
        reasons.append(f"it takes float16 and bfloat16, not {problem.dtype}")
    reasons += [
        f"it takes head sizes that are multiples of 8 up to {WIDTHS[-1]}, not {size}"
        for size in head_sizes
        if size % 8 or size > WIDTHS[-1]
    ]
    if problem.bias and head_sizes[-1] > 128:
        reasons.append("it takes a bias only with head sizes up to 128")
    if bool(problem.bias) + problem.alibi + bool(problem.softcap) > 1:
        reasons.append("it takes only one of a bias, ALiBi and a soft cap")
    if max(sizes.q_rows, sizes.kv_rows) > _MOST_ROWS:
        reasons.append(f"it takes at most {_MOST_ROWS} rows")
    if sizes.batch == 0:
        reasons.append("it needs at least one sequence")
    return reasons


def specimen(problem: AttentionProblem) -> AttentionProblem:
    """A small problem that runs the same binaries, for a check of an untried Triton."""
    layout = "thd" if problem.padded else "bshd"
    sizes = (problem.qk_size, problem.v_size)
    small = AttentionProblem(problem.dtype, 4, 2, *sizes, sizes[0] ** -0.5, layout, layout, 100, 0)
    return small._replace(
        padded=problem.padded,
        bias=problem.bias,
        alibi=problem.alibi,
        sinks=problem.sinks,
        softcap=2.0 if problem.softcap else 0.0,
        dropout=0.25 if problem.dropout else 0.0,
        needs_grad=problem.needs_grad,
        needs_bias_grad=problem.needs_bias_grad,
    )


def forward(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    bias_type: str = "",
) -> tuple[Any, Any, Any]:
    """``out``, ``lse`` and, with a bias, the correction."""
    planner, main = forward_specs(problem, sizes, _layouts(inputs, bias_type), processors)
    own, other = (inputs.cu_q, inputs.starts_q), (inputs.cu_kv, inputs.starts_kv)
    plan = launch(planner, *own, *other)[0] if planner else None
    extras = (inputs.bias, inputs.slopes, inputs.seed, inputs.sinks)
    out, lse, correction, _ = launch(main, inputs.q, inputs.k, inputs.v, *extras, plan)
    if planner:
        shape = (sizes.batch, sizes.q_rows, problem.heads, problem.v_size)
        launch(clear_spec(problem.q_format, *shape), out, None, lse, *own)
    return out, lse, correction


def backward(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    out: Any,
    lse: Any,
    dout: Any,
    bias_type: str = "",
    gives_sums: bool = False,
) -> tuple[Any, Any, Any, Any]:
    """The gradients of q, k, v and the bias. The last may be float32, and have more keys.

    With ``gives_sums``, the first may be the float32 sums that ``after_spec`` takes.
    """
    q, k, v = inputs.q, inputs.k, inputs.v
    parts = backward_specs(problem, sizes, _layouts(inputs, bias_type), processors)
    keys, queries = (inputs.cu_kv, inputs.starts_kv), (inputs.cu_q, inputs.starts_q)
    delta, sums, counters = launch(before_spec(problem, sizes, len(parts) == 1), out, dout)
    common = (inputs.bias, inputs.slopes, inputs.seed, lse, delta)
    plan = launch(parts[-1].plan, *keys, *queries)[0] if problem.padded else None
    dk, dv, dbias = launch(parts[-1].main, q, k, v, dout, *common, plan, counters, sums)
    if len(parts) == 1:
        dq = sums if gives_sums else launch(after_spec(problem, sizes, q.shape), sums)[0]
    else:
        plan = launch(parts[0].plan, *queries, *keys)[0] if problem.padded else None
        dq = launch(parts[0].main, k, q, dout, v, *common, plan, counters, None)[0]
        if problem.padded:
            shape = (sizes.batch, sizes.q_rows, problem.heads, problem.qk_size)
            launch(clear_spec(problem.q_format, *shape), dq, None, None, *queries)
    if dk.shape[-2] > problem.kv_heads:
        adder = add_shares_spec(k.shape, problem.dtype, dk.shape[-2], problem.v_size)
        dk, dv = launch(adder, dk, dv)
    if problem.padded:
        alike = problem.qk_size == problem.v_size
        for first, second in [(dk, dv)] if alike else [(dk, None), (dv, None)]:
            shape = (sizes.batch, sizes.kv_rows, problem.kv_heads, first.shape[-1])
            launch(clear_spec(problem.kv_format, *shape), first, second, None, *keys)
    return dq, dk, dv, dbias


def _layouts(inputs: Any, bias_type: str) -> Layouts:
    bias, slopes = inputs.bias, inputs.slopes
    return Layouts(
        inputs.q.stride(),
        inputs.k.stride(),
        inputs.v.stride(),
        None if bias is None else Bias(tuple(bias.shape), bias.stride(), bias_type),
        1 if slopes is None else slopes.shape[0],
    )
