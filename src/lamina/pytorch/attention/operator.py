"""Attention as one operator. The back end is chosen inside it, so a compiler never sees that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, lse_shape
from lamina.pytorch.attention.backends.protocol import Attended, AttentionInputs, like_rows
from lamina.pytorch.attention.backends.selection import as_seen_by, select
from lamina.pytorch.attention.offsets import checked_offsets, cut_offsets
from lamina.pytorch.runtime.operator import Operator, Tensors

_TENSORS = len(AttentionInputs._fields)
_SINKS = AttentionInputs._fields.index("sinks")


def attention(problem: AttentionProblem, inputs: AttentionInputs) -> Tensors:
    """The output with its heads flattened, and each head's largest score if that is asked for.

    q, k and v may have any strides, and offsets may be sized for a larger batch.
    """
    return attention_operator(problem, *inputs)


def forward(
    problem: AttentionProblem, tensors: Tensors, needs: Sequence[bool], local: Any
) -> tuple[Tensors, Tensors]:
    """The operator's forward body."""
    inputs = readable(tensors)
    if problem.padded:
        inputs = checked_offsets(problem, inputs)
    return _results(problem, tensors, (_attend if _has_work(inputs) else _blank)(problem, inputs))


def _results(problem: AttentionProblem, tensors: Tensors, found: Attended) -> tuple[Any, Any]:
    out = found.out.flatten(-2)
    saved = (*tensors, out, found.lse, found.correction) if problem.needs_grad else ()
    return (out, found.max_logit), saved


def _has_work(inputs: AttentionInputs) -> bool:
    """Whether there are queries, keys and sequences, as back ends expect."""
    has_sequences = inputs.cu_q is None or inputs.cu_q.shape[0] > 1
    return has_sequences and not inputs.q.is_meta and min(inputs.q.numel(), inputs.k.numel()) > 0


def _attend(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    backend = select(problem, inputs.sizes(problem), inputs.q.device)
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
    """The operator's backward body."""
    *tensors, out, lse, correction = saved
    inputs = readable(tensors)
    if not _has_work(inputs):
        return blank_grads(problem, saved, grads, needs, local)
    if problem.padded:
        inputs = cut_offsets(problem, inputs)
    # Saved-tensor hooks, such as those that offload, need not give back the same strides.
    (out, dout), lse = by_head(problem, out, grads[0], correction), lse.contiguous()
    backend = select(problem, inputs.sizes(problem), out.device)
    dsinks = None
    if inputs.sinks is not None:
        dsinks = sink_grad(problem, inputs.sinks, out, lse, dout) if needs[_SINKS] else None
        problem, inputs = problem._replace(sinks=False), inputs._replace(sinks=None)
    results = (*backend.backward(problem, inputs, out, lse, dout), dsinks)
    return [*results, *[None] * (_TENSORS - len(results))]


def by_head(problem: AttentionProblem, out: Tensor, dout: Tensor, correction: Any) -> Tensors:
    """``out`` and ``dout`` for a back end. Gradients are linear in probabilities times ``dout``."""
    out, dout = [t.unflatten(-1, (problem.heads, problem.v_size)) for t in (out, dout)]
    if correction is not None:
        dout = torch.mul(dout, like_rows(problem, correction), out=dout.new_empty(dout.shape))
    return dense(out), dense(dout)


def sink_grad(
    problem: AttentionProblem, sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor
) -> Tensor:
    """The gradient of the sinks, from forward's results."""
    share = like_rows(problem, (sinks[:, None] - lse).exp())
    terms = share * out.to(lse.dtype, copy=True).mul_(dout).sum(-1, keepdim=True)
    # Rows of zeros add nothing. They include the padding, where the other factors may be NaN.
    return -terms.where(out.any(-1, keepdim=True), 0).reshape(-1, problem.heads).sum(0)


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
