"""When delayed scales change.

Forward scales are due for an update when an outermost region or a backward pass ends, and backward
scales when a backward pass ends. Each update waits until its result is first needed, so a usual
step takes one kernel, at most one copy and one collective for the whole model.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lamina.pytorch.quantization.delayed.reduction import AmaxReduction
from lamina.pytorch.quantization.delayed.update import KernelUpdate, ReferenceUpdate
from lamina.pytorch.runtime.autocast_state import THREAD, Settings, ThreadState
from lamina.pytorch.runtime.checkpoints import after_backward
from lamina.pytorch.runtime.device import runs_kernels


class AmaxBuffer:
    """The ``ScaleState``s that one thread trains on one device by one rule."""

    def __init__(self, settings: Settings, thread: ThreadState) -> None:
        assert settings.precision.rule is not None
        self.rule, self.recipe = settings.precision.rule, settings.recipe
        self.thread, self.reduction = thread, AmaxReduction(settings.group)
        self._members: dict[int, weakref.ref[Any]] = {}
        self._forward_ran = self._backward_ended = self._calibrated = False
        self._shared, self._task = True, -1
        self._update: Any = None

    @staticmethod
    def of(settings: Settings, device: torch.device, thread: ThreadState) -> "AmaxBuffer":
        """The thread's buffer for these settings, made on first use."""
        rule = settings.precision.rule
        reader = id(settings.recipe) if rule and rule.compute else None  # it is handed the recipe
        key = (rule, reader, settings.group, device)
        if key not in thread.buffers:
            thread.buffers[key] = AmaxBuffer(settings, thread)
        return thread.buffers[key]

    def add(self, state: Any) -> None:
        """Update ``state`` from now on, for as long as it lives."""
        number = state.number
        self._members[number] = weakref.ref(state, lambda _: self.remove(number))
        self._update = None

    def remove(self, number: int) -> None:
        """Stop updating the state with this number."""
        self._members.pop(number, None)
        self._update = None

    def pending(self) -> tuple[bool, bool]:
        """Whether the forward and the backward slots await an update.

        Ranks share amax after a backward pass, so a forward pass that one rank makes alone waits
        for nobody. Until then their forward scales stay as they are, and equal.
        """
        ready = self._shared or self._calibrated or not self._reduces()
        return self._forward_ran and self.thread.step_ended and ready, self._backward_ended

    def note_forward(self, state: Any, calibrating: bool) -> None:
        """A member is about to record the amax of forward tensors."""
        if self.thread.paused:
            return
        self._calibrated |= calibrating
        self._forward_ran, self._shared, state.has_run = True, False, True

    def note_backward(self, state: Any) -> None:
        """A member is about to read its backward scales, and to record amax."""
        if self.thread.paused:
            return
        if self._backward_ended:
            self.update(forward=False, backward=True)
        if (task := torch._C._current_graph_task_id()) not in (self._task, -1):
            self._task = task
            after_backward(self._end_backward)
        self._shared, state.has_run = False, True

    def update(self, forward: bool, backward: bool) -> None:
        """Turn the recorded amax into scales."""
        if not (forward or backward):
            return
        if forward and self._calibrated:
            self._share()
        # Cleared first, so that a user's function that raises does so once, not at every step.
        if forward:
            self._forward_ran = self._calibrated = False
        if backward:
            self._backward_ended = False
        self.reduction.finish()
        if not (states := self._states()):
            return
        if (update := self._update) is None:
            slots = [part for state in states for part in state.slots(state.scales, state.history)]
            kind = KernelUpdate if runs_kernels(states[0].scales) else ReferenceUpdate
            update = self._update = kind(slots, self.rule, self.recipe)
        update(forward, backward)
        for state in states if forward else ():
            state.scales_copy = None

    def copy_scales(self) -> None:
        """Give each member that lacks one its ``scales_copy``, in one launch."""
        states = [state for state in self._states() if state.scales_copy is None]
        with torch.inference_mode(False):
            copies = torch._foreach_mul([state.scales for state in states], 1)
        for state, copy in zip(states, copies, strict=True):
            state.scales_copy = copy

    def _states(self) -> list[Any]:
        members = sorted(self._members.copy().items())
        return [state for _, member in members if (state := member()) is not None]

    def _end_backward(self) -> None:
        self._backward_ended = self.thread.step_ended = True
        self._share()

    def _reduces(self) -> bool:
        distributed = self.rule.reduce and dist.is_available() and dist.is_initialized()
        return distributed and dist.get_world_size(self.reduction.group) > 1

    def _share(self) -> None:
        if not self._shared and self._reduces():
            self.reduction.start([state for state in self._states() if state.has_run])
        self._shared = True


def update_scales(thread: ThreadState) -> None:
    """Make each of the thread's pending updates."""
    for key, buffer in list(thread.buffers.items()):
        buffer.update(*buffer.pending())
        if not buffer._members:
            del thread.buffers[key]
    thread.step_ended = False


@contextmanager
def paused() -> Iterator[None]:
    """Passes inside the block cause no update, which a CUDA graph would otherwise capture."""
    thread = THREAD.state
    update_scales(thread)
    thread.paused = True
    try:
        yield
    finally:
        thread.paused = thread.step_ended = False
