"""The append to a KV cache, as an operator that a compiler can see."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.pytorch.primitives.engine import engine_for
from lamina.pytorch.primitives.twins.kv_cache import AppendInputs
from lamina.pytorch.runtime.operator import NoOptions, Operator, Tensors, define, is_traced


def append(problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
    """Write new keys and values to their cache, and return the rotated queries if there is RoPE.

    No input may require a gradient.
    """
    if not is_traced(inputs.k):
        return engine_for(inputs.k).append_tokens(problem, inputs)
    rotated = _append(*problem, *inputs)
    return None if inputs.q is None else rotated


def _real(layout: str, interleaved: bool, *tensors: Any) -> Tensor:
    inputs = AppendInputs(*tensors)
    rotated = engine_for(inputs.k).append_tokens(AppendProblem(layout, interleaved), inputs)
    return inputs.k.new_empty(0) if rotated is None else rotated


def _fake(layout: str, interleaved: bool, *tensors: Any) -> Tensor:
    inputs = AppendInputs(*tensors)
    return inputs.k.new_empty(0 if inputs.q is None else inputs.q.shape)


_append = define(
    "kv_append(str layout, bool interleaved, Tensor k, Tensor v, Tensor(a!) k_cache, "
    "Tensor(b!) v_cache, Tensor page_table, Tensor cu_q, Tensor cu_kv, Tensor? q, "
    "Tensor? q_angles, Tensor? k_angles) -> Tensor",
    _real,
    _fake,
)


def refuse_backward(out: Tensor, *sources: Tensor) -> Tensor:
    """``out``, tied to ``sources`` so that a backward pass raises instead of passing them by."""
    return _forward_only(NoOptions(), out, *sources)[0]


def _copy(options: Any, inputs: Tensors, needs: Sequence[bool], local: Any) -> Any:
    return (inputs[0].clone(),), inputs[1:]


def _refuse(options: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any) -> Any:
    raise NotImplementedError("attention with inference_params has no backward; train without it")


def _blank(options: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any) -> Any:
    return [None, *(source.new_empty(source.shape) for source in saved)]


_forward_only = Operator("forward_only", NoOptions, _copy, _refuse, fakes=(_copy, _blank))
