"""Triton and Gluon kernels with their launch descriptions. Nothing here imports a framework."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lamina.kernels import activation as activation
    from lamina.kernels import compaction as compaction
    from lamina.kernels import dropout as dropout
    from lamina.kernels import experts as experts
    from lamina.kernels import kv_cache as kv_cache
    from lamina.kernels import mlp as mlp
    from lamina.kernels import multi_tensor as multi_tensor
    from lamina.kernels import norm as norm
    from lamina.kernels import optimizers as optimizers
    from lamina.kernels import pack as pack
    from lamina.kernels import pack_heads as pack_heads
    from lamina.kernels import qk_norm as qk_norm
    from lamina.kernels import quantize as quantize
    from lamina.kernels import rope as rope
    from lamina.kernels import skinny as skinny
    from lamina.kernels import slopes as slopes
    from lamina.kernels import softmax as softmax
    from lamina.kernels import split_k as split_k
else:

    def __getattr__(name: str) -> ModuleType:
        """``kernels.norm`` imports that module, and with it Triton, only once a kernel runs."""
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")
