"""Hugging Face's causal language models on Lamina's layers. Needs ``pip install lamina[hf]``."""

from lamina.pytorch.hf.conversion import convert
from lamina.pytorch.hf.generation import generate

__all__ = ["convert", "generate"]
