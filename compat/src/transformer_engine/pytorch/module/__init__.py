"""The layers."""

from lamina.pytorch import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from transformer_engine.pytorch.module import base
