"""The Triton kernels on PyTorch tensors. Each function's contract is that of its twin."""

from lamina.pytorch.primitives.fused import experts
from lamina.pytorch.primitives.fused.activation import activate, activate_backward
from lamina.pytorch.primitives.fused.dropout import dropout_add
from lamina.pytorch.primitives.fused.kv_cache import append_tokens
from lamina.pytorch.primitives.fused.norm import normalize, normalize_backward
from lamina.pytorch.primitives.fused.rope import rope_pack, rope_split
from lamina.pytorch.primitives.fused.scales import ScaleUpdate
from lamina.pytorch.primitives.fused.sink import cast
from lamina.pytorch.primitives.fused.softmax import softmax_gradient, softmax_statistics
from lamina.pytorch.primitives.fused.thin_linear import thin_linear

__all__ = [
    "ScaleUpdate",
    "activate",
    "activate_backward",
    "append_tokens",
    "cast",
    "dropout_add",
    "experts",
    "normalize",
    "normalize_backward",
    "rope_pack",
    "rope_split",
    "softmax_gradient",
    "softmax_statistics",
    "thin_linear",
]
