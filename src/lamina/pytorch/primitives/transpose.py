"""The transpose of a matrix that is already in FP8."""

import torch
from torch import Tensor

from lamina.common.formats import Encoding, Sink
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.produced import Target
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities, runs_kernels
from lamina.pytorch.runtime.operator import is_traced


def transpose_fp8(data: Tensor) -> Tensor:
    """``data.T``, contiguous and padded with zeros to a multiple of 16 columns."""
    if is_traced(data) or not runs_kernels(data) or capabilities(data.device).no_fp8:
        rows, columns = data.shape
        flipped = data.new_zeros((columns, (rows + 15) // 16 * 16), dtype=torch.uint8)
        flipped[:, :rows] = data.view(torch.uint8).t()
        return flipped.view(data.dtype)
    # A cast with the scale 1 changes no value, and transposes faster than PyTorch's copy.
    sink = Sink(None, Encoding(DTYPE_NAMES[data.dtype], "delayed"), columnwise=True)
    target = Target(sink, data.new_ones(1, dtype=torch.float32))
    return engine_for(data).cast(data, torch.float32, target).columnwise.data
