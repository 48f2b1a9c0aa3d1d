"""``is_first_microbatch``: a weight is cast to FP8 once, for all micro-batches of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.quant.quantizers import Quantizers
from lamina.pytorch.quant.state import FORWARD_SLOTS
from lamina.pytorch.runtime.operator import Operator, Tensors


class Options(NamedTuple):
    """Which weights, and how they are cast."""

    key: str
    dtype: torch.dtype
    stage: int
    stacked: bool = False
    """The weights are all experts', and the results are stacks."""


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    *weights, handle, scales = inputs
    quantizers = Quantizers.for_forward(options.key, options.dtype, handle, scales)
    target, engine = quantizers.weight(options.stage, for_backward=True), engine_for(weights[0])
    if options.stacked:
        cast = engine.experts.cast_weights(weights, options.dtype, target, FORWARD_SLOTS)
    else:
        cast = engine.cast(weights[0], options.dtype, target)
    _, rowwise, columnwise, _ = cast
    return (*rowwise[:2], *(columnwise or (None, None))[:2]), ()


def _no_backward(*arguments: Any) -> Tensors:
    raise AssertionError("the cached weight is made from a detached one")


quantize_weight = Operator("quantize_weight", Options, _forward, _no_backward, outputs=4)
"""``(options, *weights, handle, scales)`` gives the four ``cached`` fields of a Stage."""
