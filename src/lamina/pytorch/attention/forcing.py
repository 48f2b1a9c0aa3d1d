"""Force an attention back end."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from lamina.common.errors import check_choice
from lamina.pytorch.primitives.backends import NAMES


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = ""


FORCED = _Forced()


def attention_backend(name: str) -> AbstractContextManager[None]:
    """Run the block's attention on ``"hopper"``, ``"cudnn"``, ``"triton"`` or ``"reference"``.

    A call that the back end cannot take raises ``ValueError`` with its reason. Backward uses the
    back end of its forward, wherever it is called.
    """
    check_choice("attention_backend's name", name, NAMES)
    return _forcing(name)


@contextmanager
def _forcing(name: str) -> Iterator[None]:
    outer, FORCED.name = FORCED.name, name
    try:
        yield
    finally:
        FORCED.name = outer
