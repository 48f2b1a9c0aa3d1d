"""Meshes."""

from lamina.jax.sharding import *
