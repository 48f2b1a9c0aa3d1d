"""Attention and the Transformer layer."""

from lamina.jax.flax.transformer import *
