"""What can run in front of a GEMM, fused with the cast of its input: a norm or an activation."""

from collections.abc import Mapping
from typing import NamedTuple

from lamina.common.errors import check_choice, check_range

NORMALIZATIONS = ("LayerNorm", "RMSNorm")

ACTIVATIONS = {
    "gelu": ("gelu", False),
    "geglu": ("gelu", True),
    "qgelu": ("qgelu", False),
    "qgeglu": ("qgelu", True),
    "relu": ("relu", False),
    "reglu": ("relu", True),
    "srelu": ("srelu", False),
    "sreglu": ("srelu", True),
    "silu": ("silu", False),
    "swiglu": ("silu", True),
    "glu": ("sigmoid", True),
    "clamped_swiglu": ("clamped", True),
}
"""Each name's function, and whether it is gated: ``f(first half) * second half``."""

SLOPE_BLOCK = 64
"""The values of a row that share a scale, where an activation keeps its slopes in FP8."""

_CLAMP_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


class Norm(NamedTuple):
    """LayerNorm if ``centered``, else RMSNorm. ``gamma_offset`` is 1 for a zero-centred gamma."""

    centered: bool
    eps: float
    gamma_offset: float


NO_NORM = Norm(False, 0.0, 0.0)
"""Stands for an absent norm in an operator's options, which hold no ``None``."""


class Activation(NamedTuple):
    """An entry of :data:`ACTIVATIONS`, and the numbers that only "clamped" reads."""

    function: str
    gated: bool
    limit: float
    alpha: float
    offset: float


def activation_of(name: str, params: Mapping[str, float] | None) -> Activation:
    """Check a module's ``activation`` and ``activation_params``."""
    check_choice("activation", name, ACTIVATIONS)
    values = _CLAMP_DEFAULTS
    if params:
        if name != "clamped_swiglu":
            raise ValueError(
                f"activation_params is {params!r}, but {name!r} has no parameters; "
                "only 'clamped_swiglu' does"
            )
        for key, value in params.items():
            check_choice("a key of activation_params", key, _CLAMP_DEFAULTS)
            check_range(f"activation_params[{key!r}]", value, -float("inf"))
        values = {**values, **params}
    function, gated = ACTIVATIONS[name]
    numbers = values["limit"], values["alpha"], values["glu_linear_offset"]
    return Activation(function, gated, float(numbers[0]), float(numbers[1]), float(numbers[2]))
