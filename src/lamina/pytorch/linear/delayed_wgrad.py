"""``delay_wgrad_compute``: backward keeps the weight gradients' GEMMs for ``backward_dw``."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.pytorch.linear.main_grad import MainGrads, Multiply

Job = tuple[Any, MainGrads | None, int, Multiply]
Backlog = deque[list[Job]]
"""For each backward pass through a module, oldest first, the GEMMs that it left."""


class DelayedGrads(NamedTuple):
    """One call's route for weight gradients, with the methods of :class:`MainGrads`."""

    weights: Sequence[Any]
    main_grads: MainGrads | None
    backlog: Backlog
    jobs: list[Job]

    def stand_ins(self) -> list[Any]:
        """Tensors without storage that ask for the gradients.

        The weights stay out of the graph, so their hooks fire only once there is a gradient.
        """
        return [
            torch.empty((), dtype=w.dtype, device=w.device).expand(w.shape).requires_grad_()
            if w.requires_grad
            else None
            for w in self.weights
        ]

    def only(self, index: int) -> "DelayedGrads":
        """The route for a chain that has just this weight."""
        main_grads = self.main_grads and self.main_grads.only(index)
        return self._replace(weights=(self.weights[index],), main_grads=main_grads)

    def check(self) -> None:
        """Raise unless the gradients have somewhere to go."""
        if self.main_grads is not None:
            self.main_grads.check()

    def receive(self, index: int, multiply: Multiply) -> None:
        """Keep the GEMM, and with it its operands."""
        if not self.jobs:
            self.backlog.append(self.jobs)
        self.jobs.append((self.weights[index], self.main_grads, index, multiply))


def run_oldest(backlog: Backlog) -> None:
    """Run the GEMMs of the oldest backward pass, if there is one."""
    jobs = backlog.popleft() if backlog else []
    weights, grads = [], []
    with torch.no_grad(), torch._C._DisableAutocast():
        while jobs:
            weight, main_grads, index, multiply = jobs.pop()
            grad = main_grads.receive(index, multiply) if main_grads else multiply(weight.dtype)
            if grad is not None:
                weights.append(weight)
                grads.append(grad)
    if weights:  # through autograd, which reaches the pieces of a stacked weight, and runs hooks
        torch.autograd.backward(weights, grads)
