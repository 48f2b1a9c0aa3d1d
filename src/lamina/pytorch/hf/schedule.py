"""Continuous batching: which sequences take part in each step, and with which tokens."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lamina.kernels.spec import ceil_div

PROMPT_TOKENS = 4096
"""The most prompt tokens in one step, which bounds the memory for activations."""


class Step(NamedTuple):
    """One pass through the model. Sequences are named by the index of their prompt."""

    counts: dict[int, int]
    """The new tokens of each row. Rows that continue come first, then those that read a prompt."""
    earlier_rows: list[int]
    """For each row that continues, the row of the previous step that chose its token."""
    prompt_tokens: list[int]
    speakers: list[int]
    """The sequences of the leading rows, for which this step chooses a token."""


def pages_needed(prompt: Sequence[int], new_tokens: int, page_size: int) -> int:
    """The pages of a finished sequence, whose last token is never cached."""
    return ceil_div(len(prompt) + new_tokens - 1, page_size)


class Schedule:
    """First come, first served. A sequence starts once there is room for it to finish."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        stop_tokens: Collection[int],
        batch: int,
        pool: tuple[int, int],
    ) -> None:
        self.prompts, self.new_tokens, self.stop_tokens = prompts, new_tokens, stop_tokens
        self.batch, (self.free_pages, page_size) = batch, pool
        self.needs = [pages_needed(prompt, new_tokens, page_size) for prompt in prompts]
        self.outputs: list[list[int]] = [[] for _ in prompts]
        self._waiting = deque(range(len(prompts)))
        self._fed: dict[int, int] = {}  # the tokens given to each running sequence, in row order
        self._stopped: set[int] = set()

    def next_step(self) -> Step | None:
        """``None`` at the end. The previous step's tokens need not have been recorded yet."""
        step = Step({}, [], [], [])
        for row, (name, fed) in enumerate(list(self._fed.items())):
            chosen = fed - len(self.prompts[name]) + 1
            if chosen == self.new_tokens or name in self._stopped:
                del self._fed[name]
                self.free_pages += self.needs[name]
            elif chosen > 0:
                self._fed[name], step.counts[name] = fed + 1, 1
                step.earlier_rows.append(row)
                step.speakers.append(name)
            else:  # only the last row can be in the middle of its prompt
                self._read_prompt(name, step)
        while self._has_room() and len(step.prompt_tokens) < PROMPT_TOKENS:
            name = self._waiting.popleft()
            self._fed[name] = 0
            self.free_pages -= self.needs[name]
            self._read_prompt(name, step)
        return step if step.counts else None

    def record(self, step: Step, tokens: Sequence[int]) -> None:
        """Take the tokens that ``step`` chose. One that follows a stop token is dropped."""
        for name, token in zip(step.speakers, tokens, strict=False):
            if name not in self._stopped:
                self.outputs[name].append(token)
                if token in self.stop_tokens:
                    self._stopped.add(name)

    def _has_room(self) -> bool:
        fits = bool(self._waiting) and self.needs[self._waiting[0]] <= self.free_pages
        return fits and len(self._fed) < self.batch

    def _read_prompt(self, name: int, step: Step) -> None:
        prompt, fed = self.prompts[name], self._fed[name]
        chunk = prompt[fed : fed + PROMPT_TOKENS - len(step.prompt_tokens)]
        step.prompt_tokens.extend(chunk)
        self._fed[name], step.counts[name] = fed + len(chunk), len(chunk)
        if self._fed[name] == len(prompt):
            step.speakers.append(name)
