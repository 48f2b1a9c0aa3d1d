"""The linear path for all experts at once, with the counts of their rows in a tensor."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.formats import PER_TENSOR, fits_grouped_kernels
from lamina.common.prologue import Activation
from lamina.pytorch.linear.plan import NO_ACTIVATION
from lamina.pytorch.linear.weight_grad import WeightGradMode
from lamina.pytorch.matmul.grouped import Grouped, Located, Matrices, Rows, locate
from lamina.pytorch.matmul.grouped_reference import Looped, Shapes
from lamina.pytorch.moe.comparison import compare
from lamina.pytorch.moe.deferred import materialize, offer_cast, rows_of
from lamina.pytorch.moe.gate import Gate, weighted_gate
from lamina.pytorch.moe.routing import sum_copies
from lamina.pytorch.moe.weight_grad import weight_grads
from lamina.pytorch.quantization.delayed.state import (
    BACKWARD_SLOTS,
    FORWARD_SLOTS,
    amax_to_record,
    gradient_scales,
)
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.autocast_state import SETTINGS, rounds_forward_at_random
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.operator import Operator, Tensors
from lamina.pytorch.runtime.replay import Body, allow, replayed
from lamina.pytorch.runtime.self_check import require_near, self_check


class Options(NamedTuple):
    """The operator's options."""

    recipe_key: str
    dtype: torch.dtype
    """The type that the GEMMs compute in, and that rows have."""
    input_dtype: torch.dtype
    wgrad_dtype: torch.dtype
    experts: int
    in_features: int
    out_features: int
    looped: bool
    """Whether the host reads the counts and loops, because the grouped kernels cannot run."""
    stacked: bool
    """Whether the weights are one tensor."""
    transposed: bool = False
    """Whether each is ``[inputs, outputs]``."""
    recast: bool = False
    """Whether backward casts the weights again."""
    keeps_input: bool = False
    """Whether it casts the input again."""
    fills: bool = False
    """Whether there may be rows that no expert has, and that must be zero; or bad counts."""
    traced: bool = False
    activation: Activation = NO_ACTIVATION


class Inputs(NamedTuple):
    """The operator's first inputs. The weights follow, and then any proxies for their gradients.

    All weights train or none does. Those that are stored in FP8 come with their ``scale``.
    """

    x: Any = None
    counts: Any = None
    places: Any = None
    """With ``origins``, the maps by which ``x`` holds tokens, and is copied to the rows."""
    origins: Any = None
    bias: Any = None
    scales: Any = None
    handle: Any = None
    cast: Any = None
    """With the fields below, stacks of the weights in FP8."""
    scale: Any = None
    cast_t: Any = None
    scale_t: Any = None
    shares: Any = None
    """With these, in float32, each row is its share times the options' ``activation`` of ``x``."""


class _Saved(NamedTuple):
    """The weights follow, if backward needs them."""

    table: Any
    handle: Any
    places: Any
    origins: Any
    ungated: Any
    shares: Any
    x: Any
    x_scale: Any
    weight: Any
    weight_scale: Any


_HEAD, _SAVED = len(Inputs._fields), len(_Saved._fields)
_BIAS, _SHARES = map(Inputs._fields.index, ("bias", "shares"))
_ALLOWANCE = 8
"""Autograd's work for each expert's weight lets the host limit larger calls than elsewhere."""


def suits_kernels(
    like: Tensor, rows: int, shape: Sequence[int], dtype: torch.dtype, key: str
) -> bool:
    """Whether the grouped kernels take a stack of this shape."""
    return fits_grouped_kernels(rows, shape) and _has_kernels(like.device, dtype, key)


@torch.compiler.assume_constant_result
def _rereads_draws(key: str) -> bool:
    """Quantized backward GEMMs read transposes, which have draws of their own in any case."""
    decodes = SETTINGS[key].precision.backward_override == "dequantized"
    return decodes and rounds_forward_at_random(key)


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device, dtype: torch.dtype, key: str) -> bool:
    facts, precision = capabilities(device), SETTINGS[key].precision
    if facts.capability != (9, 0) or facts.no_kernels or dtype.itemsize != 2:
        return False
    if precision.input is None:
        suits = precision.rule is None
    else:
        suits = precision.gradient is not None and precision.fused and not facts.no_fp8
    return suits and not self_check("grouped GEMM", _try, (key, dtype), device)


def _try(case: tuple[str, torch.dtype], device: torch.device) -> None:
    require_near(*compare(GemmQuantizers.of(*case), device), 0.01)


def grouped_linear(
    options: Options, head: Inputs, weights: Sequence[Tensor], mode: WeightGradMode = None
) -> Tensor:
    """Each expert's rows times its weight, ``[rows, out_features]``."""
    if options.looped:  # its casts are not tensors that could be saved
        if torch.is_grad_enabled() and _rereads_draws(options.recipe_key):
            raise NotImplementedError(
                "experts whose weights are one tensor are cast again in backward, so "
                "backward_override='dequantized' does not go with stochastic_rounding in forward"
            )
        options = options._replace(recast=True, keeps_input=True)
    y = _OPERATOR(options, *head, *weights, local=mode)[0]
    if options.looped or options.traced:
        return y
    if (fmt := SETTINGS[options.recipe_key].precision.gradient) is not None:
        offer_cast(y, fmt.data_shape(1, 1)[1])
    return y


