"""Transformer Engine's import path for :func:`parallel_cross_entropy`."""

from lamina.pytorch.loss.cross_entropy import parallel_cross_entropy

__all__ = ["parallel_cross_entropy"]
