"""The records that describe a call of the linear operator, and the checks that go with them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.dropout import Rate
from lamina.common.prologue import Activation, Norm
from lamina.pytorch.fused.pack import Packing
from lamina.pytorch.runtime.inputs import check_input, check_parameter

NO_ACTIVATION = Activation("", False, 0.0, 0.0, 0.0)
_NARROW = (torch.bfloat16, torch.float16)


class Gemm(NamedTuple):
    """One GEMM, whose weight and bias may be stored in pieces of so many ``rows`` each."""

    in_features: int
    rows: tuple[int, ...]


class LinearOptions(NamedTuple):
    """What a module fixes: an optional norm, then one GEMM, or two around an activation."""

    gemms: tuple[Gemm, ...]
    """Only the first may have several pieces."""
    names: tuple[str, ...]
    """The parameters, in the order of a call: gamma, beta, and each GEMM's weights and biases."""
    norm: Norm | None = None
    activation: Activation = NO_ACTIVATION
    return_norm: bool = False
    return_bias: bool = False
    """Leave the last bias for the caller to add, unless the call adds a residual."""
    recompute: bool = False
    recast: bool = False
    """Keep the weights themselves, which FSDP frees until backward, and cast them again there."""
    main_grad: bool = False
    delay_wgrad: bool = False
    keep_residual_type: bool = False
    """Under ``torch.autocast``, leave the input and the norm's parameters in their own type."""
    splits: str = ""
    """How the GEMMs are split among tensor-parallel ranks, if they are."""
    first_gemm: int = 0
    """The first GEMM's place among those that share delayed scales."""
    remakes: int = 0
    """So many GEMMs do not keep their input: backward runs the cast or its prologue again."""


class LinearPlan(NamedTuple):
    """The operator's options. The fields that :class:`LinearOptions` has mean the same."""

    recipe_key: str
    dtype: torch.dtype
    """The type that the GEMMs compute in."""
    norm_dtype: torch.dtype
    wgrad_dtype: torch.dtype
    in_features: tuple[int, ...]
    """Each GEMM's."""
    rows: tuple[int, ...]
    """The pieces of the first GEMM."""
    has_norm: bool
    norm: Norm
    activation: Activation
    dropout: Rate
    return_norm: bool
    add_input: bool
    """Add the input to the output."""
    return_input: bool
    """Return the input too, so that the norm's backward adds the gradient of a residual branch."""
    recompute: bool
    recast: bool
    splits: str
    first_gemm: int
    remakes: int
    slopes: bool
    """Keep the activation's slopes in FP8, and not its input."""
    overwrite: tuple[int, ...] = ()
    """In backward, whether each GEMM overwrites its ``main_grad``."""
    in_place: bool = False
    """In backward, whether the activation's saved input and output may be overwritten."""
    packing: Packing = Packing()
    """In backward, it has groups if the output's gradient comes as those of q, k and v."""


class Inputs(NamedTuple):
    """The operator's first inputs; or which of them need a gradient; or their gradients."""

    x: Any = None
    residual: Any = None
    seed: Any = None
    scales: Any = None
    handle: Any = None
    gamma: Any = None
    beta: Any = None


class Extras(NamedTuple):
    """What a GEMM may take beside its parameters. These follow all parameters, or are left out."""

    grad_proxy: Any = None
    """Asks for the weight's gradient, for a traced ``main_grad`` or for ``backward_dw``."""
    cast: Any = None
    """With the fields below, the weight in FP8: cached, or as it is stored."""
    scale: Any = None
    cast_t: Any = None
    scale_t: Any = None
    input: Any = None
    """With the fields below, the same forms of an input that came quantized."""
    input_scale: Any = None
    input_t: Any = None
    input_scale_t: Any = None


class GemmInputs(NamedTuple):
    """One GEMM's share of the inputs."""

    weights: Sequence[Any]
    biases: Sequence[Any]
    extras: Extras


class Saved(NamedTuple):
    """What a call saves for backward, before each GEMM's :class:`GemmSaved`."""

    handle: Any
    seed: Any
    gamma: Any
    beta: Any
    mean: Any
    rstd: Any


class GemmSaved(NamedTuple):
    """What one GEMM saves. With ``recast``, the pieces of all weights follow the last of these."""

    source: Any
    """The input of the prologue, or the activation's slopes."""
    source_scale: Any
    input: Any
    input_scale: Any
    weight: Any
    weight_scale: Any


class Wanted(NamedTuple):
    """Which of a GEMM's gradients backward computes."""

    input: bool
    weight: bool
    bias: bool


HEAD, NO_EXTRAS = len(Inputs._fields), Extras()


def unpack(pieces: int, gemms: int, flat: Sequence[Any]) -> tuple[Inputs, list[GemmInputs]]:
    """Group the operator's flat list of inputs, for a first GEMM in so many ``pieces``."""
    at, groups, size = HEAD, [], len(Extras._fields)
    extras = flat[HEAD + 2 * (pieces + gemms - 1) :]
    for index in range(gemms):
        count = 1 if index else pieces
        own = Extras(*extras[index * size : (index + 1) * size]) if extras else NO_EXTRAS
        groups.append(GemmInputs(flat[at : at + count], flat[at + count : at + 2 * count], own))
        at += 2 * count
    return Inputs(*flat[:HEAD]), groups


@lru_cache(maxsize=1024)
def wanted(pieces: int, gemms: int, needs: tuple[bool, ...]) -> list[Wanted]:
    """The gradients that each GEMM computes, given the inputs that need one."""
    head, groups = unpack(pieces, gemms, needs)
    upstream, found = head.x or head.gamma or head.beta, []
    for weights, biases, extras in groups:
        found.append(Wanted(upstream, any(weights) or bool(extras.grad_proxy), any(biases)))
        upstream = any(found[-1])
    return found


def check_call(
    options: LinearOptions, x: Tensor, parameters: Sequence[Any], forced: torch.dtype | None
) -> tuple[torch.dtype, list[bool]]:
    """Raise unless the parameters fit ``x``. Give the compute type, and which are present.

    ``forced`` is the type of ``torch.autocast``, if that is on.
    """
    features = options.gemms[0].in_features
    check_input("inp", x, (features,))
    shapes: list[tuple[int, ...]] = [(features,)] * 2
    for columns, rows in options.gemms:
        shapes += [*((count, columns) for count in rows), *((count,) for count in rows)]
    dtype, weight = x.dtype, parameters[2]
    if options.norm is not None and dtype is torch.float32 and weight.dtype in _NARROW:
        dtype = weight.dtype  # a float32 residual stream, which the norm narrows
    present = []
    for name, value, shape in zip(options.names, parameters, shapes, strict=True):
        present.append(value is not None and not (value.shape == (0,) and shape[0] > 0))
        if present[-1]:
            check_parameter(name, value, shape, x)
        if present[-1] and forced is None and value.dtype != dtype:
            raise TypeError(
                f"inp has dtype {x.dtype} and {name} {value.dtype}; "
                "convert one of them, or use torch.autocast"
            )
    pieces = len(options.gemms[0].rows)
    if len(set(present[2 + pieces : 2 + 2 * pieces])) > 1:
        raise ValueError("some pieces of parameters_split have a bias and others none")
    return forced or dtype, present
