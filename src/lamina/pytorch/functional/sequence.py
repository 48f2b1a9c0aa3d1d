"""An all-gather along dimension 0, whose gradient is a reduce-scatter."""

from collections.abc import Sequence

from torch import Tensor

from lamina.pytorch.comm.collectives import Team
from lamina.pytorch.runtime.operator import Operator, Tensors


def gather_rows(shard: Tensor, team: Team) -> Tensor:
    """Every rank's ``shard``, in rank order."""
    return _GATHER(team, shard)[0]


def _forward(
    team: Team, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    return (team.gather(inputs[0]).wait(),), ()


def _backward(
    team: Team, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return (team.scatter(grads[0]).wait(),)


_GATHER = Operator("gather_rows", Team, _forward, _backward)
