"""Self-attention straight from the QKV projection: the split and attention as one operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, dropout_gain
from lamina.pytorch.attention import operator as attention
from lamina.pytorch.attention.backends.protocol import Sums
from lamina.pytorch.fused import heads
from lamina.pytorch.fused.pack import WHOLE_HEADS, Packing, Parts, Unpacked
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced

_WEIGHTS = 1 + len(heads.NO_TABLES)
_OWN = _WEIGHTS + len(heads.NO_WEIGHTS)
_BARE = (None,) * (_OWN - 1)
_PARTS = len(Parts._fields)
WIDE = 4096
"""The narrowest projection whose packed gradient costs more than the host's time to avoid it."""
_QKV = (True,) * 3


class Options(NamedTuple):
    """Those of both parts."""

    split: heads.Split
    problem: AttentionProblem
    packs: bool = True
    """If not, the backward body gives ``Parts`` in place of the split's gradients."""


def _forward(
    attend: Any, options: Options, tensors: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    own, (split, problem, packs) = tensors[:_OWN], options
    qkv, kept = heads.forward(split, own, needs if packs else (), None)
    outputs, saved = attend(problem, (*qkv, *tensors[_OWN:]), (*_QKV, *needs[_OWN:]), not packs)
    if not saved:
        return outputs, ()
    if not packs and own[_WEIGHTS] is not None:  # it holds the norms' inputs and v
        saved, kept = (*saved[:2], None, *saved[3:]), (*kept, own[0])
    elif saved[0] is not None and heads.gives_views(split, own):  # which backward takes again
        saved = own[0], None, None, *saved[3:]
    return outputs, (*kept, *[None] * (heads.MOST_SAVED - len(kept)), *saved)


def _backward(
    attend: Any, options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], _: None
) -> Tensors:
    split, problem, packs = options
    kept, (q, k, v, *rest) = saved[: heads.MOST_SAVED], saved[heads.MOST_SAVED :]
    if q is not None and k is None:
        q, k, v = heads.forward(split, (q, *_BARE), needs, None)[0]
    elif q is not None and v is None:
        v = heads.values_of(kept, split)
    takes_sums = not packs and split.size in WHOLE_HEADS
    found = attend(problem, (q, k, v, *rest), grads, (*_QKV, *needs[_OWN:]), takes_sums)
    if packs:
        return *heads.backward(split, kept, found[:3], needs, None), *found[3:]
    dq, gains = found[0] if isinstance(found[0], Sums) else (found[0].contiguous(), None)
    return *heads.parts_of(split, kept, (dq, *found[1:3]), gains), *found[3:]


def _after(node: Any, weight: Tensor | None) -> Tensor | None:
    """``weight``, through a node whose backward autograd runs only after that of ``node``."""
    if weight is not None and weight.requires_grad:
        weight = weight.view_as(weight)
        own: Any = weight.grad_fn
        numbers = own._sequence_nr(), node._sequence_nr()
        node._set_sequence_nr(numbers[0])
        own._set_sequence_nr(numbers[1])
    return weight


class _Projected(Operator):
    """Where the projection is the linear operator's, its cast computes the gradient."""

    def __call__(self, options: Options, *inputs: Any, local: Any = None) -> Tensors:
        x = inputs[0]
        if is_traced(x) or x.shape[-1] < WIDE or type(x.grad_fn).__name__ != "linearBackward":
            return super().__call__(options, *inputs)
        if not (torch.is_grad_enabled() and heads.has_parts(options.split, inputs[:_OWN])):
            return super().__call__(options, *inputs)
        # That cast also finds the gammas' gradients, so nothing should ask for them before it.
        weights = [_after(x.grad_fn, weight) for weight in inputs[_WEIGHTS:_OWN]]
        inputs = *inputs[:_WEIGHTS], *weights, *inputs[_OWN:]
        return super().__call__(options._replace(packs=False), *inputs)

    def backward(
        self, options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
    ) -> Tensors:
        split, problem, packs = options
        found = super().backward(options, saved, grads, needs, None)
        if packs:
            return found
        scale = problem.scale * dropout_gain(problem.dropout)
        packing, parts = Packing(split.rope.groups, scale, split.q_norm), Parts(*found[:_PARTS])
        grad, weights = Unpacked(grads[0].shape[:-1], parts, packing), heads.NO_WEIGHTS
        if parts.source is not None:
            given = heads.Given(*saved[: len(heads.Given._fields)])
            gammas = grad.gamma_grad(0, given.q_gamma), grad.gamma_grad(1, given.k_gamma)
            weights = heads.Weights(q_gamma=gammas[0], k_gamma=gammas[1])
        return grad, *heads.NO_TABLES, *weights, *found[_PARTS:]


_BODIES = partial(_forward, attention.forward), partial(_backward, attention.backward)
_FAKES = partial(_forward, attention.blank_forward), partial(_backward, attention.blank_grads)
attend_projected = _Projected("projected_attention", Options, *_BODIES, 2, fakes=_FAKES)
"""``(options, projected, *tables, *weights, *the AttentionInputs after v) -> (out, top score)``."""
