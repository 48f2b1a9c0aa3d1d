"""Timing for a power-limited card: contenders take turns, each under sustained load."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]


def interleaved(
    steps: Mapping[str, Step], rounds: int = 3, seconds: float = 0.4, count: int = 0
) -> dict[str, float]:
    """Milliseconds per call of each step: the median over ``rounds`` turns of about ``seconds``.

    The order reverses every round, so that a drift in clocks or temperature favours nobody. One
    more round goes first and does not count: the clocks dip for a moment in a load's first second.
    ``count`` fixes the calls in a turn, which ranks that talk to each other must agree on.
    """
    for step in steps.values():
        step()
    calls = {
        name: count or max(2, round(seconds * 1e3 / _turn(step, 2))) for name, step in steps.items()
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(-1, rounds):
        for name in reversed(list(steps)) if number % 2 else steps:
            times[name].append(_turn(steps[name], calls[name]))
    return {name: statistics.median(turns[1:]) for name, turns in times.items()}


def graphed(step: Step, calls: int = 1) -> Step:
    """A replay of ``calls`` calls of ``step`` from one CUDA graph, which removes host time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            step()
    return graph.replay


def peak_mib(step: Step) -> int:
    """The most that one call of ``step`` has allocated at a time, its results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def _turn(step: Step, calls: int) -> float:
    # The untimed lead-in lets the clocks settle at this step's power draw, not the last one's.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(max(1, calls // 5)):
        step()
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def wall_turn(step: Step, wait: Callable[[object], object], calls: int) -> float:
    """A turn by the host's clock, in any framework. ``wait`` returns once a result is ready."""
    moments = []
    for count in (max(1, calls // 5), calls):  # the lead-in lets the clocks settle
        for _ in range(count - 1):
            step()
        wait(step())
        moments.append(time.perf_counter())
    return (moments[1] - moments[0]) * 1e3 / calls
