"""``python -m lamina.cli``, the same as ``lamina``."""

from lamina.cli import app

app(prog_name="lamina")
