"""``distribute_saved_activations``: ranks that hold the same tensor each keep only a part of it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.kernels.spec import ceil_div
from lamina.pytorch.comm.collectives import Group


def distributing(function: Any, args: Sequence[Any], tp_group: Any) -> Any:
    """A context in which autograd saves this rank's part of ``args[0]``, and later gathers it."""
    if tp_group is None:
        raise ValueError("tp_group is None; distribute_saved_activations needs a process group")
    if not (args and isinstance(args[0], Tensor)):
        raise TypeError("distribute_saved_activations needs a tensor as the first argument")
    modules = function.modules() if isinstance(function, torch.nn.Module) else ()
    if any(getattr(module, "sequence_parallel", False) for module in modules):
        raise ValueError(
            "distribute_saved_activations needs an input that all ranks share; under "
            "sequence_parallel each already holds only its own part"
        )
    group, first, shape = Group.of("tp_group", tp_group), weakref.ref(args[0]), args[0].shape

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor is not first():
            return tensor.detach(), False
        flat, length = tensor.detach().flatten(), ceil_div(tensor.numel(), group.size)
        part = flat[group.rank * length : (group.rank + 1) * length]
        return pad(part, (0, length - len(part))), True  # a copy, even with nothing to add

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        tensor, is_part = packed
        return group.gather(tensor).wait()[: shape.numel()].view(shape) if is_part else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
