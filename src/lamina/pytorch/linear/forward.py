"""The one linear path: a chain of stages, each a prologue, a cast and a GEMM.

=================  ===================
Linear             identity
LayerNormLinear    norm
LayerNormMLP       norm, activation
GroupedLinear      identity, an expert
=================  ===================

A prologue writes straight into its GEMM's FP8 input, and its backward into the previous GEMM's FP8
gradient. FP8 tensors never cross an autograd edge, where their gradients would be cast to FP8.
"""

from collections.abc import Sequence
from typing import Any

from lamina.pytorch.fused.activation import activate
from lamina.pytorch.fused.norm import normalize
from lamina.pytorch.linear.backward import backward
from lamina.pytorch.linear.plan import Chain, Local, Stage, parts, wanted
from lamina.pytorch.linear.tensor_parallel import placement
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers, warn_if_emulated
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.operator import Operator, Tensors


def _weight(quantizers: GemmQuantizers, index: int, stage: Stage, dgrad: bool) -> QuantizedStorage:
    if stage.cached is None:
        return cast(stage.weight, quantizers.dtype, quantizers.weight(index, dgrad))
    scaling = quantizers.precision.weight.block  # type: ignore[union-attr]
    rowwise = Operand(stage.cached, stage.cached_scale, scaling)
    copy = (
        stage.weight.to(quantizers.dtype) if quantizers.weight(index, dgrad).usage.plain else None
    )
    return QuantizedStorage(copy, rowwise, Operand(stage.cached_t, stage.cached_t_scale, scaling))


def _run(
    chain: Chain, inputs: Tensors, needs: Sequence[bool], finish: bool = True
) -> tuple[Tensors, Tensors]:
    """The outputs and what backward needs; with ``finish`` off, the last GEMM is left out."""
    head, stages = parts(inputs)
    _, dgrads, wgrads = wanted(needs)
    x, dtype = head.x, head.x.dtype
    quantizers = GemmQuantizers.for_forward(
        chain.key, dtype, head.handle, head.scales, chain.first_gemm
    )
    if quantizers.precision.input is not None:
        warn_if_emulated(x)
    statistics: Any = None, None
    normed, kept = None, []
    for index, stage in enumerate(stages):
        dgrad, wgrad, last = dgrads[index], wgrads[index], index == len(stages) - 1
        target = quantizers.input(index, wgrad, plain=index == 0 and chain.return_norm)
        place = placement(chain.splits, index, quantizers)
        target = place.input(target, x.shape[0])
        source = x if dgrad else None
        if index > 0:
            operand = activate(x, chain.activation, target)
        elif chain.normalization:
            operand, statistics = normalize(x, head.gamma, head.beta, chain.norm, target)
            normed = operand.plain if chain.return_norm else None
        else:
            operand, source = cast(x, dtype, target), None
        weight = _weight(quantizers, index, stage, dgrad and not chain.recast)
        kept.append(source)
        kept += place.keep(quantizers, operand) if wgrad else (None, None)
        if dgrad and chain.recast:
            kept += (stage.weight, None)
        else:
            kept += quantizers.keep(weight) if dgrad else (None, None)
        if finish or not last:
            shape = (x.shape[0], stage.weight.shape[0])
            addend = (head.x if chain.add_input else head.residual) if last else None
            x = place.fprop(quantizers, operand, weight.operand(), shape, stage.bias, addend)
    outputs = (x, normed, head.x if chain.return_input else None)
    return outputs, (head.handle, head.gamma, *statistics, *kept)


def _forward(
    chain: Chain, inputs: Tensors, needs: Sequence[bool], local: Local | None
) -> tuple[Tensors, Tensors]:
    if chain.recompute:
        return _run(chain, inputs, [False] * len(needs))[0], (inputs[0], None, *inputs[2:])
    return _run(chain, inputs, needs)


def _backward(
    chain: Chain, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Local | None
) -> Tensors:
    route = local.begin_backward() if local else None
    if chain.recompute:
        saved = _run(chain, saved, needs, finish=False)[1]
    return backward(chain, saved, grads, needs, route)


linear_chain = Operator("linear", Chain, _forward, _backward, outputs=3)
"""``(chain, *Head, *Stage, ...) -> (output, norm output, input)``, on matrices."""
