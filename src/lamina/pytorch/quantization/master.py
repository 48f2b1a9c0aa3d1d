"""When a quantized weight needs a master copy, in which updates below FP8's spacing add up."""

from itertools import count
from typing import Self

import torch
from torch import Tensor

_GRADIENT_NUMBERS = count()
_ONE_OFF_UPDATES = 2
"""So many changes to a frozen weight, such as merging an adapter and undoing that, need no copy."""


class Master:
    """The copy, which a weight shares with aliases such as ``weight.data``, and what decides it."""

    _frozen, _was_read, _updates = False, False, 0
    shown = False
    """Whether a caller has been given a field, and so may write to the bytes."""
    rounded: Tensor | None = None
    """If a caller may write to the bytes, what they held when they last agreed with the copy."""

    def __init__(self, values: Tensor | None = None) -> None:
        self.values, self._trains = values, False
        self.external = False
        """Whether the bytes lie in a caller's buffer, to which the caller writes."""
        self._gradient: tuple[int, int] | None = None
        """Names the weight's gradient as it now stands, and so the step."""
        self._read_with: tuple[int, int] | None = None

    @property
    def is_exposed(self) -> bool:
        """Whether a caller may write to the bytes."""
        return self.shown or self.external

    def drop(self) -> None:
        """The bytes are all that is known of the values."""
        self.values = self.rounded = None

    def follow(self, stored: Tensor) -> None:
        """Take each of the ``stored`` values that a caller has written, and keep the others."""
        assert self.values is not None and self.rounded is not None
        values, stored = self.values.data, stored.view(self.values.shape)
        torch.where(stored == self.rounded, values, stored, out=values)
        self.rounded.copy_(stored)

    def observe(self, alias: Tensor) -> Self:
        """Learn whether the weight trains, if ``alias`` is the parameter itself."""
        if isinstance(alias, torch.nn.Parameter) or (alias.requires_grad and alias.is_leaf):
            self._trains, self._gradient = alias.requires_grad, None
            self._frozen = not alias.requires_grad
            if (grad := alias.grad) is not None and not grad.is_inference():
                number = vars(grad).setdefault("_lamina_number", next(_GRADIENT_NUMBERS))
                self._gradient = number, grad._version
        return self

    def note_read(self) -> None:
        """An operator has read the weight."""
        self._read_with, self._was_read = self._gradient, True

    def note_write(self) -> None:
        """The weight has new values."""
        self._read_with, self._was_read = None, False

    def is_needed(self, overwrites: bool) -> bool:
        """Whether a change in place is an update of a weight that trains, or one of many updates of
        a weight without a gradient, as in a moving average.

        One that ``overwrites`` is an update only after a read with the same gradient, as in
        ``w.copy_(w - lr * w.grad)``. Otherwise its values are kept elsewhere, or are first values.
        """
        if self.external and overwrites:
            return False
        idle = self._gradient is None or torch.is_inference_mode_enabled()
        if self._frozen or (self._trains and idle):
            self._updates = 0 if overwrites and not self._was_read else self._updates + 1
            if self._updates > _ONE_OFF_UPDATES:
                return True
        if self._gradient is None:
            return self._trains and not (overwrites or torch.is_inference_mode_enabled())
        return self._trains and (not overwrites or self._read_with == self._gradient)
