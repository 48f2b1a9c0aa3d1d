"""The norms that attention may apply to each query and key head."""

from typing import Any

import torch

from lamina.common.errors import check_choice, check_range
from lamina.common.prologue import Norm
from lamina.pytorch.fused.norm import apply_norm
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.norm import LayerNorm, RMSNorm


class L2Normalization(torch.nn.Module):
    """``x / sqrt(sum(x**2) + eps)`` over the last dimension."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """An RMSNorm with a fixed gamma, since the mean is the sum over the size."""
        norm, gamma, _ = _l2_operands(self.eps, x, x.shape[-1])
        return apply_norm(x, gamma, None, norm)


def _l2_operands(eps: float, like: torch.Tensor, size: int) -> tuple[Norm, Any, None]:
    return Norm(False, eps / size, size**-0.5), like.new_zeros(size), None


def fused_operands(module: Any, like: torch.Tensor, size: int) -> tuple[Norm, Any, Any] | None:
    """The norm, gamma and beta for ``split_heads``; ``None`` if the module must be called."""
    kind = type(module)
    if kind not in (RMSNorm, LayerNorm, L2Normalization) or not can_fuse(module, kind):
        return None
    if kind is L2Normalization:
        return _l2_operands(module.eps, like, size)
    gamma, beta = module._operands()
    for vector in (gamma, beta):
        if vector is not None and (vector.shape != (size,) or vector.device != like.device):
            return None
    return Norm(kind is LayerNorm, module.eps, float(module.zero_centered_gamma)), gamma, beta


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
