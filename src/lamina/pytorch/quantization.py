"""The FP8 context, and what the hardware offers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lamina.common.precision import precision_of
from lamina.common.recipe import DelayedScaling, Recipe
from lamina.pytorch.module.held_weights import HOLDING, Holding
from lamina.pytorch.quant import ledger
from lamina.pytorch.runtime.scope import Region, current_region, in_backward, opened, settings_key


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
    _check_context(enabled, recipe)
    key = ""
    if enabled or calibrating:
        key = settings_key(recipe or get_default_recipe(), bool(enabled), amax_reduction_group)
    outer, tracing = current_region(), torch.compiler.is_compiling()
    starts_step = key != "" and outer.depth == 0 and (tracing or not in_backward())
    if starts_step and not tracing:
        ledger.settle()
    with opened(Region(key, outer.depth + (key != ""), tracing if starts_step else outer.traced)):
        yield
    if starts_step and (torch.is_grad_enabled() or calibrating):
        ledger.clock.step_ended = True


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> AbstractContextManager[None]:
    """:func:`autocast` under its older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


@contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules built inside the block hold their GEMM weights as :class:`QuantizedTensor`.

    ``recipe`` chooses between one scale a weight and block scales. With
    ``preserve_high_precision_init_val`` each weight keeps a CPU copy of its first values, behind
    ``get_high_precision_init_val()`` and ``clear_high_precision_init_val()``.
    """
    _check_context(enabled, recipe)
    holding = None
    if encoding := precision_of(recipe or get_default_recipe(), bool(enabled)).weight:
        # A history could only lag behind a weight whose values are all at hand.
        encoding = encoding if encoding.blocked else encoding._replace(scaling="current")
        holding = Holding(encoding, bool(preserve_high_precision_init_val))
    token = HOLDING.set(holding)
    try:
        yield
    finally:
        HOLDING.reset(token)


fp8_model_init = quantized_model_init


def _check_context(enabled: bool, recipe: Recipe | None) -> None:
    if not isinstance(enabled, bool | int):
        raise TypeError(f"enabled is {enabled!r}; it must be a bool. Pass a recipe by keyword")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; it must be a recipe such as DelayedScaling()")


def get_default_recipe() -> Recipe:
    """The recipe of ``autocast(recipe=None)``."""
    return DelayedScaling()


get_default_fp8_recipe = get_default_recipe


def get_device_compute_capability() -> tuple[int, int]:
    """The current GPU's ``(major, minor)``; ``(0, 0)`` without one."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """The version of PyTorch's cuDNN; zeros without one."""
    version = (torch.backends.cudnn.version() if torch.cuda.is_available() else 0) or 0
    return version // 10000, version // 100 % 100, version % 100


def _answer(reason: str, return_reason: bool) -> bool | tuple[bool, str]:
    return (not reason, reason) if return_reason else not reason


def _needs(what: str, oldest: tuple[int, int]) -> str:
    if get_device_compute_capability() >= oldest:
        return ""
    return f"{what} needs a GPU of compute capability {oldest[0]}.{oldest[1]} or later"


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU has FP8 units. Without them FP8 is emulated."""
    return _answer(_needs("FP8", (8, 9)), return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU and CUDA have block-scaled FP8 GEMMs."""
    reason = _needs("FP8 block scaling", (9, 0))
    if not reason and tuple(map(int, (torch.version.cuda or "0").split(".")[:2])) < (12, 9):
        reason = "FP8 block scaling needs CUDA 12.9 or later"
    return _answer(reason, return_reason)


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU has MXFP8 units. Lamina has no recipe for them."""
    too_new = get_device_compute_capability() >= (12, 0)
    reason = "MXFP8 needs a GPU older than compute capability 12.0" if too_new else ""
    return _answer(reason or _needs("MXFP8", (10, 0)), return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU has NVFP4 units. Lamina has no recipe for them."""
    return _answer(_needs("NVFP4", (10, 0)), return_reason)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU has bfloat16 units."""
    return _answer(_needs("bfloat16", (8, 0)), return_reason)
