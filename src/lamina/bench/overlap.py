"""Overlap on one GPU, which plays one rank of eight. Its peers' buffers lie in its own memory.

The schedules, streams and copies are the real ones. Only the distance that the bytes travel is not.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lamina.bench import report, timing
from lamina.planning.overlap_schedule import gather_steps, scatter_steps
from lamina.pytorch.comm.collectives import Team
from lamina.pytorch.comm.links import PeerLink
from lamina.pytorch.comm.overlap import gather_gemm, gemm_scatter, lanes
from lamina.pytorch.primitives.matmul import matmul
from lamina.pytorch.primitives.operand import Operand

RANKS, HIDDEN = 8, 4096
GEMMS = {"qkv": (HIDDEN, 768), "proj": (512, HIDDEN), "fc1": (HIDDEN, 3584), "fc2": (1792, HIDDEN)}
"""(K, N) of one rank's forward GEMMs in Llama-3.1-8B."""
NVLINK_BYTES_PER_MS = 450e6
"""An H100's stated rate in each direction."""
_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class _Gemm:
    """One GEMM, which follows an all-gather or precedes a reduce-scatter, in four arrangements."""

    def __init__(self, link: PeerLink, tokens: int, k: int, n: int, dtype: str) -> None:
        self.link, self.rows, self.gathers = link, tokens // RANKS, k == HIDDEN
        self.x, weight = (torch.randn(m, k, device="cuda").to(_TYPES[dtype]) for m in (tokens, n))
        self.scale = (torch.ones(1, device="cuda"), "current") if dtype == "fp8" else ()
        self.weight, self.out = Operand(weight, *self.scale), self._new(tokens, n)
        self.steps = (gather_steps if self.gathers else scatter_steps)(0, RANKS, self.rows, RANKS)
        self.sent_bytes = (self.x if self.gathers else self.out).nbytes * (RANKS - 1) // RANKS

    def whole(self) -> None:
        self._multiply(self.x, self.out)

    def chunks(self) -> None:
        with lanes(self.x) as enter:
            for step in self.steps:
                enter(step.lane)
                rows = slice(step.owner * self.rows, (step.owner + 1) * self.rows)
                self._multiply(self.x[rows], self.out[rows])

    def overlap_off(self) -> None:
        if self.gathers:
            self._multiply(self.link.gather(self.x[: self.rows]).wait(), self.out)
        else:
            self.link.scatter(self._multiply(self.x, self.out)).wait()

    def overlap_on(self) -> None:
        x, out = self.x, self.out

        def consume(rows: Tensor, first: int) -> None:
            self._multiply(rows, out[first : first + len(rows)])

        def produce(first: int, rows: Tensor) -> None:
            self._multiply(x[first : first + len(rows)], rows)

        if self.gathers:
            gather_gemm(self.link, self.steps, x[: self.rows], consume, keep=False)
        else:
            gemm_scatter(self.link, self.steps, x, out.shape[1], out.dtype, produce)

    def _new(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.bfloat16)

    def _multiply(self, rows: Tensor, out: Tensor) -> Tensor:
        a, shape = Operand(rows, *self.scale), (out.shape[0], out.shape[1])
        return matmul(a, self.weight, shape, out.dtype, out=out, fast_accumulation=bool(self.scale))


def _link(tokens: int, dtype: str) -> PeerLink:
    """Peers whose buffers hold random numbers, which draw as much power as real ones."""
    count = (RANKS + 1) * tokens // RANKS * HIDDEN * 2 // _TYPES[dtype].itemsize
    draw = [torch.randn(count, device="cuda").to(_TYPES[dtype]) for _ in range(RANKS)]
    buffers = [values.view(torch.uint8) for values in draw]
    return PeerLink(Team("", RANKS, 0), buffers, lambda: None, torch.cuda.Stream(priority=-1))


def _hidden_share(gemms: Sequence[_Gemm], trace: Path | None) -> float:
    """From a profiler trace: the part of the copies' time in which a GEMM was running too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(50_000_000)  # lets the host get ahead, as it is in a training step
        for gemm in gemms:
            gemm.overlap_on()
        torch.cuda.synchronize()
    if trace is not None:
        profile.export_chrome_trace(str(trace))
    copies, products = [], []
    for event in profile.events():
        span, name = (event.time_range.start, event.time_range.end), event.name.lower()
        if event.device_type == torch.autograd.DeviceType.CUDA and "memcpy" in name:
            copies.append(span)
        elif event.device_type == torch.autograd.DeviceType.CUDA:
            products += [span] * any(word in name for word in ("gemm", "nvjet", "cutlass"))
    both = _covered(copies) + _covered(products) - _covered(copies + products)
    return both / _covered(copies)


def _covered(spans: Sequence[tuple[float, float]]) -> float:
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _row(gemm: _Gemm, seconds: float) -> report.Row:
    steps = [gemm.whole, gemm.chunks, gemm.overlap_off, gemm.overlap_on]
    times = timing.interleaved({step.__name__: step for step in steps}, 5, seconds)
    transfer = gemm.sent_bytes / NVLINK_BYTES_PER_MS
    # One chunk's GEMM runs beside no transfer, and real peers are no faster than local memory.
    times["estimate_off"] = times["whole"] + transfer
    times["estimate_on"] = max(times["overlap_on"], transfer + times["chunks"] / RANKS)
    return {f"{name.replace('_', ' ')} ms": time for name, time in times.items()}


def run(tokens: int, seconds: float, json: Path | None, trace: Path | None) -> None:
    """Time each GEMM whole, in chunks, and with its transfers; then trace the overlap."""
    links = {dtype: _link(tokens, dtype) for dtype in _TYPES}
    gemms = {
        (dtype, name): _Gemm(links[dtype], tokens, *sizes, dtype)
        for dtype in _TYPES
        for name, sizes in GEMMS.items()
    }
    rows = [{"type": t, "GEMM": name, **_row(gemm, seconds)} for (t, name), gemm in gemms.items()]
    summary: report.Row = {"tokens": tokens}
    for dtype in _TYPES:
        own = [row for row in rows if row["type"] == dtype]
        total = {name: sum(row[name] for row in own) for name in own[0] if name.endswith(" ms")}
        rows.append({"type": dtype, "GEMM": "all", **total})
        summary[f"{dtype} chunks / whole"] = total["chunks ms"] / total["whole ms"]
    summary["share of copy time beside a GEMM"] = _hidden_share(list(gemms.values()), trace)
    report.publish(
        f"One rank of {RANKS} (estimates are for NVLink, unmeasured)", rows, json, summary
    )
