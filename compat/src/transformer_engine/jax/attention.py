"""Attention as a function."""

from lamina.jax.attention import *
