"""The innermost ``autocast`` region, the only ambient state that a forward pass reads.

A region names its settings by a string. Equal recipes give equal strings, so ``torch.compile``
guards on the string, and hands it to the operators that look the settings up.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from lamina.common.precision import Precision, precision_of
from lamina.common.recipe import Recipe


class Settings(NamedTuple):
    """What a region's key stands for."""

    precision: Precision
    recipe: Recipe | None = None
    """A copy of the user's recipe, whose later changes do not reach it."""
    group: Any = None
    """The ranks that share their amax."""


SETTINGS = {"": Settings(Precision())}
_KEYS: dict[tuple[Any, ...], str] = {}
_FIELDS: dict[type, tuple[str, ...]] = {}


def settings_key(recipe: Any, enabled: bool, group: Any) -> str:
    """The key of a region with this recipe; with ``enabled`` off, of one that calibrates."""
    names = _field_names(type(recipe))
    if getattr(recipe, "scaling_factor_compute_algo", None) is not None:
        names = tuple(vars(recipe))  # that function is handed the recipe, a subclass's extras too
    values = [getattr(recipe, name) for name in names]
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        values = [guard_scalar(v) if type(v) in (int, float) else v for v in values]
    return _intern(type(recipe), enabled, group, names, *values)


@torch.compiler.assume_constant_result
def _field_names(cls: Any) -> tuple[str, ...]:
    if cls not in _FIELDS:
        _FIELDS[cls] = tuple(field.name for field in fields(cls))
    return _FIELDS[cls]


@torch.compiler.assume_constant_result
def _intern(cls: Any, enabled: bool, group: Any, names: tuple[str, ...], *values: Any) -> str:
    identity = (cls, enabled, group, names, *[v if v.__hash__ else repr(v) for v in values])
    if identity not in _KEYS:
        recipe = object.__new__(cls)
        vars(recipe).update(zip(names, values, strict=True))
        precision, key = precision_of(recipe, enabled), ""
        if precision != Precision():
            # The compiler's caches outlive the process, so the key spells out what it means.
            key = f"{precision} {getattr(group, 'group_name', None)}"
            if precision.rule and precision.rule.compute:
                key += f" {values}"
            SETTINGS[key] = Settings(precision, recipe, group)
        _KEYS[identity] = key
    return _KEYS[identity]


@torch.compiler.assume_constant_result
def traits(key: str) -> tuple[bool, bool]:
    """Whether GEMMs run in FP8 under these settings, and whether modules keep delayed scales."""
    precision = SETTINGS[key].precision
    return precision.input is not None, precision.rule is not None


class Region:
    """One ``with`` block."""

    def __init__(self, key: str, depth: int, traced: bool = False) -> None:
        self.key = key
        self.depth = depth
        """How many regions with FP8 or calibration are open, this one included."""
        self.traced = traced
        """Whether the outermost of those was opened by compiled code."""
        self.thread = 0
        self.in_backward = False


class _Process:
    """Regions are process-wide, as Transformer Engine's are."""

    def __init__(self) -> None:
        self.innermost = Region("", 0)
        self.open = [self.innermost]


_process = _Process()


def in_backward() -> bool:
    """Whether autograd is running this thread, so that a forward pass here is a recompute."""
    return torch._C._current_graph_task_id() != -1


def current_region() -> Region:
    """The innermost region that this thread opened, or else the innermost of all."""
    if not torch.compiler.is_compiling() and len(_process.open) > 2:
        thread = threading.get_ident()
        for region in reversed(_process.open):
            if region.thread == thread:
                return region
    return _process.innermost


@contextmanager
def opened(region: Region) -> Iterator[None]:
    """Make ``region`` the innermost inside the block."""
    outer, _process.innermost = _process.innermost, region
    tracing = torch.compiler.is_compiling()
    if not tracing:
        region.thread, region.in_backward = threading.get_ident(), in_backward()
        _process.open.append(region)
    try:
        yield
    finally:
        if not tracing:
            _process.open.remove(region)  # threads need not leave in the order they entered
            outer = _process.open[-1]
        _process.innermost = outer
