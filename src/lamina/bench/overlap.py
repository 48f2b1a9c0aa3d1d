"""Overlap on one GPU, which plays one rank of eight. Its peers' buffers lie in its own memory.

The schedules, streams and copies are the real ones. Only the distance that the bytes travel is not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lamina.bench import report, timing
from lamina.planning.overlap_schedule import gather_schedule, scatter_schedule
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.links import PeerLink
from lamina.pytorch.comm.overlap import Lanes, Multiply, gather_gemm, gemm_scatter
from lamina.pytorch.matmul.chunked import chunked_matmul
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.quantization.storage import Operand

RANKS, HIDDEN = 8, 4096
GEMMS = {"qkv": (HIDDEN, 768), "proj": (512, HIDDEN), "fc1": (HIDDEN, 3584), "fc2": (1792, HIDDEN)}
"""(K, N) of one rank's forward GEMMs in Llama-3.1-8B."""
NVLINK_BYTES_PER_MS = 450e6
"""An H100's stated rate in each direction."""
_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class _Gemm:
    """One GEMM, which follows an all-gather or precedes a reduce-scatter, in each arrangement."""

    def __init__(self, link: PeerLink, tokens: int, k: int, n: int, dtype: str) -> None:
        self.link, self.rows, self.gathers = link, tokens // RANKS, k == HIDDEN
        self.x, weight = (torch.randn(m, k, device="cuda").to(_TYPES[dtype]) for m in (tokens, n))
        self.scale = (torch.ones(1, device="cuda"),) if dtype == "fp8" else ()
        self.weight = Operand(weight, *self.scale)
        self.out = self.x.new_empty((tokens, n), dtype=torch.bfloat16)
        schedule = gather_schedule if self.gathers else scatter_schedule
        self.schedule, self.shard = schedule(0, RANKS, self.rows, RANKS), self.x[: self.rows]
        self.sent_bytes = (self.x if self.gathers else self.out).nbytes * (RANKS - 1) // RANKS

    def whole(self, x: Tensor | None = None) -> Tensor:
        a, (m, n) = Operand(self.x if x is None else x, *self.scale), self.out.shape
        fast = bool(self.scale)
        return matmul(a, self.weight, (m, n), self.out.dtype, out=self.out, fast_accumulation=fast)

    def chunks(self) -> None:
        (steps, heights), multiply = self.schedule, self._multiply()
        rows, outs = self.x.split_with_sizes(heights), self.out.split_with_sizes(heights)
        with Lanes(self.x) as enter:
            for step in steps:
                enter(step.lane)
                multiply(rows[step.chunk], 0, outs[step.chunk])

    def off(self) -> None:
        if self.gathers:
            self.whole(self.link.gather(self.shard).wait())
        else:
            self.link.scatter(self.whole()).wait()

    def on(self) -> None:
        if self.gathers:
            gather_gemm(self.link, self.schedule, self.shard, self.out, self._multiply(), False)
        else:
            gemm_scatter(self.link, self.schedule, self.x, self.out, self._multiply())

    def exposed(self) -> None:
        """What overlap adds and cannot hide: a copy to the outbox, or the sum of the inbox."""
        if self.gathers:
            self.shard.clone()
        else:
            self.out.view(RANKS, self.rows, -1).sum(0)

    def _multiply(self) -> Multiply:
        scale, cut = self.scale, (self.schedule.heights, self.out.shape[1], self.out.dtype)
        multiply = chunked_matmul(Operand(self.x, *scale), self.weight, *cut, None, bool(scale))
        return lambda rows, first, out: multiply(Operand(rows, *scale), out)


def _link(tokens: int, dtype: str) -> PeerLink:
    """Peers whose buffers hold random numbers, which draw as much power as real ones."""
    count = (RANKS + 1) * tokens // RANKS * HIDDEN * 2 // _TYPES[dtype].itemsize
    draw = [torch.randn(count, device="cuda").to(_TYPES[dtype]) for _ in range(RANKS)]
    buffers = [values.view(torch.uint8) for values in draw]
    return PeerLink(Group("", RANKS, 0), buffers, lambda: None, torch.cuda.Stream(priority=-1))


def _run(gemms: Sequence[_Gemm], arrangement: Callable[[_Gemm], object]) -> None:
    for gemm in gemms:
        arrangement(gemm)


def _hidden_share(gemms: Sequence[_Gemm], trace: Path | None) -> float:
    """From a profiler trace: the part of the copies' time in which a GEMM was running too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(50_000_000)  # lets the host get ahead, as it is in a training step
        _run(gemms, _Gemm.on)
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


def _steps(gemms: Sequence[_Gemm]) -> dict[str, timing.Step]:
    """The four GEMMs in a row: called from Python, and replayed from a CUDA graph."""
    arrangements = (_Gemm.whole, _Gemm.chunks, _Gemm.off, _Gemm.on)
    eager: dict[str, timing.Step] = {
        way.__name__: partial(_run, gemms, way) for way in arrangements
    }
    return eager | {f"graphed {name}": timing.graphed(step) for name, step in eager.items()}


def _estimate(gemm: _Gemm, times: dict[str, float]) -> report.Row:
    transfer = gemm.sent_bytes / NVLINK_BYTES_PER_MS
    # One pair of chunks runs beside no transfer.
    overlapped = max(times["chunks"], transfer + 2 * times["chunks"] / RANKS) + times["exposed"]
    return {"estimate off": times["whole"] + transfer, "estimate on": overlapped}


def run(tokens: int, seconds: float, json: Path | None, trace: Path | None) -> None:
    """Time the GEMMs whole, in chunks, and with their transfers; then trace the overlap."""
    links = {dtype: _link(tokens, dtype) for dtype in _TYPES}
    gemms = {t: [_Gemm(links[t], tokens, *sizes, t) for sizes in GEMMS.values()] for t in _TYPES}
    together = {dtype: _steps(four) for dtype, four in gemms.items()}
    singly = {
        gemm: {
            way.__name__: timing.graphed(way, 2) for way in (gemm.whole, gemm.chunks, gemm.exposed)
        }
        for four in gemms.values()
        for gemm in four
    }
    rows: list[report.Row] = []
    summary: report.Row = {"tokens": tokens}
    for dtype, four in gemms.items():
        times = timing.interleaved(together[dtype], 5, seconds)
        for prefix, label in (("", "all, eager"), ("graphed ", "all, graphed")):
            row = {name: times[prefix + name] for name in ("whole", "chunks", "off", "on")}
            rows.append({"type": dtype, "GEMM": label, **row})
            summary[f"{dtype} chunks / whole, {label}"] = row["chunks"] / row["whole"]
        for name, gemm in zip(GEMMS, four, strict=True):
            twice = timing.interleaved(singly[gemm], 3, seconds / 2)
            times = {way: time / 2 for way, time in twice.items()}
            rows.append({"type": dtype, "GEMM": name, **times, **_estimate(gemm, times)})
        for name in ("estimate off", "estimate on"):
            summary[f"{dtype} {name}, over NVLink"] = sum(row[name] for row in rows[-len(four) :])
    everything = [gemm for four in gemms.values() for gemm in four]
    summary["share of copy time beside a GEMM"] = _hidden_share(everything, trace)
    report.publish(f"One rank of {RANKS}, in milliseconds", rows, json, summary)
