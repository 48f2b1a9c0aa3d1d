"""One grouped GEMM behind the routes of weight gradients, which ask for a weight at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from lamina.pytorch.linear.weight_grad import MainGrads, WeightGradMode
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.operator import is_traced


def weight_grads(
    multiply: Callable[..., None],
    like: Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stacked: bool,
    traced: bool,
    mode: WeightGradMode,
    read: Sequence[Operand],
) -> Sequence[Any]:
    """What autograd gets for each weight, of a stack of ``shape`` or for the ``stacked`` whole.

    ``multiply(outs, accumulate)`` is the GEMM, which reads the user's tensors ``read``.
    """
    if mode is None and (stacked or not traced):  # a traced operator may return no views
        stack = like.new_empty(shape, dtype=dtype)
        multiply(stack, False)
        # Unlike the slices of unbind, these are not views to autograd, which saves host time.
        sizes = [shape[1]] * shape[0]
        return (stack,) if stacked else stack.flatten(0, 1).unsafe_split_with_sizes(sizes)
    if stacked:
        batch = _Batch(lambda outs, add: multiply(outs[0], add), 1, shape, like)
    else:
        batch = _Batch(multiply, shape[0], shape[1:], like)
    if isinstance(mode, MainGrads):
        claims = map(mode.claim, range(batch.count))
        batch.run([(out, not overwrite) for out, overwrite in claims])
        return _receipts(mode)
    asks = [partial(batch.ask, n) for n in range(batch.count)]
    return [mode.receive(n, ask, read) if mode else ask(dtype) for n, ask in enumerate(asks)]


def _receipts(mode: MainGrads) -> list[Any]:
    """Those whose values do not matter share their memory."""
    receipts, blank = list[Any](), None
    for index, weight in enumerate(mode.weights):
        unread = "grad_added_to_main_grad" in vars(weight) and not vars(weight).get(
            "zero_out_wgrad"
        )
        if index in mode.unasked:
            receipts.append(None)
        elif unread and blank is not None:
            weight.grad_added_to_main_grad = True
            receipts.append(blank.detach())
        else:
            receipts.append(mode.receipt(index))
            blank = receipts[-1] if unread else blank
    return receipts


class _Batch:
    """Runs ``multiply`` once each of ``count`` gradients has been asked for.

    Until then, the tensors that :meth:`ask` returned hold no values.
    """

    def __init__(
        self, multiply: Callable[..., None], count: int, shape: tuple[int, ...], like: Tensor
    ) -> None:
        self._multiply, self.count, self._shape = multiply, count, shape
        self._empty = like.new_empty(0)
        self._asked: dict[int, tuple[Tensor, bool]] = {}

    def ask(self, index: int, dtype: torch.dtype, addend: Any = None, out: Any = None) -> Tensor:
        """The ``Multiply`` of one weight. ``addend`` is ``out`` or nothing."""
        out = self._empty.new_empty(self._shape, dtype=dtype) if out is None else out
        self._asked[index] = out, addend is not None
        if len(self._asked) == self.count:
            self.run([self._asked[n] for n in range(self.count)])
        return out

    def run(self, asked: list[tuple[Tensor, bool]]) -> None:
        """Write each gradient to its tensor, or add it."""
        kinds = {(out.dtype, add, out.is_contiguous()) for out, add in asked}
        (dtype, add, contiguous), outs = next(iter(kinds)), [out for out, _ in asked]
        wide = torch.promote_types(self._empty.dtype, torch.float32)
        aligned = is_traced(self._empty) or gcd(*map(Tensor.data_ptr, outs)) % 16 == 0
        if len(kinds) == 1 and contiguous and aligned and dtype.itemsize <= wide.itemsize:
            self._multiply(outs, add)
            return
        stack = self._empty.new_empty(len(asked), *self._shape, dtype=wide)
        self._multiply(stack, False)
        for (out, add), grad in zip(asked, stack, strict=True):
            (out.add_ if add else out.copy_)(grad)
