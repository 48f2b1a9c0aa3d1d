"""A call's settings and delayed scales: for training, for evaluation and for a recompute."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from lamina.pytorch.quantization.delayed.state import SLOTS, ScaleState, blank_scales
from lamina.pytorch.runtime.autocast_state import (
    EVALUATION_KEYS,
    THREAD,
    custom_key,
    in_backward,
    is_custom,
    records_amax,
)
from lamina.pytorch.runtime.checkpoints import (
    enclosing_records,
    in_reentrant_pass,
    recall,
    watch_checkpoints,
    watch_torch_checkpoints,
)
from lamina.pytorch.runtime.dry_run import DRY_RUN, meta_like
from lamina.pytorch.runtime.handle import OwnerlessHandleError
from lamina.pytorch.runtime.operator import Operator, define, is_traced

_UNKNOWN_RECOMPUTE = (
    "an FP8 module was called during backward, and not by a checkpoint that Lamina knows, so its "
    "first pass's {} cannot be restored; use lamina.pytorch.checkpoint or torch.utils.checkpoint"
)


def active_key(state: ScaleState, tensors: Iterable[Any] | None = None) -> str:
    """The settings for a module's call, whose input and parameters are ``tensors``.

    Under delayed scaling a call without gradients gets current scaling. Compiled code cannot tell
    such a call from a reentrant checkpoint's first pass, and leaves that to ``READ_SCALES``.
    """
    thread = THREAD.state
    region = thread.region
    recipe_key = module_key(state, region.key)
    if torch.compiler.is_compiling():
        return recipe_key
    if in_backward() and thread.recompute is None and not region.in_backward:
        if state.has_quantized:
            raise RuntimeError(_UNKNOWN_RECOMPUTE.format("recipe"))
        return ""
    if recipe_key in EVALUATION_KEYS and not region.calibrating:
        # A reentrant checkpoint's first pass could not see what is frozen, nor may its second.
        blind = tensors is None or (thread.recompute and thread.recompute.record.reentrant)
        trains = torch.is_grad_enabled() and (
            blind or any(t is not None and t.requires_grad for t in tensors or ())
        )
        if not trains and _is_evaluation():
            return EVALUATION_KEYS[recipe_key]
    return recipe_key


def begin_call(
    state: ScaleState, recipe_key: str, like: torch.Tensor, kept: bool = True
) -> tuple[Any, Any]:
    """Note a checked call's settings. Under delayed scaling, give its scales and the handle.

    ``kept`` is whether the caller may read those scales after the call, and so needs a copy.
    """
    region = THREAD.state.region
    if not torch.compiler.is_compiling():
        watch_checkpoints()
        if not in_backward():
            state.recipe_key = module_key(state, region.key)
            state.has_quantized |= recipe_key != ""
    elif recipe_key:
        watch_torch_checkpoints()
    if not recipe_key or not records_amax(recipe_key):
        return None, None
    if like.is_meta:
        return (blank_scales(), meta_like(state.handle)) if DRY_RUN.device else (None, None)
    if not is_traced(like):
        return _read(state, recipe_key, like.device, region.calibrating, kept), state.handle
    if Operator.plain_forms is not None:  # these scale each tensor by its own amax
        return None, None
    records = torch.is_grad_enabled() or region.calibrating
    handle = state.handle if records else state.no_grad_handle
    return READ_SCALES(handle, like.detach(), recipe_key, state.gemms, region.calibrating), handle


def module_key(state: ScaleState, region_key: str) -> str:
    """The region's key; or under a custom recipe, the module's own."""
    return custom_key(region_key, *state.role) if is_custom(region_key) else region_key


def may_be_replayed() -> bool:
    """False for an evaluation. A reentrant checkpoint's first pass has no gradients either."""
    return torch.is_grad_enabled() or in_reentrant_pass()


def _is_evaluation() -> bool:
    """Whether a call without gradients is no part of training."""
    if in_reentrant_pass():
        return False
    if (recompute := THREAD.state.recompute) is not None and recompute.record.reentrant:
        raise RuntimeError(
            "under DelayedScaling a reentrant checkpoint cannot repeat a call that has no "
            "gradients; pass use_reentrant=False, or use lamina.pytorch.checkpoint"
        )
    return True


def _read(
    state: ScaleState, recipe_key: str, device: torch.device, calibrating: bool, kept: bool
) -> torch.Tensor:
    if in_backward() and THREAD.state.recompute is None:
        raise RuntimeError(_UNKNOWN_RECOMPUTE.format("delayed scales"))
    read = partial(state.forward_scales, recipe_key, device, calibrating)
    if THREAD.state.recompute is None and not enclosing_records():
        return read(kept)
    return recall((state, recipe_key), partial(read, True))


def _read_opaquely(
    handle: torch.Tensor, like: torch.Tensor, recipe_key: str, gemms: int, calibrating: bool
) -> torch.Tensor:
    if handle.dim() == 0 and _is_evaluation():
        return like.new_ones(SLOTS * gemms, dtype=torch.float32)  # each tensor's own amax
    try:
        state = ScaleState.behind(handle)
    except OwnerlessHandleError:  # a loaded program begins a history of its own
        state = ScaleState(gemms).adopt(handle)
    return _read(state, recipe_key, like.device, calibrating, False).clone()


READ_SCALES = define(
    "read_scales(Tensor handle, Tensor like, str key, int gemms, bool calibrating) -> Tensor",
    _read_opaquely,
    lambda handle, like, recipe_key, gemms, _: like.new_empty(SLOTS * gemms, dtype=torch.float32),
)
