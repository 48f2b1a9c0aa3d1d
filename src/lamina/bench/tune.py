"""How long a long sweep of the tuner takes, and how much device memory it holds."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from lamina.bench import report
from lamina.bench.gemm import WEIGHTS
from lamina.common.gemm_problem import WORKSPACE_BYTES
from lamina.planning.gemm.shapes import Shape, walk
from lamina.planning.gemm.store import Result
from lamina.pytorch.tuning import sweep

SWEEP = [Shape(m, *weight, "int8") for weight in WEIGHTS for m in walk(1, 32768)]
_WARM_UP = [Shape(m, *WEIGHTS[1], "int8") for m in (16, 32, 64, 512)]


def _used() -> int:
    """Bytes in use on the whole GPU, as the driver counts them."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def measure(shapes: Sequence[Shape], folder: Path) -> report.Row:
    """Tune int8 ``shapes`` into a new table in ``folder``."""
    start = time.perf_counter()
    sweep.tune(_WARM_UP, folder / "warm-up.json", lambda shape, outcome: None)
    warm, before, samples, gains = time.perf_counter(), _used(), [], []

    def record(shape: Shape, outcome: Result | str) -> None:
        if isinstance(outcome, str):
            raise RuntimeError(f"{shape} was skipped: {outcome}")
        samples.append(_used())
        gains.append((outcome.default_time or outcome.time) / outcome.time)

    sweep.tune(shapes, folder / "sweep.json", record)
    largest = max(m * k + n * k + 4 * m * n for m, k, n, *_ in shapes) + WORKSPACE_BYTES
    return {
        "problems": len(samples),
        "warm-up s": warm - start,
        "sweep s": time.perf_counter() - warm,
        "peak MiB": (max(samples) - before) / 2**20,
        "largest problem + workspace MiB": largest / 2**20,
        "left MiB": (_used() - before) / 2**20,
        "vs untuned": report.geometric_mean(gains),
    }


def run(json: Path | None) -> None:
    """Measure the whole sweep, and leave the user's table alone."""
    with tempfile.TemporaryDirectory() as folder:
        report.publish("The int8 sweep", [measure(SWEEP, Path(folder))], json)
