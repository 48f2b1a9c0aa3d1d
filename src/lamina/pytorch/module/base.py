"""What every module shares: the ``_extra_state`` key of Transformer Engine's checkpoints."""

from typing import Any

import torch

from lamina.pytorch.comm.userbuffers import UserBufferQuantizationMode, destroy_ub, initialize_ub

# Transformer Engine's users know these three as ``module.base.initialize_ub`` and so on.
__all__ = ["UserBufferQuantizationMode", "destroy_ub", "initialize_ub"]


class BaseModule(torch.nn.Module):
    """A module whose state_dict has an ``_extra_state`` entry, which a checkpoint may lack."""

    def get_extra_state(self) -> torch.Tensor:
        """State beyond the parameters, as a CPU tensor of bytes."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """Restore what :meth:`get_extra_state` gave."""

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        if (key := prefix + "_extra_state") in missing:
            missing.remove(key)
