"""A language model's head and its cross entropy, a chunk of rows at a time.

A summed loss gets its gradients in the forward loop, in float32 and times ``_GAIN``; backward only
scales them. A loss for each row computes its logits again in backward.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import QuantFormat, Usage
from lamina.kernels.spec import ceil_div, round_up
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.loss.softmax import Gradient, scaled, softmax_rows
from lamina.pytorch.loss.vocabulary import Loss, Vocabulary
from lamina.pytorch.matmul.dense import matmul, packed
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.float8 import transpose_bytes
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.operator import Operator, Tensors

GPU_LOGITS, CPU_LOGITS = 5 * 2**27, 2**25
"""The most logits in a chunk. On a GPU that is 4,096 rows of the usual large vocabularies."""
_GAIN = 2.0**15
"""The logits' gradients are at most 1. Times this they fill the range of float16 and of e5m2."""


class Options(NamedTuple):
    """``dtype`` is the GEMMs' type, unless ``fp8`` puts those of the gradients in FP8."""

    loss: Loss
    group: Group
    dtype: torch.dtype
    summed: bool
    fp8: bool


def _sizes(weight: Tensor) -> tuple[int, int]:
    """The weight's shape, padded to one that the fast GEMMs take."""
    classes, features = weight.shape
    return round_up(classes, 64 if classes % 16 else 16), round_up(features, 16)


