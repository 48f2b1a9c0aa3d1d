"""Fast Transformer layers for NVIDIA GPUs. Importing the root imports no framework."""

__version__ = "0.1.0"
