"""One module's delayed scales and amax history."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.formats import FLOAT32_MAX
from lamina.pytorch.quantization.delayed.amax_buffer import AmaxBuffer, update_scales
from lamina.pytorch.quantization.delayed.extra_state import Snapshot
from lamina.pytorch.quantization.delayed.update import ReferenceUpdate, Slots
from lamina.pytorch.runtime.autocast_state import SETTINGS, THREAD, ThreadState, in_backward
from lamina.pytorch.runtime.checkpoints import in_reentrant_pass, watch_checkpoints
from lamina.pytorch.runtime.handle import Handled

FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2
"""The delayed scales of each GEMM. All GEMMs' forward slots come first."""
SLOTS = FORWARD_SLOTS + BACKWARD_SLOTS
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


class ScaleState(Handled):
    """Float32 ``scales [slots]`` and ``history [length, slots]``, made on first use.

    Slots follow Transformer Engine: input, weight and output for each GEMM, then output gradient
    and input gradient for each. Row 0 of the history collects the current step's amax. A scale
    of 1 means that there is no history, and that the tensor is scaled by its own amax.

    The tensors are not buffers, so ``.to(dtype)`` cannot round them, and they follow the input from
    device to device. Operators reach them through ``handle``: compiled code never sees them change.
    """

    def __init__(self, gemms: int, role: tuple[str, str] = ("linear", "")) -> None:
        super().__init__()
        self.gemms, self.role = gemms, role
        """The module's type and name, for a custom recipe."""
        self.scales: Any = None
        self.history: Any = None
        self.amax: Any = None
        self.gradient_max = 0.0
        """The largest value of the FP8 type that the backward scales were made for."""
        self.scales_copy: Any = None
        """The scales for forward passes to keep, which an update replaces and never changes."""
        self.buffer: AmaxBuffer | None = None
        self.recipe_key = ""
        """The region of the last forward pass."""
        self.has_quantized = False
        self.has_run = False
        """Whether there is amax that other ranks have not seen."""
        self.first_shard = True
        """False for a tensor-parallel module on all ranks of its group but the first."""
        with torch.inference_mode(False):
            self.no_grad_handle = torch.tensor(self.number, device="cpu")
            """The handle of a compiled call without gradients. It has no dimensions."""
        self._joined: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same scales and a handle of its own."""
        return ScaleState, (self.gemms, self.role), self.snapshot()

    def __setstate__(self, snapshot: Snapshot) -> None:
        self.restore(snapshot)

    def join(self, recipe_key: str, device: torch.device, thread: ThreadState) -> AmaxBuffer:
        """Get ready to run on ``device`` under these settings, as a part of ``thread``."""
        if self.buffer is not None and self._joined == (recipe_key, device, thread):
            return self.buffer
        buffer = AmaxBuffer.of(SETTINGS[recipe_key], device, thread)
        if buffer is not self.buffer:
            self._leave()
            self._reallocate(buffer.rule.length, device)
            self._fit_gradients(buffer.rule.backward_max)
            buffer.add(self)
        self.buffer, self._joined = buffer, (recipe_key, device, thread)
        return buffer

    def forward_scales(
        self, recipe_key: str, device: torch.device, calibrating: bool, kept: bool
    ) -> torch.Tensor:
        """The scales for a forward pass that records amax. No update changes ``kept`` ones."""
        thread = THREAD.state
        if thread.step_ended and not thread.paused:
            update_scales(thread)
        buffer = self.join(recipe_key, device, thread)
        buffer.note_forward(self, calibrating)
        if thread.paused:
            return self.scales.clone()  # each replay of the graph copies them anew
        if kept and self.scales_copy is None:
            buffer.copy_scales()
        return self.scales_copy if kept else self.scales

    def snapshot(self) -> Snapshot | None:
        """Copies of the scales and history as the next step will find them, if there are any."""
        if self.scales is None:
            return None
        self._receive()
        scales, history = self.scales.clone(), self.history.clone()
        self._update_alone(scales, history)
        return Snapshot(scales, history, self.gradient_max)

    def restore(self, snapshot: Snapshot) -> None:
        """Take over a snapshot; in place if it fits, since a CUDA graph may hold the addresses."""
        buffer = self.buffer
        if buffer is not None and snapshot.history.shape == self.history.shape:
            buffer.update(*buffer.pending())
            self.scales.copy_(snapshot.scales)
            self.history.copy_(snapshot.history)
            self.gradient_max, self.scales_copy = snapshot.gradient_max, None
            self._fit_gradients(buffer.rule.backward_max)
        else:
            self._leave()
            self.scales, self.history, self.gradient_max = snapshot
            self.amax = None

    def reset(self) -> None:
        """Forget the scales and their history, in place, as after a change of weights."""
        if self.scales is not None:
            self._receive()
            self.scales.fill_(1)
            self.history.zero_()
            self.scales_copy = None

    def weight_slots(self) -> list[int]:
        """For each slot, that of the same GEMM's weight."""
        weights = range(1, FORWARD_SLOTS * self.gemms, FORWARD_SLOTS)
        return [n for count in (FORWARD_SLOTS, BACKWARD_SLOTS) for n in sorted([*weights] * count)]

    def slots(self, scales: torch.Tensor, history: torch.Tensor) -> list[Slots]:
        """The forward and the backward part of scales and a history laid out like this state's."""
        cut = FORWARD_SLOTS * self.gemms
        forward = Slots(scales[:cut], history[:, :cut], backward=False)
        return [forward, Slots(scales[cut:], history[:, cut:], backward=True)]

    def _fit_gradients(self, top: float) -> None:
        """A scale that fills E5M2 would saturate E4M3, so a change of format rescales."""
        if self.gradient_max not in (0.0, top):
            scales = self.scales[FORWARD_SLOTS * self.gemms :]
            fitted = (scales * (top / self.gradient_max)).clamp(max=FLOAT32_MAX)
            scales.copy_(torch.where(scales == 1, scales, fitted))  # 1 was never fitted to anything
        self.gradient_max = top

    def _receive(self) -> None:
        if self.buffer is not None:
            self.buffer.reduction.finish()

    def _update_alone(self, scales: torch.Tensor, history: torch.Tensor) -> None:
        if (buffer := self.buffer) is not None:
            update = ReferenceUpdate(self.slots(scales, history), buffer.rule, buffer.recipe)
            update(*buffer.pending())

    def _leave(self) -> None:
        if self.buffer is not None:
            self._receive()
            self._update_alone(self.scales, self.history)
            self.buffer.remove(self.number)
        self.buffer = self.scales_copy = None

    def _reallocate(self, length: int, device: torch.device) -> None:
        if self.amax is not None and (len(self.history), self.amax.device) == (length, device):
            return
        with torch.inference_mode(False):
            scales = torch.ones(SLOTS * self.gemms, dtype=torch.float32, device=device)
            history = scales.new_zeros(length, SLOTS * self.gemms)
            if self.scales is not None:
                kept = min(length, len(self.history)) - 1  # the newest rows are the last
                scales.copy_(self.scales, non_blocking=scales.is_cuda)
                old = self.history.to(device, non_blocking=scales.is_cuda)
                history[0], history[length - kept :] = old[0], old[len(old) - kept :]
            self.scales, self.history, self.amax = scales, history, history[0]


