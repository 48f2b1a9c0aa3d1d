"""Compile kernels side by side, before their first launch.

Only a compilation's first stage, which makes IR from Python, needs the GIL. Sharing it would hold
back every kernel until the last one's first stage had ended. So those stages take turns, once the
caller has named all its kernels, and the slow kernels go first.
"""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from triton.runtime.cache import triton_key

_COMPILERS = ThreadPoolExecutor(min(os.cpu_count() or 1, 12), "lamina-compile")
_TURNS = ThreadPoolExecutor(1, "lamina-compile-turns")
_LOCK, _THREAD = threading.Lock(), threading.local()
_named: dict[Hashable, tuple[bool, Callable[[], None]]] = {}
_queued: dict[Hashable, Future[Future[None]]] = {}
_hashing: list[Future[str]] = []


def prepare() -> None:
    """Start on the hash of Triton's 400 MB of files, which every compilation needs first."""
    if not _hashing:
        _hashing.append(_COMPILERS.submit(triton_key))


def add(key: Hashable, slow: bool, work: Callable[[], None]) -> None:
    """Name a compilation. It starts with the next :func:`claim` of another key."""
    with _LOCK:
        if key not in _queued:
            _named.setdefault(key, (slow, work))


def claim(key: Hashable) -> None:
    """Start the other compilations. Wait for this one if it is running, and otherwise drop it."""
    wait(_hashing)  # or each would work it out again
    with _LOCK:
        _named.pop(key, None)
        for other in sorted(_named, key=lambda other: not _named[other][0]):
            _queued[other] = _TURNS.submit(_take_turn, _named.pop(other)[1])
        turn = _queued.pop(key, None)
    if turn is not None and not turn.cancel():
        wait([turn.result()])  # if it fails, so does the caller's own attempt


def _take_turn(work: Callable[[], None]) -> Future[None]:
    ended = threading.Event()

    def run() -> None:
        _THREAD.ended = ended
        work()

    compiling = _COMPILERS.submit(run)
    compiling.add_done_callback(lambda _: ended.set())
    ended.wait()
    return compiling


def end_turn() -> None:
    """Let the next compilation begin, if this thread runs one of the queue's."""
    if hasattr(_THREAD, "ended"):
        _THREAD.ended.set()


def end_turn_after_ir(
    kernel: Any, device: Hashable, beside: Callable[[Any], object] | None
) -> None:
    """Make the compilations of ``kernel`` end their turns as soon as they can.

    Another thread then calls ``beside`` with the source of this thread's, and may fail.
    """
    _THREAD.beside = beside
    kernel.device_caches[device]  # the first lookup sets ASTSource
    if not hasattr(kernel.ASTSource, "ends_turn"):
        kernel.ASTSource = _ending_turn(kernel.ASTSource)


@cache
def _ending_turn(source: Any) -> type:
    def make_ir(self: Any, *arguments: Any, **keywords: Any) -> Any:
        module = source.make_ir(self, *arguments, **keywords)
        if beside := getattr(_THREAD, "beside", None):
            _COMPILERS.submit(beside, self)
        end_turn()
        return module

    return type(source.__name__, (source,), {"make_ir": make_ir, "ends_turn": True})
