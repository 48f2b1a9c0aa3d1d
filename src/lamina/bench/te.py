"""``lamina bench te``: forward and backward, beside Transformer Engine if it is installed."""

import gc
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lamina.bench import report, timing
from lamina.bench.te_workloads import WORKLOADS, recipes_of

OURS, THEIRS = "lamina", "transformer_engine"
_RECIPES: dict[str, Callable[[Any], Any]] = {
    "bf16": lambda recipes: None,
    "delayed": lambda recipes: recipes.DelayedScaling(amax_history_len=16),
    "current": lambda recipes: recipes.Float8CurrentScaling(),
    "block": lambda recipes: recipes.Float8BlockScaling(),
    "fp8_dpa": lambda recipes: recipes.DelayedScaling(amax_history_len=16, fp8_dpa=True),
}


def libraries() -> list[str]:
    """Lamina, and NVIDIA's package. Lamina's own ``transformer_engine`` is no peer."""
    if find_spec(THEIRS) is None:
        return [OURS]
    is_alias = import_module(THEIRS).__version__.endswith("+lamina")
    return [OURS] if is_alias else [OURS, THEIRS]


def training_step(workload: str, library: str, scaling: str) -> timing.Step:
    """Forward and backward. The weights are cast again, as they are after an update."""
    te = import_module(f"{library}.pytorch")
    recipe = _RECIPES[scaling](import_module(f"{library}.common.recipe"))
    with torch.device("cuda"):
        built = WORKLOADS[workload].build(te, pads=library == THEIRS and recipe is not None)

    def forward() -> torch.Tensor:
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            return built.forward()

    grad = torch.randn_like(forward())

    def step() -> None:
        forward().backward(grad)
        for leaf in built.leaves:
            leaf.grad = None

    return step


def measure(workload: str, peers: Sequence[str], seconds: float) -> list[report.Row]:
    """A row for each recipe. All of a workload's contenders take turns with each other."""
    scalings = recipes_of(workload)
    steps = {f"{p} {s}": training_step(workload, p, s) for s in scalings for p in peers}
    for step in 4 * list(steps.values()):  # the first few compile, and make what lasts
        step()
    times = timing.interleaved(steps, 5, seconds)
    peaks = {name: timing.peak_mib(step) for name, step in steps.items()}  # with replay at work
    rows = []
    for scaling in scalings:
        ours, theirs = f"{OURS} {scaling}", f"{THEIRS} {scaling}"
        row = {"workload": workload, "recipe": scaling, "ms": times[ours], "MiB": peaks[ours]}
        if theirs in steps:
            row |= {"TE ms": times[theirs], "TE MiB": peaks[theirs]}
            row["vs TE"] = times[theirs] / times[ours]
        rows.append(row)
    return rows


def summarize(rows: Sequence[report.Row]) -> report.Row:
    """For each family and precision, each library's fastest recipe against the other's."""
    groups: dict[str, dict[str, list[report.Row]]] = {}
    for row in rows:
        if "TE ms" in row:
            name = (
                f"{row['workload'].split('-')[0]}, {'bf16' if row['recipe'] == 'bf16' else 'FP8'}"
            )
            groups.setdefault(name, {}).setdefault(row["workload"], []).append(row)
    summary = {}
    for name, workloads in groups.items():
        ratios = [
            min(row["TE ms"] for row in alike) / min(row["ms"] for row in alike)
            for alike in workloads.values()
        ]
        summary[f"{name}: geometric mean"] = report.geometric_mean(ratios)
        summary[f"{name}: least"] = min(ratios)
    return summary


def run(workloads: Sequence[str], seconds: float, json: Path | None) -> None:
    """Time the workloads. "vs TE" is its time over Lamina's, and "MiB" a step's peak."""
    peers, rows = libraries(), []
    for workload in workloads:
        rows += measure(workload, peers, seconds)
        gc.collect()
        torch.cuda.empty_cache()
    title = "Forward and backward"
    if THEIRS in peers:
        title += f" beside Transformer Engine {import_module(THEIRS).__version__}"
    report.publish(title, rows, json, summarize(rows))
