"""The JAX front end."""

from lamina.jax import *
