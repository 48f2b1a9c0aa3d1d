"""Attention."""

from lamina.pytorch.attention import *
from transformer_engine.pytorch.attention import inference, rope
