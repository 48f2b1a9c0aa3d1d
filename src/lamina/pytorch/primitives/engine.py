"""The choice between the fused kernels and their twins, which have the same functions."""

from functools import cache
from typing import Any

import torch

from lamina.pytorch.primitives import twins
from lamina.pytorch.runtime.device import runs_kernels


def engine_for(tensor: torch.Tensor) -> Any:
    """The package ``fused`` if Triton can read ``tensor``, else ``twins``."""
    return _fused() if runs_kernels(tensor) else twins


@cache
def _fused() -> Any:
    from lamina.pytorch.primitives import fused  # imports Triton

    return fused
