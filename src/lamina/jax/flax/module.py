"""Norms and dense layers. Kernels are ``[in, out]``, and the computation has the input's type."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lamina.common.errors import check_count, check_range, refuse_unbuilt
from lamina.common.precision import Precision
from lamina.jax.attention_call import check_float
from lamina.jax.flax.activations import activate, fused_activation
from lamina.jax.flax.axes import Names, tensor_axis
from lamina.jax.flax.parameters import Initializer, as_matrix, norm_parameters, parameter, scales
from lamina.jax.functional.linear import linear
from lamina.jax.functional.linear_plan import Inputs, LinearPlan, Stage
from lamina.jax.placement import Placement
from lamina.jax.quantize import SETTINGS

__all__ = ["DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP"]

Extents = int | Sequence[int]


def _regrouped(x: Array, *shape: int) -> Array:
    """A reshape, in steps that keep the sharding of an explicitly sharded array."""
    return x.squeeze().reshape([extent for extent in shape if extent != 1]).reshape(shape)


class _Rows:
    """An input as ``[batch, rows, features]``, and the way back for results."""

    def __init__(self, inputs: Any, axis: Extents, swap: bool, names: Names | None = None) -> None:
        x = check_float("inputs", inputs)
        x = nn.with_logical_constraint(x, names) if names else x
        self.axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
        if not all(isinstance(n, int) and -x.ndim <= n < x.ndim for n in self.axes):
            raise ValueError(f"axis is {axis!r}; inputs has only {x.ndim} dimensions")
        self.last = tuple(range(-len(self.axes), 0))
        x = jnp.moveaxis(x, self.axes, self.last)
        self.swap = swap and x.ndim - len(self.axes) > 1
        x = x.swapaxes(0, 1) if self.swap else x
        self.tokens, self.features = x.shape[: self.last[0]], x.shape[self.last[0] :]
        extents = self.tokens[:1], self.tokens[1:], self.features
        self.x = _regrouped(x, *map(math.prod, extents))
        self.place = Placement.around(self.x)

    def output(self, y: Array, features: tuple[int, ...]) -> Array:
        y = _regrouped(y, *self.tokens, *features)
        return y.swapaxes(0, 1) if self.swap else y

    def like_input(self, x: Array | None) -> Any:
        return x if x is None else jnp.moveaxis(self.output(x, self.features), self.last, self.axes)


def _dense(module: Any, rows: _Rows, may_split_rows: bool) -> tuple[Stage, str, tuple[int, ...]]:
    """The stage of a module with ``features``, how it is split, and those features."""
    refuse_unbuilt(enable_low_rank_adaptation=module.enable_low_rank_adaptation)
    features = module.features
    features = tuple(features) if isinstance(features, Sequence) else (features,)
    for extent in features:
        check_count("features", extent)
    inputs, shape = len(rows.features), (*rows.features, *features)
    init = as_matrix(module.kernel_init, inputs)
    kernel = parameter(module, "kernel", init, shape, module.kernel_axes)
    cut, split, parts = tensor_axis(module.kernel_axes, shape, rows.place), "", 1
    if cut is not None and cut >= inputs:
        split, parts = "column", math.prod(shape[inputs:cut])
    elif cut == 0 and may_split_rows:
        split = "row"
    bias = None
    if module.use_bias:
        bias = parameter(module, "bias", module.bias_init, features, module.bias_axes)
        bias = bias.reshape(parts, -1)
    kernel = _regrouped(kernel, rows.x.shape[2], parts, math.prod(features) // parts)
    return Stage(kernel, bias, scales(module, "kernel")), split, features


def _norm_plan(module: Any, rows: _Rows) -> tuple[LinearPlan, Inputs]:
    """The plan and the inputs up to the first GEMM, for a module whose norm is optional."""
    plan = LinearPlan(SETTINGS.value.precision, rows.place)
    if not module.enable_layernorm:
        return plan, Inputs(rows.x)
    if rows.axes not in ((-1,), (len(rows.tokens),)):
        raise ValueError(f"axis is {module.axis!r}; after a norm it must be -1")
    width = rows.features[0]
    norm, gamma, beta = norm_parameters(module, width, module.ln_bias_init, module.ln_bias_axes)
    plan = plan._replace(norm=norm, return_norm=bool(module.return_layernorm_output))
    return plan, Inputs(rows.x, gamma, beta)


class LayerNorm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. Its parameters are ``scale`` and ``ln_bias``.

    :param layernorm_type: ``"layernorm"`` or ``"rmsnorm"``, which has no ``ln_bias``.
    :param zero_centered_gamma: The gamma is ``1 + scale``, which starts at zero.
    :param scale_axes: Logical names for the axes of ``scale``, as ``bias_axes`` are for
        ``ln_bias``.
    :param dtype: The parameters' type. The computation has the input's.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Names = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Names = ("embed",)
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Normalise ``x``."""
        rows = _Rows(x, -1, False)
        norm, gamma, beta = norm_parameters(self, rows.features[0], self.bias_init, self.bias_axes)
        plan = LinearPlan(Precision(), rows.place, norm=norm, return_norm=True)
        return rows.output(linear(plan, Inputs(rows.x, gamma, beta)).normed, rows.features)


