"""One launch for a whole launch list, while its tensors keep coming back to the same addresses.

From step to step PyTorch's allocator hands out the same blocks in the same order. A CUDA graph that
is looked up by every address it uses is then as safe as the launches themselves.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

PLAIN_RUNS = 8
"""The runs on one set of addresses before their capture, which costs what so many graphs save."""
_MOST_SETS = 1024


class LaunchGraphs(dict[tuple[int, ...], Any]):
    """For each set of addresses, the number of its runs so far, or its graph."""

    def run(self, addresses: tuple[int, ...], issue: Callable[..., None], *arguments: Any) -> None:
        """``issue(*arguments)``, which launches on ``addresses`` and does nothing else."""
        found = self.get(addresses, 0)
        if torch._C._cuda_isCurrentStreamCapturing():
            return issue(*arguments)
        if found.__class__ is int:
            if len(self) >= _MOST_SETS:
                self.clear()
            if found < PLAIN_RUNS:
                self[addresses] = found + 1
                return issue(*arguments)
            from lamina.vendor.cuda_graph import Graph

            found = self[addresses] = Graph(lambda: issue(*arguments), _on_stream)
        found.launch(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def launch_graphs() -> LaunchGraphs | None:
    """Graphs for one launch list, unless the driver's bindings are missing."""
    return LaunchGraphs() if _has_driver() else None


@cache
def _has_driver() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def _on_stream(stream: int) -> Any:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream))
