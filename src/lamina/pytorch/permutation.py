"""Transformer Engine's import path for :mod:`lamina.pytorch.moe.permutation`."""

from lamina.pytorch.moe.permutation import *  # noqa: F403
