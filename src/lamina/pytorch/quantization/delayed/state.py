"""One module's delayed scales and amax history."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.formats import FLOAT32_MAX
from lamina.pytorch.quantization.delayed.amax_buffer import AmaxBuffer
from lamina.pytorch.quantization.delayed.extra_state import Snapshot
from lamina.pytorch.quantization.delayed.update import ReferenceUpdate, Slots
from lamina.pytorch.runtime.autocast_state import SETTINGS, in_backward
from lamina.pytorch.runtime.handle import Handled

FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2
"""The delayed scales of each GEMM. All GEMMs' forward slots come first."""
SLOTS = FORWARD_SLOTS + BACKWARD_SLOTS


class ScaleState(Handled):
    """Float32 ``scales [slots]`` and ``history [length, slots]``, made on first use.

    Slots follow Transformer Engine: input, weight and output for each GEMM, then output gradient
    and input gradient for each. Row 0 of the history collects the current step's amax.

    The tensors are not buffers, so ``.to(dtype)`` cannot round them, and they follow the input from
    device to device. Operators reach them through ``handle``: compiled code never sees them change.
    """

    def __init__(self, gemms: int) -> None:
        super().__init__()
        self.gemms = gemms
        self.scales: Any = None
        self.history: Any = None
        self.amax: Any = None
        self.gradient_max = 0.0
        """The largest value of the FP8 type that the backward scales were made for."""
        self.ledger: AmaxBuffer | None = None
        self.key = ""
        """The settings of the last forward pass."""
        self.replay_key = ""
        """Those of the last one that a backward pass may recompute."""
        self.last_read: tuple[torch.Tensor, int] | None = None
        """The scales that it saw, and their version."""
        self.replayed: int | None = None
        """The version that a recompute guessed, until backward has checked it."""
        self._joined: tuple[str, torch.device] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same scales and a handle of its own."""
        return ScaleState, (self.gemms,), self.snapshot()

    def __setstate__(self, snapshot: Snapshot) -> None:
        self.restore(snapshot)

    def join(self, key: str, device: torch.device) -> AmaxBuffer:
        """Get ready to run on ``device`` under the settings ``key``, and return the ledger."""
        if self.ledger is not None and self._joined == (key, device):
            return self.ledger
        ledger = AmaxBuffer.of(SETTINGS[key], device)
        if ledger is not self.ledger:
            self._leave()
            self._reallocate(ledger.rule.length, device)
            self._fit_gradients(ledger.rule.backward_max)
            ledger.add(self, self.slots(self.scales, self.history))
        self.ledger, self._joined = ledger, (key, device)
        return ledger

    def snapshot(self) -> Snapshot | None:
        """Copies of the scales and history as the next step will find them, if there are any."""
        if self.scales is None:
            return None
        scales, history = self.scales.clone(), self.history.clone()
        if (ledger := self.ledger) is not None:
            ReferenceUpdate(self.slots(scales, history), ledger.rule, ledger.recipe)(*ledger.owed())
        return Snapshot(scales, history, self.gradient_max)

    def restore(self, snapshot: Snapshot) -> None:
        """Take over a snapshot; in place if it fits, since a CUDA graph may hold the addresses."""
        scales, history, self.gradient_max = snapshot
        if self.ledger is not None and history.shape == self.history.shape:
            self.ledger.update(*self.ledger.owed(), share=False)
            self.scales.copy_(scales)
            self.history.copy_(history)
            self._fit_gradients(self.ledger.rule.backward_max)
        else:
            self._leave()
            self.scales, self.history = scales, history

    def reset(self) -> None:
        """Forget the scales and their history, in place, as after a change of weights."""
        if self.scales is not None:
            self.scales.fill_(1)
            self.history.zero_()

    def slots(self, scales: torch.Tensor, history: torch.Tensor) -> list[Slots]:
        """The forward and the backward part of scales and a history laid out like this state's."""
        cut = FORWARD_SLOTS * self.gemms
        return [(scales[:cut], history[:, :cut], False), (scales[cut:], history[:, cut:], True)]

    def _fit_gradients(self, top: float) -> None:
        """A scale that fills E5M2 would saturate E4M3, so a change of format rescales."""
        if self.gradient_max not in (0.0, top):
            scales = self.scales[FORWARD_SLOTS * self.gemms :]
            fitted = (scales * (top / self.gradient_max)).clamp(max=FLOAT32_MAX)
            scales.copy_(torch.where(scales == 1, scales, fitted))  # 1 was never fitted to anything
        self.gradient_max = top

    def _leave(self) -> None:
        if self.ledger is not None:
            self.ledger.remove(self)
            self.ledger = None

    def _reallocate(self, length: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            scales = torch.ones(SLOTS * self.gemms, dtype=torch.float32, device=device)
            history = scales.new_zeros(length, SLOTS * self.gemms)
            if self.scales is not None:
                kept = min(length, len(self.history)) - 1  # the newest rows are the last
                scales.copy_(self.scales, non_blocking=scales.is_cuda)
                old = self.history.to(device, non_blocking=scales.is_cuda)
                history[0], history[length - kept :] = old[0], old[len(old) - kept :]
            self.scales, self.history, self.amax = scales, history, history[0]


def amax_to_record(handle: torch.Tensor | None) -> torch.Tensor | None:
    """Where a forward pass records amax: nowhere without delayed scaling, or in a recompute."""
    if handle is None or isinstance(handle, FakeTensor) or in_backward():
        return None
    return ScaleState.behind(handle).amax


def gradient_scales(handle: Any, recipe_key: str, like: torch.Tensor) -> tuple[Any, Any]:
    """The newest scales for a backward pass on the device of ``like``, and its place for amax."""
    if handle is None or isinstance(like, FakeTensor):
        return None, None
    if SETTINGS[recipe_key].precision.gradient is None:
        return None, None
    state = ScaleState.behind(handle)
    state.join(recipe_key, like.device).note_backward()
    return state.scales, state.amax
