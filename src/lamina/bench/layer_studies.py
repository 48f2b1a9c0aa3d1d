"""Lamina's layer against itself: compiled, at other sizes, and on its first step."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from lamina.bench import report, timing
from lamina.bench.layer import Contender, contenders, random_data
from lamina.bench.layer_peers import WORKLOADS
from lamina.common.env import for_child

PAIR = BF16, FP8 = "lamina bf16", "lamina delayed"
TOKENS = (1024, 2048, 4096, 8192, 16384, 65536, 163840)


def compiled(workloads: Sequence[str], seconds: float, json: Path | None) -> None:
    """Each layer under ``torch.compile(fullgraph=True)``, beside a copy that runs eagerly."""
    rows = []
    for workload in workloads:
        for name in PAIR:
            eager, compiling = (contenders(WORKLOADS[workload], [name])[name] for _ in range(2))
            torch.compiler.reset()
            compiling.layer.compile(fullgraph=True)
            # After an idle spell the clocks swing for seconds, by more than these two differ.
            times = timing.interleaved(
                {"eager ms": eager.step, "compiled ms": compiling.step}, 9, seconds
            )
            ratio = times["compiled ms"] / times["eager ms"]
            rows.append({"workload": workload, "layer": name, **times, "time ratio": ratio})
    report.publish("One layer, eager and compiled", rows, json)


def scaling(workloads: Sequence[str], seconds: float, json: Path | None) -> None:
    """Time and held memory for each token, as the batch grows, and the size from which FP8 pays."""
    rows: list[report.Row] = []
    summary: report.Row = {}
    for workload in workloads:
        pays = None
        for tokens in TOKENS:
            length = min(tokens, WORKLOADS[workload].length)
            shape = WORKLOADS[workload]._replace(batch=tokens // length, length=length)
            field = contenders(shape, PAIR)
            times = timing.interleaved({name: field[name].step for name in PAIR}, seconds=seconds)
            for name in PAIR:
                row = {"workload": workload, "tokens": tokens, "layer": name, "ms": times[name]}
                row["µs a token"] = 1e3 * times[name] / tokens
                row["held KiB a token"] = 1024 * field[name].held_mib() / tokens
                rows.append(row)
            pays = (pays or tokens) if times[FP8] < times[BF16] else None
            del field
        summary[f"{workload}: tokens from which FP8 pays"] = pays
    report.publish("One layer, by its tokens", rows, json, summary)


def start(workloads: Sequence[str], json: Path | None) -> None:
    """The first FP8 step of a new process, with empty caches and then with what it left there."""
    rows = []
    for workload in workloads:
        row: report.Row = {"workload": workload}
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
            command = [sys.executable, "-m", __name__, workload]
            for state in ("cold s", "warm s"):
                row[state] = float(subprocess.check_output(command, env=for_child(caches)))
        rows.append(row)
    report.publish("The first step", rows, json)


def _first_step_seconds(workload: str) -> float:
    contender = Contender(FP8, WORKLOADS[workload], *random_data(WORKLOADS[workload]))
    torch.cuda.synchronize()
    began = time.perf_counter()
    contender.step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_first_step_seconds(sys.argv[1]))
