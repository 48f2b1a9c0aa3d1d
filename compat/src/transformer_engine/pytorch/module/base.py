"""The base of the layers that have FP8 state, and the buffers for overlap."""

from lamina.pytorch import UserBufferQuantizationMode, destroy_ub, initialize_ub
from lamina.pytorch.module.gemm_module import GemmModule

TransformerEngineBaseModule = GemmModule
