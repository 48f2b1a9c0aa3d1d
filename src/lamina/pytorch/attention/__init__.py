"""Attention modules, RoPE and the KV cache."""

from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.inference import InferenceParams
from lamina.pytorch.attention.multi_head import MultiheadAttention
from lamina.pytorch.attention.rope import RotaryPositionEmbedding

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
]
