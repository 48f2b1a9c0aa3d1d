"""``fuse_wgrad_accumulation``: weight gradients go to ``weight.main_grad``, not to autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Multiply = Callable[..., torch.Tensor]
"""A weight gradient's GEMM: ``(dtype, addend=None, out=None)``."""


def main_grad_of(weight: torch.Tensor) -> torch.Tensor:
    """The buffer that the trainer attached to ``weight``."""
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, torch.Tensor):
        raise ValueError("fuse_wgrad_accumulation needs a tensor weight.main_grad on each weight")
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"weight.main_grad is {tuple(main_grad.shape)} on {main_grad.device}; "
            f"it must be {tuple(weight.shape)} on {weight.device}, like its weight"
        )
    if not main_grad.is_floating_point():
        raise TypeError(f"weight.main_grad is {main_grad.dtype}; it must be a floating-point type")
    return main_grad


class MainGrads(NamedTuple):
    """Eager calls, whose GEMMs write into the buffers. These are looked up in backward."""

    weights: Sequence[Any]
    first_microbatch: bool

    def check(self) -> None:
        """Raise unless each weight that trains has a buffer."""
        for weight in self.weights:
            if weight.requires_grad:
                main_grad_of(weight)

    def only(self, index: int) -> "MainGrads":
        """The route for a chain that has just this weight."""
        return self._replace(weights=(self.weights[index],))

    def receive(self, index: int, multiply: Multiply) -> torch.Tensor | None:
        """Run the GEMM. Autograd gets nothing, unless the trainer needs its hooks to fire."""
        weight = self.weights[index]
        overwrite = self.first_microbatch or getattr(weight, "overwrite_main_grad", False)
        out = weight.main_grad
        multiply(out.dtype, addend=None if overwrite else out, out=out)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        zeroed = getattr(weight, "zero_out_wgrad", False)
        return torch.zeros_like(weight) if zeroed else torch.empty_like(weight)


def stand_in_for(weight: Any, first_microbatch: bool) -> torch.Tensor:
    """Traced calls: a tensor without storage whose gradient is added to ``weight.main_grad``.

    The addition happens outside the opaque operator, where the compiler can see it.
    """
    overwrite = first_microbatch or getattr(weight, "overwrite_main_grad", False)
    hooked = hasattr(weight, "grad_added_to_main_grad")
    if hooked:
        weight.grad_added_to_main_grad = True
    return _StandIn.apply(weight, main_grad_of(weight), overwrite, hooked)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, main_grad: torch.Tensor, *flags: bool) -> Any:
        # Not save_for_backward: other micro-batches write the buffer before this one's backward.
        ctx.main_grad, ctx.flags, ctx.dtype = main_grad, flags, weight.dtype
        return main_grad.new_empty_strided(main_grad.shape, (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        overwrite, hooked = ctx.flags
        (ctx.main_grad.copy_ if overwrite else ctx.main_grad.add_)(grad)
        return torch.zeros_like(grad, dtype=ctx.dtype) if hooked else None, None, None, None
