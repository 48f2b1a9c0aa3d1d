"""The ``lamina`` command. Each subcommand imports PyTorch only when it runs."""

import typer

from lamina.cli import bench, doctor, tune

app = typer.Typer(no_args_is_help=True, add_completion=False, help="Lamina's tools.")
app.add_typer(bench.app, name="bench")
app.command()(doctor.doctor)
app.command()(tune.tune)
