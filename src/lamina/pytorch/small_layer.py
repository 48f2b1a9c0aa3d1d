"""A small ``TransformerLayer`` as one operator, whose bodies call those of its four operators.

The host sets such a layer's pace, and pays for each autograd node and for each replay. A large
layer keeps its four nodes, each of which frees what it saved and hands its gradients on early.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.kernels.spec import round_up
from lamina.pytorch.attention import offsets, projected
from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.multi_head import Call, Checked, MultiheadAttention, rope_tables
from lamina.pytorch.linear.call import Planned, plan_call
from lamina.pytorch.linear.operator import linear_operator
from lamina.pytorch.linear.plan import HEAD, GemmSaved, Inputs, LinearOptions, LinearPlan, Saved
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.quantization.delayed.state import amax_to_record, gradient_scales
from lamina.pytorch.quantization.recompute import active_key, begin_call
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dry_run import DRY_RUN, by_length
from lamina.pytorch.runtime.inputs import autocast_dtype
from lamina.pytorch.runtime.offloading import saves_little
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced
from lamina.pytorch.runtime.plans import layouts_of, remember
from lamina.pytorch.runtime.replay import MOST_BYTES
from lamina.pytorch.runtime.rng import draw_seed

ROW_STEP = 256
"""Packed batches get rows of zeros up to a multiple of this, so that their shapes recur."""
_LEAST_EPS = 1e-30
"""With less, the norm of a row of zeros may not be finite."""
_HANDLE = Inputs._fields.index("handle")
_GEMM = len(GemmSaved._fields)
_ONE_GEMM = len(Saved._fields) + _GEMM
_SAVED = 0, _ONE_GEMM, 2 * _ONE_GEMM, 3 * _ONE_GEMM + _GEMM
"""Where each operator's saved tensors begin. Like the inputs, attention's come last."""
_LINEAR: Any = super(type(linear_operator), linear_operator)
"""The linear operator without its look-up of delayed scales, which a replay would skip."""
_ATTENTION = projected.attend_projected


@dataclass(frozen=True, eq=False)
class LayerPlan:
    """The options of the four operators. Equal layers share one, so its identity is its key."""

    qkv: LinearPlan
    proj: LinearPlan
    mlp: LinearPlan
    attention: projected.Options
    starts: tuple[int, ...]
    """Where each one's inputs begin. Those that another one computes are ``None``."""
    pads: bool


class _Known(NamedTuple):
    plan: LayerPlan | None = None
    passed: Sequence[list[bool] | None] = ()


_PLANS: dict[tuple[Any, ...], _Known] = {}
_shared_plan = lru_cache(maxsize=256)(LayerPlan)


