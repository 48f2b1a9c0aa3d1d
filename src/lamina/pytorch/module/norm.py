"""LayerNorm and RMSNorm."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from lamina.common.errors import check_count, check_range
from lamina.common.prologue import Norm
from lamina.pytorch.fused.norm import norm_operator
from lamina.pytorch.module.parameters import ParameterModule
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input, check_parameter


def _either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if value is not None and old_value is not None:
        raise RuntimeError(f"{old_name} is the old name of {name}; pass only one of them")
    return old_value if value is None else value


class _Norm(ParameterModule):
    weight: torch.Tensor
    bias: torch.Tensor
    _centered: bool

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
        sm_margin: int = 0,
    ) -> None:
        super().__init__(_either("dtype", dtype, "params_dtype", params_dtype), device)
        shape = _either("normalized_shape", normalized_shape, "hidden_size", hidden_size)
        self.normalized_shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        for size in self.normalized_shape or (0,):
            check_count("normalized_shape", size)
        check_range("eps", eps, 0)
        self.eps, self.zero_centered_gamma = float(eps), zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        marks = {} if sequence_parallel is None else {"sequence_parallel": sequence_parallel}
        self._add_norm("", self.normalized_shape, self._centered, zero_centered_gamma, **marks)
        self._finish()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimensions, in the weight's type or ``torch.autocast``'s."""
        shape, gamma, beta = (
            self.normalized_shape,
            self.weight,
            self.bias if self._centered else None,
        )
        check_input("the input x", x, shape)
        check_parameter("weight", gamma, shape, x)
        dtype = autocast_dtype(x) or gamma.dtype
        if beta is not None:
            check_parameter("bias", beta, shape, x)
            beta = beta.to(dtype).flatten()
        norm = Norm(self._centered, self.eps, float(self.zero_centered_gamma))
        rows = x.to(dtype).reshape(-1, math.prod(shape))
        return norm_operator(norm, rows, gamma.to(dtype).flatten(), beta)[0].view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """``(x - mean) / sqrt(variance + eps) * gamma + bias``.

    :param normalized_shape: The size of the last dimension, or the sizes of the last few.
    :param sequence_parallel: Set as an attribute of the parameters, by which a trainer knows to sum
        their gradients over the ranks.
    :param params_dtype: The older name of ``dtype``.
    :param zero_centered_gamma: The gamma is ``1 + weight`` in place of ``weight``.
    :param hidden_size: The older name of ``normalized_shape``.
    :param sm_margin: A hint, which is ignored.
    """

    _centered = True


class RMSNorm(_Norm):
    """``x / sqrt(mean(x**2) + eps) * gamma``, with the arguments of :class:`LayerNorm`."""

    _centered = False
