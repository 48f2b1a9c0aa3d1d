"""Find the kernels that a call will need, so that they compile side by side and not one by one.

A dry run is the call on meta tensors, which stand for those of one GPU. It touches no memory, and
each launch only starts its kernel's compilation in another thread. It is repeated along the routes
of other lengths, so that those compile nothing later.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from lamina.kernels import compile_queue

_Route = TypeVar("_Route")


class _Thread(threading.local):
    device: torch.device | None = None
    """The GPU that meta tensors stand for, during a dry run."""
    spare = False
    """Whether only calls of other lengths would launch the kernels that are being named."""
    taken: dict[str, set[bool]]
    """For each choice that the call itself meets, whether it takes the route of long calls."""
    imposed: dict[str, bool]
    """The same for a repetition."""
    on_success: list[Callable[[], object]]
    """What is called if the call itself runs to its end."""


DRY_RUN = _Thread()


def wants_dry_run(tensor: torch.Tensor) -> bool:
    """Whether a call on ``tensor`` is a real one, on a GPU."""
    return tensor.is_cuda and not (isinstance(tensor, FakeTensor) or DRY_RUN.device)


def dry_run(device: torch.device, work: Callable[..., object], *arguments: Any) -> None:
    """Call ``work`` with a meta tensor in place of each one in ``arguments``, at any depth.

    Then call it again for every other way through the choices that it leaves to :func:`by_length`.
    """

    def completes() -> bool:
        # What needs values or other ranks ends a dry run. A real fault comes again in the call.
        with suppress(Exception):
            work(*tree_map_only(torch.Tensor, cache(meta_like), arguments))
            return True
        return False

    DRY_RUN.device, DRY_RUN.taken, DRY_RUN.imposed, DRY_RUN.on_success = device, {}, {}, []
    try:
        if completes():
            for note in DRY_RUN.on_success:
                note()
        taken, DRY_RUN.taken = DRY_RUN.taken, {}
        for way in product((False, True), repeat=len(taken)):
            if [{long} for long in way] != [*taken.values()]:
                DRY_RUN.imposed = dict(zip(taken, way, strict=True))
                with for_other_lengths():
                    completes()
    finally:
        DRY_RUN.device = None
    compile_queue.start()


def by_length(choice: str, now: _Route, short: _Route, long: _Route) -> _Route:
    """In a dry run, the route to take: first ``now``, and then those of short and long calls."""
    if short == long:
        return now
    if choice in DRY_RUN.imposed:
        return long if DRY_RUN.imposed[choice] else short
    DRY_RUN.taken.setdefault(choice, set()).add(now == long)
    return now


@contextmanager
def for_other_lengths() -> Iterator[None]:
    """In a dry run, the launches inside are none of this call's, and compile after all of those."""
    before, DRY_RUN.spare = DRY_RUN.spare, True
    try:
        yield
    finally:
        DRY_RUN.spare = before


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the layout of ``tensor``, which wants a gradient if that does."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return blank.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
