"""PaddleNLP's file of tuned GEMMs: twelve columns and no header."""

import csv
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lamina.common.gemm_problem import LtConfig


class Row(NamedTuple):
    """One line of the file."""

    m: int
    k: int
    n: int
    algorithm: int
    swizzle: int
    custom: int
    tile: int
    split_k: int
    reduction: int
    stages: int
    workspace: int
    milliseconds: float

    @classmethod
    def of(cls, sizes: tuple[int, ...], config: LtConfig, workspace: int, time: float) -> "Row":
        """The line for a result that took ``time`` microseconds."""
        settings = [getattr(config, name) for name in cls._fields[3:10]]
        return cls._make((*sizes, *settings, workspace, round(time / 1e3, 6)))

    def config(self) -> LtConfig:
        """The configuration, with cuBLASLt's defaults for what the columns cannot say."""
        return LtConfig(**{name: getattr(self, name) for name in self._fields[3:10]})


def expressible(config: LtConfig) -> list[LtConfig]:
    """The nearest configurations that the columns can hold. A custom option may need a cluster."""
    plain = config._replace(inner_shape=0, cluster_shape=0)
    return [plain._replace(custom=custom) for custom in (config.custom, 0, 1)]


def append(path: Path, row: Row) -> None:
    """Add one whole line, even to a file whose last line has no end."""
    with FileLock(f"{path}.lock"), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{start}{','.join(map(str, row[:-1]))},{row.milliseconds:.6f}\n".encode())


def read(path: Path) -> list[Row]:
    """The file's lines, in order."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file)
        return [
            _row(cells, f"{path}: line {reader.line_num}")
            for cells in reader
            if "".join(cells).strip()
        ]


def _row(cells: list[str], where: str) -> Row:
    if len(cells) != len(Row._fields):
        raise ValueError(f"{where} has {len(cells)} columns; it must have {len(Row._fields)}")
    values = []
    for (name, kind), cell in zip(Row.__annotations__.items(), cells, strict=True):
        try:
            values.append(kind(cell))
        except ValueError:
            raise ValueError(f"{where}, column {name}: {cell!r} is not a valid number") from None
    return Row._make(values)
