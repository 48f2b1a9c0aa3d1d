"""Measure the manual's figures again at one commit: ``./run measure [NAME ...]``.

The commands come from docs/performance.md, where each stands before the link to its results.
One that has the argument ``MODEL`` runs for each of ``MODELS``, and its results share a file.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

DOCS = Path(__file__).resolve().parents[1]
COMMAND = re.compile(r"`lamina (bench [^`]+)`\s+\(\[figures\]\(results/([\w-]+)\.json\)")
MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
)

app = typer.Typer(add_completion=False)


def commands() -> dict[str, list[str]]:
    """The arguments of ``lamina`` behind each file of results, by its name."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    return {name: shlex.split(command) for command, name in COMMAND.findall(page)}


def benchmark(arguments: list[str], path: Path) -> bool:
    """Run it in a process of its own, which leaves no memory on the GPU; True if it finished."""
    command = [sys.executable, "-m", "lamina.cli", *arguments, "--json", str(path)]
    return subprocess.run(command, check=False).returncode == 0


def results(arguments: list[str]) -> dict[str, Any] | None:
    """What the benchmark stores, or ``None`` if it failed."""
    if "MODEL" in arguments:
        return for_each_model(arguments)
    with TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        return json.loads(path.read_bytes()) if benchmark(arguments, path) else None


def for_each_model(arguments: list[str]) -> dict[str, Any] | None:
    """One record for all ``MODELS``, whose rows and summaries name theirs."""
    rows, summary = [], {}
    for model in MODELS:
        record = results([model if word == "MODEL" else word for word in arguments])
        if record is None:
            return None
        rows += [{"model": model, **row} for row in record["rows"]]
        summary[model] = record["summary"]
        record["title"] = record["title"].replace(model, "Each model")
    return record and {**record, "rows": rows, "summary": summary}


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(help="Such as te. Default: all.")] = None,
    commit: Annotated[str, typer.Option(help="What the results record.", show_default="HEAD")] = "",
    into: Annotated[Path, typer.Option(exists=True, file_okay=False)] = DOCS / "results",
) -> None:
    """Run the benchmarks one after another. One that fails leaves its old results."""
    known = commands()
    if unknown := sorted(set(names or ()) - set(known)):
        raise typer.BadParameter(f"{unknown} is not among {list(known)}")
    describe = ["git", "describe", "--always", "--dirty"]
    commit = commit or subprocess.check_output(describe, cwd=DOCS, text=True).strip()
    failed = []
    for name in names or known:
        if (record := results(known[name])) is None:
            failed.append(name)
            continue
        record["commit"] = commit
        (into / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    if failed:
        typer.echo(f"Not measured: {', '.join(failed)}", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    app()
