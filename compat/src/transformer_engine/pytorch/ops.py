"""Basic operations."""

from lamina.pytorch.ops import *
