"""The FP8 contexts, and the queries that frameworks make about them."""

from copy import copy
from typing import Any

from lamina.common.recipe import Recipe
from lamina.pytorch import quantization as _core
from lamina.pytorch.quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_fp8_recipe,
    quantized_model_init,
)
from lamina.pytorch.runtime import autocast_state as _scope


def check_fp8_support() -> Any:
    """Whether the GPU has FP8 units, and if not, why."""
    return _core.is_fp8_available(return_reason=True)


def check_fp8_block_scaling_support() -> Any:
    """Whether the GPU has block-scaled FP8 GEMMs, and if not, why."""
    return _core.is_fp8_block_scaling_available(return_reason=True)


def check_mxfp8_support() -> tuple[bool, str]:
    """No, on any GPU: a framework that hears yes builds the recipe."""
    return False, "Lamina has no MXFP8 recipe"


def check_nvfp4_support() -> tuple[bool, str]:
    """No, on any GPU: a framework that hears yes builds the recipe."""
    return False, "Lamina has no NVFP4 recipe"


class FP8GlobalStateManager:
    """A read-only view of the innermost ``autocast`` region."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Whether GEMMs run in FP8 here."""
        return _scope.traits(_scope.current_region().key).fp8

    @staticmethod
    def is_fp8_calibration() -> bool:
        """Whether GEMMs only record amax here."""
        return _scope.traits(_scope.current_region().key) == _scope.Traits(fp8=False, delayed=True)

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """A recipe equal to the region's; outside any, the default one."""
        recipe = _scope.SETTINGS[_scope.current_region().key].recipe
        return get_default_fp8_recipe() if recipe is None else copy(recipe)

    @staticmethod
    def get_fp8_group() -> Any:
        """The ranks that share amax; ``None`` for all."""
        return _scope.SETTINGS[_scope.current_region().key].group