def _padded(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if tensor.shape == shape:
        return packed(tensor.to(dtype))
    out = tensor.new_zeros(shape, dtype=dtype)
    out[tuple(map(slice, tensor.shape))] = tensor
    return out


def _sums(inputs: Tensors, needs: Sequence[bool], dtype: torch.dtype) -> list[Any]:
    """Room for the padded gradients of the input, the weight and the bias."""
    (x, weight), wide = inputs[:2], torch.promote_types(dtype, torch.float32)
    classes, features = _sizes(weight)
    shapes = zip([(x.shape[0], features), (classes, features), (classes,)], needs, strict=False)
    return [x.new_empty(shape, dtype=wide) if need else None for shape, need in shapes]


def _chunks(x: Tensor, vocabulary: Vocabulary) -> Iterator[slice]:
    """At least one. Ranks must agree on them, and their widths may differ."""
    width = vocabulary.width if vocabulary.group.size == 1 else 2**16
    most, rows = max((GPU_LOGITS if x.is_cuda else CPU_LOGITS) // width, 1), max(len(x), 1)
    unit = 256 if most >= 256 else 1
    step = round_up(ceil_div(rows, ceil_div(rows, most - most % unit)), unit)
    return (slice(start, start + step) for start in range(0, rows, step))


def _transposed(matrix: Tensor, fp8: bool) -> Operand:
    if not fp8:
        return Operand(matrix.t())
    usage = Usage(None, QuantFormat("float8_e4m3fn"), columnwise=True)
    return cast(matrix, matrix.dtype, quantizer_for(usage)).transposed()


def _sweep(
    options: Options, inputs: Tensors, needs: Sequence[bool], factor: Tensor | None = None
) -> tuple[Tensor, list[Any]]:
    """Each row's loss, and the gradients of ``_GAIN`` times their sum, weighted by ``factor``."""
    (x, weight, bias, target), dtype, softmax = inputs, options.dtype, options.loss.softmax
    width, (classes, features) = len(weight), _sizes(weight)
    vocabulary = Vocabulary.of(options.loss, options.group, width, target)
    dx, dw, db = sums = _sums(inputs, needs, dtype)
    x, weight = _padded(x, (len(x), features), dtype), _padded(weight, (classes, features), dtype)
    bias = bias if bias is None else _padded(bias, (classes,), dtype)
    column, wide = target - vocabulary.first, torch.promote_types(dtype, torch.float32)
    one, trains = x.new_ones(1, dtype=wide), True in needs
    factor = vocabulary.mask(target, (one if factor is None else factor) * _GAIN)
    floor, found = vocabulary.floor(one), []
    # Smoothing gives most classes one small gradient, whose rounding would not average out.
    fp8 = options.fp8 and trains and floor is None and db is None and len(x) > 0
    fp8 = fp8 and not (x.is_cuda and capabilities(x.device).no_fp8)
    weight_t = _transposed(weight, fp8) if dx is not None else None
    for rows in _chunks(x, vocabulary):
        part, first = x[rows], rows.start == 0
        logits = matmul(Operand(part), Operand(weight), (len(part), classes), dtype, bias=bias)
        grad = torch.empty_like(logits, dtype=torch.float8_e5m2) if fp8 else logits
        gradient, call = Gradient(grad, factor[rows], floor), (logits, width, column[rows], softmax)
        if options.group.size == 1:
            found.append(softmax_rows(*call, gradient if trains else None))
        else:
            found.append(whole := vocabulary.join(softmax_rows(*call)))
            if trains:
                softmax_rows(*call, gradient._replace(top=whole[0], log_sum=whole[1].log()))
        del logits, call, gradient
        if weight_t is not None:
            left = Operand(grad, one) if fp8 else Operand(grad)
            matmul(left, weight_t, (len(part), features), wide, out=dx[rows])
            del left
        if dw is not None:
            left = Operand(transpose_bytes(grad), one) if fp8 else Operand(grad.t())
            addend = None if first else dw
            matmul(left, _transposed(part, fp8), dw.shape, wide, addend=addend, out=dw)
            del left
        if db is not None:
            (db.copy_ if first else db.add_)(grad.sum(0, dtype=wide))
        del grad
    whole = torch.cat(found, 1)
    if fp8:  # the target's term is the largest, and is added without rounding
        top, total, _, picked = whole
        slope = 1 - (picked / softmax.cap) ** 2 if softmax.cap else 1
        at = column.clamp(0, width - 1)
        term = ((picked - top).exp() / total - 1) * slope * factor
        term = term.where((at == column) & (factor != 0), 0)[:, None]
        if dx is not None:
            dx.addcmul_(F.embedding(at, weight), term)
        if dw is not None:
            dw.index_add_(0, at, x * term)
    return vocabulary.losses(target, whole), sums


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    if not options.summed:
        return (_sweep(options, inputs, (False,) * 4)[0],), inputs
    losses, sums = _sweep(options, inputs, needs)
    return (losses.sum(),), (*inputs, *sums)


def _backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    inputs, sums, factor = saved[:4], saved[4:], grads[0]
    if not options.summed:
        factor = F.pad(factor.abs(), (0, 1), value=torch.finfo(factor.dtype).tiny).amax()
        sums = _sweep(options, inputs, needs, grads[0] / factor)[1]
    factor, results = factor * (options.loss.scale / _GAIN), []
    for position, (tensor, total) in enumerate(zip(inputs, sums, strict=False)):
        if total is not None:
            if position == 0 and options.group.size > 1:
                total = options.group.reduce(total.clone()).wait()
            total = scaled(total[tuple(map(slice, tensor.shape))], factor, tensor.dtype)
        results.append(total)
    return *results, None


def _fake_forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The loop over chunks would fix the number of rows."""
    target, wide = inputs[3], torch.promote_types(options.dtype, torch.float32)
    if not options.summed:
        return (target.new_empty(target.shape, dtype=wide),), inputs
    return (target.new_empty((), dtype=wide),), (*inputs, *_sums(inputs, needs, options.dtype))


def _fake_backward(
    options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return [t.new_empty(t.shape) if need else None for t, need in zip(saved, needs, strict=False)]


_FAKES = _fake_forward, _fake_backward
head_loss = Operator("linear_cross_entropy", Options, _forward, _backward, 1, _FAKES, replays=False)
"""``(options, x [rows, features], weight, bias, int64 target [rows]) -> (loss,)``."""
