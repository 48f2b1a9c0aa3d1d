"""Attention as one operator. The back end is chosen inside it, so a compiler never sees that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_problem import FP8_RECORD, AttentionProblem, lse_shape
from lamina.kernels.spec import Buffer
from lamina.pytorch.attention.backends import fp8
from lamina.pytorch.attention.backends.protocol import Attended, AttentionInputs, like_rows
from lamina.pytorch.attention.backends.selection import as_seen_by, select
from lamina.pytorch.attention.centring import centred
from lamina.pytorch.attention.offsets import checked_offsets, cut_offsets
from lamina.pytorch.attention.rows import scale_rows, sink_grad
from lamina.pytorch.runtime.device import runs_kernels
from lamina.pytorch.runtime.launch import new_buffer
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced

_TENSORS = len(AttentionInputs._fields)
_SINKS = AttentionInputs._fields.index("sinks")


def attention(problem: AttentionProblem, inputs: AttentionInputs) -> Tensors:
    """The output with its heads flattened, and each head's largest score if that is asked for.

    q, k and v may have any strides, and offsets may be sized for a larger batch.
    """
    q, k = inputs[:2]
    keeps = problem.fp8 == "both" and not is_traced(q) and q.shape[:-2] == k.shape[:-2]
    return (_keeping_copies if keeps else attention_operator)(problem, *inputs)


def forward(
    problem: AttentionProblem, tensors: Tensors, needs: Sequence[bool], local: Any
) -> tuple[Tensors, Tensors]:
    """The operator's forward body.

    ``local`` may be true if q and k have as many rows, and no tracer is watching. If the back end
    has FP8 copies, those are then saved after the other tensors, and q, k and v are not.
    """
    inputs = readable(tensors)
    if problem.padded:
        inputs = checked_offsets(problem, inputs)
    found = _attend(problem, inputs, local) if _has_work(inputs) else _blank(problem, inputs)
    if problem.fp8 and problem.needs_grad and found.records is None:  # any back end saves alike
        unused = Buffer(_records_shape(problem, inputs), "float32")
        found = found._replace(records=new_buffer(unused, inputs.q.device))
    return _results(problem, tensors, found)


def _records_shape(problem: AttentionProblem, inputs: AttentionInputs) -> tuple[int, int]:
    return inputs.sizes(problem).batch * problem.kv_heads, FP8_RECORD


def _results(problem: AttentionProblem, tensors: Tensors, found: Attended) -> tuple[Any, Any]:
    out = found.out.flatten(-2)
    saved = (*tensors, out, found.lse, found.correction, found.records)[: _saved_count(problem)]
    if found.copies:
        saved = None, None, None, *saved[3:], *found.copies
    return (out, found.max_logit), saved if problem.needs_grad else ()


def _saved_count(problem: AttentionProblem) -> int:
    return _TENSORS + 3 + bool(problem.fp8)


def _has_work(inputs: AttentionInputs) -> bool:
    """Whether there are queries, keys and sequences, as back ends expect."""
    has_sequences = inputs.cu_q is None or inputs.cu_q.shape[0] > 1
    has_device = not inputs.q.is_meta or runs_kernels(inputs.q)  # as it does in a dry run
    return has_sequences and has_device and min(inputs.q.numel(), inputs.k.numel()) > 0


def _attend(problem: AttentionProblem, inputs: AttentionInputs, keeps: bool) -> Attended:
    backend = select(problem, inputs.sizes(problem), inputs.q.device)
    if keeps and backend is fp8 and problem.fp8 == "both" and problem.needs_grad:
        return fp8.forward(problem, inputs, keeps)
    seen = as_seen_by(backend, problem)
    if inputs.sinks is None or seen.sinks:
        return backend.forward(problem, inputs)
    result = backend.forward(seen, inputs._replace(sinks=None))
    sinks = inputs.sinks.clamp(min=torch.finfo(inputs.sinks.dtype).min)[:, None]
    result.out.mul_(like_rows(problem, torch.sigmoid(result.lse - sinks)))
    torch.logaddexp(result.lse, sinks, out=result.lse)
    return result


def backward(
    problem: AttentionProblem, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
) -> Tensors:
    """The operator's backward body. If ``local`` is true, dQ may come as ``Sums``."""
    tensors, (out, lse, correction, *records) = saved[:_TENSORS], saved[_TENSORS:]
    if tensors[0] is None:  # beside the copies, only their shapes count
        q = out.unflatten(-1, (problem.heads, problem.qk_size))
        tensors = q, *[q[..., : problem.kv_heads, :]] * 2, *tensors[3:]
    inputs = readable(tensors)
    if not _has_work(inputs):
        return blank_grads(problem, saved, grads, needs, local)
    if problem.padded:
        inputs = cut_offsets(problem, inputs)
    # Saved-tensor hooks, such as those that offload, need not give back the same strides.
    (out, dout), lse = by_head(problem, out, grads[0], correction), lse.contiguous()
    if problem.fp8 == "forward":
        if select(problem, inputs.sizes(problem), out.device) is fp8:
            inputs, lse = centred(problem, inputs, lse, records[0].contiguous())
        problem = problem._replace(fp8="", forced="" if problem.forced == "fp8" else problem.forced)
    backend = select(problem, inputs.sizes(problem), out.device)
    dsinks = None
    if inputs.sinks is not None:
        dsinks = sink_grad(out, dout, lse, inputs.sinks, problem) if needs[_SINKS] else None
        problem, inputs = problem._replace(sinks=False), inputs._replace(sinks=None)
    kept = [t.contiguous() for t in records if backend is fp8]
    more = {"sums": True} if local and hasattr(backend, "GIVES_SUMS") else {}
    results = (*backend.backward(problem, inputs, out, lse, dout, *kept, **more), dsinks)
    return [*results, *[None] * (_TENSORS - len(results))]


