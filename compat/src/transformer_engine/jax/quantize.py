"""The FP8 context."""

from lamina.jax.quantize import *
