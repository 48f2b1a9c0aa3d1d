"""The table of tuned GEMMs: a versioned JSON file, and the lookup that the layers make in it.

New results are appended to a journal beside the file, a JSON line each. The file is rewritten only
when the journal has grown as large, so storing N results takes time linear in N.
"""

import bisect
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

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
    """The file's results, with those of its journal; none if there is no file."""
    return _Files(path.resolve()).refresh()


def add(path: Path, platform: Platform, shape: Shape, result: Result) -> Table:
    """Store one result, and return a live view of all that the table holds. Writers take turns."""
    _decode(_encode(shape, result))  # one unreadable result would cost all the others
    path = path.resolve()
    with FileLock(f"{path}.lock"):
        return _writer(path).add(platform, shape, result)


def merge_journal(path: Path) -> None:
    """Move the journal's results into the file, which then holds the whole table."""
    files = _Files(path.resolve())
    if files.journal.exists():
        with FileLock(f"{files.path}.lock"):
            if table := files.refresh():
                files.rewrite(table)


class _Files:
    """A table's file and its journal, and what has been read of them so far."""

    def __init__(self, path: Path) -> None:
        self.path, self.journal = path, Path(f"{path}.journal")
        self.table: Table = {}
        self.stamp: tuple[int, ...] = ()
        self.size = self.offset = 0  # the file's bytes, and those of the journal's whole lines

    def refresh(self) -> Table:
        """Read what has changed. A journal counts only beside a file."""
        with _faults(self.path):
            try:
                status = self.path.stat()
            except FileNotFoundError:
                self.table, self.stamp, self.size, self.offset = {}, (), 0, 0
                return self.table
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        start = self.offset if stamp == self.stamp and self.journal.exists() else 0
        # The journal is read first, so that a merge in the meantime hides nothing.
        with _faults(self.journal):
            lines = _whole_lines(self.journal, start)
        if stamp != self.stamp or start < self.offset:
            with _faults(self.path):
                self.table = _parse(self.path)
        with _faults(self.journal):
            for record in map(json.loads, lines.splitlines()):
                self.table.setdefault(_platform(record), {}).update([_decode(record)])
        self.stamp, self.size, self.offset = stamp, status.st_size, start + len(lines)
        return self.table

    def add(self, platform: Platform, shape: Shape, result: Result) -> Table:
        """Append to the journal, or merge once that has outgrown the file."""
        table = self.refresh()
        if self.offset >= self.size:
            self.rewrite({**table, platform: {**table.get(platform, {}), shape: result}})
            return self.refresh()
        line = json.dumps({**platform._asdict(), **_encode(shape, result)})
        with self.journal.open("ab") as file:
            file.truncate(self.offset)  # a writer that was killed may have left part of a line
            try:
                _write(file, f"{line}\n")
            except Exception:
                file.truncate(self.offset)
                raise
        return self.refresh()

    def rewrite(self, table: Table) -> None:
        """Replace the file at one stroke, and drop the journal."""
        if not self.stamp:
            self.journal.unlink(missing_ok=True)  # it is that of a table which was deleted
        platforms = [
            {**key._asdict(), "results": [_encode(*item) for item in results.items()]}
            for key, results in table.items()
        ]
        draft = Path(f"{self.path}.tmp")
        with draft.open("wb") as file:
            _write(file, json.dumps({"format": FORMAT, "version": VERSION, "platforms": platforms}))
        draft.replace(self.path)
        self.journal.unlink(missing_ok=True)


_writer = lru_cache(maxsize=8)(_Files)


@contextmanager
def _faults(path: Path) -> Iterator[None]:
    try:
        yield
    except TableError:
        raise
    except OSError as error:
        raise TableError(f"the GEMM table {path} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        fault = f"{type(error).__name__}: {error}"
        raise TableError(f"the GEMM table {path} is damaged ({fault})") from None


def _parse(path: Path) -> Table:
    record = json.loads(path.read_bytes())
    check_choice("its format", record["format"], [FORMAT])
    version = record["version"]
    check_count("its version", version)
    if version != VERSION:
        raise TableError(
            f"the GEMM table {path} has version {version}, and this Lamina reads version {VERSION}"
        )
    return {_platform(part): dict(map(_decode, part["results"])) for part in record["platforms"]}


def _whole_lines(path: Path, start: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            text = file.read()
    except FileNotFoundError:
        return b""
    return text[: text.rfind(b"\n") + 1]


def _write(file: BinaryIO, text: str) -> None:
    file.write(text.encode())
    file.flush()
    os.fsync(file.fileno())


def _platform(record: dict[str, Any]) -> Platform:
    return Platform(str(record["gpu"]), int(record["cublas"]))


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
