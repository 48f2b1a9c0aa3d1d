"""``linear``: the one way into the linear operator, for parameters of any owner."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.dropout import Rate
from lamina.common.errors import check_choice
from lamina.common.prologue import NO_NORM
from lamina.planning.mlp import keeps_slopes
from lamina.pytorch.linear.operator import linear_operator
from lamina.pytorch.linear.plan import (
    HEAD,
    Extras,
    Inputs,
    LinearOptions,
    LinearPlan,
    check_call,
    unpack,
)
from lamina.pytorch.linear.quantized_io import (
    QuantizedGradient,
    input_forms,
    quantized_output,
)
from lamina.pytorch.linear.weight_grad import Backlog, WeightGradMode, weight_grad_mode
from lamina.pytorch.linear.weights import Outline, WeightCache, stored_bytes
from lamina.pytorch.quantization.cast import cast_stacked
from lamina.pytorch.quantization.delayed.state import ScaleState, amax_to_record
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.recompute import active_key, begin_call
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import SETTINGS, rounds_forward_at_random, uses_fp8
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input
from lamina.pytorch.runtime.offloading import saves_little
from lamina.pytorch.runtime.operator import decoded, is_traced
from lamina.pytorch.runtime.plans import layouts_of, remember
from lamina.pytorch.runtime.rng import draw_seed


class LinearState:
    """What outlasts a call, for ``gemms`` GEMMs. A copy keeps only the delayed scales."""

    def __init__(self, gemms: int, scales: ScaleState | None = None) -> None:
        self.scales = scales or ScaleState(gemms)
        self.weight_cache, self.backlog = WeightCache(), Backlog()
        self.wgrad_hooks: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearState, (self.scales.gemms, self.scales)


class Result(NamedTuple):
    """Everything that a call can return."""

    output: Tensor
    bias: Tensor | None
    """The last GEMM's bias, if it was left for the caller to add."""
    normed: Tensor | None
    input: Tensor
    """The input, for a residual branch to start from."""


class _Ending(NamedTuple):
    add_residual: bool
    add_input: bool
    return_input: bool
    dropout: float


class Planned(NamedTuple):
    """How a checked call runs."""

    plan: LinearPlan
    passed: list[bool] | None
    """Which parameters the operator takes; ``None`` for all."""
    left_out: slice | None
    """The pieces of the bias that the caller adds."""
    has_extras: bool
    stored: bool
    """Whether a parameter is a quantized tensor."""


_PLANS: dict[tuple[Any, ...], Planned] = {}


def linear(
    options: LinearOptions,
    state: LinearState,
    x: Tensor,
    parameters: Sequence[Any],
    first_microbatch: bool | None = None,
    residual: Tensor | None = None,
    add_input: bool = False,
    return_input: bool = False,
    dropout: float = 0.0,
    shard: int = 0,
    fp8_output: bool = False,
    fp8_grad: bool = False,
) -> Result:
    """``residual + dropout(GEMMs(norm(x)) + bias)``, for ``x [..., in_features]``.

    ``parameters`` follows ``options.names``, with ``None`` for an absent one. ``add_input`` makes
    ``x`` the residual. The output has the residual's type, which may be wider than the GEMMs'.
    With ``return_input`` and a norm, a branch from ``Result.input`` costs backward no extra add.
    Each ``shard`` of the output has a dropout mask of its own.
    """
    if not isinstance(x, Tensor):
        check_input("inp", x, ())
    traced, forced = is_traced(x), autocast_dtype(x)
    recipe_key = active_key(state.scales, (x, *parameters))
    if not traced and saves_little():
        options = _saving_little(options, recipe_key)
    if forced is not None and not options.keep_residual_type and x.is_floating_point():
        x = x.to(forced)
    ending = residual is not None, add_input, return_input and x.requires_grad, dropout
    call = options, recipe_key, forced, first_microbatch, ending
    if traced:
        planned = plan_call(x, parameters, True, *call)
    else:
        key = (*call, x.shape[-1:], x.dtype, x.device, *layouts_of(parameters))
        planned = _PLANS.get(key) or remember(_PLANS, key, plan_call(x, parameters, False, *call))
    plan, passed, left_out, has_extras, stored = planned
    bias = None if left_out is None else _stacked(parameters[left_out]).to(plan.dtype)
    if passed is not None:
        parameters = [p if used else None for p, used in zip(parameters, passed, strict=False)]
    scales, handle = begin_call(state.scales, recipe_key, x, plan.recompute or fp8_output)
    source, forms = x, ()
    if fp8_grad and x.requires_grad and uses_fp8(recipe_key):
        source = QuantizedGradient.apply(x, plan, handle)
    if isinstance(source, QuantizedTensor) and (forms := input_forms(source, plan)):
        source, plan = Outline.apply(source), plan._replace(remakes=0)
    inputs = (
        *((source, residual) if traced else decoded((source, residual))),
        draw_seed(x.device, shard) if dropout else None,
        scales,
        handle,
        *parameters,
    )
    mode = None
    if has_extras or forms:
        arguments = plan, inputs, forms, first_microbatch, traced, stored
        plan, inputs, mode = _with_extras(options, state, *arguments)
    output, normed, again = linear_operator(plan, *inputs, local=mode)
    if fp8_output and uses_fp8(recipe_key):
        output = quantized_output(output, plan, scales, handle)
    return Result(output, bias, normed, x if again is None else again)


def _saving_little(options: LinearOptions, recipe_key: str) -> LinearOptions:
    """In FP8 a GEMM's input is smaller than its source, unless a norm keeps that anyway. What
    backward can do without there is the cast weights."""
    if not recipe_key:
        return options._replace(remakes=2)
    if not _has_fp8_gradients(recipe_key) or options.delay_wgrad:
        return options
    return options._replace(
        remakes=max(options.remakes, int(options.norm is not None)), recast=True
    )


