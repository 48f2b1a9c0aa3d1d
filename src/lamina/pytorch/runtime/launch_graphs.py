"""One launch for a whole launch list, while its tensors keep coming back to the same addresses.

From step to step PyTorch's allocator hands out the same blocks in the same order. A CUDA graph that
is looked up by every address it uses is then as safe as the launches themselves.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from lamina.pytorch.runtime.autocast_state import in_backward

PLAIN_RUNS = 8
"""The runs on one set of addresses before their capture, which costs what so many graphs save."""
_MOST_SETS = 16384
"""The sets of addresses that all launch lists together remember."""
_NEVER = -(2**62)
_NO_SYNC = ("torch.utils.data.", "torch._inductor.")
_owners: list["LaunchGraphs"] = []
"""The owner of each set."""


class LaunchGraphs(dict[tuple[int, ...], Any]):
    """For each set of addresses, the number of its runs so far, or its graph."""

    def run(self, addresses: tuple[int, ...], issue: Callable[..., None], *arguments: Any) -> None:
        """``issue(*arguments)``, which launches on ``addresses`` and does nothing else."""
        found = self.get(addresses, 0)
        if torch._C._cuda_isCurrentStreamCapturing():
            return issue(*arguments)
        if found.__class__ is int:
            if not found:
                _make_room(self)
            found = found + 1 if found < PLAIN_RUNS else _graph_or_count(partial(issue, *arguments))
            self[addresses] = found
            if found.__class__ is int:
                return issue(*arguments)
        found.launch(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def _make_room(owner: LaunchGraphs) -> None:
    if len(_owners) >= _MOST_SETS:
        stale, _owners[:] = _owners[:], []
        for graphs in stale:
            graphs.clear()
    _owners.append(owner)


def _graph_or_count(work: Callable[[], None]) -> Any:
    """A graph of ``work``; or, with nothing launched, the count of runs to go on from."""
    own = threading.get_ident()
    if any(_may_sync(frame) for n, frame in sys._current_frames().items() if n != own):
        return 1
    try:
        return _capture(work)
    except Exception:  # if the launches themselves are at fault, they raise again when they run
        return _NEVER


def _may_sync(top: FrameType) -> bool:
    """Whether another thread may wait for the whole device, which CUDA refuses during a capture."""
    if top.f_code.co_name == "_engine_run_backward" and in_backward():
        return False  # it waits for this one
    scopes = [frame.f_globals for frame, _ in walk_stack(top)]
    return any("torch" in s and not s.get("__name__", "").startswith(_NO_SYNC) for s in scopes)


def _capture(work: Callable[[], None]) -> Any:
    from lamina.vendor.cuda_graph import Graph

    return Graph(work, _on_stream)


def launch_graphs() -> LaunchGraphs | None:
    """Graphs for one launch list, unless the driver's bindings are missing."""
    return LaunchGraphs() if _has_driver() else None


@cache
def _has_driver() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def _on_stream(stream: int) -> Any:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream))