class DenseGeneral(nn.Module):
    """A linear map of the input's ``axis`` to ``features``, with a ``kernel`` and a ``bias``.

    It runs in FP8 inside :func:`~lamina.jax.autocast`. Low-rank adaptation is not supported, and
    ``quantization_checkpoint_name`` has no effect.

    :param features: The output's last extent, or its last few.
    :param kernel_axes: Logical names for the kernel's axes. The layer is split along one that maps
        to the mesh's tensor axis.
    :param dtype: The parameters' type. The computation has the input's.
    :param input_axes: Logical names that constrain the input's sharding.
    :param transpose_batch_sequence: The input is ``[length, batch, ...]``.
    """

    features: Extents
    kernel_init: Initializer | None = None
    kernel_axes: Names = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Names = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Extents = -1
    dtype: Any = jnp.float32
    input_axes: Names = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    def __call__(self, inputs: Array) -> Array:
        """Project ``inputs``."""
        return self._project(inputs, None)

    @nn.compact
    def _project(self, inputs: Array, residual: Array | None) -> Array:
        """The GEMM adds ``residual``, which is batch-first."""
        rows = _Rows(inputs, self.axis, self.transpose_batch_sequence, self.input_axes)
        stage, split, features = _dense(self, rows, may_split_rows=True)
        if residual is not None:
            residual = residual.reshape(*rows.x.shape[:2], *stage.kernel.shape[1:])
        plan = LinearPlan(SETTINGS.value.precision, rows.place, (split,))
        plan = plan._replace(add_residual=residual is not None)
        outputs = linear(plan, Inputs(rows.x, stages=(stage,), residual=residual))
        return rows.output(outputs.y, features)


class LayerNormDenseGeneral(nn.Module):
    """A norm and a linear map, with ``scale``, ``ln_bias``, ``kernel`` and ``bias``.

    Fields not listed here are those of :class:`LayerNorm` and :class:`DenseGeneral`.
    ``dot_input_axes`` has no effect.

    :param enable_layernorm: ``False`` leaves the norm out.
    :param layernorm_input_axes: Logical names that constrain the input's sharding.
    :param depth_scaling: What the output is divided by.
    """

    features: Extents
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Names = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Names = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Names = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Names = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Extents = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Names | None = None
    dot_input_axes: Names | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    def __call__(self, inputs: Array) -> tuple[Array, Array | None]:
        """The output, and the norm's if ``return_layernorm_output`` is set."""
        return self._project(inputs, False)[:2]

    @nn.compact
    def _project(self, inputs: Array, return_input: bool) -> tuple[Array, Any, Any]:
        """A residual branch that starts from the returned input costs no pass in backward."""
        rows = _Rows(inputs, self.axis, self.transpose_batch_sequence, self.layernorm_input_axes)
        plan, arrays = _norm_plan(self, rows)
        stage, split, features = _dense(self, rows, may_split_rows=plan.norm is None)
        plan = plan._replace(splits=(split,), return_input=return_input)
        y, normed, x = linear(plan, arrays._replace(stages=(stage,)))
        if self.depth_scaling is not None:
            y = y / float(self.depth_scaling)
        return rows.output(y, features), rows.like_input(normed), rows.like_input(x)


