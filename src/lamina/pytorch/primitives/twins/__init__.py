"""Plain PyTorch with the contract of each fused kernel. This is the CPU path."""

from lamina.pytorch.primitives.twins import experts
from lamina.pytorch.primitives.twins.activation import activate, activate_backward
from lamina.pytorch.primitives.twins.dropout import dropout_add
from lamina.pytorch.primitives.twins.kv_cache import append_tokens
from lamina.pytorch.primitives.twins.norm import normalize, normalize_backward
from lamina.pytorch.primitives.twins.rope import rope_pack, rope_split
from lamina.pytorch.primitives.twins.scales import ScaleUpdate
from lamina.pytorch.primitives.twins.sink import cast
from lamina.pytorch.primitives.twins.softmax import softmax_gradient, softmax_statistics
from lamina.pytorch.primitives.twins.thin_linear import thin_linear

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
