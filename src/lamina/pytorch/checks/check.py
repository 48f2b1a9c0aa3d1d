"""The record that describes one comparison of a kernel with its reference."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from lamina.pytorch.runtime.dispatch import Dispatch

Results = Sequence[torch.Tensor | None]


class Check(NamedTuple):
    """``run(device)`` returns the kernels' results and the references', in the same order."""

    name: str
    run: Callable[[torch.device], tuple[Results, Results]]
    tolerance: float
    """The largest relative error, by Frobenius norm, that any one result may have."""
    oldest: tuple[int, int] = (8, 0)
    newest: tuple[int, int] = (99, 0)

    def suits(self, capability: tuple[int, int]) -> bool:
        """Whether the kernel is meant for GPUs of this compute capability."""
        return self.oldest <= capability <= self.newest

    def error(self, device: torch.device) -> float:
        """The worst relative error of any result; infinite if one holds a NaN."""
        worst = 0.0
        for actual, expected in zip(*self.run(device), strict=True):
            if actual is None and expected is None:
                continue
            if actual is None or expected is None or actual.shape != expected.shape:
                return float("inf")
            actual, expected = actual.double(), expected.double()
            error = (actual - expected).norm() / expected.norm().clamp(min=1e-300)
            worst = max(worst, error.nan_to_num(float("inf"), float("inf")).item())
        return worst


Pick = Callable[[Dispatch[..., Any]], Any]
SIDES: tuple[Pick, Pick] = attrgetter("kernel"), attrgetter("reference")
"""Each picks one side of a function that has a kernel and a reference."""
