"""Collectives with gradients."""

from collections.abc import Sequence

import torch

from lamina.pytorch.comm.collectives import Team
from lamina.pytorch.runtime.operator import Operator, Tensors


def gather_rows(shard: torch.Tensor, team: Team) -> torch.Tensor:
    """Every rank's ``shard``, in rank order."""
    return _GATHER(team, shard)[0]


def _reduce(
    team: Team, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (team.reduce(inputs[0].clone(memory_format=torch.contiguous_format)).wait(),), ()


def _pass_back(
    team: Team, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (grads[0],)


def _scatter(
    team: Team, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (team.scatter(inputs[0]).wait(),), ()


def _gather(
    team: Team, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (team.gather(inputs[0]).wait(),), ()


def _gather_back(
    team: Team, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (team.gather(grads[0]).wait(),)


def _scatter_back(
    team: Team, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (team.scatter(grads[0]).wait(),)


_GATHER = Operator("gather_rows", Team, _gather, _scatter_back)
all_reduce = Operator("all_reduce", Team, _reduce, _pass_back)
"""``(team, x) -> (sum,)``. Every rank goes on to the same loss, so the gradient passes through."""
reduce_scatter = Operator("reduce_scatter", Team, _scatter, _gather_back)
"""``(team, x) -> (this rank's share of dimension 0 of the sum,)``."""
