"""When delayed scales change.

Transformer Engine updates forward scales on leaving ``autocast``, and backward scales at the end of
backward. Here each update waits until its result is first needed. The scales are the same, and a
usual step takes one kernel and one collective for the whole model.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lamina.pytorch.quantization.delayed.update import KernelUpdate, ReferenceUpdate, Slots
from lamina.pytorch.runtime.autocast_state import Settings, in_backward
from lamina.pytorch.runtime.device import runs_kernels


class _Clock:
    step_ended = False
    """Whether a region that trains or calibrates has closed since the last update."""
    paused = False


clock = _Clock()
_LEDGERS: dict[tuple[Any, ...], "AmaxBuffer"] = {}


class AmaxBuffer:
    """The modules on one device that follow one rule, and which of their updates are owed."""

    def __init__(self, settings: Settings) -> None:
        assert settings.precision.rule is not None
        self.rule, self.recipe, self.group = (
            settings.precision.rule,
            settings.recipe,
            settings.group,
        )
        self.members: list[tuple[weakref.ref[Any], list[Slots]]] = []
        self.version = 0
        """Counts the updates of forward scales."""
        self.forward_ran = self.backward_ran = self._backward_ended = False
        self._shared = True
        self._update: Any = None

    @staticmethod
    def of(settings: Settings, device: torch.device) -> "AmaxBuffer":
        """The ledger of these settings, made on first use."""
        rule = settings.precision.rule
        reader = id(settings.recipe) if rule and rule.compute else None  # it is handed the recipe
        key = (rule, reader, settings.group, device)
        return _LEDGERS.get(key) or _LEDGERS.setdefault(key, AmaxBuffer(settings))

    def add(self, owner: object, slots: list[Slots]) -> None:
        """Update ``slots`` from now on, for as long as ``owner`` lives."""
        self.members.append((weakref.ref(owner), slots))
        self._update = None

    def remove(self, owner: object) -> None:
        """Stop updating the slots of ``owner``."""
        self.members = [member for member in self.members if member[0]() is not owner]
        self._update = None

    def owed(self) -> tuple[bool, bool]:
        """Whether the forward and the backward slots await an update."""
        return clock.step_ended and self.forward_ran, self.backward_ran

    def note_forward(self) -> None:
        """A member is about to record the amax of forward tensors."""
        if clock.paused:
            return
        self.forward_ran, self._shared = True, False

    def note_backward(self) -> None:
        """A member is about to read its backward scales."""
        if clock.paused:
            return
        if self._backward_ended:
            self.update(forward=False, backward=True)
        if not self.backward_ran and in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self.backward_ran, self._shared = True, False

    def update(self, forward: bool, backward: bool, share: bool = True) -> None:
        """Turn the recorded amax into scales; with ``share`` off, without asking other ranks."""
        if not (forward or backward):
            return
        if share:
            self._share()
        # Ranks collect garbage at different times, and must go on reducing the same slots.
        if not self._reduces() and any(owner() is None for owner, _ in self.members):
            self.remove(None)
        # Settled first, so that a user's function that raises does so once, not at every step.
        if forward:
            self.forward_ran, self.version = False, self.version + 1
        if backward:
            self.backward_ran = self._backward_ended = False
        if self.members:
            if self._update is None:
                slots = [part for _, parts in self.members for part in parts]
                kind = KernelUpdate if runs_kernels(slots[0][0]) else ReferenceUpdate
                self._update = kind(slots, self.rule, self.recipe)
            self._update(forward, backward)

    def _end_backward(self) -> None:
        # Sharing now means that one rank alone can save or evaluate before the next step.
        self._backward_ended = True
        self._share()

    def _reduces(self) -> bool:
        distributed = self.rule.reduce and dist.is_available() and dist.is_initialized()
        return distributed and dist.get_world_size(self.group) > 1

    def _share(self) -> None:
        if not self._shared and self.members and self._reduces():
            rows = [history[0] for _, parts in self.members for _, history, _ in parts]
            together = torch.cat(rows)
            # As integers, NaN is the largest amax and survives the reduction.
            dist.all_reduce(together.view(torch.int32), dist.ReduceOp.MAX, self.group)
            torch._foreach_copy_(rows, together.split([len(row) for row in rows]))
        self._shared = True


def settle() -> None:
    """Make every update that is owed. A step calls this before it first reads a scale."""
    if clock.paused:
        return
    for key, ledger in list(_LEDGERS.items()):
        ledger.update(*ledger.owed())
        if not ledger.members:
            del _LEDGERS[key]
    clock.step_ended = False


@contextmanager
def paused() -> Iterator[None]:
    """Passes inside the block cause no update, which a CUDA graph would otherwise capture."""
    settle()
    clock.paused = True
    try:
        yield
    finally:
        clock.paused = clock.step_ended = False
