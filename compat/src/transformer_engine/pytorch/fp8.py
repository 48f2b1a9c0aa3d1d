"""The older home of ``quantization``, which frameworks still use."""

from transformer_engine.pytorch.quantization import *