class LayerNormMLP(nn.Module):
    """A norm, a linear map, an activation and a linear map back.

    ``wi_kernel`` is ``[in, len(activations), intermediate_dim]``. Each of its parts goes through
    its own function and the results multiply, so SwiGLU is ``("silu", "linear")``.

    Fields not listed here are those of :class:`LayerNormDenseGeneral`; the endings ``_1`` and
    ``_2`` name the two maps.

    :param activations: Functions, names of functions in ``jax.nn``, ``"linear"``, ``"quick_gelu"``
        or ``"squared_relu"``; or the pair ``("clamped_silu", "clamped_linear")``.
    :param activation_params: For that pair: ``limit``, ``alpha`` and ``glu_linear_offset``.
    :param intermediate_dropout_rate: Dropout after the activation, with one mask along
        ``intermediate_hidden_dropout_dims``.
    :param ffn1_ckpt_name: What the policies of ``jax.checkpoint`` call the first map's output, as
        ``ffn2_ckpt_name`` is for the second's.
    """

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Names = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Names = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Names = ("embed", "act", "mlp")
    kernel_axes_2: Names = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Names = ("act", "mlp")
    bias_axes_2: Names = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[Any] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Extents = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Names | None = None
    dot_1_input_axes: Names | None = None
    dot_2_input_axes: Names | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    def __call__(self, inputs: Array, deterministic: bool = False) -> tuple[Array, Array | None]:
        """The output, and the norm's if ``return_layernorm_output`` is set."""
        return self._apply(inputs, deterministic, False)

    @nn.compact
    def _apply(self, inputs: Array, deterministic: bool, add_input: bool) -> tuple[Array, Any]:
        refuse_unbuilt(enable_low_rank_adaptation=self.enable_low_rank_adaptation)
        check_count("intermediate_dim", self.intermediate_dim)
        check_range("intermediate_dropout_rate", self.intermediate_dropout_rate, 0, 1)
        activation = fused_activation(self.activations, self.activation_params)
        rows = _Rows(inputs, self.axis, self.transpose_batch_sequence, self.layernorm_input_axes)
        (plan, arrays), stages = _norm_plan(self, rows), self._stages(rows.features)
        even = self.intermediate_dim % rows.place.size(rows.place.tensor) == 0
        splits = ("column", "row") if even else ("", "")
        plan = plan._replace(splits=splits, names=(self.ffn1_ckpt_name, self.ffn2_ckpt_name))
        if activation and (deterministic or not self.intermediate_dropout_rate):
            plan = plan._replace(activation=activation, add_input=add_input)
            y, normed, _ = linear(plan, arrays._replace(stages=stages))
            return rows.output(y, rows.features), rows.like_input(normed)
        first = plan._replace(splits=splits[:1], names=plan.names[:1])
        y, normed, _ = linear(first, arrays._replace(stages=stages[:1]))
        hidden = activate(self.activations, self.activation_params, y)
        hidden = nn.Dropout(
            self.intermediate_dropout_rate,
            self.intermediate_hidden_dropout_dims,
            rng_collection=self.intermediate_dropout_rng_name,
        )(rows.output(hidden, hidden.shape[2:]), deterministic)
        hidden = _Rows(hidden, -1, self.transpose_batch_sequence).x
        second = LinearPlan(plan.precision, plan.place, splits[1:], names=plan.names[1:])
        y = rows.output(linear(second, Inputs(hidden, stages=stages[1:])).y, rows.features)
        return y + inputs if add_input else y, rows.like_input(normed)

    def _stages(self, features: tuple[int, ...]) -> tuple[Stage, Stage]:
        wide, width = (len(self.activations), self.intermediate_dim), math.prod(features)
        inward, outward = (as_matrix(self.kernel_init, axes) for axes in (len(features), 1))
        wi = parameter(self, "wi_kernel", inward, (*features, *wide), self.kernel_axes_1)
        wo = parameter(self, "wo_kernel", outward, (wide[1], *features), self.kernel_axes_2)
        wi_bias = wo_bias = None
        if self.use_bias:
            wi_bias = parameter(self, "wi_bias", self.bias_init, wide, self.bias_axes_1)
            wo_bias = parameter(self, "wo_bias", self.bias_init, features, self.bias_axes_2)
            wo_bias = wo_bias.reshape(1, width)
        return (
            Stage(wi.reshape(width, *wide), wi_bias, scales(self, "wi_kernel")),
            Stage(wo.reshape(wide[1], 1, width), wo_bias, scales(self, "wo_kernel")),
        )
