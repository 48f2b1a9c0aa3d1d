"""First values for a tensor-parallel shard, where no tracker has a stream for each rank."""

from typing import NamedTuple

import torch

from lamina.pytorch.module.parameters import Initializer, fill
from lamina.pytorch.runtime.rng import draw_seed


class ShardDraw(NamedTuple):
    """A rank's own stream. Its seed takes one draw from the default generator, on every rank."""

    initialize: Initializer
    seed: int
    rank: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def new(cls, weight: torch.Tensor, initialize: Initializer, rank: int) -> "ShardDraw":
        """The stream that is to fill ``weight``."""
        return cls(initialize, int(draw_seed(weight.device)), rank, weight.dtype, weight.device)

    def apply(self, weight: torch.Tensor) -> None:
        """Fill ``weight``, and leave the default generators as they were."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(self.seed + self.rank)
            torch.default_generator.manual_seed(self.seed + self.rank)
            self.initialize(weight)

    @torch.no_grad()
    def redo(self, weight: torch.Tensor, rank: int) -> None:
        """Give ``weight`` the values of ``rank``, unless it has been changed since it was drawn."""
        drawn = weight.clone()
        fill(drawn, self._copy_into)
        if torch.equal(*(t.to_local() if hasattr(t, "to_local") else t for t in (drawn, weight))):
            fill(weight, self._replace(rank=rank)._copy_into)

    def _copy_into(self, weight: torch.Tensor) -> None:
        """The weight may have been moved, converted or quantized since."""
        values = torch.empty(weight.shape, dtype=self.dtype, device=self.device)
        self.apply(values)
        weight.copy_(values)
