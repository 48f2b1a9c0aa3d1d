"""Norms and dense layers."""

from lamina.jax.flax.module import *
