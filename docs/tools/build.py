"""Build this version's manual, beside the other versions that the site already holds."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from packaging.version import Version
from sphinx.cmd.build import build_main

import lamina

DOCS = Path(__file__).resolve().parents[1]
REDIRECT = """<!doctype html>
<title>Lamina</title>
<meta http-equiv="refresh" content="0; url={0}/index.html">
<a href="{0}/index.html">Lamina {0}</a>
"""


def list_versions(site: Path) -> None:
    """Write the selector's list, newest first, and a front page that leads to the newest.

    The list is a script, because a page opened as a file may load a script but may not fetch JSON.
    """
    names = sorted((path.parent.name for path in site.glob("[0-9]*/objects.inv")), key=Version)
    pages = [
        [name, sorted(page.relative_to(site).as_posix() for page in (site / name).rglob("*.html"))]
        for name in reversed(names)
    ]
    (site / "versions.js").write_text(f"const VERSIONS = new Map({json.dumps(pages)});\n")
    (site / "index.html").write_text(REDIRECT.format(names[-1]))


def main(
    site: Annotated[
        Path, typer.Argument(file_okay=False, show_default="build/docs in the checkout")
    ] = DOCS.parent / "build" / "docs",
) -> None:
    """Build the manual into SITE/VERSION. A warning is an error, and leaves SITE as it was."""
    target = site / lamina.__version__
    with tempfile.TemporaryDirectory() as scratch:
        html = Path(scratch, "html")
        arguments = ["--fail-on-warning", "--quiet", "-d", scratch, str(DOCS), str(html)]
        if status := build_main(arguments):
            raise typer.Exit(status)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(html, target)
    list_versions(site)
    print(f"The manual is at {(site / 'index.html').resolve().as_uri()}")


if __name__ == "__main__":
    typer.run(main)
