"""Quantization recipes, with the names and fields of ``transformer_engine.common.recipe``."""

import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import FrozenInstanceError, dataclass, fields
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from lamina.common import env
from lamina.common.errors import check_choice, check_count, check_range

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DelayedScalingRequest",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "QuantizerRole",
    "Recipe",
]


class _Maxima(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The FP8 types in use. ``HYBRID`` is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = _Maxima(6, 6)
    E4M3 = _Maxima(448, 448)
    E5M2 = _Maxima(57344, 57344)
    HYBRID = _Maxima(448, 57344)


class MMParams(NamedTuple):
    """How one GEMM adds up its products: precisely, or with the tensor cores' faster sums."""

    use_split_accumulator: bool = True


class QParams(NamedTuple):
    """How one of a GEMM's tensors is quantized. The first two fields are for FP8, and the others
    for NVFP4. ``amax_epsilon`` is a floor on amax."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


_FAST, _PRECISE = MMParams(False), MMParams(True)
_PLAIN, _POWERS = QParams(), QParams(power_2_scale=True)
_ROTATED, _SQUARES = QParams(random_hadamard_transform=True), QParams(fp4_2d_quantization=True)
_ROTATED_AT_RANDOM = _ROTATED._replace(stochastic_rounding=True)


class Recipe:
    """The base of all recipes.

    Their fields can be set until they are hashed, as a static argument of ``jax.jit`` is. A cache
    would not notice a later change, so that raises. A copy can be changed again.
    """

    __slots__ = ("__dict__", "__weakref__", "_hashed")
    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    def __post_init__(self) -> None:
        check_choice("fp8_format", self.fp8_format, (Format.E4M3, Format.HYBRID))
        overrides = (None,) if self.delayed() else (None, "high_precision", "dequantized")
        check_choice("backward_override", self.backward_override, overrides)
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            allowed = (_PRECISE,) if self.float8_block_scaling() else (_FAST, _PRECISE)
            check_choice(name, getattr(self, name, _PRECISE), allowed)

    def __hash__(self) -> int:
        object.__setattr__(self, "_hashed", True)
        values = (getattr(self, name) for name in getattr(self, "__dataclass_fields__", ()))
        return hash((type(self), *(value for value in values if isinstance(value, Hashable))))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_hashed", False):
            raise FrozenInstanceError(
                f"this {type(self).__name__} has been hashed, so a cache may hold it; "
                f"use dataclasses.replace(recipe, {name}=...)"
            )
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _quantization(self, prefix: str, used: tuple[str, ...]) -> list[QParams]:
        """The input's, the weight's and the gradient's, which may set only the fields ``used``."""
        names = [f"{prefix}_quant_{tensor}" for tensor in ("fwd_inp", "fwd_weight", "bwd_grad")]
        for name in names:
            if not isinstance(params := getattr(self, name), QParams):
                raise TypeError(f"{name} is {params!r}; it must be a QParams")
            check_range(f"{name}.amax_epsilon", params.amax_epsilon, 0)
            for field, value in params._asdict().items():
                if value and field not in used:
                    raise ValueError(f"{name} sets {field}, which {type(self).__name__} lacks")
        return [getattr(self, name) for name in names]

    @classmethod
    def delayed(cls) -> bool:
        """Whether this is :class:`DelayedScaling`."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether this is :class:`Float8CurrentScaling`."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether each tensor has one scale."""
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether this is :class:`Float8BlockScaling`."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether this is :class:`MXFP8BlockScaling`."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """Whether this is :class:`NVFP4BlockScaling`."""
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        """Whether this is :class:`CustomRecipe`."""
        return issubclass(cls, CustomRecipe)


_R = TypeVar("_R", bound=type[Recipe])


def _tolerant(cls: _R) -> _R:
    """Let a recipe take keywords that it does not have, as frameworks built on TE pass them."""
    strict = cls.__init__
    names = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]

    @functools.wraps(strict)
    def __init__(self: Recipe, *args: Any, **keywords: Any) -> None:
        if any(keywords.pop("override_linear_precision", None) or ()):
            raise NotImplementedError(
                "Lamina does not support override_linear_precision, which Megatron-Core sets for "
                "fp8_wgrad=False; the other recipes take backward_override"
            )
        for name, value in keywords.items():
            if name not in (*names, "device", "params_dtype", "interval"):
                warnings.warn(f"{cls.__name__} ignores the keyword {name}={value!r}", stacklevel=2)
        strict(self, *args, **{name: value for name, value in keywords.items() if name in names})

    cls.__init__ = __init__  # type: ignore[assignment,method-assign]
    cls.__hash__ = Recipe.__hash__  # type: ignore[method-assign]  # dataclass unsets it
    return cls


