"""Weights that FSDP2 gathers as bytes.

A shard stays an ordinary tensor, and is the master copy that the optimizer updates. Each gather
quantizes it, with the scales that the whole weight would have.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lamina.common.formats import ROW_BLOCKS, SQUARE_BLOCKS, QuantFormat, Usage
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.quantization.encoding import Encoding
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import DTYPES


def gather_as_bytes(module: nn.Module, parameter: Any, fmt: QuantFormat) -> None:
    """Give FSDP2's hooks to a sharded matrix, if each rank has as many rows of whole blocks."""
    mesh, shard = parameter.device_mesh, parameter._local_tensor
    *replicas, last = parameter.placements
    by_rows = last.is_shard(0) and all(placement.is_replicate() for placement in replicas)
    ranks = mesh.size(-1)  # with one, nothing travels, and FSDP2 would drop the scales
    divides = ranks > 1 and len(parameter) % (ranks * max(fmt.block[0], 1)) == 0
    on_device = shard.device.type == mesh.device_type
    if parameter.dim() == 2 and by_rows and divides and on_device and not _reshards_in_part(module):
        hooks = _Hooks(shard, fmt)
        shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather = hooks.before, hooks.after


def groups_of(state: Any) -> list[Any]:
    """The groups of parameters in FSDP2's ``state``. Newer releases of PyTorch may have several."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, groups or [getattr(state, "_fsdp_param_group", None)]))


def _reshards_in_part(module: nn.Module) -> bool:
    """Whether ``reshard_after_forward`` is a number of ranks, which FSDP2 refuses beside hooks."""
    from torch.distributed._composable_state import _module_state_mapping

    states = [state() for state in _module_state_mapping.values()]
    for state in states:
        for group in groups_of(state):
            if group.post_forward_mesh_info not in (None, group.mesh_info):
                owners = [parameter._module_info for parameter in group.fsdp_params]
                if any(module in (info.module, *info.shared_modules) for info in owners):
                    return True
    return False


class _Hooks:
    def __init__(self, shard: Tensor, fmt: QuantFormat) -> None:
        self.shard, self.format = weakref.ref(shard), fmt

    def before(
        self, mesh: Any, shape: Any, strides: Any, module: Any, policy: Any
    ) -> tuple[Sequence[Tensor], Any]:
        """The shard's bytes and scales."""
        shard: Any = self.shard()
        quantizer = quantizer_for(Usage(None, self.format, True))
        quantizer.group = Group.of("mesh", mesh.get_group())
        own = Encoding.of(shard.detach(), policy.param_dtype or shard.dtype, quantizer)
        scales = self._by_rows(own.scale, len(shard))
        return (own.bytes().contiguous(), scales.contiguous()), tuple(shape)

    def after(
        self, gathered: Sequence[Tensor], shape: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The whole weight, whose bytes are FSDP's own buffer. Later gathers refill it."""
        (data, scales), fmt = gathered, self.format
        if out is None:
            scale = scales.new_empty(fmt.scale_shape(*shape))
            out = QuantizedTensor(data.view(DTYPES[fmt.data_dtype]), scale, fmt, shape, dtype)
        scale = out._scale.data  # backward has saved it, and must not take this for a change
        if fmt.blocked:
            self._by_rows(scale.zero_(), shape[0]).copy_(scales)
        else:
            scale.copy_(scales[:1])
        return out, (out._scale,)

    def _by_rows(self, scale: Tensor, rows: int) -> Tensor:
        """A view of the scales of the first ``rows`` rows, which joins along its first axis."""
        if self.format.block == SQUARE_BLOCKS:
            return scale[: rows // SQUARE_BLOCKS[0]]
        return (scale.t() if self.format.block == ROW_BLOCKS else scale)[:rows]
