"""Weights that are stored in FP8: making them, and multiplying by frozen ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lamina.common.formats import ROW_BLOCKS, QuantFormat
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.module.quantized_weights import _FirstValues
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.model_init import WeightStorage
from lamina.pytorch.quantization.tensor import QuantizedTensor, quantize
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.inputs import as_matrix, autocast_dtype
from lamina.pytorch.runtime.operator import is_traced


def store(owner: Any, names: Sequence[str], storage: WeightStorage) -> None:
    """Turn the weights of the children that make up one GEMM into FP8 ones."""
    children = [_base(owner, name)[0] for name in names]
    weights = [child.weight for child in children]
    if any(type(weight) is not nn.Parameter for weight in weights):
        return
    pieces = _quantize([weight.detach() for weight in weights], storage.format)
    for child, weight, piece in zip(children, weights, pieces, strict=True):
        parameter = nn.Parameter(piece, weight.requires_grad)
        vars(parameter).update(vars(weight))
        if storage.preserve:
            first = _FirstValues(weight.detach())
            vars(parameter).update(
                get_high_precision_init_val=first.get, clear_high_precision_init_val=first.clear
            )
        try:
            torch.utils.swap_tensors(weight, parameter)  # an optimizer may hold the object
        except RuntimeError:  # so does the graph of an earlier output, which needs the old values
            child.weight = parameter
        child.register_state_dict_post_hook(_save_decoded)
    if len(names) > 1:
        owner.register_load_state_dict_pre_hook(partial(_load_together, tuple(names)))


def _base(owner: Any, name: str) -> tuple[Any, str]:
    """A child without its adapters, and the key of its weight."""
    child = getattr(owner, name)
    if hasattr(child, "base_layer"):
        return child.base_layer, f"{name}.base_layer.weight"
    return child, f"{name}.weight"


def _quantize(values: Sequence[Tensor], fmt: QuantFormat) -> list[QuantizedTensor]:
    """With one scale, if the bytes can then be stacked."""
    if len(values) == 1 or fmt.blocked or not _abut(values):
        return [quantize(piece, fmt) for piece in values]
    whole = quantize(torch.cat(tuple(values)), fmt)
    rows = whole._fp8.split([len(piece) for piece in values])
    return [
        QuantizedTensor(fp8.clone(), whole._scale.clone(), fmt, piece.shape, piece.dtype)
        for fp8, piece in zip(rows, values, strict=True)
    ]


def _save_decoded(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    value = state[prefix + "weight"]
    if isinstance(value, QuantizedTensor) and value is not module.weight:
        state[prefix + "weight"] = value._exact()


def _load_together(names: tuple[str, ...], owner: Any, state: Any, prefix: str, *_: Any) -> None:
    """So that a checkpoint gives the very bytes that it was made from."""
    found = {prefix + key: child.weight for child, key in (_base(owner, name) for name in names)}
    for key, weight in found.items():
        fits = type(state.get(key)) in (Tensor, nn.Parameter) and state[key].shape == weight.shape
        if not fits or not isinstance(weight, QuantizedTensor) or weight._has_master:
            return
    values = [state[key].detach().to(weight.device, weight.dtype) for key in found]
    state.update(zip(found, _quantize(values, weight._format), strict=True))


def _abut(weights: Sequence[Tensor]) -> bool:
    """Whether no piece's bytes have rows of padding."""
    return all(len(weight) % 16 == 0 for weight in weights)


def is_frozen(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    """Whether these are FP8 weights, and this call computes no gradient for any parameter."""
    if not all(isinstance(weight, QuantizedTensor) for weight in weights):
        return False
    trains = any(t is not None and t.requires_grad for t in (*weights, *biases))
    return not (trains and torch.is_grad_enabled()) and not is_traced(weights[0])


class Joiner:
    """Stacks FP8 weights: their bytes for as long as they have the same scale."""

    def __init__(self) -> None:
        self.stamp: Any = None
        self.alike = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Joiner, ()

    def join(self, weights: Sequence[Any]) -> Tensor:
        """The weights as one, which may have been decoded."""
        first, scales = weights[0], [weight._scale for weight in weights]
        if len(weights) == 1:
            return first
        if first._format.blocked or not _abut(weights) or any(map(_changes_unseen, weights)):
            return torch.cat([weight.dequantize() for weight in weights])
        stamp = [(id(w._scale), w._scale._version, w._version) for w in weights]
        if self.stamp is None or self.stamp[0] != stamp:
            self.stamp = stamp, scales  # held, so that no other tensor takes their ids
            self.alike = all(torch.equal(scale, scales[0]) for scale in scales[1:])
        if not self.alike:
            return torch.cat([weight.dequantize() for weight in weights])
        fp8 = torch.cat([w._fp8.view(torch.uint8) for w in weights]).view(first._fp8.dtype)
        shape = len(fp8), first.shape[1]
        return QuantizedTensor(fp8, first._scale, first._format, shape, first.dtype)


def _changes_unseen(weight: Any) -> bool:
    """Inference tensors have no version, and fused optimizers raise none."""
    return weight.is_inference() or weight._scale.is_inference() or weight._has_master


def through_stored(
    product: Callable[[Tensor], Tensor],
    joiner: Joiner,
    recipe_key: str,
    x: Tensor,
    addend: Tensor | None,
    weights: Sequence[Tensor],
) -> Tensor:
    """``product(stacked weights)``, which is ``x @ weights.T + addend`` and a constant.

    Only the stored bytes live until backward.
    """
    return _Frozen.apply(product, joiner, recipe_key, x, addend, *weights)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Any, joiner: Joiner, key: str, x: Tensor, addend: Any, *weights: Tensor
    ) -> Tensor:
        ctx.joiner, ctx.key, ctx.weights = joiner, key, weights
        ctx.dtype = autocast_dtype(x) or weights[0].dtype
        return product(joiner.join(weights)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x_grad = None
        if ctx.needs_input_grad[3]:
            weight = ctx.joiner.join(ctx.weights)
            x_grad = _input_grad(as_matrix(grad), weight, ctx.key, ctx.dtype)
            x_grad = x_grad.view(*grad.shape[:-1], weight.shape[1])
        addend_grad = grad if ctx.needs_input_grad[4] else None
        return None, None, None, x_grad, addend_grad, *[None] * len(ctx.weights)


def _input_grad(grad: Tensor, weight: Any, key: str, dtype: torch.dtype) -> Tensor:
    """In FP8 if the recipe has no delayed scales, and takes the bytes as they are."""
    precision, stored = SETTINGS[key].precision, isinstance(weight, QuantizedTensor)
    stateless = precision.gradient is not None and precision.rule is None
    if not (stored and stateless and precision.weight == weight._format):
        return grad.to(dtype) @ (weight.dequantize(dtype=dtype) if stored else weight.to(dtype))
    q, operand = GemmQuantizers.of(key, dtype, None, None, 0), weight._operand
    if operand.block == ROW_BLOCKS:
        return grad.to(dtype) @ weight.dequantize(dtype=dtype)
    incoming = cast(grad, dtype, q.gradient(0, True, False, False)).operand()
    transposed = weight._transposed()
    shape = len(grad), weight.shape[1]
    return matmul(incoming, transposed, shape, dtype, fast_accumulation=precision.fast.dgrad)
