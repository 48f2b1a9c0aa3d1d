"""Cross entropy of given logits. Backward keeps the logits themselves and two numbers a row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.loss.softmax import Gradient, softmax_rows
from lamina.pytorch.loss.vocabulary import Loss, Vocabulary, row_terms
from lamina.pytorch.runtime.operator import Operator, Tensors


class Options(NamedTuple):
    """The loss, and the ranks that share the vocabulary."""

    loss: Loss
    group: Group


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    logits, target = inputs
    vocabulary = Vocabulary.of(*options, logits.shape[1], target)
    column = vocabulary.columns(target)
    whole = vocabulary.join(softmax_rows(logits, logits.shape[1], column, options.loss.softmax))
    return row_terms(whole, target, vocabulary)[:1], (logits, target, whole)


def _backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    logits, target, whole = saved
    vocabulary = Vocabulary.of(*options, logits.shape[1], target)
    out, column = logits.new_empty(logits.shape), vocabulary.columns(target)
    factor, log_sum = row_terms(whole, target, vocabulary, grads[0])
    gradient = Gradient(out, factor, vocabulary.floor(whole), whole[0], log_sum)
    softmax_rows(logits, logits.shape[1], column, options.loss.softmax, gradient)
    return out, None


def _fake_forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The reference's loop over chunks would fix the number of rows."""
    logits, target = inputs
    loss = target.new_empty(target.shape, dtype=torch.promote_types(logits.dtype, torch.float32))
    return (loss,), (logits, target, loss.new_empty(4, target.shape[0]))


def _fake_backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return saved[0].new_empty(saved[0].shape), None


_FAKES = _fake_forward, _fake_backward
cross_entropy = Operator("cross_entropy", Options, _forward, _backward, 1, _FAKES, replays=False)
"""``(options, logits [rows, width], int64 target [rows]) -> (loss [rows],)``."""
