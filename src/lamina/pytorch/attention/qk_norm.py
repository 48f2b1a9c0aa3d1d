"""The norms that attention may apply to each query and key head."""

import torch

from lamina.common.errors import check_choice, check_range
from lamina.common.prologue import Norm
from lamina.pytorch.fused.norm import apply_norm
from lamina.pytorch.module.norm import LayerNorm, RMSNorm


class L2Normalization(torch.nn.Module):
    """``x / sqrt(sum(x**2) + eps)`` over the last dimension."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """An RMSNorm with a fixed gamma, since the mean is the sum over the size."""
        size = x.shape[-1]
        norm = Norm(False, self.eps / size, size**-0.5)
        return apply_norm(x, x.new_zeros(size), None, norm)


def make_qk_norm(
    kind: str | None, size: int, eps: float, dtype: torch.dtype | None, device: torch.device
) -> torch.nn.Module | None:
    """The module for ``qk_norm_type``."""
    check_choice("qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
    check_range("qk_norm_eps", eps, 0)
    if kind is None:
        return None
    if kind == "L2Normalization":
        return L2Normalization(eps)
    return (RMSNorm if kind == "RMSNorm" else LayerNorm)(size, eps, dtype=dtype, device=device)
