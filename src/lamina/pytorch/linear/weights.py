"""Weights that reach the linear operator already in FP8: cached ones, and stored ones."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lamina.common.formats import BlockShape
from lamina.pytorch.quantization.encoding import padded, padded_scales
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.operator import is_traced


class _Cached(NamedTuple):
    stamp: Hashable
    forms: list[Sequence[Any]]
    weights: list[Tensor]
    """Held, so that no other tensor takes their ids."""


class WeightCache(dict[int, _Cached]):
    """``is_first_microbatch``: weights are cast once, for all micro-batches of a step."""

    def forms(
        self,
        place: int,
        settings: Hashable,
        weights: Sequence[Sequence[Tensor]],
        cast: Callable[[int, list[Tensor]], QuantizedStorage],
        renew: bool,
    ) -> list[Sequence[Any]]:
        """For each group of ``weights``, the data and scale of its cast and of the transpose.

        They are cast again if ``renew`` is set, or if the weights or ``settings`` have changed.
        """
        flat = [weight for group in weights for weight in group]
        stamp = settings, torch.is_inference_mode_enabled(), stamp_of(flat)
        if renew or place not in self or self[place].stamp != stamp:
            self.pop(place, None)
            with torch._C._DisableAutocast():
                casts = [cast(n, [w.detach() for w in group]) for n, group in enumerate(weights)]
            self[place] = _Cached(stamp, [_forms(c.rowwise, c.columnwise) for c in casts], flat)
        return self[place].forms


def _forms(*operands: Operand | None) -> Sequence[Any]:
    return [t for side in operands for t in ((side.data, side.scale) if side else (None, None))]


def stamp_of(weights: Sequence[Tensor]) -> Hashable:
    """Something that differs once any of ``weights`` has been replaced or updated."""
    versions = [(id(w), w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
    return _optimizer_steps()[0], *versions


@cache
def _optimizer_steps() -> list[int]:
    """A count in a cell. Fused optimizers, and writes through ``.data``, raise no version."""
    cell, numbers = [0], count(1)
    register_optimizer_step_post_hook(lambda *_: cell.__setitem__(0, next(numbers)))
    return cell


def stored_bytes(
    weight: QuantizedTensor, recipe_key: str, upstream: Sequence[Tensor | None]
) -> tuple[Tensor, Sequence[Any]]:
    """What the operator takes as this weight, and the four forms of its ``Extras``.

    ``upstream`` is all that the GEMM's input depends on. Where the GEMM cannot take the stored
    bytes, it gets the decoded weight, and treats it like any other.
    """
    dgrad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in upstream)
    if weight._fp8 is None or not _takes_bytes(recipe_key, weight._format.block, dgrad):
        return weight.dequantize(), ()
    shape, fmt = (weight.shape[0], weight.shape[1]), weight._format
    fp8, scale = padded(weight._fp8, shape, fmt), padded_scales(weight._scale, shape, fmt)
    transposed: Any = None, None
    if dgrad and weight._fp8_t is not None and not fmt.rotated:
        flipped, shape = weight._fp8_t, (shape[1], shape[0])
        if flipped.stride(1) == 1:  # else a trainer may gather it only for backward
            flipped = padded(flipped, shape, fmt)
        transposed = flipped, padded_scales(weight._scale_t, shape, fmt)
    elif dgrad:  # backward makes the copy, so that nothing but the weight lives until then
        transposed = fp8[None], scale
    return Outline.apply(weight) if is_traced(fp8) else weight, (fp8, scale, *transposed)


@torch.compiler.assume_constant_result
def _takes_bytes(recipe_key: str, stored: BlockShape, dgrad: bool) -> bool:
    precision = SETTINGS[recipe_key].precision
    if precision.weight is None or (dgrad and precision.gradient is None):
        return False
    return stored == precision.weight.block


class Outline(torch.autograd.Function):
    """A tensor without values that has the weight's shape, and takes its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: QuantizedTensor) -> Tensor:
        return weight._inner.new_empty_strided(
            weight.shape, (0,) * weight.dim(), dtype=weight.dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
