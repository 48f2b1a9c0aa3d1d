"""Kernels that only other lengths need never hold back a call, or the end of the process."""

import importlib.util
import subprocess
import sys
import threading
from concurrent.futures import wait
from functools import partial

import pytest

from lamina.kernels import compile_queue


@pytest.fixture
def queue(monkeypatch):
    """An empty queue with four threads."""
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    fresh = importlib.util.module_from_spec(compile_queue.__spec__)
    compile_queue.__spec__.loader.exec_module(fresh)
    yield fresh
    fresh._COMPILERS.shutdown()


def test_spare_kernels_come_last_unless_a_call_needs_them(queue):
    order, done = [], threading.Event()
    for key, slow, spare in ("spare", True, True), ("q", False, False), ("both", True, True):
        queue.add(key, slow, partial(order.append, key), spare)
    queue.add("both", True, partial(order.append, "both"))
    queue.add("q", False, partial(order.append, "q"), True)
    queue.add("last", False, done.set, True)
    queue.start()
    assert done.wait(60) and order == ["both", "q", "spare"]


def test_a_call_waits_for_no_spare_kernel(queue):
    began, release, ran = threading.Semaphore(0), threading.Event(), []

    def endless(ends_turn):
        if ends_turn:
            queue.end_turn()
        began.release()
        release.wait(60)

    for key in range(6):
        queue.add(key, True, partial(endless, key == 0), True)
    queue.start()
    assert began.acquire(timeout=60) and began.acquire(timeout=60)
    queue.add("needed", False, lambda: ran.append(threading.current_thread()))
    queue.start()
    queue.claim("needed")
    queue.claim(5)  # which the caller now compiles itself
    assert [future.done() for future in queue._started.values()] == [False, False, True]
    assert ran and ran != [threading.current_thread()]
    release.set()


def test_a_failure_does_not_stop_the_queue(queue):
    done = threading.Event()
    queue.add("bad", True, lambda: 1 / 0)
    queue.add("good", False, done.set)
    queue.start()
    assert done.wait(60)
    wait(queue._started.values())
    assert not queue._running and not queue._in_turn


def test_no_kernel_starts_once_the_process_is_ending():
    script = """if True:
        import concurrent.futures.thread, time
        from lamina.kernels import compile_queue

        def work():
            while not concurrent.futures.thread._shutdown:
                time.sleep(0.01)
            print("compiled")

        for key in range(50):
            compile_queue.add(key, True, work, True)
        compile_queue.start()
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, [b"compiled"], b"")
