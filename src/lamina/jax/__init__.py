"""Lamina for JAX and Flax, with the names of ``transformer_engine.jax``. It never imports torch."""

from lamina.jax import attention, flax, quantize, sharding
from lamina.jax.quantize import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from lamina.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "attention",
    "autocast",
    "flax",
    "fp8_autocast",
    "quantize",
    "sharding",
    "update_collections",
]
