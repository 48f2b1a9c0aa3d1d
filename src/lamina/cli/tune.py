"""``lamina tune``: find the fastest way to run each GEMM on this GPU, and store it."""

import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from lamina.planning.gemm import store
from lamina.planning.gemm.model import model_weights
from lamina.planning.gemm.shapes import Shape, check_size, dtype_name, walk, with_backward
from lamina.planning.gemm.sheet import read_shapes
from lamina.planning.gemm.store import Result
from lamina.planning.gemm.tuner import BUDGET

_DEFAULT_M, _DEFAULT_DTYPE = "1:32768", "bf16"


def tune(
    shapes: Annotated[
        Path | None,
        typer.Argument(metavar="SHAPES.csv", help="A table with columns m, k, n and maybe dtype."),
    ] = None,
    m: Annotated[
        list[str] | None,
        typer.Option("--m", help="Tokens: 512, or a range. Repeatable.", show_default=_DEFAULT_M),
    ] = None,
    k: Annotated[list[int] | None, typer.Option("--k", help="Input features. Repeatable.")] = None,
    n: Annotated[
        list[int] | None, typer.Option("--n", help="Output features, one per --k.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A Hugging Face config.json.")] = None,
    tp: Annotated[int, typer.Option(min=1, help="The tensor-parallel size, with --config.")] = 1,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="int8, fp8, bf16 or fp16. Repeatable.", show_default=_DEFAULT_DTYPE),
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Add the backward GEMMs.")] = False,
    max_memory: Annotated[
        str | None,
        typer.Option(help="The most GPU memory to use, such as 4GiB.", show_default="what is free"),
    ] = None,
    budget: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds of enumeration for each problem.")
    ] = BUDGET,
    table: Annotated[
        Path | None,
        typer.Option(help="Where results go.", show_default="the table that layers read"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print M K N and type.")] = False,
) -> None:
    """Find the fastest way to run each GEMM on this GPU, and store it for Lamina's layers."""
    try:
        limit = None if max_memory is None else _bytes(max_memory)
        dtypes = [dtype_name(name) for name in dtype or [_DEFAULT_DTYPE]]
        asked = _shapes(shapes, m or [], _weights(k or [], n or [], config, tp), dtypes)
        problems = list(dict.fromkeys(with_backward(asked) if backward else asked))
    except (ValueError, OSError) as error:
        _stop(error, 2)
    if dry_run:
        typer.echo("\n".join(map(_label, problems)))
        return
    path = table or store.table_path()
    try:
        outcomes = _run(problems, path, limit, budget)
    except store.TableError as error:
        _stop(f"{error}; it was left as it is. Move it away, or name another with --table", 1)
    except (RuntimeError, OSError) as error:
        _stop(error, 1)
    _show(outcomes, path)


def _label(shape: Shape) -> str:
    return " ".join(map(str, (*shape.sizes(), shape.dtype)))


def _stop(error: object, code: int) -> NoReturn:
    typer.echo(f"Error: {error}", err=True)
    raise typer.Exit(code)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?b)?", text.strip().lower())
    if match is None:
        raise ValueError(f"--max-memory is {text!r}; it must be a size such as 512MiB or 4GB")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def _tokens(text: str) -> Iterator[int]:
    match = re.fullmatch(r"(\d+)(?:(?::|-|\.\.)(\d+))?", text.strip())
    start, end = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= start <= end:
        raise ValueError(
            f"--m is {text!r}; it must be a count such as 512 or a range such as 1:4096"
        )
    check_size("--m", end)
    return walk(start, end)


def _weights(k: list[int], n: list[int], config: Path | None, ranks: int) -> list[tuple[int, int]]:
    if len(k) != len(n):
        raise ValueError(f"--k is given {len(k)} times and --n {len(n)}; they come in pairs")
    if config is None and ranks != 1:
        raise ValueError("--tp divides the shapes of --config; give that too")
    for inputs, outputs in zip(k, n, strict=True):
        check_size("--k", inputs)
        check_size("--n", outputs)
    return [*zip(k, n, strict=True), *(model_weights(config, ranks) if config else [])]


def _shapes(
    sheet: Path | None, ranges: list[str], weights: list[tuple[int, int]], dtypes: list[str]
) -> list[Shape]:
    if not weights and (sheet is None or ranges):
        raise ValueError(
            "--m goes with --k and --n, or with --config"
            if ranges
            else "name the shapes: a table, --k and --n, or --config"
        )
    tokens = [m for text in ranges or [_DEFAULT_M] for m in _tokens(text)]
    listed = [Shape(m, *weight, name) for name in dtypes for weight in weights for m in tokens]
    return [*(read_shapes(sheet, dtypes) if sheet else []), *listed]


def _run(
    shapes: Sequence[Shape], path: Path, max_memory: int | None, budget: float
) -> dict[Shape, Result | str]:
    store.read(path)  # fails before the slow import
    from lamina.pytorch.tuning import sweep

    sweep.require_gpu()
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes: dict[Shape, Result | str] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task("Tuning", total=len(shapes))

        def report(shape: Shape, outcome: Result | str) -> None:
            outcomes[shape] = outcome
            progress.advance(task)

        sweep.tune(shapes, path, report, max_memory, budget)
    return outcomes


def _show(outcomes: dict[Shape, Result | str], path: Path) -> None:
    results = {shape: found for shape, found in outcomes.items() if isinstance(found, Result)}
    table = Table(
        "M", "K", "N", "type", "pass", "choice", "µs", "vs PyTorch", "vs untuned", box=None
    )
    for shape, (choice, time, default, torch) in results.items():
        gains = ["" if other is None else f"{other / time:.2f}x" for other in (torch, default)]
        table.add_row(
            *map(str, (*shape.sizes(), *shape[3:], store.kind(choice))), f"{time:.1f}", *gains
        )
    if results:
        Console().print(table)
    for shape, outcome in outcomes.items():
        if isinstance(outcome, str):
            typer.echo(f"Skipped {_label(shape)}: {outcome}")
        elif outcome.default_time is None:
            typer.echo(f"{_label(shape)}: the untuned kernel was refused, or gave a wrong result")
    if not results:
        _stop("no shape could be tuned", 1)
    ratios = [found.torch_time / found.time for found in results.values() if found.torch_time]
    if ratios:
        typer.echo(f"Geometric mean over PyTorch: {statistics.geometric_mean(ratios):.2f}x")
    typer.echo(f"{len(results)} of {len(outcomes)} problems are in {path}")
