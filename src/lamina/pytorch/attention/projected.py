"""Self-attention straight from the QKV projection: the split and attention as one operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention import operator as attention
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.fused import heads
from lamina.pytorch.runtime.operator import Operator, Tensors

_OWN = 1 + len(heads.NO_TABLES) + len(heads.NO_WEIGHTS)
_BARE = (None,) * (_OWN - 1)
_QKV = (True,) * 3
_SAVED = len(AttentionInputs._fields) + 3


class Options(NamedTuple):
    """Those of both parts."""

    split: heads.Split
    problem: AttentionProblem


def _forward(
    attend: Any, options: Options, tensors: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    own, (split, problem) = tensors[:_OWN], options
    qkv, kept = heads.forward(split, own, needs, None)
    outputs, saved = attend(problem, (*qkv, *tensors[_OWN:]), (*_QKV, *needs[_OWN:]), None)
    if saved and heads.gives_views(split, own):  # which backward takes again
        saved = own[0], None, None, *saved[3:]
    return outputs, (*saved, *kept) if saved else ()


def _backward(
    attend: Any, options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], _: None
) -> Tensors:
    (split, problem), (q, k, v, *rest) = options, saved[:_SAVED]
    if k is None:
        q, k, v = heads.forward(split, (q, *_BARE), needs, None)[0]
    found = attend(problem, (q, k, v, *rest), grads, (*_QKV, *needs[_OWN:]), None)
    return *heads.backward(split, saved[_SAVED:], found[:3], needs, None), *found[3:]


_BODIES = partial(_forward, attention.forward), partial(_backward, attention.backward)
_FAKES = partial(_forward, attention.blank_forward), partial(_backward, attention.blank_grads)
attend_projected = Operator("projected_attention", Options, *_BODIES, 2, fakes=_FAKES)
"""``(options, projected, *tables, *weights, *the AttentionInputs after v) -> (out, top score)``."""
