"""LayerNorm and RMSNorm."""

from collections.abc import Iterable
from typing import Any

import torch

from lamina.common.errors import check_count, check_range
from lamina.common.prologue import Norm
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.operators import sum_gradient
from lamina.pytorch.fused.norm import apply_norm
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
    _ranks: Group | None = None
    _sees_a_part = False
    """Set by an owner that splits the input among the ranks in another way, such as by heads."""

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

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Set the ranks that share the parameters. Where each sees only a part of the input, as
        under ``sequence_parallel``, backward then adds up their gradients."""
        self._ranks = None
        if tp_group is not None and (self.sequence_parallel or self._sees_a_part):
            self._ranks = Group.of("tp_group", tp_group)
            self._mark(sequence_parallel=False)

    def _operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Gamma and beta, as a call takes them."""
        gamma, beta = self._fetch(("weight", "bias" if self._centered else ""))
        if self._ranks is None:
            return gamma, beta
        return sum_gradient(gamma, self._ranks), sum_gradient(beta, self._ranks)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimensions, in the weight's type or ``torch.autocast``'s."""
        shape, (gamma, beta) = self.normalized_shape, self._operands()
        check_input("the input x", x, shape)
        check_parameter("weight", gamma, shape, x)
        if beta is not None:
            check_parameter("bias", beta, shape, x)
        dtype = autocast_dtype(x) or gamma.dtype
        norm = Norm(self._centered, self.eps, float(self.zero_centered_gamma))
        return apply_norm(x if x.dtype is dtype else x.to(dtype), gamma, beta, norm)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """``(x - mean) / sqrt(variance + eps) * gamma + bias``.

    :param normalized_shape: The size of the last dimension, or the sizes of the last few.
    :param sequence_parallel: Set as an attribute of the parameters, by which a trainer knows to sum
        their gradients over the ranks. After ``set_tensor_parallel_group`` the module does that.
    :param params_dtype: The older name of ``dtype``.
    :param zero_centered_gamma: Gamma is ``1 + weight`` in place of ``weight``.
    :param hidden_size: The older name of ``normalized_shape``.
    :param sm_margin: A hint, which is ignored.
    """

    _centered = True


class RMSNorm(_Norm):
    """``x / sqrt(mean(x**2) + eps) * gamma``, with the arguments of :class:`LayerNorm`."""

    _centered = False
