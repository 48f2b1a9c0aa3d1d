"""A way for an opaque operator, which takes only tensors and constants, to reach an object."""

import itertools
import weakref
from typing import Any, Self

import torch

_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Handled:
    """An object that is named by a CPU tensor, so that many objects can share one compiled graph.

    A copy needs a handle of its own, so subclasses define ``__reduce__``.
    """

    def __init__(self) -> None:
        self.number = number = next(_NUMBERS)
        _OWNERS[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device="cpu")
        self.handle.owner = self  # type: ignore[attr-defined]  # a graph may outlive the module

    @classmethod
    def behind(cls, handle: torch.Tensor) -> Self:
        """The object whose ``handle`` this is."""
        return _OWNERS[int(handle)]