def plan_call(
    x: Tensor,
    parameters: Sequence[Any],
    traced: bool,
    options: LinearOptions,
    recipe_key: str,
    forced: torch.dtype | None,
    first_microbatch: bool | None,
    flags: tuple[bool, bool, bool, float],
) -> Planned:
    """Check a call. ``flags`` is whether it has a residual, and the next three of its keywords."""
    check_choice("is_first_microbatch", first_microbatch, (None, True, False))
    dtype, passed = check_call(options, x, parameters, forced)
    if rounds_forward_at_random(recipe_key):  # backward needs the very values that forward drew
        options = options._replace(recompute=False, recast=False, remakes=0)
    ending, rows, gamma = _Ending(*flags), options.gemms[0].rows, parameters[0]
    left_out = None
    if options.return_bias and passed[-1] and not (ending.add_residual or ending.add_input):
        count = len(options.gemms[-1].rows)
        left_out, passed = slice(len(passed) - count, None), passed[:-count] + [False] * count
    wide = len(options.gemms) > 1 and keeps_slopes(options.gemms[-1].in_features)
    slopes = wide and _has_fp8_gradients(recipe_key)
    plan = LinearPlan(
        recipe_key,
        dtype,
        gamma.dtype if options.keep_residual_type and gamma is not None else dtype,
        parameters[2].dtype,
        tuple(gemm.in_features for gemm in options.gemms),
        rows,
        options.norm is not None,
        options.norm or NO_NORM,
        options.activation,
        Rate.of(ending.dropout),
        options.return_norm,
        ending.add_input,
        ending.return_input and options.norm is not None and not traced,
        options.recompute,
        options.recast,
        options.splits,
        options.first_gemm,
        _remakes(options, recipe_key, slopes),
        slopes,
    )
    stored = any(isinstance(p, QuantizedTensor) for p in parameters)
    has_extras = (
        options.main_grad
        or options.delay_wgrad
        or (len(rows) > 1 if traced else first_microbatch is not None and uses_fp8(recipe_key))
        or stored
    )
    all_passed = all(used or p is None for p, used in zip(parameters, passed, strict=True))
    return Planned(plan, None if all_passed else passed, left_out, has_extras, stored)


def _remakes(options: LinearOptions, recipe_key: str, slopes: bool) -> int:
    """Slopes cannot give the activation again. Beside them, a norm's output is cheap to remake."""
    if options.return_norm or (options.norm is None and not uses_fp8(recipe_key)):
        return 0
    return int(options.norm is not None) if slopes else options.remakes


@torch.compiler.assume_constant_result
def _has_fp8_gradients(recipe_key: str) -> bool:
    precision = SETTINGS[recipe_key].precision
    return precision.gradient is not None and precision.fused


def _with_extras(
    options: LinearOptions,
    state: LinearState,
    plan: LinearPlan,
    inputs: Sequence[Any],
    given: Sequence[Any],
    first: bool | None,
    traced: bool,
    stored: bool,
) -> tuple[LinearPlan, Any, WeightGradMode]:
    """A call whose weights or input (``given``) are in FP8, or whose gradients avoid autograd."""
    head, gemms = unpack(len(plan.rows), len(plan.in_features), inputs)
    weights, biases = [list(gemm.weights) for gemm in gemms], [gemm.biases for gemm in gemms]
    quantized = stored and any(isinstance(w, QuantizedTensor) for each in weights for w in each)
    forms: list[Sequence[Any]] = [()] * len(gemms)
    if first is not None and not (traced or quantized) and uses_fp8(plan.recipe_key):
        cast, settings = partial(_cast_weight, plan, head), (plan.recipe_key, plan.dtype)
        forms = state.weight_cache.forms(plan.first_gemm, settings, weights, cast, renew=first)
    if len(plan.rows) > 1 and (traced or quantized or options.delay_wgrad):
        weights[0], biases[0] = [_stacked(weights[0])], [_stacked(biases[0])]
        plan = plan._replace(rows=(sum(plan.rows),))
    owners = [pieces[0] for pieces in weights]
    proxies, mode = weight_grad_mode(options, state.backlog, owners, bool(first), traced)
    flat, upstream = [*inputs[:HEAD]], [head.x, head.gamma, head.beta]
    for n, pieces in enumerate(weights):
        if quantized and isinstance(pieces[0], QuantizedTensor):
            pieces[0], forms[n] = stored_bytes(pieces[0], plan.recipe_key, upstream)
        flat += [*(pieces if proxies[n] is None else [pieces[0].detach()]), *biases[n]]
        upstream += [owners[n], *biases[n]]
    for proxy, form in zip(proxies, forms, strict=True):
        flat += [*Extras(proxy, *(form or [None] * 4), *given)]
        given = ()
        plan = plan if proxy is None else plan._replace(wgrad_dtype=proxy.dtype)
    return plan._replace(recast=False) if plan.recast and any(map(len, forms)) else plan, flat, mode


def _cast_weight(plan: LinearPlan, head: Inputs, index: int, pieces: list[Tensor]) -> Any:
    scaling = head.scales, amax_to_record(head.handle), plan.first_gemm
    q = GemmQuantizers.of(plan.recipe_key, plan.dtype, *scaling)
    return cast_stacked(pieces, plan.dtype, q.weight(index, for_backward=True))


def _stacked(pieces: Sequence[Any]) -> Any:
    return pieces[0] if len(pieces) == 1 or pieces[0] is None else torch.cat(tuple(pieces))
