"""One grouped GEMM behind the routes of weight gradients, which ask for a weight at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class WgradBatch:
    """Runs ``multiply(outs, accumulate)`` once each of the experts' gradients has been asked for.

    Until then, the tensors that :meth:`ask` returned hold no values.
    """

    def __init__(
        self, multiply: Callable[..., None], experts: int, shape: tuple[int, int], like: Tensor
    ) -> None:
        self._multiply, self._experts, self._shape = multiply, experts, shape
        self._empty = like.new_empty(0)
        self._asked: dict[int, tuple[Tensor, bool]] = {}
        self._suits = True

    def ask(self, expert: int, dtype: torch.dtype, addend: Any = None, out: Any = None) -> Tensor:
        """The ``Multiply`` of one expert. ``addend`` is ``out`` or nothing."""
        if out is None:
            out = self._empty.new_empty(self._shape, dtype=dtype)
        elif dtype.itemsize not in (2, 4) or not out.is_contiguous() or out.data_ptr() & 15:
            self._suits = False
        self._asked[expert] = out, addend is not None
        if len(self._asked) == self._experts:
            self._run([self._asked[n] for n in range(self._experts)])
        return out

    def _run(self, asked: list[tuple[Tensor, bool]]) -> None:
        if self._suits and len({(out.dtype, add) for out, add in asked}) == 1:
            self._multiply([out for out, _ in asked], asked[0][1])
            return
        stack = self._empty.new_empty(len(asked), *self._shape, dtype=torch.float32)
        self._multiply(stack, False)
        for (out, add), grad in zip(asked, stack, strict=True):
            (out.add_ if add else out.copy_)(grad)
