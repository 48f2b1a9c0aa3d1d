"""``lamina bench``: Lamina beside its peers, on the user's GPU."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, help="Time Lamina beside its peers on this GPU.")

JsonPath = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures to this file.")
]


def require_gpu(json: Path | None) -> None:
    """Stop at once if the benchmark could not run, or could not store its figures."""
    if json is not None and not json.parent.is_dir():
        raise typer.BadParameter(f"the folder {json.parent} does not exist", param_hint="--json")
    import torch

    if not torch.cuda.is_available():
        typer.echo("This benchmark needs a CUDA GPU, and PyTorch sees none.", err=True)
        raise typer.Exit(1)
