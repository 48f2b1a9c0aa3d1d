"""``is_first_microbatch``: a weight is cast to FP8 once, for all micro-batches of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.quant.quantizers import Quantizers
from lamina.pytorch.runtime.operator import Operator, Tensors


class Options(NamedTuple):
    """Which weight, and how it is cast."""

    key: str
    dtype: torch.dtype
    stage: int


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    weight, handle, scales = inputs
    quantizers = Quantizers.for_forward(options.key, options.dtype, handle, scales)
    target = quantizers.weight(options.stage, for_backward=True)
    _, rowwise, columnwise, _ = engine_for(weight).cast(weight, options.dtype, target)
    return (*rowwise[:2], *(columnwise or (None, None))[:2]), ()


def _no_backward(*arguments: Any) -> Tensors:
    raise AssertionError("the cached weight is made from a detached one")


quantize_weight = Operator("quantize_weight", Options, _forward, _no_backward, outputs=4)
"""``(options, weight, handle, scales)`` gives the four ``cached`` fields of a Stage."""