def _kind(options: Options, like: Tensor) -> Any:
    is_fake = isinstance(like, torch._subclasses.FakeTensor) or (like.is_meta and options.looped)
    return Shapes if is_fake else Looped if options.looped else Grouped


def _experts(options: Options, like: Tensor, table: Tensor, rows: int, q: GemmQuantizers) -> Any:
    experts = _kind(options, like)(table, options.experts, rows, q, options.transposed)
    experts.keeps_offsets = not options.traced
    return experts


def _cast(experts: Any, rows: Rows, quantizer: Quantizer, step: int) -> QuantizedStorage:
    """Only the grouped kernel that writes FP8 computes the rows as it goes."""
    if quantizer.usage.format is None or type(experts) is not Grouped:
        rows = Rows(materialize(rows, experts.q.dtype))
    return experts.cast_rows(rows, quantizer, step)


def _count(x: Tensor, origins: Any) -> int:
    return (x if origins is None else origins).shape[0]


def _input(options: Options, x: Tensor, maps: Inputs | _Saved) -> Rows:
    if maps.shares is not None:
        return Rows(x, weights=maps.shares, activation=options.activation)
    return Rows(x) if maps.origins is None else Rows(x, maps.origins, maps.places.shape[1])


def _run(
    body: Body, call: tuple[Any, ...], tensors: Tensors, given: Tensors, replays: bool
) -> Tensors:
    """``body`` of ``tensors`` and the weights. A replay knows those only by a table of offsets."""
    options = call[0]
    weights = given[0] if options.stacked and given else given
    if not replays or options.traced or _kind(options, tensors[0]) is not Grouped:
        return body(call, (*tensors, weights, None))
    lowest, offsets, _copies = locate(weights, True) if given else (None, None, None)
    return replayed(body, call, (*tensors, lowest, offsets))


def _weights(first: Any, offsets: Any) -> Any:
    return first if offsets is None else Located(first, offsets)


def _forward(
    options: Options, inputs: Tensors, needs: Sequence[bool], local: WeightGradMode
) -> tuple[Tensors, Tensors]:
    head, dgrad = Inputs(*inputs[:_HEAD]), needs[0] or needs[_SHARES]
    given = inputs[_HEAD : _HEAD + (1 if options.stacked else options.experts)]
    tensors = *head, amax_to_record(head.handle)
    y, *saved = _run(_project, (options, dgrad, needs[-1]), tensors, given, head.scale is None)
    rereads = dgrad and _Saved(*saved).weight is None
    return (y,), (*saved, *(given if rereads else ()))


def _project(call: tuple[Options, bool, bool], tensors: Tensors) -> Tensors:
    """The output, and then what is saved."""
    (options, dgrad, wgrad), head = call, Inputs(*tensors[:_HEAD])
    x, kind, weights = head.x, _kind(options, head.x), _weights(*tensors[-2:])
    q = GemmQuantizers.of(options.recipe_key, options.dtype, head.scales, tensors[_HEAD])
    count, fmt = _count(x, head.origins), q.precision.weight
    allow(_ALLOWANCE)
    table = head.counts if options.looped else kind.plan(head.counts, count)
    experts = _experts(options, x, table, count, q)
    keeps_rows = wgrad and not options.keeps_input
    rows = _cast(experts, _input(options, x, head), q.input(0, keeps_rows), FORWARD_SLOTS)
    keeps_weight = dgrad and not options.recast
    if head.scale is None or fmt is None:
        weight = experts.cast_weights(weights, q.weight(0, keeps_weight))
    else:
        stack = weights if head.cast is None else head.cast
        weight = QuantizedStorage.of(
            (None, stack, head.scale, head.cast_t, head.scale_t, None), fmt.block
        )
    y = kind.empty(x, (count, options.out_features), options.dtype)
    experts.fprop(rows, weight, head.bias, y)
    if options.fills:
        experts.fill_spare(y)
    kept_x = q.keep(rows) if keeps_rows else (x if wgrad else None, None)
    is_copy = keeps_weight and weight.plain is not weights
    kept_weight = q.keep(weight) if is_copy else (None, head.scale)
    maps = head.places, head.origins, x if dgrad and head.shares is not None else None, head.shares
    return y, table, head.handle, *maps, *kept_x, *kept_weight


