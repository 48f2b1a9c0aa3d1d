"""Contenders in processes of their own, which answer each line of JSON with another.

Nothing here imports a framework.
"""

import json
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

Reply = dict[str, Any]
PATIENCE = 240
"""The seconds after which a request counts as hung."""


class Worker(NamedTuple):
    """A process that runs :func:`serve`, and what it has printed."""

    process: Any
    log: IO[str]

    def ask(self, *request: Any) -> Reply:
        """The reply, which has an ``error`` if the contender failed, died or hung."""
        timer = threading.Timer(PATIENCE, self.process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.write(f"{json.dumps(request)}\n".encode())
            if line := self.process.stdout.readline():
                return json.loads(line)
        finally:
            timer.cancel()
        status = self.process.wait()
        self.log.seek(0)
        last = "".join(self.log.read().strip().splitlines()[-1:])
        return {"error": f"its process ended with status {status}: {last}"}


def require(worker: Worker, *request: Any) -> Reply:
    """The reply. Raises if the contender failed, died or hung."""
    reply = worker.ask(*request)
    if "error" in reply:
        cause = f"{reply['error']}\n{reply.get('traceback', '')}".strip()
        raise RuntimeError(f"{' '.join(map(str, request))} failed: {cause}")
    return reply


@contextmanager
def started(module: str, *arguments: str, first: Sequence[Path] = ()) -> Iterator[Worker]:
    """Run the ``main`` of ``module``, with the folders ``first`` at the head of the path."""
    script = (
        f"import os, sys; sys.path[:0] = {list(map(str, first))!r}; "
        # From before any import, what libraries print goes to the error stream.
        "replies = os.fdopen(os.dup(1), 'w', 1); os.dup2(2, 1); "
        f"from {module} import main; main(replies)"
    )
    command, pipe = [sys.executable, "-c", script, *arguments], subprocess.PIPE
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        try:
            yield Worker(process, log)
        finally:
            process.kill()


def serve(
    answer: Callable[..., Reply], replies: IO[str], tidy: Callable[[], None] | None = None
) -> None:
    """Call ``answer`` with each request until the input ends, and ``tidy`` before each reply."""
    for line in sys.stdin:
        try:
            reply = answer(*json.loads(line))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            reply = {"error": cause, "traceback": traceback.format_exc(-5, chain=False)}
        try:
            if tidy is not None:
                tidy()
        finally:  # a broken CUDA context ends the process, and the cause must still be told
            print(json.dumps(reply), file=replies)
