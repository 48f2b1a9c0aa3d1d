"""Logits that are computed only if something other than the loss reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lamina.pytorch.loss.cross_entropy import linear_cross_entropy
from lamina.pytorch.runtime.inputs import as_matrix, autocast_dtype

aten = torch.ops.aten
_ALIASES = aten.detach.default, aten.alias.default
_PRODUCTS = aten.mul.Tensor, aten.mul.Scalar
_QUOTIENTS = aten.div.Tensor, aten.div.Scalar


class Source:
    """The head's input, weight and bias."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.tensors: list[Any] = [x, weight, bias]
        self.dtype = autocast_dtype(x) or x.dtype
        self.hooked = False
        """Whether backward must reach the logits' hooks, even without a gradient for them."""

    def keep(self) -> None:
        """Copy the parameters, which an optimizer may change, or FSDP free, before a read."""
        x, *parameters = [t if t is None else t.detach() for t in self.tensors]
        self.tensors = [x, *_copies(parameters, self.dtype)]

    def values(self) -> list[Any]:
        """The tensors in the type that the head computes in, outside the graph."""
        return [t if t is None else t.detach().to(self.dtype) for t in self.tensors]


class _Formula(NamedTuple):
    """``scale * head(x)``; with a ``cap``, ``cap * tanh`` of that."""

    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class Logits(Tensor):
    """To autograd and to any operator, an ordinary tensor.

    Scaling, soft caps, widening, copies and aliases are only noted, since models and their wrappers
    apply them to all logits. Any other operator finishes the values first.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    source: Source
    _formula: _Formula
    _cell: list[Tensor]

    def __new__(cls, source: Source, formula: _Formula, cell: list[Tensor]) -> "Logits":
        x, weight, _ = source.tensors
        shape = *x.shape[:-1], len(weight)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=formula.dtype, device=x.device)
        self.source, self._formula, self._cell = source, formula, cell
        return self

    def is_pending(self, classes: int) -> bool:
        """Whether these are logits of so many classes that nothing has read or changed."""
        return not self._cell and self.shape[-1] == classes

    def cross_entropy(
        self, target: Tensor, rows: Tensor | None, ignore_index: int, reduction: str
    ) -> Tensor:
        """The loss of the flattened logits. If ``rows`` is given, all other targets are ignored."""
        (x, weight, bias), (_, scale, cap) = self.source.tensors, self._formula
        x = as_matrix(x)
        if rows is not None:
            x, target = x.index_select(0, rows), target.index_select(0, rows)
        loss = linear_cross_entropy(
            x,
            weight,
            target,
            bias,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=cap,
            logit_scale=scale * (cap or 1.0),
            fp8=True,
        )
        return _After.apply(loss, self) if self.source.hooked else loss

    def _finished(self) -> Tensor:
        if not self._cell:
            dtype, scale, cap = self._formula
            with torch.inference_mode(False), torch._C._DisableAutocast():
                values = F.linear(*self.source.values())
                values = values if scale == 1 else values.mul_(scale)
                self._cell.append((values if cap is None else values.tanh_().mul_(cap)).to(dtype))
        return self._cell[0]

    def _noted(self, func: Any, args: Any, kwargs: Any) -> "Logits | None":
        """The result of ``func(self, ...)``, if that needs no values."""
        formula = self._formula
        if func in _ALIASES or (func is aten.view.default and tuple(args[0]) == self.shape):
            with torch.inference_mode(self.is_inference()):
                return Logits(self.source, formula, self._cell)
        if self._cell:
            return None
        if func in _PRODUCTS + _QUOTIENTS and type(args[0]) in (int, float) and 0 < args[0] < 1e30:
            factor = args[0] if func in _PRODUCTS else 1 / args[0]
            name = "scale" if formula.cap is None else "cap"
            formula = formula._replace(**{name: getattr(formula, name) * factor})
        elif func is aten.tanh.default and formula.cap is None:
            formula = formula._replace(cap=1.0)
        elif func is aten._to_copy.default and kwargs == {"dtype": torch.float32}:
            formula = formula._replace(dtype=torch.float32)
        elif func is not aten.clone.default or kwargs:
            return None
        return Logits(self.source, formula, [])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if (
            isinstance(first, Logits)
            and (noted := first._noted(func, args[1:], kwargs)) is not None
        ):
            return noted
        args, kwargs = tree_map_only(Logits, Logits._finished, (args, kwargs))
        return func(*args, **kwargs)


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: Logits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._finished(), name)(*args, **kwargs)

    return method


# These reach a tensor's memory without an operator.
for _name in ("data_ptr", "untyped_storage", "numpy", "tolist", "__dlpack__"):
    setattr(Logits, _name, _on_values(_name))
for _name in ("__repr__", "__reduce_ex__", "__deepcopy__"):
    setattr(Logits, _name, _on_values(_name))


def defer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
    """``F.linear(x, weight, bias)``, for later."""
    return _Deferred.apply(Source(x, weight, bias), x, weight, bias)


def defer_sharded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
    """For a head whose hooks free its parameters at once, and wait for the logits' gradient."""
    weight, bias = _copies([weight, bias], weight.dtype)
    logits = defer(x, weight, bias)
    logits.source.hooked = True
    return logits


def _copies(tensors: list[Any], dtype: torch.dtype) -> list[Any]:
    return [t if t is None else t.to(dtype, copy=True) for t in tensors]


class _After(torch.autograd.Function):
    """Puts the logits into the loss's graph, where they get no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, *tensors: Any) -> Logits:
        ctx.source = source
        ctx.set_materialize_grads(False)
        return Logits(source, _Formula(source.dtype), [])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        (x, weight, _), needs, rows = ctx.source.values(), ctx.needs_input_grad, as_matrix(grad)
        return (
            None,
            grad @ weight if needs[1] else None,
            rows.t() @ as_matrix(x) if needs[2] else None,
            rows.sum(0) if needs[3] else None,
        )