def _backward(
    options: Options, tensors: Tensors, grads: Tensors, needs: Sequence[bool], local: WeightGradMode
) -> Tensors:
    if local is not None:
        local = local.in_this_pass()
    saved, rows, key = _Saved(*tensors[:_SAVED]), rows_of(grads[0]), options.recipe_key
    like, given, wgrad = rows.x, tensors[_SAVED:], needs[-1]
    call = options, needs[0] or needs[_SHARES], wgrad, needs[_BIAS], rows.slots, rows.activation
    state = gradient_scales(saved.handle, key, like)
    inputs = like, rows.origins, rows.weights, rows.source, *state, *saved
    is_stored = bool(given) and saved.weight_scale is not None
    x_grad, sums, shares_grad, data, scale = _run(_gradients, call, inputs, given, not is_stored)
    wgrads: Tensors = ()
    if wgrad:  # apart from any replay, whose scratch memory is free again by now
        q, count = GemmQuantizers.of(key, options.dtype), _count(like, rows.origins)
        experts = _experts(options, like, saved.table, count, q)
        grad = _kept(data, scale, q.precision.gradient)
        multiply = partial(
            _wgrad, experts, options.fills, grad, _kept_input(options, experts, saved)
        )
        shape = (options.out_features, options.in_features)[:: -1 if options.transposed else 1]
        read = () if q.precision.gradient else (Operand(like), Operand(saved.x))
        layout = options.wgrad_dtype, (options.experts, *shape), options.stacked
        wgrads = weight_grads(multiply, like, *layout, options.traced, local, read)
    rest = [None] * (len(needs) - _HEAD - len(wgrads))
    return (*Inputs(x_grad, bias=sums, shares=shares_grad), *rest, *wgrads)


def _gradients(call: tuple[Any, ...], tensors: Tensors) -> Tensors:
    """Those of ``x``, the bias and the shares; then the output's, as the weights' GEMM takes it."""
    options, dgrad, wgrad, bias_grad, slots, activation = call
    like, origins, factors, source, scales, amax, *kept, first, offsets = tensors
    saved, q = _Saved(*kept), GemmQuantizers.of(options.recipe_key, options.dtype, scales, amax)
    count, rows = _count(like, origins), Rows(like, origins, slots, factors, source, activation)
    experts = _experts(options, like, saved.table, count, q)
    allow(_ALLOWANCE)
    grad = _cast(experts, rows, q.gradient(0, dgrad, wgrad, bias_grad), BACKWARD_SLOTS)
    if options.fills and grad.sums is not None:
        experts.flag_bad_counts(grad.sums, False)
    x_grad = shares_grad = None
    if dgrad:
        x_grad = experts.empty(like, (count, options.in_features), options.dtype)
        experts.dgrad(grad, _kept_weight(experts, saved, _weights(first, offsets)), x_grad)
        if options.fills:
            experts.fill_spare(x_grad)
        if saved.places is not None:
            x_grad = sum_copies(x_grad, saved.places, None, options.input_dtype)
        if saved.shares is not None:
            gate = Gate(options.activation, 0)
            x_grad, shares_grad = weighted_gate(saved.ungated, saved.shares, x_grad, gate)
    return x_grad, grad.sums, shares_grad, *(grad.columnwise or (grad.plain, None))[:2]


def _wgrad(
    experts: Any, flags: bool, grad: QuantizedStorage, x: QuantizedStorage, out: Matrices, add: bool
) -> None:
    experts.wgrad(grad, x, out, add)
    if flags:
        experts.flag_bad_counts(out, add)


def _kept(data: Tensor, scale: Any, fmt: Any) -> QuantizedStorage:
    if scale is None:
        return QuantizedStorage(data)
    return QuantizedStorage(columnwise=Operand(data, scale, fmt.block if fmt else PER_TENSOR))


def _kept_weight(experts: Any, saved: _Saved, weights: Any) -> QuantizedStorage:
    q = experts.q
    if saved.weight is not None:
        return _kept(saved.weight, saved.weight_scale, q.precision.weight)
    if saved.weight_scale is not None:
        stored = Operand(weights, saved.weight_scale, q.precision.weight.block)
        return experts.transpose_weights(stored)
    return experts.cast_weights(weights, q.recast_weight(0))


def _kept_input(options: Options, experts: Any, saved: _Saved) -> QuantizedStorage:
    q = experts.q
    if not options.keeps_input:
        return _kept(saved.x, saved.x_scale, q.precision.input)
    quantizer = q.input(0, for_backward=True)
    quantizer = quantizer if q.precision.gradient is None else quantizer.using(rowwise=False)
    return _cast(experts, _input(options, saved.x, saved), quantizer, 0)


class _GroupedOperator(Operator):
    """Its bodies return no views, so hundreds of weights and gradients need no search for one."""

    takes_quantized = True  # stored weights, for the sake of their gradients

    def forward(
        self, options: Options, inputs: Tensors, needs: Sequence[bool], local: Any
    ) -> tuple[Tensors, Tensors]:
        with torch._C._DisableAutocast():
            results = self._forward((options, needs, local), inputs)
        return results[:1], results[1:]

    def backward(
        self, options: Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
    ) -> Tensors:
        with torch._C._DisableAutocast():
            return _backward(options, saved, grads, needs, local)


_OPERATOR = _GroupedOperator("grouped_linear", Options, _forward, _backward)
