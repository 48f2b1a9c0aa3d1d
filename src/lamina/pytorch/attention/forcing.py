"""Force an attention back end."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from lamina.common.errors import check_choice
from lamina.pytorch.attention.backends import NAMES
from lamina.pytorch.runtime.autocast_state import in_backward


class _Thread(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


class _Forced:
    @property
    def name(self) -> str:
        """This thread's choice. Autograd's own threads recompute under the latest block's."""
        name = _THREAD.name
        if name is None and not torch.compiler.is_compiling() and _OPEN and in_backward():
            return ["", *_OPEN.values()][-1]
        return name or ""


_THREAD, _OPEN, FORCED = _Thread(), dict[object, str](), _Forced()


def attention_backend(name: str) -> AbstractContextManager[None]:
    """Run this thread's attention on ``"hopper"``, ``"cudnn"``, ``"triton"`` or ``"reference"``.

    A call that the back end cannot take raises ``ValueError`` with its reason. Backward uses the
    back end of its forward, wherever it is called.
    """
    check_choice("attention_backend's name", name, NAMES)
    return forcing(name)


@contextmanager
def forcing(name: str) -> Iterator[None]:
    """Force ``name``, unchecked, or nothing if it is empty."""
    outer, _THREAD.name = _THREAD.name, name
    if block := None if torch.compiler.is_compiling() or in_backward() else object():
        _OPEN[block] = name
    try:
        yield
    finally:
        _THREAD.name = outer
        if block:
            del _OPEN[block]
