"""Delayed scaling's update."""

from collections.abc import Sequence

import torch

from lamina.common.precision import ScaleRule
from lamina.common.recipe import Recipe
from lamina.kernels.scales import LONGEST, update_scales_spec
from lamina.pytorch.primitives import twins
from lamina.pytorch.primitives.twins.scales import Slots
from lamina.pytorch.runtime.launch import launch


class ScaleUpdate(twins.ScaleUpdate):
    """One launch for all slots, through a table of their addresses."""

    def __init__(self, slots: Sequence[Slots], rule: ScaleRule, recipe: Recipe | None) -> None:
        super().__init__(slots, rule, recipe)
        rows = [
            [history.data_ptr() + 4 * n, scales.data_ptr() + 4 * n, history.stride(0), backward]
            for scales, history, backward in slots
            for n in range(len(scales))
        ]
        device = slots[0][0].device
        table = torch.tensor(rows, device="cpu", pin_memory=device.type == "cuda")
        self._pinned = table  # a captured graph would copy from it again
        self._table = table.to(device, non_blocking=True)

    def __call__(self, forward: bool, backward: bool) -> None:
        """Update the slots of the directions named."""
        if self.rule.custom or self.rule.length > LONGEST:
            super().__call__(forward, backward)
        else:
            launch(update_scales_spec(len(self._table), self.rule, forward, backward), self._table)
