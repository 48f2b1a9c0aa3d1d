"""``lamina.pytorch.gemm`` with the tuned table, beside PyTorch and cuBLASLt's first suggestion."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from lamina.bench import report, timing
from lamina.kernels.spec import ceil_div
from lamina.planning.gemm import store
from lamina.planning.gemm.shapes import Shape
from lamina.pytorch.matmul.gemm import gemm
from lamina.pytorch.matmul.routes import Router, platform
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES

WEIGHTS = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))
"""(K, N) of the four GEMMs of Llama-3.1-8B."""
TOKENS = (32, 100, 128, 512, 2048, 3000)
_GRAPH_TOKENS = 1024  # a graph holds calls for about this many, to hide its own launch
_ROUNDS = 21  # many short turns: the power limit moves the clocks by 10% within a second


def _random(rows: int, columns: int, dtype: str) -> torch.Tensor:
    values = torch.randn(rows, columns, device="cuda")
    if dtype == "int8":
        values = (values * 32).clamp(-128, 127)
    return values.to(DTYPES[dtype])


def _contenders(shape: Shape) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    problem, one = shape.problem(), torch.ones(1, device="cuda")
    a = _random(shape.m, shape.k, problem.a.dtype)
    scales = (one,) if shape.dtype == "fp8" else ()
    router = Router(problem, a.get_device())
    suggested = router.lt_route(router.plan.suggestions(1)[0])

    def pytorch(weight: torch.Tensor) -> torch.Tensor:
        if scales:
            options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
            return torch._scaled_mm(a, weight.t(), one, one, **options)  # type: ignore[arg-type]
        return torch._int_mm(a, weight.t()) if shape.dtype == "int8" else a @ weight.t()

    def first(weight: torch.Tensor) -> torch.Tensor:
        out = a.new_empty((shape.m, shape.n), dtype=DTYPES[problem.out])
        suggested(Operand(a, *scales), Operand(weight, *scales), out, None, None)
        return out

    ours = (one, one) if scales else ()
    return {"pytorch": pytorch, "first": first, "lamina": lambda weight: gemm(a, weight, *ours)}


def _measure(shape: Shape, weights: Sequence[torch.Tensor], seconds: float) -> dict[str, float]:
    """Microseconds per call, from CUDA graphs whose calls take turns with the weights."""
    contenders = _contenders(shape)
    expected, actual = (contenders[name](weights[0]).double() for name in ("pytorch", "lamina"))
    if not (actual - expected).norm() <= (0 if shape.dtype == "int8" else 0.01) * expected.norm():
        raise RuntimeError(f"the result of {shape} differs from PyTorch's")
    calls, steps = ceil_div(_GRAPH_TOKENS, max(shape.m, 128) * len(weights)) * len(weights), {}
    for name, call in contenders.items():
        steps[name] = timing.graphed(partial(_take_turn, call, itertools.cycle(weights)), calls)
    times = timing.interleaved(steps, rounds=_ROUNDS, seconds=seconds)
    return {name: time * 1e3 / calls for name, time in times.items()}


def _take_turn(call: Callable[[torch.Tensor], object], weights: Iterator[torch.Tensor]) -> None:
    call(next(weights))


def run(dtypes: Sequence[str], seconds: float, json: Path | None) -> None:
    """Time every shape in each of ``dtypes``, and publish the figures."""
    tuned = store.load(store.table_path()).get(platform(torch.cuda.current_device()))
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    rows: list[report.Row] = []
    for dtype, (k, n) in itertools.product(dtypes, WEIGHTS):
        weights = [_random(n, k, Shape(1, k, n, dtype).problem().b.dtype)]
        weights += [weights[0].clone() for _ in range(3 * cache_bytes // weights[0].nbytes)]
        for m in TOKENS:
            shape = Shape(m, k, n, dtype)
            times = _measure(shape, weights, seconds)
            entry = tuned and tuned.find(shape.problem())
            stored = store.kind(entry[1].choice) if entry else "none"
            row = {"type": dtype, "M": m, "K": k, "N": n, "entry": stored}
            row |= {f"{name} us": time for name, time in times.items()}
            rows.append(row | {f"vs {x}": times[x] / times["lamina"] for x in ("pytorch", "first")})
    summary = {}
    for dtype, name in itertools.product(dtypes, ("vs pytorch", "vs first")):
        ratios = [row[name] for row in rows if row["type"] == dtype]
        summary[f"{dtype} {name}, geometric mean"] = report.geometric_mean(ratios)
        summary[f"{dtype} {name}, least"] = min(ratios)
    report.publish("GEMMs of Llama-3.1-8B", rows, json, summary)
