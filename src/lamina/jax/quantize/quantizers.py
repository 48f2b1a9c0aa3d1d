"""Quantizers: pytrees that name a format, and make tensors in it."""

import math
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec as Spec

from lamina.common.errors import check_choice, check_count, check_range
from lamina.common.formats import FP4, FP8_MAX, QuantFormat, Usage
from lamina.jax.checks import check_float
from lamina.jax.functional.scaling import INPUT
from lamina.jax.functional.writer import Writer, named
from lamina.jax.primitives.storage import QuantizedStorage
from lamina.jax.quantize.modes import BLOCKS, QuantizeLayout, ScalingMode
from lamina.jax.quantize.tensors import ScaledTensor, ScaledTensor1x, ScaledTensor2x, static


class Quantizer(struct.PyTreeNode):
    """The base of the quantizers. They cannot be changed; ``replace(...)`` gives another.

    :param q_dtype: ``jnp.float8_e4m3fn`` or ``jnp.float8_e5m2``; in NVFP4, ``jnp.float4_e2m1fn``.
    :param q_layout: The forms that :meth:`quantize` gives. A layer writes those that it needs.
    :param checkpoint_name: What the policies of ``jax.checkpoint`` call the quantized arrays.
    :param n_groups: Set for a quantizer that serves only grouped GEMMs.
    """

    modes: ClassVar[tuple[ScalingMode, ...]] = ()
    q_dtype: Any = static(default=jnp.float8_e4m3fn)
    scaling_mode: ScalingMode = static(default=ScalingMode.NO_SCALING)
    q_layout: QuantizeLayout = static(default=QuantizeLayout.ROWWISE)
    checkpoint_name: str | None = static(default=None)
    n_groups: int | None = static(default=None)

    def __post_init__(self) -> None:
        if not self.modes:
            raise TypeError("Quantizer has no format; call QuantizerFactory.create, or a subclass")
        check_choice("scaling_mode", self.scaling_mode, self.modes)
        check_choice("q_layout", self.q_layout, tuple(QuantizeLayout))
        object.__setattr__(self, "q_dtype", jnp.dtype(self.q_dtype))
        types = (FP4,) if isinstance(self, NVFP4Quantizer) else tuple(FP8_MAX)
        check_choice("q_dtype", self.q_dtype.name, types)
        if self.n_groups is not None:
            check_count("n_groups", self.n_groups)
        _ = self.format

    @property
    def format(self) -> QuantFormat:
        """The format, as PyTorch's quantizers define it."""
        return QuantFormat(self.q_dtype.name, BLOCKS[self.scaling_mode])

    def format_in_recipe(self) -> QuantFormat:
        """The format, if that is all that a layer needs to know of this quantizer."""
        if type(self).quantize is not Quantizer.quantize:
            raise NotImplementedError(
                f"{type(self).__name__} has its own way to quantize; "
                "layers can run only the formats of Lamina's quantizers"
            )
        return self.format

    def is_2x2x(self) -> bool:
        """Whether :meth:`quantize` gives both forms."""
        return self.q_layout is QuantizeLayout.ROWWISE_COLWISE

    def quantize(
        self,
        x: Array,
        is_rowwise: bool | None = None,
        is_colwise: bool | None = None,
        dq_dtype: Any = None,
        flatten_axis: int = -1,
    ) -> ScaledTensor:
        """``x`` in this format, as a matrix whose columns are the axes from ``flatten_axis`` on.

        The two switches override ``q_layout``. ``dq_dtype`` is by default the type of ``x``. The
        result cannot be differentiated, since JAX would round its gradient to the same format.
        """
        x = check_float("x", x)
        rowwise = self.q_layout is not QuantizeLayout.COLWISE if is_rowwise is None else is_rowwise
        colwise = self.q_layout is not QuantizeLayout.ROWWISE if is_colwise is None else is_colwise
        if not (rowwise or colwise):
            raise ValueError("is_rowwise and is_colwise are both off; a tensor needs one of them")
        dtype = jnp.dtype(x.dtype if dq_dtype is None else dq_dtype)
        check_float("dq_dtype", jnp.zeros(0, dtype))
        check_ungrouped("quantizer", self)
        usage = Usage(None, self.format, bool(rowwise), bool(colwise))
        stored = _cast(usage, _as_matrix(x, flatten_axis), self._scales())
        stored = named(stored, self.checkpoint_name)
        shared = x.shape, self.format, self.scaling_mode, dtype
        forms = [
            ScaledTensor1x(form, stored.amax, *shared, bool(n), flatten_axis)
            for n, form in enumerate((stored.rowwise, stored.columnwise))
            if form is not None
        ]
        return ScaledTensor2x(*forms) if len(forms) == 2 else forms[0]

    def _scales(self) -> Array | None:
        return None


