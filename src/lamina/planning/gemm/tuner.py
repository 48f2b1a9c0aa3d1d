"""The search for the fastest way to run a GEMM. The timer is passed in, so no GPU is needed."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from lamina.common.gemm_problem import DEFAULT, TORCH, Choice, GemmProblem, LtSpace
from lamina.planning.gemm import store
from lamina.planning.gemm.candidates import explore
from lamina.planning.gemm.shapes import Shape
from lamina.planning.gemm.store import Platform, Result

BUDGET = 0.1
"""Seconds spent on enumerated configurations, for each problem."""
NOISE = 0.02
"""The share of its time by which the default must be beaten."""
_GLANCE, _LOOK, _TURN = 1e-4, 1e-3, 3e-3  # seconds of GPU time for one measurement, by stage
_SHORTLIST, _FINALISTS, _ROUNDS = 8, 2, 5


class Timer(Protocol):
    """One problem, set up on a device."""

    def candidates(self) -> Sequence[Choice]:
        """Those that are timed whatever the budget."""

    def spaces(self) -> Sequence[LtSpace]:
        """What can be enumerated."""

    def time(self, choice: Choice, seconds: float) -> float | None:
        """Microseconds per call, over about ``seconds``; ``None`` if ``choice`` cannot run."""

    def is_correct(self, choice: Choice) -> bool:
        """Whether ``choice`` gives the right result."""


def search(
    timer: Timer,
    candidates: Iterable[Choice],
    spaces: Sequence[LtSpace],
    budget: float,
    clock: Callable[[], float] = time.perf_counter,
) -> Result | None:
    """The fastest correct choice, or ``None`` if there is none.

    ``DEFAULT``, if it is among the candidates, stays unless another beats it beyond noise.
    """
    times = {choice: timer.time(choice, _GLANCE) for choice in dict.fromkeys(candidates)}
    deadline = clock() + budget
    for config in explore(spaces, times):
        if clock() >= deadline:
            break
        times[config] = timer.time(config, _GLANCE)
    running = {choice: value for choice, value in times.items() if value is not None}
    while running:
        result = _final(timer, _finalists(timer, running), running)
        if timer.is_correct(result.choice):
            return result
        del running[result.choice]
    return None


def _leaders(times: dict[Choice, float], count: int, slack: float) -> list[Choice]:
    ranked = sorted(times, key=times.__getitem__)[:count]
    return [choice for choice in ranked if times[choice] <= times[ranked[0]] * slack]


def _measure(timer: Timer, choice: Choice, seconds: float) -> float:
    return timer.time(choice, seconds) or float("inf")


def _finalists(timer: Timer, glances: dict[Choice, float]) -> list[Choice]:
    looks = {
        choice: _measure(timer, choice, _LOOK) for choice in _leaders(glances, _SHORTLIST, 1.15)
    }
    return _leaders(looks, _FINALISTS, 1.05)


def _final(timer: Timer, finalists: list[Choice], running: dict[Choice, float]) -> Result:
    """The finalists and both references take turns, so that drifting clocks favour nobody."""
    field = [choice for choice in dict.fromkeys((DEFAULT, TORCH, *finalists)) if choice in running]
    turns: dict[Choice, list[float]] = {choice: [] for choice in field}
    for number in range(_ROUNDS):
        for choice in field[:: -1 if number % 2 else 1]:
            turns[choice].append(_measure(timer, choice, _TURN))
    medians = {choice: statistics.median(values) for choice, values in turns.items()}
    winner = min(field, key=medians.__getitem__)
    if DEFAULT in turns:
        pairs = zip(turns[winner], turns[DEFAULT], strict=True)
        wins = sum(ours < theirs for ours, theirs in pairs)
        if wins < _ROUNDS - 1 or medians[winner] > medians[DEFAULT] * (1 - NOISE):
            winner = DEFAULT
    return Result(winner, medians[winner], medians.get(DEFAULT), medians.get(TORCH))


def sweep(
    shapes: Iterable[Shape],
    path: Path,
    platform: Platform,
    set_up: Callable[[GemmProblem], Timer],
    budget: float,
    report: Callable[[Shape, Result | str], None],
) -> None:
    """Tune the shapes that the table at ``path`` lacks, storing each as soon as it is done.

    ``report`` gets every shape, with its result or the reason why it has none.
    """
    known = store.read(path).get(platform, {})
    recent: list[Choice] = []
    for shape in shapes:
        result = known.get(shape)
        if result is None:
            timer = set_up(shape.problem())
            # What won at a nearby M often wins again, so good finds carry along a sweep.
            candidates = (DEFAULT, TORCH, *timer.candidates(), *recent[-3:])
            result = search(timer, candidates, timer.spaces(), budget)
            if result is not None:
                known = store.add(path, platform, shape, result)[platform]
                recent.append(result.choice)
        report(shape, result or "every kernel was refused, or gave a wrong result")
    store.merge_journal(path)
