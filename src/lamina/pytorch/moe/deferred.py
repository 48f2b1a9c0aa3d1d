"""Gradients that are computed only inside the cast of the experts' GEMM that they go to.

A block of experts is a chain of separate calls, whose gradients would each be written in 16 bits
and read again. FP8 cannot cross an autograd edge, so what crosses is the way to compute them.
"""

import weakref
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lamina.pytorch.fused.activation import activate_backward
from lamina.pytorch.matmul.grouped import Rows
from lamina.pytorch.moe.gate import Gate, weighted_gate
from lamina.pytorch.moe.routing import gather
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.autocast_state import in_backward
from lamina.pytorch.runtime.operator import is_traced


def materialize(rows: Rows, dtype: torch.dtype) -> Tensor:
    """The matrix that ``rows`` describes."""
    if rows.origins is not None:
        return gather(rows.x, rows.origins, rows.slots, rows.weights, dtype)
    if rows.activation is None:
        return rows.x
    if rows.source is None:
        return weighted_gate(rows.x, cast(Tensor, rows.weights), None, Gate(rows.activation, 0))[0]
    return activate_backward(rows.x, rows.source, rows.activation, plain(dtype)).plain


class _Promise:
    def __init__(self, rows: Rows, dtype: torch.dtype) -> None:
        self._rows, self._dtype = rows, dtype
        tensors = (t for t in rows if isinstance(t, Tensor))
        self._versions = [(t, t._version) for t in tensors if not t.is_inference()]

    def rows(self) -> Rows:
        if any(tensor._version != version for tensor, version in self._versions):
            raise RuntimeError(
                "a gradient that GroupedLinear has yet to read, or a tensor that it comes from, "
                "was modified in place during backward; clone GroupedLinear's output to allow that"
            )
        return self._rows

    def keep(self) -> Tensor:
        self._rows, self._versions = Rows(materialize(self.rows(), self._dtype)), []
        return self._rows.x


class _Deferred(Tensor):
    """To a hook, a sum of gradients or any other reader, this is the gradient itself."""

    promise: _Promise

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor._is_view:  # which an operator asks of its results
            return False
        args, kwargs = tree_map_only(cls, lambda t: t.promise.keep(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(func, types, args, kwargs)


def offer_cast(y: Tensor, unit: int) -> None:
    """Say that the gradient of ``y`` goes to a cast, which pads its width to a multiple."""
    if not is_traced(y) and y.grad_fn is not None:
        y.grad_fn.cast_units = {_stream(y): unit}  # type: ignore[attr-defined]


def cast_unit(x: Tensor) -> int:
    """What was offered for ``x``, or 0. Autograd could not carry a promise to another stream."""
    return 0 if is_traced(x) else getattr(x.grad_fn, "cast_units", {}).get(_stream(x), 0)


def _stream(x: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0


def defer(rows: Rows, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """``rows`` as a gradient. If it outlives the backward pass, it has its values by then."""
    if not in_backward() or is_traced(rows.x):
        return materialize(rows, dtype)
    tensor: Any = Tensor._make_wrapper_subclass(_Deferred, shape, dtype=dtype, device=rows.x.device)
    tensor.promise = _Promise(rows, dtype)
    settle = partial(_settle, weakref.ref(tensor.promise))
    torch.autograd.Variable._execution_engine.queue_callback(settle)
    return tensor


def _settle(promise: Any) -> None:
    if (alive := promise()) is not None:
        alive.keep()


def rows_of(grad: Tensor) -> Rows:
    """A gradient as a cast takes it."""
    return grad.promise.rows() if isinstance(grad, _Deferred) else Rows(grad)
