"""Collectives with gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.runtime.operator import Operator, Tensors


def gather_rows(shard: torch.Tensor, group: Group) -> torch.Tensor:
    """Every rank's ``shard``, in rank order."""
    return _GATHER(group, shard)[0]


def sum_gradient(parameter: Any, group: Group) -> Any:
    """A replicated ``parameter``, of whose gradient each rank computes a part, for the sum of all.

    A trainer that has marked it ``sequence_parallel``, as Megatron-Core may, takes the sum itself.
    """
    if parameter is None or not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    if getattr(parameter, "sequence_parallel", False):
        return parameter
    return _SUM_GRADIENT(group, parameter)[0]


def _copy(
    group: Group, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (inputs[0].clone(),), ()


def _reduce_back(
    group: Group, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return _reduce(group, grads, needs, None)[0]


def _reduce(
    group: Group, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (group.reduce(inputs[0].clone(memory_format=torch.contiguous_format)).wait(),), ()


def _pass_back(
    group: Group, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (grads[0],)


def _scatter(
    group: Group, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (group.scatter(inputs[0]).wait(),), ()


def _gather(
    group: Group, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (group.gather(inputs[0]).wait(),), ()


def _gather_back(
    group: Group, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (group.gather(grads[0]).wait(),)


def _scatter_back(
    group: Group, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (group.scatter(grads[0]).wait(),)


_SUM_GRADIENT = Operator("sum_gradient", Group, _copy, _reduce_back)
_GATHER = Operator("gather_rows", Group, _gather, _scatter_back)
all_reduce = Operator("all_reduce", Group, _reduce, _pass_back)
"""``(group, x) -> (sum,)``. Every rank goes on to the same loss, so the gradient passes through."""
reduce_scatter = Operator("reduce_scatter", Group, _scatter, _gather_back)
"""``(group, x) -> (this rank's share of dimension 0 of the sum,)``."""