@_tolerant
@dataclass
class DelayedScaling(Recipe):
    """One scale a tensor, from the largest magnitudes (amax) of earlier steps. The fastest recipe.

    Weights, tensors without history and calls without gradients are scaled by their own amax.

    The scale is ``max / (amax * 2**margin)``. ``amax_compute_algo`` picks amax from the last
    ``amax_history_len`` steps: "max", "most_recent", or a function of the ``[length, slots]``
    history. ``scaling_factor_compute_algo(amax, old_scale, max, recipe)`` replaces the formula.
    With ``reduce_amax``, ranks share their amax.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("margin", self.margin, -126, 126)
        check_count("amax_history_len", self.amax_history_len)
        if not callable(self.amax_compute_algo):
            check_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        compute = self.scaling_factor_compute_algo
        if compute is not None and not callable(compute):
            raise ValueError(f"scaling_factor_compute_algo is {compute!r}; pass a function or None")


@_tolerant
@dataclass
class Float8CurrentScaling(Recipe):
    """One scale a tensor, from the tensor itself. The default: it keeps no state.

    ``backward_override`` runs the backward GEMMs on the original operands ("high_precision") or on
    the decoded FP8 ones ("dequantized"). The ``fp8_quant_*`` fields are each tensor's
    :class:`QParams`; ``use_power_2_scales`` sets ``power_2_scale`` for all three.
    """

    use_power_2_scales: bool = env.flag("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES", False)
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _PRECISE
    fp8_gemm_wgrad: MMParams = _PRECISE
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = _PLAIN
    fp8_quant_fwd_weight: QParams = _PLAIN
    fp8_quant_bwd_grad: QParams = _PLAIN


@_tolerant
@dataclass
class Float8BlockScaling(Recipe):
    """One scale for each 1x128 (``*_dim=1``) or 128x128 (``*_dim=2``) block.

    Scales are powers of two unless ``use_f32_scales`` is set, or a tensor's :class:`QParams` in an
    ``fp8_quant_*`` field lack ``power_2_scale``.
    """

    use_f32_scales: bool = env.flag("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", False)
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _PRECISE
    fp8_gemm_dgrad: MMParams = _PRECISE
    fp8_gemm_wgrad: MMParams = _PRECISE
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = _POWERS
    fp8_quant_fwd_weight: QParams = _POWERS
    fp8_quant_bwd_grad: QParams = _POWERS

    def __post_init__(self) -> None:
        super().__post_init__()
        names = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        for name in names:
            check_choice(name, getattr(self, name), (1, 2))
        if len(square := [name for name in names if getattr(self, name) == 2]) > 1:
            raise ValueError(f"{' and '.join(square)} are 2; at most one of the three may be")
        for name in ("fp8_dpa", "fp8_mha"):
            check_choice(name, getattr(self, name), (False,))


@_tolerant
@dataclass
class MXFP8BlockScaling(Recipe):
    """FP8 with a power of two for each 32 values; for 32x32 of a weight's with
    ``enable_2d_quantization``."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("margin", self.margin, (0,))


@_tolerant
@dataclass
class NVFP4BlockScaling(Recipe):
    """Four bits a value, an E4M3 scale for each 16 of them, and a float32 one for the tensor.

    Weights have 16x16 blocks, gradients are rounded stochastically, and both operands of a weight's
    gradient are rotated by a Hadamard matrix; a ``disable_*`` field turns off each of these.
    The ``fp4_quant_*`` fields are each tensor's :class:`QParams`, which say where they apply.
    ``row_scaled_activation`` gives each row of an input a float32 scale of its own.

    ``nvfp4_4over6`` names the forward tensors ("weights", "activations" or "all") whose blocks map
    their amax to 4 where that gives a smaller error, "MAE" or "MSE", than 6 does. Of those,
    ``nvfp4_4over6_e4m3_use_256`` names the ones whose largest block scale is 256 and not 448.
    """

    disable_rht: bool = env.flag("NVTE_NVFP4_DISABLE_RHT", False)
    disable_stochastic_rounding: bool = env.flag("NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING", False)
    disable_2d_quantization: bool = env.flag("NVTE_NVFP4_DISABLE_2D_QUANTIZATION", False)
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp4_quant_fwd_inp: QParams = _ROTATED
    fp4_quant_fwd_weight: QParams = _SQUARES
    fp4_quant_bwd_grad: QParams = _ROTATED_AT_RANDOM

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("fp4_format", self.fp4_format, (Format.E2M1,))
        check_choice("fp8_format", self.fp8_format, (Format.E4M3,))
        check_choice("nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        for name in ("nvfp4_4over6", "nvfp4_4over6_e4m3_use_256"):
            check_choice(name, getattr(self, name), ("none", "weights", "activations", "all"))


@dataclass(frozen=True)
class QuantizerRole:
    """The tensor for which a :class:`CustomRecipe` asks its factory.

    A ``module_type`` of "linear" or "grouped_linear" has the ``tensor_type`` "input", "weight" or
    "grad_output", and "dpa" has "qkv", "s", "do" or "dp". ``name`` is the module's.
    """

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


@dataclass(frozen=True)
class DelayedScalingRequest:
    """What a factory returns for delayed scaling. The fields are those of that recipe."""

    fp8_format: Format = Format.HYBRID
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True


@_tolerant
@dataclass
class CustomRecipe(Recipe):
    """A format for each tensor of each module.

    ``qfactory(role)`` gives one of Lamina's quantizers, a :class:`DelayedScalingRequest`, or
    ``None`` for high precision. It is called once for each :class:`QuantizerRole`.
    ``quantization_alignment`` is the multiple to which ``Fp8Padding`` pads experts' rows.
    """

    qfactory: Callable[[QuantizerRole], Any]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    quantization_alignment: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("quantization_alignment", self.quantization_alignment)
        if not callable(self.qfactory):
            raise ValueError(f"qfactory is {self.qfactory!r}; pass a function of a QuantizerRole")
