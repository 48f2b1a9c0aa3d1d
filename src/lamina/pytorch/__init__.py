"""Transformer Engine's PyTorch interface: ``import lamina.pytorch as te``."""

from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.forcing import attention_backend
from lamina.pytorch.functional.gemm import gemm

__all__ = [
    "DotProductAttention",
    "attention_backend",
    "gemm",
]
