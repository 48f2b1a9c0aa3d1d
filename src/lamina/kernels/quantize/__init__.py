"""Writing matrices in FP8, and delayed scaling's update."""

from lamina.kernels.quantize import cast, scales

__all__ = ["cast", "scales"]
