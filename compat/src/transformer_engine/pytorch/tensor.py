"""Weights that are stored in FP8."""

from lamina.pytorch import QuantizedTensor