def run_small(layer: Any, x: Tensor, call: Call, checked: Checked | None) -> Tensor | None:
    """The output of a layer that has one attention block, and a norm at the start of each block.

    ``None``, with nothing done, if the layer is large or something must see its parts.
    """
    if is_traced(x) or checked is None or type(x) not in (Tensor, torch.nn.Parameter):
        return None
    attention, mlp = layer._modules["self_attention"], layer._modules["layernorm_mlp"]
    if not can_fuse(attention, MultiheadAttention):
        return None
    children = attention._modules
    qkv, core, proj = children[attention._first], children["core_attention"], children["proj"]
    if not (
        can_fuse(qkv, LayerNormLinear)
        and can_fuse(core, DotProductAttention)
        and can_fuse(proj, Linear)
        and can_fuse(mlp, LayerNormMLP)
        and qkv.tp_size == proj.tp_size == mlp.tp_size == 1
        and attention.attention_type == "self"
        and call.core.inference_params is None
        and not saves_little()
    ):
        return None
    modules = qkv, proj, mlp
    options, parameters = zip(*[module._operands() for module in modules], strict=True)
    most = _most_elements(options, MOST_BYTES // x.element_size())
    large = x.numel() > most
    if by_length("layer", large, most < 1, True) if DRY_RUN.device else large:
        return None
    tables = () if call.rotary_pos_emb is None else rope_tables(call.rotary_pos_emb)
    heads = attention._heads, attention._groups
    split, angles, weights = attention._splitting(x, *heads, tables, checked.places)
    if weights is None or not core._takes_projected(checked.plan, angles):
        return None
    first = x, *parameters[0]
    if torch.is_grad_enabled() and not any(t is not None and t.requires_grad for t in first):
        return None  # each operator's input is taken to need a gradient
    states = [module._linear_state.scales for module in modules]
    recipes = tuple([active_key(state, first) for state in states])
    dropout = layer.hidden_dropout if layer.training else 0.0
    attends = projected.Options(split, checked.plan.with_grad)  # type: ignore[union-attr]
    settings = options, recipes, attends, autocast_dtype(x), call.is_first_microbatch, dropout
    normed = weights[0] is not None, weights[2] is not None  # by the gammas of q and k
    key = (*settings, normed, x.dtype, x.device, *layouts_of(chain(*parameters)))
    known = _PLANS.get(key) or remember(_PLANS, key, _plan(x, parameters, normed, *settings))
    if known.plan is None:
        return None
    rest = core._inputs(checked.plan, call.core, x, x, x, draw=True)[1][3:]
    inputs: list[Any] = []
    for state, recipe, own, passed in zip(states, recipes, parameters, known.passed, strict=True):
        seed = draw_seed(x.device) if dropout and inputs else None
        inputs += (None if inputs else x, None, seed, *begin_call(state, recipe, x, kept=False))
        inputs += [p if u else None for p, u in zip(own, passed, strict=True)] if passed else own
    return _OPERATOR(known.plan, *inputs, None, *angles, *weights, *rest)[0]


@lru_cache(maxsize=256)
def _most_elements(options: tuple[LinearOptions, ...], room: int) -> int:
    """Those of an input whose passes allocate about ``room`` elements; -1 if none will do."""
    if any(o.main_grad or o.recompute or o.recast or o.return_norm for o in options):
        return -1
    shapes = [(sum(gemm.rows), gemm.in_features) for own in options for gemm in own.gemms]
    free = room - sum(rows * columns for rows, columns in shapes)
    return free // (3 * sum(rows for rows, _ in shapes)) * shapes[0][1]


def _plan(
    x: Tensor,
    parameters: Sequence[Any],
    normed: tuple[bool, bool],
    options: Sequence[Any],
    recipes: Sequence[str],
    attends: projected.Options,
    forced: torch.dtype | None,
    first_microbatch: bool | None,
    dropout: float,
) -> _Known:
    def planned(n: int, like: Tensor, *ending: Any) -> Planned:
        call = options[n], recipes[n], forced, first_microbatch, ending
        return plan_call(like, parameters[n], False, *call)

    split, problem, _ = attends
    qkv = planned(0, x, False, False, False, 0.0)
    context = x.new_empty((0, problem.heads * split.size), dtype=qkv.plan.dtype)
    proj = planned(1, context, True, False, False, dropout)
    parts = qkv, proj, planned(2, x, False, True, False, dropout)
    widths, hidden = [sum(gemm.rows) for own in options for gemm in own.gemms], x.shape[-1]
    fits = widths[0] == (problem.heads + 2 * problem.kv_heads) * split.size
    fits = fits and widths[1] == widths[3] == hidden and DTYPE_NAMES[context.dtype] == problem.dtype
    if not fits or problem.max_logit or qkv.left_out or any(part.has_extras for part in parts):
        return _Known()
    starts = [0]
    for own in parameters:
        starts.append(starts[-1] + HEAD - 2 + len(own))
    # In FP8 a row that a bias has filled could change a scale.
    shifts = [p for own in parameters for p in own[1:] if p is not None and p.dim() == 1]
    stays_zero = not split.q_norm.centered and not any(map(len, shifts))
    norms = [qkv.plan.norm, parts[2].plan.norm, *compress((split.q_norm, split.k_norm), normed)]
    pads = problem.q_format == "thd" and min(norm.eps for norm in norms) >= _LEAST_EPS
    pads = pads and (stays_zero or not any(recipes))
    plan = _shared_plan(qkv.plan, proj.plan, parts[2].plan, attends, tuple(starts), pads)
    return _Known(plan, [part.passed for part in parts])


@lru_cache(maxsize=256)
def _needs(starts: tuple[int, ...], needs: tuple[bool, ...]) -> list[tuple[bool, ...]]:
    """Each operator's."""
    qkv, proj, mlp, attention = _parts(starts, needs)
    trains = True in needs
    return [qkv, (trains, needs[0], *proj[2:]), (trains, *mlp[1:]), (trains, *attention[1:])]


def _parts(starts: Sequence[int], flat: Sequence[Any]) -> list[Any]:
    return [flat[start:end] for start, end in zip(starts, (*starts[1:], None), strict=True)]


def _forward(
    plan: LayerPlan, tensors: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """``tensors`` is the inputs, and then each linear operator's amax."""
    (qkv, proj, mlp, attention), amax = _parts(plan.starts, tensors[:-3]), tensors[-3:]
    wants = _needs(plan.starts, tuple(needs))
    (y, _, _), first = _LINEAR.forward(plan.qkv, (*qkv, amax[0]), wants[0], None)
    (y, _), last = _ATTENTION.forward(plan.attention, (y, *attention[1:]), wants[3], None)
    (y, _, _), second = _LINEAR.forward(plan.proj, (y, qkv[0], *proj[2:], amax[1]), wants[1], None)
    (y, _, _), third = _LINEAR.forward(plan.mlp, (y, *mlp[1:], amax[2]), wants[2], None)
    return (y,), (*first, *second, *third, *last) if True in needs else ()


def _backward(
    plan: LayerPlan, tensors: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    """``tensors`` is each linear operator's delayed scales and amax, and then what was saved."""
    scales, saved = _parts((0, 2, 4), tensors[:6]), _parts(_SAVED, tensors[6:])
    wants = _needs(plan.starts, tuple(needs))

    def linear(n: int, own: LinearPlan, grad: Tensor, bypass: Tensor | None = None) -> Tensors:
        return _LINEAR.backward(own, (*scales[n], *saved[n]), (grad, None, bypass), wants[n], None)

    grad, *mlp = linear(2, plan.mlp, grads[0])
    grad, bypass, *proj = linear(1, plan.proj, grad)
    grad, *attention = _ATTENTION.backward(plan.attention, saved[3], (grad, None), wants[3], None)
    return *linear(0, plan.qkv, grad, bypass), None, None, *proj, None, *mlp, None, *attention


@lru_cache(maxsize=256)
def _in_place(plan: LayerPlan) -> LayerPlan | None:
    mlp = linear_operator.in_place(plan.mlp)
    return mlp and replace(plan, mlp=mlp)


def _padded(plan: LayerPlan, x: Tensor) -> Tensor:
    if not plan.pads or not x.shape[0] % ROW_STEP or offsets.may_inspect(x):
        return x
    return torch.constant_pad_nd(x, (0, 0, 0, round_up(x.shape[0], ROW_STEP) - x.shape[0]))


class _LayerOperator(Operator):
    def forward(
        self, options: LayerPlan, inputs: Tensors, needs: Sequence[bool], local: None
    ) -> tuple[Tensors, Tensors]:
        amax = [amax_to_record(inputs[start + _HANDLE]) for start in options.starts[:3]]
        x = _padded(options, inputs[0])
        (y,), saved = super().forward(options, (x, *inputs[1:], *amax), needs, None)
        return (y if x is inputs[0] else y[: inputs[0].shape[0]].detach(),), saved

    def backward(
        self, options: LayerPlan, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
    ) -> Tensors:
        grad, scales = _padded(options, grads[0]), list[Any]()
        for start, own in zip(_SAVED, (options.qkv, options.proj, options.mlp), strict=False):
            scales += gradient_scales(saved[start], own.recipe_key, grad)
        found = super().backward(options, (*scales, *saved), (grad,), needs, None)
        if grad is grads[0] or found[0] is None:
            return found
        return found[0][: grads[0].shape[0]], *found[1:]

    def in_place(self, options: LayerPlan) -> LayerPlan | None:
        return _in_place(options)


_OPERATOR = _LayerOperator("layer", None, _forward, _backward)
