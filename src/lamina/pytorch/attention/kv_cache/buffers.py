"""Tensors that keep their addresses for CUDA graphs, and the uploads that fill them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, device: torch.device) -> Tensor:
    """Integers on the host, from where ``device`` can fetch them without making the host wait.

    Each call takes new pinned memory, since the host may be several steps ahead of the GPU.
    """
    tensor = torch.from_numpy(np.array(values, dtype=np.int32))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def lasting_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that may be updated in any grad mode, and that no CUDA graph will clear again."""
    if torch.compiler.is_compiling():
        return torch.zeros(shape, dtype=dtype, device=device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a KV cache cannot be allocated while a CUDA graph is captured; "
            "first run one step, or call allocate_memory for each layer"
        )
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on ``tensor`` is being recorded, to be replayed in steps still unknown."""
    return torch.compiler.is_compiling() or (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )
