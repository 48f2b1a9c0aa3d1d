"""``lamina bench attention``: speed, memory, and steadiness over packed batches."""

import gc
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lamina.bench import timing
from lamina.bench.attention_workloads import WORKLOADS, Contest, Workload
from lamina.bench.report import Row, geometric_mean, publish
from lamina.bench.timing import Step
from lamina.vendor.cudnn_attention import recent_plan

_BACKENDS = ("hopper", "triton", "cudnn")
_MIB = 2**20


def speed(path: Path | None, seconds: float) -> None:
    """Forward and backward through the public module, beside cuDNN and FlashAttention-2."""
    for name, workload in WORKLOADS.items():
        _check_agreement(name, _contenders(Contest(workload)))
        torch.cuda.empty_cache()
    rows: list[Row] = []
    for name, workload in WORKLOADS.items():
        contest = Contest(workload)
        times = timing.interleaved(_contenders(contest), seconds=seconds)
        default = contest.chosen()
        best_cudnn = min(times["cuDNN"], times.get("cudnn", times["cuDNN"]))
        rows.append(
            {"workload": name, "default": default}
            | {f"{who} ms": times.get(who) for who in (*_BACKENDS, "cuDNN", "FA2")}
            | {"TFLOP/s": contest.workload.flops() / times[default] / 1e9}
            | {"vs cuDNN": best_cudnn / times[default]}
            | {"triton vs FA2": times["FA2"] / times["triton"] if "triton" in times else None}
        )
    summary = {}
    for column in ("vs cuDNN", "triton vs FA2"):
        if ratios := [row[column] for row in rows if row[column]]:
            summary[f"{column}, geometric mean"] = geometric_mean(ratios)
            summary[f"{column}, least"] = min(ratios)
    publish("Attention in bfloat16, forward and backward", rows, path, summary)


def _contenders(contest: Contest) -> dict[str, Step]:
    steps = {"FA2": contest.flash(), "cuDNN": contest.cudnn()}
    steps |= {backend: contest.lamina(backend) for backend in _takers(contest)}
    return steps | {contest.chosen(): contest.lamina()}


def _check_agreement(name: str, steps: dict[str, Step]) -> None:
    """Compile every step, and make sure that all compute the same thing."""
    expected: Any = steps["FA2"]()
    for who, step in steps.items():
        results: Any = step()
        for actual, wanted in zip(results, expected, strict=True):
            error = (actual.reshape(wanted.shape) - wanted).float().norm() / wanted.float().norm()
            if not error < 0.02:
                raise RuntimeError(f"on {name}, {who} is {error:.1%} from FlashAttention-2")


def _takers(contest: Contest) -> list[str]:
    return [backend for backend in _BACKENDS if contest.chosen(backend) == backend]


def memory(path: Path | None) -> None:
    """The peak beyond inputs, output and gradients, up to 131,072 tokens."""
    rows, packed = [], WORKLOADS["packed"]
    for tokens in (32768, 65536, 131072):
        documents = packed.lengths * (tokens // sum(packed.lengths))
        for workload in (Workload((tokens,)), packed._replace(lengths=documents)):
            contest = Contest(workload)
            steps = {backend: contest.lamina(backend) for backend in _takers(contest)}
            steps["cuDNN"] = contest.cudnn()
            row: Row = {"input": "packed" if workload.packed else "one sequence", "tokens": tokens}
            rows.append(row | {f"{who} MiB": _extra_mib(step) for who, step in steps.items()})
    publish("Attention's extra memory, heads 32/8 of size 128", rows, path)


def _extra_mib(step: Step) -> int:
    gc.collect()  # tensors freed during the step would lower its peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results: Any = step()
    return (torch.cuda.max_memory_allocated() - before - sum(t.nbytes for t in results)) // _MIB


def batches(path: Path | None, count: int = 1000) -> None:
    """What packed batches of random composition cost in compilations, plans and memory."""
    largest = Workload((128,) * 256, heads=4, kv_heads=2, packed=True)
    rows = []
    for backend in _takers(Contest(largest)):
        plans = recent_plan.cache_info().misses
        for lengths in (largest.lengths, (8192,)):  # Few long sequences need one more kernel.
            Contest(largest._replace(lengths=lengths)).lamina(backend)()
        gc.collect()
        allocated = torch.cuda.memory_allocated()
        with _triton_compilations() as compiled:
            for lengths in itertools.islice(_compositions(), count):
                Contest(largest._replace(lengths=lengths)).lamina(backend)()
        rows.append(
            {
                "back end": backend,
                "compilations after two warm-up batches": len(compiled),
                "cuDNN plans a direction": (recent_plan.cache_info().misses - plans) // 2,
                "growth in bytes": torch.cuda.memory_allocated() - allocated,
            }
        )
    publish(f"{count} packed batches of 1-256 sequences and 512-32768 tokens", rows, path)


def _compositions() -> Iterator[tuple[int, ...]]:
    rng = random.Random(0)
    while True:
        tokens, sequences = round(2 ** rng.uniform(9, 15)), round(2 ** rng.uniform(0, 8))
        cuts = [0, *sorted(rng.sample(range(1, tokens), sequences - 1)), tokens]
        yield tuple(end - start for start, end in itertools.pairwise(cuts))


@contextmanager
def _triton_compilations() -> Iterator[list[str]]:
    """Collects every kernel variant that is new to this process, even if the disk cache has it."""
    from triton import knobs

    compiled: list[str] = []
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        yield compiled
