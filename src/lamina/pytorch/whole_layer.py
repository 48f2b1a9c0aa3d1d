"""A pre-norm Transformer layer as one eager operator, for inputs that the host would hold up.

It runs the bodies of the linear path and of attention in a row, under one autograd node and from
one tape in each direction. Its first input needs a gradient whenever another does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.operator import attention_operator
from lamina.pytorch.fused.rope import rope_pack, rope_split
from lamina.pytorch.linear.forward import linear_chain
from lamina.pytorch.linear.plan import Chain, Head, Kept, Local, Stage
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.runtime.autocast_state import in_backward, traits
from lamina.pytorch.runtime.operator import EagerOperator, Tensors
from lamina.pytorch.runtime.replay import taped


class Layer(NamedTuple):
    """The options of each part."""

    qkv: Chain
    proj: Chain
    mlp: Chain
    rope: RopeProblem
    attention: AttentionProblem


def _slices(*sizes: int) -> list[slice]:
    return [slice(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]


# A chain's parameters are its inputs after x and the residual.
_PARAMETERS, _STAGE = len(Head._fields) - 2, len(Stage._fields)
_, _QKV, _PROJ, _MLP, _TABLES, _SEED = _slices(
    1, _PARAMETERS + _STAGE, _PARAMETERS + _STAGE, _PARAMETERS + 2 * _STAGE, 3, 1
)
_ATTENTION, _KEPT = len(AttentionInputs._fields), 4 + len(Kept._fields)
_SAVED = _slices(3, _KEPT, _ATTENTION + 3, _KEPT)
_QKV_NEEDS = (True,) * 3 + (False,) * (_ATTENTION - 3)


def _run_forward(call: tuple[Layer, tuple[bool, ...], bool], inputs: Tensors) -> Tensors:
    """The output, and then what backward needs."""
    layer, needs, _ = call
    x, tables, (seed,), problem = inputs[0], inputs[_TABLES], inputs[_SEED], layer.attention

    def linear(chain: Chain, part: slice, matrix: Tensor, residual: Any) -> tuple[Tensor, Tensors]:
        if matrix.shape[1] != chain.in_features:
            raise ValueError(f"a child takes {chain.in_features} features, not {matrix.shape[1]}")
        given = (matrix, residual, *inputs[part])
        outputs, saved = linear_chain.forward(chain, given, _needs(needs, part), None)
        return outputs[0], saved

    rows = x.view(-1, x.shape[2])
    packed, qkv = linear(layer.qkv, _QKV, rows, None)
    qkv = [x if t is rows else t for t in qkv]  # so that autograd can say if x was changed
    packed = packed.view(*x.shape[:2], problem.heads + 2 * problem.kv_heads, problem.qk_size)
    q, k, v = rope_split(packed, (*tables,), layer.rope)
    heads = AttentionInputs(q, k, v, seed=seed)
    (context, _), attention = attention_operator.forward(problem, heads, _QKV_NEEDS, None)
    rows, proj = linear(layer.proj, _PROJ, context.view(rows.shape[0], -1), rows)
    rows, mlp = linear(layer.mlp, _MLP, rows, None)
    return rows.view(x.shape), *((*tables, *qkv, *attention, *proj, *mlp) if needs[0] else ())


def _run_backward(call: tuple[Layer, tuple[bool, ...], int], tensors: Tensors) -> Tensors:
    """Takes the output's gradient, and then ``count`` saved tensors."""
    layer, needs, count = call
    grad, saved = tensors[0], tensors[1 : 1 + count]
    tables, qkv, attention, proj = (saved[part] for part in _SAVED)
    qkv = [t.flatten(0, 1) if t is not None and t.dim() == 3 else t for t in qkv]

    def linear(chain: Chain, part: slice, kept: Tensors, output: Tensor, bypass: Any) -> Tensors:
        grads = (output.view(-1, output.shape[-1]), None, bypass)
        return linear_chain.backward(chain, kept, grads, _needs(needs, part), None)

    bypass, _, *mlp_grads = linear(layer.mlp, _MLP, saved[_SAVED[-1].stop :], grad, None)
    context, _, *proj_grads = linear(layer.proj, _PROJ, proj, bypass, None)
    given = (context.view(attention[0].shape), None)
    heads = attention_operator.backward(layer.attention, attention, given, _QKV_NEEDS, None)
    packed = rope_pack(heads[0], heads[1:3], (*tables,), layer.rope).flatten(2)
    rows, _, *qkv_grads = linear(layer.qkv, _QKV, qkv, packed, bypass)
    return rows.view(grad.shape), *qkv_grads, *proj_grads, *mlp_grads, *[None] * 4


def _needs(needs: Sequence[bool], part: slice) -> list[bool]:
    return [needs[0], False, *needs[part]]


def _forward(
    layer: Layer, inputs: Tensors, needs: Sequence[bool], local: Sequence[Local]
) -> tuple[Tensors, Tensors]:
    amax = [each.state.amax for each in local]
    call = layer, tuple(needs), in_backward()  # a recompute records no amax
    output, *saved = taped(_run_forward, call, (*inputs, *amax))
    return (output.detach(),), saved  # autograd would refuse to let a view be changed in place


def _backward(
    layer: Layer, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Sequence[Local]
) -> Tensors:
    grad = grads[0].contiguous()
    scaling: list[Tensor | None] = []
    for chain, each in zip(layer[:3], local, strict=True):  # what a replay would leave undone
        each.begin_backward()
        if traits(chain.key)[1]:
            state = each.state
            quantizers = GemmQuantizers.for_backward(chain.key, grad, state.handle, state.gemms)
            scaling += quantizers.scales, quantizers.amax
    return taped(_run_backward, (layer, tuple(needs), len(saved)), (grad, *saved, *scaling))


whole_layer = EagerOperator("whole_layer", _forward, _backward)
"""``(layer, x, *each chain's parameters, *Tables, seed) -> (output,)``, with three ``Local``."""
