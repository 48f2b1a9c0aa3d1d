"""Weights that are held in FP8."""

from lamina.pytorch import QuantizedTensor