class CurrentScaleQuantizer(Quantizer):
    """FP8 with one scale, from the array's own amax or from ``amax_epsilon`` if that is larger."""

    modes: ClassVar[tuple[ScalingMode, ...]] = (ScalingMode.CURRENT_TENSOR_SCALING,)
    scaling_mode: ScalingMode = static(default=modes[0])
    force_pow_2_scales: bool = static(default=False)
    amax_epsilon: float = static(default=0.0)

    @property
    def format(self) -> QuantFormat:
        check_range("amax_epsilon", self.amax_epsilon, 0)
        options = bool(self.force_pow_2_scales), float(self.amax_epsilon)
        return QuantFormat(self.q_dtype.name, BLOCKS[self.scaling_mode], *options)


class BlockScaleQuantizer(Quantizer):
    """FP8 with a scale for each block: MXFP8, or the blocks of ``Float8BlockScaling``.

    Only the latter can do without ``force_pow_2_scales``, or have ``amax_epsilon``, a floor.
    """

    modes: ClassVar[tuple[ScalingMode, ...]] = (
        ScalingMode.MXFP8_1D_SCALING,
        ScalingMode.MXFP8_2D_SCALING,
        ScalingMode.BLOCK_1D_SCALING,
        ScalingMode.BLOCK_2D_SCALING,
    )
    scaling_mode: ScalingMode = static(default=modes[0])
    force_pow_2_scales: bool = static(default=True)
    amax_epsilon: float = static(default=0.0)

    @property
    def format(self) -> QuantFormat:
        check_range("amax_epsilon", self.amax_epsilon, 0)
        fmt, floor = super().format, float(self.amax_epsilon)
        if not fmt.microscaled:
            return fmt._replace(power_of_two=bool(self.force_pow_2_scales), amax_floor=floor)
        check_choice("MXFP8's force_pow_2_scales", self.force_pow_2_scales, (True,))
        check_choice("MXFP8's amax_epsilon", floor, (0.0,))
        return fmt


class NVFP4Quantizer(Quantizer):
    """E2M1 with an E4M3 scale for each block, under a float32 one for the array.

    ``use_rht`` rotates the column-wise form. ``stochastic_rounding`` is seeded by a checksum of the
    array. The last four fields are the like-named options of ``NVFP4BlockScaling``.
    """

    modes: ClassVar[tuple[ScalingMode, ...]] = (
        ScalingMode.NVFP4_1D_SCALING,
        ScalingMode.NVFP4_2D_SCALING,
    )
    q_dtype: Any = static(default=jnp.float4_e2m1fn)
    scaling_mode: ScalingMode = static(default=modes[0])
    use_rht: bool = static(default=False)
    stochastic_rounding: bool = static(default=False)
    row_scaled_nvfp4: bool = static(default=False)
    nvfp4_use_4over6: bool = static(default=False)
    nvfp4_e4m3_max: int = static(default=448)
    nvfp4_4over6_err_mode: str = static(default="MAE")

    @property
    def format(self) -> QuantFormat:
        check_choice("nvfp4_e4m3_max", self.nvfp4_e4m3_max, (448, 256))
        check_choice("nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        if self.row_scaled_nvfp4 and self.scaling_mode is ScalingMode.NVFP4_2D_SCALING:
            raise ValueError("row_scaled_nvfp4 and NVFP4_2D_SCALING exclude each other")
        return super().format._replace(
            rotated=bool(self.use_rht),
            stochastic=bool(self.stochastic_rounding),
            row_scaled=bool(self.row_scaled_nvfp4),
            four_over_six=self.nvfp4_4over6_err_mode if self.nvfp4_use_4over6 else "",
            largest_scale=float(self.nvfp4_e4m3_max),
        )


def check_ungrouped(name: str, quantizer: Any) -> None:
    """Raise unless this is ``None``, or a quantizer for whole arrays."""
    if not isinstance(quantizer, Quantizer | None):
        raise TypeError(f"{name} is {quantizer!r}; it must be a Quantizer or None")
    if quantizer is not None and quantizer.n_groups is not None:
        raise ValueError(f"{name} has n_groups={quantizer.n_groups}; only grouped GEMMs take that")


def _as_matrix(x: Array, axis: int) -> Array:
    if not (isinstance(axis, int) and -x.ndim <= axis < x.ndim):
        raise ValueError(f"flatten_axis is {axis!r}; x has {x.ndim} dimensions")
    if any((sharding := jax.typeof(x).sharding).spec):  # blocks would cross an explicit axis
        x = jax.sharding.reshard(x, sharding.update(spec=Spec()))
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _cast(usage: Usage, x: Array, scales: Array | None) -> QuantizedStorage:
    return Writer(x.dtype.name, scales=scales).cast(INPUT, usage, x)._replace(plain=None)


@_cast.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "Quantizer.quantize has no gradient; give it jax.lax.stop_gradient(x), call it inside a "
        "jax.custom_vjp, or pass the quantizer to a function such as dense"
    )
