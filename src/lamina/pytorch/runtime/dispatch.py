"""The choice between a kernel and its reference in plain PyTorch."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from lamina.pytorch.runtime.device import runs_kernels

P = ParamSpec("P")
R = TypeVar("R")


class Dispatch(Generic[P, R]):
    """Calls ``kernel`` if Triton can read the first argument, and otherwise ``reference``."""

    def __init__(self, reference: Callable[P, R], kernel: Callable[P, R]) -> None:
        self.reference, self.kernel = reference, kernel

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.kernel if runs_kernels(first) else self.reference)(*args, **kwargs)


def kernel_for(reference: Callable[P, R]) -> Callable[[Callable[P, R]], Dispatch[P, R]]:
    """Decorate a launcher that has the contract of ``reference``."""
    return lambda kernel: Dispatch(reference, kernel)
