"""Activation recompute, random streams and two collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from lamina.common.errors import refuse_unbuilt, share
from lamina.pytorch import distributed as _core
from lamina.pytorch.comm.collectives import Group, Pending
from lamina.pytorch.distributed import CudaRNGStatesTracker
from lamina.pytorch.graph import is_graph_capturing
from lamina.pytorch.runtime.autocast_state import THREAD
from lamina.pytorch.runtime.checkpoints import enclosing_records
from lamina.pytorch.runtime.operator import decoded
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

_SECOND_PASS: ContextVar[bool | None] = ContextVar("recompute_phase", default=None)
"""``None`` outside a framework's own recompute."""
_NON_REENTRANT = {"use_reentrant", "context_fn", "determinism_check", "debug"}


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    tp_group: Any = None,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Lamina's, except that Megatron-Core's code gets a first pass without gradients.

    By that it knows not to count tokens or log losses twice, nor to free what backward will read.
    Where no input needs a gradient, its code runs once and keeps its activations.
    """
    options = distribute_saved_activations, tp_group, get_rng_state_tracker
    if _wants_reentrant(function, kwargs):
        inputs = (t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor))
        if not any(t.requires_grad for t in inputs):  # that kind would not reach the parameters
            return function(*args, **kwargs)
        return _core.recomputed(function, args, kwargs, *options, True)
    return _core.checkpoint(
        function,
        *args,
        distribute_saved_activations=distribute_saved_activations,
        tp_group=tp_group,
        get_rng_state_tracker=get_rng_state_tracker,
        **kwargs,
    )


def _wants_reentrant(function: Any, kwargs: dict[str, Any]) -> bool:
    """That kind does not serve a capture's ``grad``."""
    if torch.compiler.is_compiling() or is_graph_capturing() or _NON_REENTRANT & kwargs.keys():
        return False
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    return home.startswith("megatron.")


@contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    """Surround either pass of a recompute that a framework runs itself.

    Only delayed scales could differ between the passes, and only :func:`checkpoint` keeps those.
    """
    state = FP8GlobalStateManager
    if activation_recompute and state.is_fp8_enabled() and state.get_fp8_recipe().delayed():
        raise NotImplementedError(
            "Lamina does not support activation_recompute_forward under DelayedScaling; "
            "use checkpoint, or another recipe"
        )
    if activation_recompute and any(r.ordered and not r.reentrant for r in enclosing_records()):
        raise NotImplementedError(  # that checkpoint's second pass would save what is then freed
            "Lamina does not support activation_recompute_forward inside a non-reentrant "
            "checkpoint. Megatron-Core's is one while CUDA graphs are captured; there, "
            'leave "moe_act" out of recompute_modules that have "moe"'
        )
    token = _SECOND_PASS.set(bool(recompute_phase) if activation_recompute else None)
    try:
        yield
    finally:
        _SECOND_PASS.reset(token)


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this is the second pass of a recompute."""
    return bool(_SECOND_PASS.get()) or THREAD.state.recompute is not None


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a recompute, in FP8."""
    return FP8GlobalStateManager.is_fp8_enabled() and (
        _SECOND_PASS.get() is not None
        or THREAD.state.recompute is not None
        or bool(enclosing_records())
    )


def get_all_rng_states() -> dict[str, torch.Generator]:
    """The generators that a framework must register with a CUDA graph. A tracker's streams have
    none: they draw from the device's default generator, which every graph knows."""
    return {}


@torch.no_grad()
def gather_along_first_dim(
    inp: torch.Tensor, process_group: Any, async_op: bool = False, quantizer: Any = None
) -> tuple[torch.Tensor, Pending | None]:
    """Every rank's rows; with ``async_op``, also something to ``wait`` for. High precision
    travels, and a ``quantizer`` then casts the whole."""
    refuse_unbuilt(**{"async_op with a quantizer": async_op and quantizer is not None})
    group, (values,) = _group("process_group", process_group), decoded([inp])
    whole, pending = _result(Pending(values) if group is None else group.gather(values), async_op)
    return whole if quantizer is None else quantizer(whole), pending


@torch.no_grad()
def reduce_scatter_along_first_dim(
    inp: torch.Tensor, tp_group: Any, async_op: bool = False
) -> tuple[torch.Tensor, Pending | None]:
    """This rank's rows of the sum of all ranks' tensors, and the same handle."""
    group, (values,) = _group("tp_group", tp_group), decoded([inp])
    share("dimension 0 of inp", len(inp), 1 if group is None else group.size)
    return _result(Pending(values) if group is None else group.scatter(values), async_op)


def _group(name: str, group: Any) -> Group | None:
    """``None`` if there is no other rank."""
    if group is None and torch.distributed.is_initialized():
        group = torch.distributed.group.WORLD
    return None if group is None or (found := Group.of(name, group)).size == 1 else found


def _result(pending: Pending, async_op: bool) -> tuple[torch.Tensor, Pending | None]:
    return (pending.result, pending) if async_op else (pending.wait(), None)
