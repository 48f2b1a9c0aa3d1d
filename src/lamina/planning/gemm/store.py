"""The table of tuned GEMMs: a versioned JSON file, and the lookup that the layers make in it."""

import bisect
import json
import os
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lamina.common import env
from lamina.common.errors import check_choice, check_count, check_range
from lamina.common.gemm_problem import DEFAULT, TORCH, Choice, GemmProblem, LtConfig, SplitKConfig
from lamina.planning.gemm.shapes import DTYPES, PASSES, Shape, check_size

FORMAT, VERSION = "lamina-gemm-table", 1
_CONFIGS: dict[str, Any] = {"cublaslt": LtConfig, "triton": SplitKConfig}


class TableError(ValueError):
    """The file is not a table that this version can read, and must be left as it is."""


class Platform(NamedTuple):
    """What a result holds for."""

    gpu: str
    cublas: int


class Result(NamedTuple):
    """The way to run one shape, and microseconds per call; ``None`` for what could not run."""

    choice: Choice
    time: float
    default_time: float | None = None
    torch_time: float | None = None


Table = dict[Platform, dict[Shape, Result]]


def table_path() -> Path:
    """``LAMINA_GEMM_TABLE``, or a file in the user's cache folder."""
    folder = Path(env.text("XDG_CACHE_HOME") or "~/.cache") / "lamina"
    return Path(os.path.expanduser(env.text("LAMINA_GEMM_TABLE") or folder / "gemm.json"))


def kind(choice: Choice) -> str:
    """The stored name of a way to run: "default", "torch", "cublaslt" or "triton"."""
    return next((name for name, cls in _CONFIGS.items() if isinstance(choice, cls)), str(choice))


def read(path: Path) -> Table:
    """The file's results; none if there is no file."""
    try:
        record = json.loads(path.read_bytes())
        check_choice("its format", record["format"], [FORMAT])
        version = record["version"]
        check_count("its version", version)
        if version == VERSION:
            return {
                Platform(str(part["gpu"]), int(part["cublas"])): dict(map(_decode, part["results"]))
                for part in record["platforms"]
            }
        fault = f"has version {version}, and this Lamina reads version {VERSION}"
    except FileNotFoundError:
        return {}
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        fault = f"is damaged ({type(error).__name__}: {error})"
    raise TableError(f"the GEMM table {path} {fault}")


def add(path: Path, platform: Platform, shape: Shape, result: Result) -> Table:
    """Merge one result into the file and return all that it then holds.

    Readers see the old file or the new one, and writers take turns.
    """
    _decode(_encode(shape, result))  # one unreadable result would cost all the others
    path = path.resolve()
    with FileLock(f"{path}.lock"):
        table = read(path)
        table.setdefault(platform, {})[shape] = result
        platforms = [
            {**key._asdict(), "results": [_encode(*item) for item in results.items()]}
            for key, results in table.items()
        ]
        draft = Path(f"{path}.tmp")
        with draft.open("w") as file:
            file.write(json.dumps({"format": FORMAT, "version": VERSION, "platforms": platforms}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return table


def _encode(shape: Shape, result: Result) -> dict[str, Any]:
    choice, *times = result
    settings = {} if isinstance(choice, str) else choice._asdict()
    microseconds = dict(zip(("tuned", DEFAULT, TORCH), times, strict=True))
    return {**shape._asdict(), "kind": kind(choice), "settings": settings, "us": microseconds}


def _decode(record: dict[str, Any]) -> tuple[Shape, Result]:
    shape = Shape(*(record[name] for name in Shape._fields))
    for name in "mkn":
        check_size(name, record[name])
    check_choice("dtype", shape.dtype, DTYPES)
    check_choice("direction", shape.direction, PASSES)
    choice = record["kind"]
    check_choice("kind", choice, [DEFAULT, TORCH, *_CONFIGS])
    if choice in _CONFIGS:
        choice = _CONFIGS[choice](**record["settings"])
        for name, value in choice._asdict().items():
            check_count(name, value, least=-1 if name == "split_k" else 0)
    times = [record["us"][name] for name in ("tuned", DEFAULT, TORCH)]
    for time in (times[0], *(time for time in times[1:] if time is not None)):
        check_range("a time", time, 1e-6)
    return shape, Result(choice, *times)


class Lookup:
    """Finds the result tuned for the fewest tokens that are at least as many as a problem's."""

    def __init__(self, results: Mapping[Shape, Result]) -> None:
        self._results = results
        self._families: dict[GemmProblem, list[tuple[int, Shape]]] = {}
        for shape in sorted(results):
            tokens, family = _split(shape.problem(), shape.direction == "wgrad")
            self._families.setdefault(family, []).append((tokens, shape))

    def find(self, problem: GemmProblem) -> tuple[Shape, Result] | None:
        """``None`` if nothing was tuned for this problem's types, layout and other sizes."""
        for reduces_tokens in (False, True):
            tokens, family = _split(problem._replace(bias=False, addend=False), reduces_tokens)
            tuned = self._families.get(family, [])
            position = bisect.bisect_left(tuned, tokens, key=lambda item: item[0])
            if position < len(tuned):
                shape = tuned[position][1]
                return shape, self._results[shape]
        return None


def _split(problem: GemmProblem, reduces_tokens: bool) -> tuple[int, GemmProblem]:
    if reduces_tokens:
        return problem.k, problem._replace(k=0)
    return problem.m, problem._replace(m=0)


@cache
def load(path: Path) -> dict[Platform, Lookup]:
    """The file's lookups. It is read once, so an unreadable file warns once."""
    try:
        table = read(path)
    except TableError as error:
        warnings.warn(f"{error}; GEMMs run untuned", stacklevel=2)
        return {}
    return {platform: Lookup(results) for platform, results in table.items()}