def blank_scales() -> torch.Tensor:
    """Scales or amax for a dry run, whose handles are meta tensors and name no state."""
    return torch.empty(1 << 20, dtype=torch.float32, device="meta")  # enough for any slot


def amax_to_record(handle: torch.Tensor | None) -> torch.Tensor | None:
    """Where a forward pass records amax: nowhere without delayed scaling, or in a recompute."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        watch_checkpoints()  # in a registered operator: compiled code runs no other Python
    if handle is None or isinstance(handle, FakeTensor) or in_backward():
        return None
    if handle.dim() == 0 and not in_reentrant_pass():
        return None
    return blank_scales() if handle.is_meta else ScaleState.behind(handle).amax


def gradient_scales(handle: Any, recipe_key: str, like: torch.Tensor) -> tuple[Any, Any]:
    """The newest scales for a backward pass on the device of ``like``, and its place for amax."""
    if handle is None or isinstance(like, FakeTensor):
        return None, None
    if SETTINGS[recipe_key].precision.gradient is None:
        return None, None
    if handle.is_meta:
        return blank_scales(), blank_scales()
    state = ScaleState.behind(handle)
    thread = THREAD.state if state.buffer is None else state.buffer.thread
    state.join(recipe_key, like.device, thread).note_backward(state)
    return state.scales, state.amax
