"""The operations of a block of experts. The router's results are their extra inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.common.errors import check_range
from lamina.common.prologue import activation_of
from lamina.pytorch.moe import grouped_linear
from lamina.pytorch.moe.gate import Gate, gate_operator
from lamina.pytorch.ops.activation import ActivationOperation
from lamina.pytorch.ops.operation import BasicOperation, Fused
from lamina.pytorch.runtime.device import DeviceLike, widen
from lamina.pytorch.runtime.inputs import as_matrix, check_tensor


class GroupedLinear(grouped_linear.GroupedLinear, BasicOperation):
    """:class:`lamina.pytorch.GroupedLinear`, with each expert's count of rows as an extra input.

    The weights start as ``torch.nn.Linear``'s.

    :param scale_bias: Multiply the bias by a second extra input, one factor for each row.
    :param rng_state_tracker_function: That class's ``get_rng_state_tracker``.
    :param accumulate_into_main_grad: Its ``fuse_wgrad_accumulation``.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        super().__init__(
            num_groups,
            in_features,
            out_features,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=partial(torch.nn.init.kaiming_uniform_, a=5**0.5),
            bias=bias,
            return_bias=bool(scale_bias and bias),
            params_dtype=dtype,
            device=device,
            delay_wgrad_compute=delay_wgrad_compute,
            single_grouped_weight=single_grouped_weight,
            single_grouped_bias=single_grouped_bias,
        )
        self.num_groups, self.num_extra_inputs = num_groups, 1 + self.return_bias

    def forward(self, x: Tensor, split_sizes: Any, scales: Any = None) -> Tensor:  # type: ignore[override]
        """Give the next ``split_sizes[n]`` rows of ``x`` to expert ``n``."""
        if not self.return_bias:
            if scales is not None:
                raise ValueError("scales for the bias need bias=True and scale_bias=True")
            return super().forward(x, split_sizes)
        _check_scales(x, scales)
        y, bias = super().forward(x, split_sizes)
        sizes = torch.as_tensor(split_sizes, device=x.device)
        ends, rows = sizes.cumsum(0), torch.arange(scales.numel(), device=x.device)[:, None]
        shares = scales.reshape(-1, 1).to(y.dtype).where((ends - sizes <= rows) & (rows < ends), 0)
        stack = bias if self.single_grouped_bias else torch.stack(bias)
        return torch.addmm(as_matrix(y), shares, stack).view(y.shape)


def _check_scales(x: Tensor, scales: Tensor) -> None:
    check_tensor("the input x", x, (None,) * max(1, getattr(x, "ndim", 1)))
    column = getattr(scales, "ndim", 0) == x.dim()
    check_tensor("scales", scales, (*x.shape[:-1], *[1] * column), x.device)


class _ScaledActivation(ActivationOperation):
    num_extra_inputs = 1

    def forward(self, x: Tensor, scales: Tensor) -> Tensor:  # type: ignore[override]
        """The activation of each row of ``x``, times its entry of ``scales``."""
        gate = Gate(self._activation, self.glu_interleave_size or 0)
        (y,) = gate_operator(gate, *self._rows(x, scales))
        return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])

    def _rows(self, x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        _check_scales(x, scales)
        x = as_matrix(self._checked(x))
        return x, scales.reshape(-1).to(torch.promote_types(x.dtype, torch.float32))

    def _fuse(self, ops: Sequence[Any], x: Tensor, extras: Sequence[Tensor]) -> Fused | None:
        linear, is_own = ops[1], type(self).forward is _ScaledActivation.forward
        if type(linear) is not GroupedLinear or self.glu_interleave_size or not is_own:
            return None
        rows, shares = self._rows(x, extras[0])
        if rows.shape[1] != linear.in_features * (1 + self._activation.gated):
            return None
        if (y := linear._gated(rows, extras[1], self._activation, shares)) is None:
            return None
        return Fused(y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1]), (), 2)


class ScaledSwiGLU(_ScaledActivation):
    """:class:`SwiGLU` times an extra input, one factor for each row."""

    _name = "swiglu"

    def __init__(self, glu_interleave_size: int | None = None) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)


class ScaledSReLU(_ScaledActivation):
    """:class:`SReLU` times an extra input, one factor for each row."""

    _name = "srelu"


class ScaledTanhSReLU(ScaledSReLU):
    """:class:`ScaledSReLU` of ``s * tanh(x / s)``, where ``s`` is ``tanh_clamp_scale``."""

    def __init__(self, *, tanh_clamp_scale: float) -> None:
        super().__init__()
        check_range("tanh_clamp_scale", tanh_clamp_scale, 1e-30)
        self.tanh_clamp_scale = tanh_clamp_scale

    def forward(self, x: Tensor, scales: Tensor) -> Tensor:  # type: ignore[override]
        """Cap and activate each row of ``x``, in plain PyTorch, and scale it."""
        _check_scales(x, scales)
        x, cap = self._checked(x), self.tanh_clamp_scale
        capped = cap * (widen(x) / cap).tanh()
        return (capped.relu().square() * scales.reshape(*x.shape[:-1], 1)).to(x.dtype)


class ScaledClampedQGeGLU(_ScaledActivation):
    """:class:`ClampedSwiGLU` times an extra input, one factor for each row."""

    _name = "clamped_swiglu"

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)
        numbers = {"limit": limit, "alpha": alpha, "glu_linear_offset": glu_linear_offset}
        self._activation = activation_of(self._name, numbers)
