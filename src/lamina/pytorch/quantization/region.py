"""The FP8 context."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lamina.common.recipe import DelayedScaling, Recipe
from lamina.pytorch.quantization.delayed import amax_buffer
from lamina.pytorch.runtime.autocast_state import (
    Region,
    current_region,
    in_backward,
    opened,
    settings_key,
)


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> Iterator[None]:
    """Run the GEMMs of Lamina's modules in FP8 inside the block. Call backward outside it.

    ``recipe`` defaults to ``DelayedScaling()``. With ``enabled=False, calibrating=True`` the GEMMs
    stay in high precision and record amax, from which later regions take their delayed scales.
    ``amax_reduction_group`` holds the ranks that share amax; ``None`` means all.

    Regions nest, and hold for the whole process. See ``docs/fp8.md``.
    """
    check_context(enabled, recipe)
    key = ""
    if enabled or calibrating:
        key = settings_key(recipe or get_default_recipe(), bool(enabled), amax_reduction_group)
    outer, tracing = current_region(), torch.compiler.is_compiling()
    starts_step = key != "" and outer.depth == 0 and (tracing or not in_backward())
    if starts_step and not tracing:
        amax_buffer.settle()
    with opened(Region(key, outer.depth + (key != ""), tracing if starts_step else outer.traced)):
        yield
    if starts_step and (torch.is_grad_enabled() or calibrating):
        amax_buffer.clock.step_ended = True


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> AbstractContextManager[None]:
    """:func:`autocast` under its older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def check_context(enabled: bool, recipe: Recipe | None) -> None:
    """Raise unless these are fit for a region."""
    if not isinstance(enabled, bool | int):
        raise TypeError(f"enabled is {enabled!r}; it must be a bool. Pass a recipe by keyword")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; it must be a recipe such as DelayedScaling()")


def get_default_recipe() -> Recipe:
    """The recipe of ``autocast(recipe=None)``."""
    return DelayedScaling()


get_default_fp8_recipe = get_default_recipe
