"""Activation recompute and random streams."""

from contextlib import AbstractContextManager, nullcontext

from lamina.pytorch.distributed import CudaRNGStatesTracker, checkpoint
from transformer_engine.pytorch.quantization import FP8GlobalStateManager


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> AbstractContextManager[None]:
    """Surround either pass of a recompute that a framework runs itself.

    Only delayed scales could differ between the passes, and only :func:`checkpoint` keeps those.
    """
    state = FP8GlobalStateManager
    if activation_recompute and state.is_fp8_enabled() and state.get_fp8_recipe().delayed():
        raise NotImplementedError(
            "Lamina does not support activation_recompute_forward under DelayedScaling; "
            "use checkpoint, or another recipe"
        )
    return nullcontext()
