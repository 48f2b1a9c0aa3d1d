"""Continuous batching: which sequences take part in each step, and with which tokens."""

from bisect import bisect, insort
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from lamina.kernels.spec import ceil_div

PROMPT_TOKENS = 4096
"""The most prompt tokens in one step, which bounds the memory for activations."""
_LEAST_SHARED = 16
"""A shorter common start is not worth waiting a step for, unless the prompts are the same."""
_ROWS_PER_FREE_ROW = 16
"""A step that reads prompts holds up all the rest, so it waits until a few can start."""


class Request(NamedTuple):
    """One answer that is wanted. Sequences are named by the index of theirs."""

    prompt: list[int]
    new_tokens: int

    def pages(self, size: int) -> int:
        """The pages of the finished sequence, whose last token is never cached."""
        return ceil_div(len(self.prompt) + self.new_tokens - 1, size) if self.new_tokens else 0


class Fork(NamedTuple):
    """``target`` starts with the first ``length`` tokens of ``source``."""

    source: int
    target: int
    length: int


class Step(NamedTuple):
    """One pass through the model, which either reads prompts or gives each sequence a token."""

    forks: list[Fork]
    counts: dict[int, int]
    """The new tokens of each row. Rows without any come last."""
    prompt_tokens: list[int]
    speakers: list[int]
    """The sequences of the leading rows, for which this step chooses a token."""


class Room(NamedTuple):
    """What the cache holds. ``window`` is the narrowest that frees pages, if any does."""

    batch: int
    pages: int
    page_size: int
    window: int | None = None


@dataclass
class _Running:
    pages: list[int]
    """Numbers for those that it will have at its end; a shared page has one number."""
    fed: int = 0
    """The tokens that it has in the cache."""
    earliest: int = 0
    """Those that it had before its last step: a window has freed what only fewer would see."""


class Schedule:
    """First come, first served. A sequence starts once there is room for it to finish.

    A prompt that starts like that of a running sequence takes those keys from it.
    """

    def __init__(self, requests: Sequence[Request], room: Room) -> None:
        self.requests, self.room = requests, room
        self._waiting = deque(range(len(requests)))
        self._running: dict[int, _Running] = {}
        self._forks: list[Fork] = []  # these wait for their sources to read that far
        self._reading: list[int] = []
        self._decoding: list[int] = []  # in the order of the rows
        self._stopped: set[int] = set()
        self._sorted: list[tuple[list[int], int]] = []  # the running prompts, and their names
        self._holders, self._page_numbers = Counter[int](), count()

    def next_step(self) -> Step | None:
        """``None`` at the end. The previous step's tokens need not have been recorded yet."""
        finished = self._retire()
        self._admit(finished)
        step = Step([], {}, [], [])
        self._fork(step)
        for name in finished:  # they were still in the cache, to be forked
            self._sorted.pop(bisect(self._sorted, (self.requests[name].prompt, name)) - 1)
            del self._running[name]
        if self._reading:
            self._read_prompts(step)
        else:
            step.counts.update(dict.fromkeys(self._decoding, 1))
            step.speakers.extend(self._decoding)
        for name, new in step.counts.items():
            running = self._running[name]
            running.earliest, running.fed = running.fed, running.fed + new
        return step if step.counts else None

    def record(self, step: Step, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """The tokens that ``step`` chose, with their names. One after a :meth:`stop` is dropped."""
        pairs = zip(step.speakers, tokens, strict=False)
        return [(name, token) for name, token in pairs if name not in self._stopped]

    def stop(self, name: int) -> None:
        """End a sequence with the last token that was recorded for it."""
        self._stopped.add(name)

    def _retire(self) -> list[int]:
        """The last row fills each gap, so that the rest of the page table stays as it is."""
        finished, rows = [], self._decoding
        for row in reversed(range(len(rows))):
            name = rows[row]
            (prompt, new_tokens), running = self.requests[name], self._running[name]
            if running.fed - len(prompt) + 1 == new_tokens or name in self._stopped:
                finished.append(name)
                rows[row] = rows[-1]
                rows.pop()
                self._holders.subtract(running.pages)
        if finished:
            self._holders = +self._holders
        return finished

    def _admit(self, finished: list[int]) -> None:
        room = self.room
        free = room.batch - len(self._running) + len(finished)
        if not self._reading and free < min(room.batch // _ROWS_PER_FREE_ROW, len(self._waiting)):
            return
        unread = sum(len(self.requests[n].prompt) - self._running[n].fed for n in self._reading)
        while self._waiting and free and unread < PROMPT_TOKENS:
            name = self._waiting[0]
            request, fork = self.requests[name], max(self._sources(name), key=_length, default=None)
            shared = fork.length if fork else 0
            pages = self._running[fork.source].pages[: shared // room.page_size] if fork else []
            own = request.pages(room.page_size) - len(pages)
            if len(self._holders) + own + sum(p not in self._holders for p in pages) > room.pages:
                return
            pages += islice(self._page_numbers, own)
            self._running[name] = _Running(pages, earliest=shared)
            self._holders.update(pages)
            insort(self._sorted, (request.prompt, self._waiting.popleft()))
            free, unread = free - 1, unread + len(request.prompt) - shared
            if fork is None:
                self._reading.append(name)
            else:
                self._forks.append(fork)

    def _sources(self, name: int) -> Iterator[Fork]:
        """The prompts that share most with one are its neighbours in sorted order."""
        prompt, window = self.requests[name].prompt, self.room.window
        place = bisect(self._sorted, (prompt, name))
        for other, source in self._sorted[max(place - 1, 0) : place + 1]:
            most = min(len(prompt) - 1, len(other))  # the last token has to give its logits
            least = max(min(_LEAST_SHARED, len(prompt) - 1), 1)
            if most < least or prompt[:least] != other[:least]:
                continue
            length = int(np.append(np.equal(prompt[:most], other[:most]), False).argmin())
            if window is None or self._running[source].earliest <= max(length, window):
                yield Fork(source, name, length)

    def _fork(self, step: Step) -> None:
        """A source comes before its targets, so a chain of them starts in one step."""
        waiting, self._forks = self._forks, []
        for fork in waiting:
            source, target = self._running[fork.source], self._running[fork.target]
            if source.fed < fork.length:
                self._forks.append(fork)
                continue
            target.fed = fork.length
            self._reading.append(fork.target)
            step.forks.append(fork)

    def _read_prompts(self, step: Step) -> None:
        paused, reading, self._reading = list(self._decoding), self._reading, []
        for name in reading:
            prompt, fed = self.requests[name].prompt, self._running[name].fed
            chunk = prompt[fed : fed + PROMPT_TOKENS - len(step.prompt_tokens)]
            step.prompt_tokens.extend(chunk)
            step.counts[name] = len(chunk)
            (step.speakers if fed + len(chunk) == len(prompt) else self._reading).append(name)
        step.counts.update(dict.fromkeys(paused, 0))
        self._decoding += step.speakers


def _length(fork: Fork) -> int:
    return fork.length
