"""``lamina bench model``: a whole training step of a Hugging Face model, AdamW included.

The contenders start and compile side by side, each in its own process, and are then timed in turns.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lamina.bench.model_workloads import CONTENDERS, LAMINA, WORKLOADS
from lamina.bench.workers import Worker, started
from lamina.common.errors import check_choice

Row = dict[str, Any]
_KERNELS_SHOWN = 40


def measure(
    workloads: Sequence[str],
    contenders: Sequence[str] = (),
    rounds: int = 2,
    seconds: float = 1.0,
    profile: Sequence[str] = (),
    tiny: bool = False,
) -> list[Row]:
    """Print each turn as it ends, and return the medians. Each workload has its peers."""
    for name in workloads:
        check_choice("a workload", name, WORKLOADS)
    for name in (*contenders, *profile):
        check_choice("a contender", name, CONTENDERS)
    fields = {name: contenders or (*WORKLOADS[name].peers, *LAMINA) for name in workloads}
    if absent := set(profile).difference(*fields.values()):
        raise ValueError(f"{', '.join(absent)} cannot be profiled without being a contender")
    rows: list[Row] = []
    with ExitStack() as stack:
        names = dict.fromkeys(name for field in fields.values() for name in field)
        pool = stack.enter_context(ThreadPoolExecutor(len(names)))
        start = partial(started, "lamina.bench.model_worker", str(int(tiny)), str(seconds))
        workers = {name: stack.enter_context(start(name)) for name in names}

        def warm(name: str) -> None:  # a failure shows again in its turn, unless room was short
            for workload in (workload for workload in fields if name in fields[workload]):
                workers[name].ask("warm", workload)
            print(f"{name} has started", flush=True)

        list(pool.map(warm, workers))
        for workload, field in fields.items():
            rivals = {name: workers[name] for name in field}
            rows += _compete(workload, rivals, rounds, profile, tiny)
    return rows


def _compete(
    workload: str, workers: dict[str, Worker], rounds: int, profile: Sequence[str], tiny: bool
) -> list[Row]:
    turns: dict[str, list[Row]] = {name: [] for name in workers}
    failures: dict[str, str] = {}
    for number in range(rounds):
        for name in reversed(workers) if number % 2 else workers:
            if name in failures:
                continue
            turn = workers[name].ask("time", workload)
            if "error" in turn:
                failures[name] = turn["error"]
                line = f"failed: {turn['error']}\n{turn.get('traceback', '')}".strip()
            else:
                turns[name].append(turn)
                line = "{ms:.1f} ms, peak {peak:.1f} GiB, third loss {loss:.4f}".format(**turn)
            print(f"{workload} {name}: {line}", flush=True)
    rows = []
    for name, worker in workers.items():
        row: Row = {"workload": workload, "contender": name}
        if name in failures:
            rows.append({**row, "failed": failures[name]})
            continue
        ms, peak = statistics.median(t["ms"] for t in turns[name]), turns[name][0]["peak"]
        tokens = sum((WORKLOADS[workload].tiny() if tiny else WORKLOADS[workload]).lengths)
        rows.append(
            {**row, "ms": ms, "tokens a second": round(1e3 * tokens / ms), "peak GiB": peak}
        )
        if name in profile:
            _print_kernels(f"{workload} {name}", worker.ask("profile", workload))
    return rows


def _print_kernels(title: str, reply: Row) -> None:
    kernels = reply.get("kernels", [])
    total = f"{sum(k[0] for k in kernels):.1f} ms in {sum(k[1] for k in kernels)} launches"
    lines = [f"{ms:8.2f} {count:5} {name[:100]}" for ms, count, name in kernels[:_KERNELS_SHOWN]]
    print(f"{title}: {reply.get('error', total)}", *lines, sep="\n", flush=True)


def run(
    workloads: Sequence[str],
    contenders: Sequence[str] = (),
    rounds: int = 2,
    seconds: float = 1.0,
    profile: Sequence[str] = (),
    json: Path | None = None,
) -> None:
    """Time the ``workloads``, and list the kernels of the contenders in ``profile``."""
    rows = measure(workloads, contenders, rounds, seconds, profile)
    import_module("lamina.bench.report").publish("A training step, AdamW included", rows, json)
