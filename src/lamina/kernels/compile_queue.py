"""Compile kernels side by side, before their first launch.

Only a compilation's first stage, which makes IR from Python, needs the GIL. Sharing it would hold
back every kernel until the last one's first stage had ended. So those stages take turns, once the
caller has named all its kernels, and the slow kernels go first.

A spare kernel is one that only other lengths need. It starts when no other one wants a turn and
half of the threads are free, and no other one waits for it. Nothing starts once Python is exiting.
"""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple


class _Job(NamedTuple):
    spare: bool
    quick: bool
    work: Callable[[], None]


_THREADS = min(os.cpu_count() or 1, 12)
_COMPILERS = ThreadPoolExecutor(_THREADS, "lamina-compile")
_LOCK, _THREAD = threading.Lock(), threading.local()
_named: dict[Hashable, _Job] = {}
_waiting: dict[Hashable, _Job] = {}
_started: dict[Hashable, Future[None]] = {}
_running: set[Hashable] = set()
_in_turn: dict[Hashable, _Job] = {}
_hashing: list[Future[str]] = []


def prepare() -> None:
    """Start on the hash of Triton's 400 MB of files, which every compilation needs first."""
    if not _hashing:
        from triton.compiler import code_generator
        from triton.runtime.cache import triton_key

        # Triton 3.6 swaps the process's warning filters at every node that it visits. From another
        # thread, that loses the program's own filters and warnings.
        quiet = {"catch_warnings": nullcontext, "simplefilter": lambda *_: None}
        vars(code_generator)["warnings"] = SimpleNamespace(**vars(warnings) | quiet)
        _hashing.append(_COMPILERS.submit(triton_key))


def add(key: Hashable, slow: bool, work: Callable[[], None], spare: bool = False) -> None:
    """Name a compilation, for the next :func:`start`. It stays spare only if it always was."""
    with _LOCK:
        known = _named.get(key) or _waiting.get(key)
        if key not in _started and (known is None or known.spare > spare):
            _waiting.pop(key, None)
            _named[key] = _Job(spare, not slow, work)


def start() -> None:
    """Let the compilations that have been named take their turns."""
    with _LOCK:
        _waiting.update(_named)
        _named.clear()
    _next_turn()


def claim(key: Hashable) -> None:
    """Start the other compilations. Wait for this one if it is running, and otherwise drop it."""
    wait(_hashing)  # or each would work it out again
    with _LOCK:
        _named.pop(key, None)
        _waiting.pop(key, None)
        compiling = _started.get(key)
    start()
    if compiling is not None:
        wait([compiling])  # if it fails, so does the caller's own attempt


def _next_turn() -> None:
    with _LOCK, suppress(RuntimeError):  # which is how the pool refuses work at exit
        if not _waiting:
            return
        key, job = min(_waiting.items(), key=lambda entry: entry[1][:2])
        if any(other.spare <= job.spare for other in _in_turn.values()):
            return
        if len(_running) < (max(_THREADS // 2, 1) if job.spare else max(_THREADS, 2)):
            _started[key] = _COMPILERS.submit(_run, key, job.work)
            _in_turn[key] = _waiting.pop(key)
            _running.add(key)


def _run(key: Hashable, work: Callable[[], None]) -> None:
    _THREAD.key = key
    try:
        wait(_hashing)
        work()
    finally:
        with _LOCK:
            _running.remove(key)
        end_turn()


def end_turn() -> None:
    """Let the next compilation begin, if this thread runs one of the queue's."""
    if hasattr(_THREAD, "key"):
        with _LOCK:
            _in_turn.pop(_THREAD.key, None)
        _next_turn()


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
