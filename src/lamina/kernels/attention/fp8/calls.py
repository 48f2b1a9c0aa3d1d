"""The launches that make up forward and backward, with the conventions of ``hopper.calls``.

Forward may give the copies that backward reads, to be kept in place of q, k and v. Otherwise
backward casts those again, to the same bytes.
"""

from typing import Any

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.fp8.casts import (
    dq_spec,
    gains_spec,
    gradient_spec,
    keys_spec,
    queries_spec,
)
from lamina.kernels.attention.fp8.specs import backward_specs, forward_specs, tokens_of
from lamina.kernels.attention.fp8.units import DOUT, K, Q, V, copy_spec, raise_spec, survey_spec
from lamina.kernels.attention.hopper.calls import Launch
from lamina.kernels.attention.hopper.passes import add_shares_spec
from lamina.kernels.attention.hopper.plan import clear_spec
from lamina.kernels.spec import Buffer


def _cast(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    inputs: Any,
    records: Any,
    *wanted: bool,
) -> tuple[Any, Any]:
    """The factors of forward with its first ``lse``, and the copies for backward, as ``wanted``."""
    (queries, keys), (q, k, v), measures = tokens_of(problem, sizes), inputs[:3], wanted[0]
    q_offsets, kv_offsets = (inputs.cu_q, inputs.starts_q), (inputs.cu_kv, inputs.starts_kv)
    if measures:
        launch(raise_spec(keys, k.stride(), K.value), k, records, *kv_offsets)
        launch(raise_spec(keys, v.stride(), V.value), v, records, *kv_offsets)
    spec = keys_spec(keys, k.stride(), v.stride(), *wanted)
    k, k_steps, v_transposed, v, k_transposed = launch(spec, k, v, records, *kv_offsets)
    if measures:
        launch(raise_spec(queries, q.stride(), Q.value), q, records, *q_offsets)
    spec = queries_spec(queries, q.stride(), problem.scale, *wanted)
    q, q_steps, lse, q_transposed, shifts = launch(spec, q, records, *q_offsets)
    kept = q, q_steps, q_transposed, shifts, k, k_steps, v, k_transposed
    return (q, q_steps, k, k_steps, v_transposed, lse), kept


def forward(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    keeps: bool = False,
) -> tuple[Any, ...]:
    """``out``, ``lse``, the records that backward needs and, if it ``keeps``, the copies."""
    planner, main = forward_specs(problem, sizes, processors)
    spec = survey_spec(*tokens_of(problem, sizes), inputs.q.stride(), inputs.k.stride())
    offsets = inputs.cu_q, inputs.starts_q, inputs.cu_kv, inputs.starts_kv
    records, counter = launch(spec, inputs.q, inputs.k, *offsets)
    (*factors, lse), copies = _cast(launch, problem, sizes, inputs, records, True, keeps)
    plan = launch(planner, inputs.cu_q, None, inputs.cu_kv, None)[0] if planner else None
    (out,) = launch(main, *factors, records, inputs.starts_q, inputs.starts_kv, plan, counter, lse)
    if planner:
        shape = (sizes.batch, sizes.q_rows, problem.heads, problem.v_size)
        launch(clear_spec(problem.q_format, *shape), out, None, lse, inputs.cu_q, inputs.starts_q)
    return out, lse, records, *(copies if keeps else ())


def _differentiate(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    results: tuple[Any, ...],
    dout: Any,
) -> tuple[Any, Any, Any, Any]:
    """The sums for dQ, the records, and the lanes of dK and dV. New copies are freed on return."""
    (out, lse, kept, *copies), queries = results, tokens_of(problem, sizes)[0]
    planner, main = backward_specs(problem, sizes, processors)
    records, counter = launch(copy_spec(kept.shape[0]), kept)
    q, q_steps, q_transposed, shifts, *of_keys = (
        copies or _cast(launch, problem, sizes, inputs, records, False, True)[1]
    )
    offsets = inputs.cu_q, inputs.starts_q
    launch(raise_spec(queries, dout.stride(), DOUT.value), dout, records, *offsets)
    spec = gradient_spec(queries, dout.stride())
    dout, dout_transposed, delta, lse, sums = launch(
        spec, dout, out, lse, shifts, records, *offsets
    )
    plan = launch(planner, inputs.cu_kv, None, inputs.cu_q, None)[0] if planner else None
    factors = q, q_steps, dout, q_transposed, dout_transposed, lse, delta, *of_keys
    starts = inputs.starts_q, inputs.starts_kv
    dk, dv, _ = launch(main, *factors, records, *starts, plan, counter, sums)
    return sums, records, dk, dv


def backward(
    launch: Launch,
    problem: AttentionProblem,
    sizes: Sizes,
    processors: int,
    inputs: Any,
    results: tuple[Any, ...],
    dout: Any,
    gives_sums: bool = False,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, given forward's results.

    With ``gives_sums``, which needs a problem without padding, the first is a pair: sums that are
    laid out like a copy, and the factor that they lack in each sequence's key head.
    """
    sums, records, dk, dv = _differentiate(
        launch, problem, sizes, processors, inputs, results, dout
    )
    offsets = inputs.cu_q, inputs.starts_q
    if gives_sums:
        dq: Any = sums, *launch(gains_spec(records.shape[0], problem.scale), records)
    else:
        like_q = Buffer(tuple(dout.shape), problem.dtype), dout.stride()
        spec = dq_spec(tokens_of(problem, sizes)[0], *like_q, problem.scale)
        (dq,) = launch(spec, sums, records, *offsets)
    if dk.shape[-2] > problem.kv_heads:
        dk, dv = launch(add_shares_spec(inputs.k.shape, problem.dtype, dk.shape[-2]), dk, dv)
    if problem.padded:
        shape = (sizes.batch, sizes.q_rows, problem.heads, problem.qk_size)
        launch(clear_spec(problem.q_format, *shape), dq, None, None, *offsets)
        shape = (sizes.batch, sizes.kv_rows, problem.kv_heads, problem.qk_size)
        launch(clear_spec(problem.kv_format, *shape), dk, dv, None, inputs.cu_kv, inputs.starts_kv)
    return dq, dk, dv
