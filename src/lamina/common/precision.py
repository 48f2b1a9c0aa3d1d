"""A recipe boiled down to an immutable record, so that layers never look at its class."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lamina.common.errors import refuse_unbuilt
from lamina.common.formats import PER_TENSOR, ROW_BLOCKS, SQUARE_BLOCKS, QuantFormat
from lamina.common.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    Recipe,
)


class ScaleRule(NamedTuple):
    """How delayed scaling turns a history of amax values into scales."""

    length: int
    margin: float
    forward_max: float
    backward_max: float
    choose: str | Callable[..., Any]
    compute: Callable[..., Any] | None
    reduce: bool

    @property
    def custom(self) -> bool:
        """Whether the rule calls a user's function."""
        return callable(self.choose) or self.compute is not None


class Precision(NamedTuple):
    """What the three GEMMs of a linear layer compute in. ``None`` is high precision."""

    input: QuantFormat | None = None
    weight: QuantFormat | None = None
    gradient: QuantFormat | None = None
    fast: tuple[bool, ...] = (False, False, False)
    """Fast accumulation in the forward, input-gradient and weight-gradient GEMM."""
    backward_override: str | None = None
    rule: ScaleRule | None = None
    """Set if amax is recorded: under delayed scaling, and while calibrating for it."""


def precision_of(recipe: Recipe, enabled: bool) -> Precision:
    """The precision that ``recipe`` asks for; with ``enabled`` off, that of calibrating for it."""
    recipe.__post_init__()  # recipes are mutable
    refuse_unbuilt(fp8_dpa=recipe.fp8_dpa, fp8_mha=recipe.fp8_mha)
    rule, power_of_two, blocks = None, False, [PER_TENSOR] * 3
    fast: tuple[bool, ...] = (True, False, False)
    if isinstance(recipe, DelayedScaling):
        rule = ScaleRule(
            recipe.amax_history_len,
            recipe.margin,
            float(recipe.fp8_format.value.max_fwd),
            float(recipe.fp8_format.value.max_bwd),
            recipe.amax_compute_algo,
            recipe.scaling_factor_compute_algo,
            bool(recipe.reduce_amax),
        )
    elif isinstance(recipe, Float8CurrentScaling):
        power_of_two = bool(recipe.use_power_2_scales)
        gemms = (recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)
        fast = tuple(not gemm.use_split_accumulator for gemm in gemms)
    else:
        assert isinstance(recipe, Float8BlockScaling)
        dims = recipe.x_block_scaling_dim, recipe.w_block_scaling_dim, recipe.grad_block_scaling_dim
        blocks = [ROW_BLOCKS if dim == 1 else SQUARE_BLOCKS for dim in dims]
        power_of_two, fast = not recipe.use_f32_scales, (False, False, False)
    if not enabled:
        return Precision(rule=rule)
    gradient_type = "float8_e5m2" if recipe.fp8_format is Format.HYBRID else "float8_e4m3fn"
    return Precision(
        QuantFormat("float8_e4m3fn", blocks[0], power_of_two),
        QuantFormat("float8_e4m3fn", blocks[1], power_of_two),
        None if recipe.backward_override else QuantFormat(gradient_type, blocks[2], power_of_two),
        fast,
        recipe.backward_override,
        rule,
    )
