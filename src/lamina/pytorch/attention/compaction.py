"""Attention under padding masks: one operator that moves the real tokens to the front and back.

The masks stay on their device, so right padding cannot be told apart, and is moved too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention import operator as attention
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.fused.compaction import move_tokens, read_padding
from lamina.pytorch.runtime.operator import Operator, Tensors


def attend_padded(problem: AttentionProblem, inputs: AttentionInputs, masks: Any) -> Tensors:
    """As :func:`~lamina.pytorch.attention.operator.attention`, with one mask or a pair."""
    q_mask, kv_mask = (masks, masks) if isinstance(masks, Tensor) else masks
    if (bias := inputs.bias) is not None:
        for axis, mask in ((2, q_mask), (3, kv_mask)):
            if bias.shape[axis] > 1:
                order = read_padding.reference(mask)[1].argsort(1)[:, None].unsqueeze(5 - axis)
                bias = bias.expand(order.shape[0], -1, -1, -1)
                bias = bias.gather(axis, order.expand(bias.shape))
        inputs = inputs._replace(bias=bias)
    return _OPERATOR(problem, *inputs, q_mask, None if kv_mask is q_mask else kv_mask)


def _moved(qkv: Tensors, q_places: Any, kv_places: Any, *way: bool) -> Tensors:
    if kv_places is None:
        return move_tokens(q_places, qkv, *way)
    return *move_tokens(q_places, qkv[:1], *way), *move_tokens(kv_places, qkv[1:], *way)


def _forward(
    attend: Any, problem: Any, tensors: Tensors, needs: Sequence[bool], local: None
) -> Any:
    (*given, q_mask, kv_mask), sequence_first = tensors, problem.q_format == "sbhd"
    cu_q, q_places = read_padding(q_mask)
    cu_kv, kv_places = (cu_q, None) if kv_mask is None else read_padding(kv_mask)
    qkv = _moved(given[:3], q_places, kv_places, sequence_first, False)
    inputs = AttentionInputs(*qkv, *given[3:])._replace(cu_q=cu_q, cu_kv=cu_kv)
    (out, top), saved = attend(problem, inputs, needs, local)
    (out,) = move_tokens(q_places, (out,), sequence_first, True)
    return (out, top), (q_places, kv_places, *saved) if saved else ()


def _backward(attend: Any, problem: Any, saved: Tensors, grads: Tensors, *rest: Any) -> Tensors:
    (q_places, kv_places, *saved), sequence_first = saved, problem.q_format == "sbhd"
    dout = move_tokens(q_places, grads[:1], sequence_first, False)
    found = attend(problem, saved, dout, *rest)
    return *_moved(found[:3], q_places, kv_places, sequence_first, True), *found[3:], None, None


_BODIES = partial(_forward, attention.forward), partial(_backward, attention.backward)
_FAKES = partial(_forward, attention.blank_forward), partial(_backward, attention.blank_grads)
_OPERATOR = Operator("padded_attention", AttentionProblem, *_BODIES, 2, fakes=_FAKES)
