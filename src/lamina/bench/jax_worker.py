"""The PyTorch side of ``lamina bench jax``, in a process of its own, as a user would run it.

Its argument is the layer's shape. Each line of its input names a contender of ``lamina bench
layer`` and a number of calls, and it answers with the milliseconds of one.
"""

import json
import sys
from functools import cache
from typing import IO

import torch

from lamina.bench import timing
from lamina.bench.layer import Contender
from lamina.bench.layer_peers import Workload
from lamina.bench.workers import serve


def main(replies: IO[str]) -> None:
    """Serve turns until the input ends."""
    shape, on_gpu = Workload(*json.loads(sys.argv[1])), torch.cuda.is_available()
    x, grad = torch.randn(2, *shape[:3], device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16)

    @cache
    def settled(name: str) -> timing.Step:
        """The step, once its scales and its replays are those of a long run."""
        step = Contender(name, shape, x.requires_grad_(), grad).step
        for _ in range(20 if on_gpu else 1):
            step()
        return step

    def wait(_: object) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    serve(lambda name, calls: {"ms": timing.wall_turn(settled(name), wait, calls)}, replies)