def by_head(problem: AttentionProblem, out: Tensor, dout: Tensor, correction: Any) -> Tensors:
    """``out`` and ``dout`` for a back end. Gradients are linear in probabilities times ``dout``."""
    out, dout = [t.unflatten(-1, (problem.heads, problem.v_size)) for t in (out, dout)]
    if correction is not None:
        dout = scale_rows(dense(dout), correction.contiguous(), problem)
    return dense(out), dense(dout)


def readable(tensors: Tensors) -> AttentionInputs:
    """The inputs, with q, k and v laid out as back ends need them."""
    q, k, v, *rest = tensors
    return AttentionInputs(_aligned(q), _aligned(k), _aligned(v), *rest)


def _aligned(tensor: Tensor) -> Tensor:
    """``tensor``, copied only if its strides or address break the promise made to back ends."""
    *outer, inner = tensor.stride()
    width = tensor.element_size()
    if inner == 1 and 0 not in outer:
        unaligned = (tensor.data_ptr() | (outer[0] | outer[1] | outer[-1]) * width) & 15
        if not unaligned or tensor.shape[-1] * width & 15:
            return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def dense(tensor: Tensor) -> Tensor:
    """``tensor``, contiguous and aligned."""
    return _aligned(tensor.contiguous())


def _blank(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """The results when no query sees a key."""
    q, wide = inputs.q, torch.promote_types(inputs.q.dtype, torch.float32)
    lse = q.new_full(lse_shape(problem, inputs.sizes(problem)), -torch.inf, dtype=wide)
    return Attended(
        q.new_zeros((*q.shape[:-1], problem.v_size)),
        lse,
        q.new_full((problem.heads,), -torch.inf, dtype=wide) if problem.max_logit else None,
        torch.ones_like(lse) if problem.bias else None,
        q.new_zeros(_records_shape(problem, inputs), dtype=torch.float32) if problem.fp8 else None,
    )


def blank_forward(
    problem: AttentionProblem, tensors: Tensors, needs: Sequence[bool], local: Any
) -> tuple[Tensors, Tensors]:
    """Forward's results in their shapes, as they are when no query sees a key."""
    inputs = cut_offsets(problem, AttentionInputs(*tensors))
    return _results(problem, tensors, _blank(problem, inputs))


def blank_grads(
    problem: AttentionProblem, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
) -> Tensors:
    """The same for backward."""
    wanted = [True, True, True, problem.needs_bias_grad, needs[_SINKS]]
    wanted += [False] * (_TENSORS - len(wanted))
    return [t.new_zeros(t.shape) if want else None for t, want in zip(saved, wanted, strict=False)]


attention_operator = Operator(
    "attention", AttentionProblem, forward, backward, 2, fakes=(blank_forward, blank_grads)
)
_keeping_copies = Operator(
    "fp8_attention", None, lambda *given: forward(given[0], given[1], given[2], True), backward, 2
)
