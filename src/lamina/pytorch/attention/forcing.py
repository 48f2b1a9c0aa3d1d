"""Force an attention back end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from lamina.common.errors import check_choice
from lamina.pytorch.attention.backends import NAMES


@dataclass
class _Forced:
    """One for the whole process: on a GPU, autograd recomputes activations on its own thread."""

    name: str = ""


FORCED = _Forced()


def attention_backend(name: str) -> AbstractContextManager[None]:
    """Run the block's attention on ``"hopper"``, ``"cudnn"``, ``"triton"`` or ``"reference"``.

    A call that the back end cannot take raises ``ValueError`` with its reason. Backward uses the
    back end of its forward, wherever it is called. The choice holds for every thread.
    """
    check_choice("attention_backend's name", name, NAMES)
    return forcing(name)


@contextmanager
def forcing(name: str) -> Iterator[None]:
    """Force ``name``, unchecked, or nothing if it is empty."""
    outer, FORCED.name = FORCED.name, name
    try:
        yield
    finally:
        FORCED.name = outer
