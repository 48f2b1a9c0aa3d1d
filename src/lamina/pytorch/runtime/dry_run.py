"""Find the kernels that a call will need, so that they compile side by side and not one by one.

A dry run is the call on meta tensors, which stand for those of one GPU. It touches no memory, and
each launch only starts its kernel's compilation in another thread.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only


class _Thread(threading.local):
    device: torch.device | None = None
    """The GPU that meta tensors stand for, during a dry run."""
    processors = 0
    """If not 0, the multiprocessors that it is taken to have."""
    small: bool | None = None
    """If set, whether a layer's input is taken to be small, whatever its size."""


DRY_RUN = _Thread()


def wants_dry_run(tensor: torch.Tensor) -> bool:
    """Whether a call on ``tensor`` is a real one, on a GPU."""
    return tensor.is_cuda and not (isinstance(tensor, FakeTensor) or DRY_RUN.device)


def dry_run(device: torch.device, work: Callable[..., object], *arguments: Any) -> None:
    """Call ``work`` with a meta tensor in place of each one in ``arguments``, at any depth."""
    DRY_RUN.device = device
    try:
        # What needs values or other ranks ends a dry run. A real fault comes again in the call.
        with suppress(Exception):
            work(*tree_map_only(torch.Tensor, cache(meta_like), arguments))
    finally:
        DRY_RUN.device = None


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the layout of ``tensor``, which wants a gradient if that does."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return blank.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
