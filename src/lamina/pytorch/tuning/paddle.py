"""The tuner behind PaddleNLP's interface."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lamina.common.errors import check_count
from lamina.common.gemm_problem import LtConfig
from lamina.planning.gemm import paddle
from lamina.planning.gemm.paddle import Row, expressible
from lamina.planning.gemm.shapes import Shape, check_size, dtype_name, walk
from lamina.planning.gemm.store import Lookup, Result
from lamina.planning.gemm.tuner import BUDGET, search
from lamina.pytorch.tuning.rig import Rig, arena
from lamina.pytorch.tuning.sweep import largest_footprint, obstacles, require_gpu

_SECONDS = 5e-3


def tune_cublaslt_gemm(
    k: Iterable[int],
    n: Iterable[int],
    m_start: int = 1,
    m_end: int = 32768,
    dtype: str = "int8",
    is_test: bool = True,
    is_read_from_file: bool = False,
    path: str | os.PathLike[str] = "search.csv",
) -> list[Row]:
    """Run the GEMM of each pair of ``k`` and ``n``, for M from ``m_start`` to ``m_end``.

    ``is_test`` searches, and appends each winner to ``path``. Otherwise ``is_read_from_file`` runs
    the configurations that ``path`` holds, and with neither, cuBLASLt's first suggestion runs.
    Returns what ran and its time, in the file's columns.
    """
    shapes, path = _shapes(k, n, m_start, m_end, dtype), Path(path)
    if is_test and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"path is {str(path)!r}; it must name a file in a folder that exists")
    stored = None
    if is_read_from_file and not is_test:
        # Of two lines for one shape, the later wins.
        lines, name = paddle.read(path), shapes[0].dtype
        stored = Lookup(
            {Shape(*row[:3], name): Result(row.config(), row.milliseconds * 1e3) for row in lines}
        )
    require_gpu()
    skipped = obstacles(shapes)
    rows: list[Row] = []
    shapes = [shape for shape in shapes if shape not in skipped]
    with arena(largest_footprint(shapes)) as memory:
        for shape in shapes:
            rig = Rig(memory, shape.problem())
            found = _search(rig, rows[-3:]) if is_test else _replay(rig, shape, stored)
            if found is None:
                skipped[shape] = "cuBLASLt has no configuration that the file can hold"
                continue
            workspace = rig.router.plan.algorithm(found[0]).workspace
            rows.append(Row.of(shape[:3], found[0], workspace, found[1]))
            if is_test:
                paddle.append(path, rows[-1])
    for shape, reason in skipped.items():
        warnings.warn(f"skipped m, k, n = {shape[:3]}: {reason}", stacklevel=2)
    return rows


def _sizes(name: str, values: Any) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values  # any framework's tensor
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}; it must be a list of integers")
    values = list(values)
    for position, value in enumerate(values):
        check_size(f"{name}[{position}]", value)
    return [int(value) for value in values]


def _shapes(k: Any, n: Any, m_start: int, m_end: int, dtype: str) -> list[Shape]:
    k, n = _sizes("k", k), _sizes("n", n)
    if len(k) != len(n) or not k:
        raise ValueError(
            f"k has {len(k)} values and n has {len(n)}; they must be one or more pairs"
        )
    check_size("m_start", m_start)
    check_size("m_end", m_end)
    check_count("m_end", m_end, least=m_start)
    try:
        name = dtype_name(dtype)
    except ValueError as error:
        raise ValueError(f"dtype: {error}") from None
    pairs = dict.fromkeys(zip(k, n, strict=True))
    return [Shape(m, *pair, name) for pair in pairs for m in walk(int(m_start), int(m_end))]


def _search(rig: Rig, recent: list[Row]) -> tuple[Any, float] | None:
    candidates = [config for suggested in rig.suggestions() for config in expressible(suggested)]
    candidates += [row.config() for row in recent]
    spaces = [space._replace(cluster_shape=[0]) for space in rig.spaces()]
    result = search(rig, candidates, spaces, BUDGET)
    return result and (result.choice, result.time)


def _replay(rig: Rig, shape: Shape, stored: Lookup | None) -> tuple[LtConfig, float] | None:
    if stored is not None:
        entry = stored.find(rig.problem)
        config = entry and entry[1].choice
        time = config and rig.time(config, _SECONDS)
        if isinstance(config, LtConfig) and time and rig.is_correct(config):
            return config, time
        warnings.warn(
            f"the file has no line that can run m, k, n = {shape[:3]} here; it runs untuned",
            stacklevel=3,
        )
    timed = ((config, rig.time(config, _SECONDS)) for config in rig.suggestions())
    return next(((config, time) for config, time in timed if time), None)
