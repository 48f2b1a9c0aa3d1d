"""Tune a list of shapes on the current GPU, within one allocation."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch

from lamina.planning.gemm import store, tuner
from lamina.planning.gemm.shapes import Shape
from lamina.planning.gemm.store import Result
from lamina.pytorch.matmul import routes
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.tuning.rig import Rig, arena, footprint

_HEADROOM = 256 << 20  # left free for the kernels' own code


def require_gpu() -> None:
    """Raise unless GEMMs can be tuned here."""
    if not torch.cuda.is_available():
        raise RuntimeError("tuning needs a CUDA GPU, and PyTorch sees none")
    if routes.cublaslt() is None:
        raise RuntimeError("tuning needs nvmath-python; install it with pip")


def obstacles(shapes: Iterable[Shape], max_memory: int | None = None) -> dict[Shape, str]:
    """The shapes that cannot be tuned on this GPU, each with the reason."""
    limit = max(torch.cuda.mem_get_info()[0] - _HEADROOM, 0)
    source = "free on the GPU"
    if max_memory is not None and max_memory < limit:
        limit, source = max_memory, "allowed"
    no_fp8, found = capabilities(torch.device("cuda", torch.cuda.current_device())).no_fp8, {}
    for shape in shapes:
        need = footprint(shape.problem()).total
        if shape.dtype == "fp8" and no_fp8:
            found[shape] = no_fp8
        elif need > limit:
            found[shape] = (
                f"it needs {need / 2**20:.0f} MiB, and {limit / 2**20:.0f} MiB is {source}"
            )
    return found


def largest_footprint(shapes: Iterable[Shape]) -> int:
    """The size of the one allocation that serves all ``shapes``."""
    return max((footprint(shape.problem()).total for shape in shapes), default=1)


def tune(
    shapes: Sequence[Shape],
    path: Path,
    report: Callable[[Shape, Result | str], None],
    max_memory: int | None = None,
    budget: float = tuner.BUDGET,
) -> None:
    """Add ``shapes`` to the table at ``path``; ``report`` gets each result or reason to skip."""
    platform = routes.platform(torch.cuda.current_device())
    known = store.read(path).get(platform, {})
    missing = [shape for shape in shapes if shape not in known]
    skipped = obstacles(missing, max_memory)
    for shape, reason in skipped.items():
        report(shape, reason)
    with arena(largest_footprint(shape for shape in missing if shape not in skipped)) as memory:
        fitting = (shape for shape in shapes if shape not in skipped)
        try:
            tuner.sweep(fitting, path, platform, partial(Rig, memory), budget, report)
        finally:
            routes.forget()
