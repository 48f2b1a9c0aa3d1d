"""Basic operations for :class:`Sequential`, each a thin layer over Lamina's own paths.

They run one after another. ``LayerNormLinear`` and ``LayerNormMLP`` are the fused forms.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lamina.common.errors import check_count, share
from lamina.common.prologue import activation_of
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.operators import all_reduce, reduce_scatter
from lamina.pytorch.fused.activation import activation_operator
from lamina.pytorch.module import norm
from lamina.pytorch.module.base import BaseModule
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.module.parameters import ParameterModule
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input, check_parameter, check_tensor

__all__ = [
    "GEGLU",
    "GELU",
    "AllReduce",
    "BasicLinear",
    "Bias",
    "FusibleOperation",
    "LayerNorm",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Sequential",
    "SiLU",
    "SwiGLU",
]


class Sequential(nn.Sequential):
    """Operations, and any other modules, in order."""


class FusibleOperation(BaseModule):
    """The base of the operations."""


class LayerNorm(norm.LayerNorm, FusibleOperation):
    """:class:`lamina.pytorch.LayerNorm` as an operation."""


class RMSNorm(norm.RMSNorm, FusibleOperation):
    """:class:`lamina.pytorch.RMSNorm` as an operation."""


class BasicLinear(Linear, FusibleOperation):
    """:class:`lamina.pytorch.Linear` without a bias, whose weight starts as ``torch.nn.Linear``'s.

    :param tensor_parallel_mode: ``"column"`` or ``"row"``, as ``parallel_mode`` is for that class.
    :param tensor_parallel_group: By default all ranks.
    :param rng_state_tracker_function: That class's ``get_rng_state_tracker``.
    :param accumulate_into_main_grad: Its ``fuse_wgrad_accumulation``.
    :param userbuffers_options: A hint, which is ignored.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: Any = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            sequence_parallel=sequence_parallel,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            tp_group=_group(tensor_parallel_group) if tensor_parallel_mode else None,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=partial(_uniform, in_features),
            bias=False,
            params_dtype=dtype,
            parallel_mode=tensor_parallel_mode,
            device=device,
        )


def _uniform(in_features: int, weight: Tensor) -> None:
    bound = in_features**-0.5
    nn.init.uniform_(weight, -bound, bound)


def _group(group: Any) -> Any:
    """``None`` means all ranks, and stays ``None`` in a process that is alone."""
    return dist.group.WORLD if group is None and dist.is_initialized() else group


class Bias(ParameterModule, FusibleOperation):
    """``x + bias``."""

    bias: Tensor

    def __init__(
        self, size: int, *, device: DeviceLike = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(dtype, device)
        check_count("size", size)
        self.size = size
        self._add_parameter("bias", (size,), nn.init.zeros_)
        self._finish()

    def forward(self, x: Tensor) -> Tensor:
        """Add the bias along the last dimension."""
        check_input("the input x", x, (self.size,))
        check_parameter("bias", self.bias, (self.size,), x)
        dtype = autocast_dtype(x) or x.dtype
        return x.to(dtype) + self.bias.to(dtype)


class _Activation(FusibleOperation):
    _name: str

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self._activation = activation_of(self._name, None)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the activation. ``cache_quantized_input`` is a hint, and changes nothing."""
        check_tensor("the input x", x, (None,) * max(1, getattr(x, "ndim", 1)))
        width, gated = x.shape[-1], self._activation.gated
        if width == 0 or (gated and width % 2):
            wanted = "positive and even" if gated else "positive"
            raise ValueError(f"the last dimension of x is {width}; it must be {wanted}")
        return activation_operator(self._activation, x.to(autocast_dtype(x) or x.dtype))[0]


class GELU(_Activation):
    """GELU, in its tanh form."""

    _name = "gelu"


class GEGLU(_Activation):
    """``gelu(first half) * second half`` of the last dimension."""

    _name = "geglu"


class ReLU(_Activation):
    """``max(x, 0)``."""

    _name = "relu"


class ReGLU(_Activation):
    """``relu(first half) * second half`` of the last dimension."""

    _name = "reglu"


class SiLU(_Activation):
    """``x * sigmoid(x)``."""

    _name = "silu"


class SwiGLU(_Activation):
    """``silu(first half) * second half`` of the last dimension."""

    _name = "swiglu"


class _RankSum(FusibleOperation):
    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        group = _group(process_group)
        self._ranks = Group("", 1, 0) if group is None else Group.of("process_group", group)


class AllReduce(_RankSum):
    """The sum over the ranks of ``process_group``, by default all."""

    def forward(self, x: Tensor) -> Tensor:
        """Sum ``x``; its gradient passes through unchanged."""
        return x if self._ranks.size == 1 else all_reduce(self._ranks, x)[0]


class ReduceScatter(_RankSum):
    """This rank's share of dimension 0 of the sum over the ranks of ``process_group``."""

    def forward(self, x: Tensor) -> Tensor:
        """Sum and split ``x``; its gradient is gathered."""
        share("dimension 0 of x", x.shape[0], self._ranks.size)
        return x if self._ranks.size == 1 else reduce_scatter(self._ranks, x)[0]
