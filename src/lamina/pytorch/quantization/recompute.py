"""Reading a module's precision and scales so that a recompute sees what its forward pass saw."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lamina.pytorch.quantization.delayed import amax_buffer
from lamina.pytorch.quantization.delayed.state import SLOTS, ScaleState
from lamina.pytorch.runtime.autocast_state import current_region, in_backward, traits
from lamina.pytorch.runtime.operator import define, is_traced

Record = dict[ScaleState, list[torch.Tensor]]
"""The scales that each module read during one checkpointed call, in order."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[tuple[Record, dict[ScaleState, int] | None]] = []


_thread = _Thread()


@contextmanager
def recording(record: Record, replay: bool) -> Iterator[None]:
    """Inside the block, add the scales read to ``record``; with ``replay``, read them from it."""
    _thread.frames.append((record, defaultdict(int) if replay else None))
    try:
        yield
    finally:
        _thread.frames.pop()


def active_key(state: ScaleState) -> str:
    """The settings for a module's call.

    ``torch.utils.checkpoint`` recomputes after the region has closed, so inside backward a module
    repeats its last settings unless a region was opened there.
    """
    region = current_region()
    if torch.compiler.is_compiling():
        return region.key
    if in_backward():
        return region.key if region.in_backward else state.replay_key
    return region.key


def begin_call(state: ScaleState, key: str, like: torch.Tensor) -> tuple[Any, Any]:
    """Note a checked call's settings. Under delayed scaling, give its scales and the handle."""
    if not torch.compiler.is_compiling() and not in_backward():
        state.key = key
        if may_be_replayed():
            state.replay_key = key
    if not traits(key)[1] or like.is_meta:
        return None, None
    return read_scales(state, key, like), state.handle


def read_scales(state: ScaleState, key: str, like: torch.Tensor) -> torch.Tensor:
    """A copy of the scales for one call on the device of ``like``, which no update will change."""
    if is_traced(like):
        return READ_SCALES(state.handle, like.detach(), key, state.gemms, current_region().traced)
    return _read(state, key, like.device)


def check_replay(state: ScaleState, version: int) -> None:
    """Raise if a recompute used other scales than the forward pass, which saw ``version``."""
    replayed, state.replayed = state.replayed, None
    if replayed is not None and replayed != version:
        raise RuntimeError(
            "torch.utils.checkpoint recomputed a micro-batch after its delayed scales had changed; "
            "with several micro-batches in flight, use lamina.pytorch.checkpoint"
        )


def may_be_replayed() -> bool:
    """False for an evaluation. A reentrant checkpoint's first pass has no gradients either, but it
    runs inside an ``autograd.Function``, which also switches forward-mode gradients off."""
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _read(state: ScaleState, key: str, device: torch.device) -> torch.Tensor:
    waiting, scales = [], None
    for record, counts in reversed(_thread.frames):
        if counts is not None:
            scales = record[state][counts[state]]
            counts[state] += 1
            break
        waiting.append(record)
    if scales is None and in_backward() and state.last_read is not None:
        scales, state.replayed = state.last_read
    if scales is None:
        book = state.join(key, device)
        book.note_forward()
        scales = state.scales.clone()
        if may_be_replayed():
            state.last_read, state.replayed = (scales, book.version), None
    for record in waiting:
        record.setdefault(state, []).append(scales)
    return scales


def _read_opaquely(
    handle: torch.Tensor, like: torch.Tensor, key: str, gemms: int, settle: bool
) -> torch.Tensor:
    if settle and amax_buffer.clock.step_ended and not in_backward():
        amax_buffer.settle()  # compiled code that opens a region cannot do this on entry
    return _read(ScaleState.behind(handle), key, like.device).clone()


READ_SCALES = define(
    "read_scales(Tensor handle, Tensor like, str key, int gemms, bool settle) -> Tensor",
    _read_opaquely,
    lambda handle, like, key, gemms, settle: like.new_empty(SLOTS * gemms, dtype=torch.float32),
)
