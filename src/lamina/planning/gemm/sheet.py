"""Read a table of GEMM shapes, as spreadsheets save one."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from lamina.planning.gemm.shapes import LARGEST_SIZE, SPELLINGS, Shape, dtype_name

MOST_ROWS = 100_000
_COLUMNS = ("m", "k", "n", "dtype")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_NUMBER = re.compile(r"\+?(\d{1,30})(?:[.,](\d{0,30}))?(?:[eE]\+?(\d{1,2}))?")


def read_shapes(path: Path, dtypes: Sequence[str]) -> list[Shape]:
    """The table's shapes, in order. A row that names no type stands for each of ``dtypes``."""
    # Only ASCII cells are read, so the notes in other columns may be in any code page.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            return _shapes(file, dtypes)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}") from None


def _shapes(lines: Iterator[str], dtypes: Sequence[str]) -> list[Shape]:
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    header_line, last, delimiter, header = _find_header(top)
    below = _rows(itertools.chain(top[last:], lines), delimiter, last)
    rows = list(itertools.islice(below, MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        raise ValueError(f"it has more than {MOST_ROWS:,} rows; split it")
    if "dtype" not in header:
        for place, name in enumerate(header):
            filled = (cells[place] for _, cells in rows if any(cells[place : place + 1]))
            if (
                name not in _COLUMNS
                and next(filled, "").lower().removeprefix("torch.") in SPELLINGS
            ):
                raise ValueError(
                    f"line {header_line}, column {name or place + 1}: call the types' column dtype"
                )
    shapes = []
    for line, cells in rows:
        if _names(cells) == header:  # tables pasted one under another
            continue
        row = dict(zip(header, cells, strict=False))
        values = [_cell(row.get(name, ""), name, line, delimiter) for name in _COLUMNS]
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line}, column {len(header) + 1}: the header has only {len(header)} columns"
            )
        m, k, n = map(int, values[:3])
        shapes += [Shape(m, k, n, name) for name in ([values[3]] if values[3] else dtypes)]
    if not shapes:
        raise ValueError(f"it has no rows under the header on line {header_line}")
    return shapes


def _names(cells: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\s_#\"'\ufeff\u200b-]", "", cell).lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(lines: list[str]) -> tuple[int, int, str, list[str]]:
    """Its first and last line, which differ if a cell is wrapped, its delimiter and its names."""
    hint = "no line names the columns m, k and n; add a header, and save the table as CSV in UTF-8"
    for line in range(1, len(lines) + 1):
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines[line - 1 :], delimiter=delimiter)
            names = _names(next(reader, []))
            missing = [name for name in "mkn" if name not in names]
            if len(missing) == 1:
                hint = f"line {line}: the header has no column {missing[0]}"
            if missing:
                continue
            for name in _COLUMNS:
                if names.count(name) > 1:
                    raise ValueError(f"line {line}, column {name}: the header names it twice")
            return line, line + reader.line_num - 1, delimiter, names
    raise ValueError(hint)


def _rows(lines: Iterator[str], delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line of the file on which it starts."""
    # Unless it is strict, the reader lets a stray quote swallow the rows below it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, [cell.strip() for cell in cells]
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote is misplaced or never closed ({error})") from None


def _cell(text: str, column: str, line: int, delimiter: str) -> str:
    try:
        if column == "dtype":
            return text and dtype_name(text)
        return str(_size(text, delimiter))
    except ValueError as error:
        raise ValueError(f"line {line}, column {column}: {error}") from None


def _size(text: str, delimiter: str) -> int:
    plain = text.removeprefix("=").strip("'\"")  # how spreadsheets mark a number as text
    grouped = _GROUPED.fullmatch(plain)
    # Where commas part the cells, a point is the decimal mark.
    if grouped and (grouped[1], delimiter) != (".", ","):
        if delimiter != "," and re.fullmatch(r"\d+[.,]000", plain):
            raise ValueError(
                f"{text!r} could be {plain[:-4]} or {plain[:-4]}000; write digits only"
            )
        plain = plain.replace(grouped[1], "")
    number = _NUMBER.fullmatch(plain)
    value = Decimal(plain.replace(",", ".")) if number else Decimal(0)
    if not 1 <= value <= LARGEST_SIZE or value != int(value):
        shown = repr(text[:40]) if text else "an empty cell"
        raise ValueError(f"{shown} is not a whole number from 1 to {LARGEST_SIZE}")
    if number and number[3] and len(number[2] or "") < int(number[3]):
        raise ValueError(f"{text!r} may have been rounded; format the column to show every digit")
    return int(value)
