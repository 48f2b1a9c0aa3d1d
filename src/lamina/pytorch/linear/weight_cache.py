"""``is_first_microbatch``: a weight is cast to FP8 once, for all micro-batches of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.pytorch.matmul import grouped, grouped_shapes
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.delayed.state import FORWARD_SLOTS
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.runtime.device import runs_kernels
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
    quantizers = GemmQuantizers.for_forward(options.key, options.dtype, handle, scales)
    target = quantizers.weight(options.stage, for_backward=True)
    if options.stacked:
        kernels: Any = grouped if runs_kernels(weights[0]) else grouped_shapes
        result = kernels.cast_weights(weights, options.dtype, target, FORWARD_SLOTS)
    else:
        result = cast(weights[0], options.dtype, target)
    _, rowwise, columnwise, _ = result
    return (*rowwise[:2], *(columnwise or (None, None))[:2]), ()


def _no_backward(*arguments: Any) -> Tensors:
    raise AssertionError("the cached weight is made from a detached one")


quantize_weight = Operator("quantize_weight", Options, _forward, _no_backward, outputs=4)
"""``(options, *weights, handle, scales)`` gives the four ``cached`` fields of a Stage."""
