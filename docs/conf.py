"""Sphinx's settings. ``./run docs`` builds the site."""

import ast
import dataclasses
import inspect
import re
from enum import Enum
from typing import Any

from sphinx.application import Sphinx

import lamina

project = "Lamina"
version = release = lamina.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only: quotes in docstrings are Python's
nitpicky = True
nitpick_ignore_regex = [
    ("py:(class|data|obj)", ".*"),  # signatures name internal types, and other libraries'
    ("py:func", "autocast"),  # in a summary, which is read outside its own module
]

add_module_names = False
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module, Tensor, TensorBase, Sequential, Enum, tuple",
    "special-members": "__call__",
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

templates_path = ["_templates"]
html_theme = "furo"
html_title = f"Lamina {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False
html_sidebars = {
    "**": [
        "sidebar/brand.html",
        "versions.html",
        "sidebar/search.html",
        "sidebar/scroll-start.html",
        "sidebar/navigation.html",
        "sidebar/scroll-end.html",
    ]
}


def link_pages(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Where a docstring names a page's file, link to the page."""
    lines[:] = [re.sub(r"``docs/([\w-]+)\.md``", r":doc:`/\1`", line) for line in lines]


def show_fields(app: Sphinx, what: str, name: str, obj: Any, *_: Any) -> tuple[str, None] | None:
    """A dataclass's own fields as written. Sphinx cannot lay out the reprs of Flax's defaults."""
    if not dataclasses.is_dataclass(obj) or not isinstance(obj, type):
        return None
    written = {
        ast.unparse(node.target): node
        for base in reversed(obj.__mro__)
        if base.__module__.startswith("lamina.")
        for node in ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])
        if isinstance(node, ast.AnnAssign)
    }
    fields = []
    for field in dataclasses.fields(obj):
        if node := written.get(field.name):
            if node.value and not (callable(field.default) or isinstance(field.default, Enum)):
                node.value = ast.Name(repr(field.default))
            fields.append(ast.unparse(node))
    return f"({', '.join(fields)})", None


def skip_foreign(app: Sphinx, what: str, name: str, obj: Any, *_: Any) -> bool | None:
    """A field's default, such as one of Flax's initialisers, is not a method."""
    return (callable(obj) and not str(getattr(obj, "__module__", "")).startswith("lamina.")) or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", show_fields)
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-docstring", link_pages)
