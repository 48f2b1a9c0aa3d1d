"""The Flax modules."""

from lamina.jax.flax import *
