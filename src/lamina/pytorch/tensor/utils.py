"""Quantized weights under an optimizer that shards their master copies, and gathers bytes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import MXFP8_BLOCKS, Usage
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.quantization.encoding import Encoding, write_scales
from lamina.pytorch.quantization.float8 import FixedScaleQuantizer, scale_for
from lamina.pytorch.quantization.grouped_tensor import GroupedTensor
from lamina.pytorch.quantization.microscaled import FP4Quantizer
from lamina.pytorch.quantization.public import Float8Quantizer
from lamina.pytorch.quantization.registry import quantizer_for, transpose
from lamina.pytorch.quantization.tensor import QuantizedTensor

__all__ = [
    "cast_master_weights_to_fp8",
    "post_all_gather_processing",
    "quantize_master_weights",
    "replace_raw_data",
]


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Copy the bytes of ``tensor`` into a contiguous uint8 buffer, which becomes its storage."""
    if not isinstance(tensor, QuantizedTensor):
        raise ValueError(f"tensor is a {type(tensor).__name__}; it must be a QuantizedTensor")
    if tensor._format.block in MXFP8_BLOCKS:
        raise NotImplementedError(
            "replace_raw_data takes no MXFP8Tensor; gather high precision, and call quantize_"
        )
    old = tensor._encoding.bytes()
    tensor._adopt_bytes(new_raw_data, "new_raw_data")
    tensor._encoding.bytes().copy_(old)


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[Any] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Write this rank's bytes of each weight, and the scales that a cast of all of it would have.

    Each master is a flat slice of its weight from its offset on, or ``None``. Every rank of
    ``group`` passes every weight. The bytes go to ``fsdp_shard_model_weights`` if those are given,
    with a pair for a weight whose ``_columnwise_data`` the caller has replaced too.
    Gather them, and then call :func:`post_all_gather_processing`; unless that is ``manual``, a
    column-wise form that would go stale is dropped here.
    """
    targets = fsdp_shard_model_weights or [None] * len(model_weights)
    lists = model_weights, master_weights, start_offsets, targets
    if len({len(entries) for entries in lists}) > 1:
        raise ValueError(f"the lists have {[len(entries) for entries in lists]} entries")
    slices = [_Slice(*entry) for entry in zip(*lists, strict=True)]
    for kind in dict.fromkeys((piece.format, piece.weight.dtype) for piece in slices):
        alike = [piece for piece in slices if (piece.format, piece.weight.dtype) == kind]
        (_write_blocks if alike[0].format.blocked else _write_tensors)(alike, group)
        if both := [piece for piece in alike if piece.weight._encoding.lends_transpose]:
            _write_blocks(both, group, columnwise=True)
    for piece in slices:
        encoding = piece.weight._encoding
        piece.weight._shared.drop()
        encoding.note_change()
        if _derives_transpose(encoding) and not manual_post_all_gather_processing:
            encoding.data_t, encoding.scale_t, encoding.columnwise = None, None, False


cast_master_weights_to_fp8 = quantize_master_weights


def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Make all that each weight holds follow from its new bytes. Plain tensors are skipped."""
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if not isinstance(weight, QuantizedTensor):
            continue
        weight._shared.drop()
        encoding = weight._encoding
        if _derives_transpose(encoding):
            flipped = transpose(encoding.operand(), encoding.format)
            rows, columns = encoding.data_t.shape
            encoding.data_t.copy_(flipped.data[:rows, :columns])
            write_scales(encoding.scale_t, flipped.scale)


def _derives_transpose(encoding: Encoding) -> bool:
    return encoding.data_t is not None and not encoding.lends_transpose


class _Slice:
    """One rank's part of one weight."""

    def __init__(self, weight: Any, master: Any, start: Any, target: Any) -> None:
        if not isinstance(weight, QuantizedTensor) or weight._encoding.data is None:
            raise ValueError(f"model_weights has {weight!r}; each must have row-wise bytes")
        if isinstance(weight, GroupedTensor):
            raise NotImplementedError(
                "quantize_master_weights takes no GroupedTensor; pass its quantized_tensors"
            )
        self.weight, self.format, lends = weight, weight._format, weight._encoding.lends_transpose
        self.targets = tuple(target) if isinstance(target, list | tuple) else (target, None)
        if (self.targets[1] is not None) != (lends and self.targets[0] is not None):
            raise ValueError(
                f"fsdp_shard_model_weights must have a pair for {weight} if, and only if, "
                "its _columnwise_data was replaced"
            )
        if master is None:
            master, start = torch.empty(0, device=weight.device), 0
        self.master, self.start, self.stop = (
            master.detach().flatten(),
            start,
            start + master.numel(),
        )
        if not 0 <= self.start <= self.stop <= weight.numel():
            raise ValueError(
                f"a master weight covers {self.start}:{self.stop} of {weight.numel()} values"
            )
        if self.format.packing > 1 and (self.start | self.stop | weight.shape[-1]) % 2:
            raise ValueError(
                f"a master weight covers {self.start}:{self.stop} of {weight}; two values share a "
                "byte, so both ends and the width must be even"
            )

    def placed(self, whole: Tensor) -> Tensor:
        """The matrix ``whole``, with the master in its place."""
        whole.view(-1)[self.start : self.stop] = self.master
        return whole

    def store(self, data: Tensor, columnwise: bool = False) -> None:
        """Write the master's bytes of one form."""
        if (target := self.targets[columnwise]) is not None:
            raw = target._encoding.bytes() if isinstance(target, QuantizedTensor) else target
            raw.view(torch.uint8).copy_(data.view(raw.shape))
            return
        raw = self.weight._encoding.bytes(columnwise)
        flat, start = raw.flatten(), self.start // self.format.packing
        flat[start : start + len(data)] = data
        if not raw.is_contiguous():
            raw.copy_(flat.view(raw.shape))


def _write_tensors(slices: list[_Slice], group: Any) -> None:
    """Weights with one scale each, whose scales are worked out together."""
    fmt, first = slices[0].format, slices[0].weight
    zero = torch.zeros(1, device=first.device)
    masters = [piece.master if len(piece.master) else zero for piece in slices]
    amax = torch.stack(torch._foreach_norm(masters, torch.inf)).to(first.dtype).float().abs()
    scales = scale_for(_shared(amax, group), fmt)
    for n, piece in enumerate(slices):
        if isinstance(given := piece.weight._encoding.quantizer, Float8Quantizer):
            scales[n] = given.scale.view(())
            given.calibrate(amax[n])
        if len(piece.master):
            writer = FixedScaleQuantizer(Usage(None, fmt, True), scales, slot=n)
            piece.store(Encoding.of(piece.master, first.dtype, writer).bytes()[0])
    torch._foreach_copy_([piece.weight._scale for piece in slices], scales.reciprocal().split(1))


def _write_blocks(slices: list[_Slice], group: Any, columnwise: bool = False) -> None:
    """With its amax in place of the other ranks' values, a block gets the scale of the whole."""
    fmt, dtype = slices[0].format, slices[0].weight.dtype
    (height, width), own = fmt.block[::-1] if columnwise else fmt.block, []
    for piece in slices:
        rows, columns = shape = piece.weight._encoding.shape
        values = piece.placed(piece.master.new_zeros(shape, dtype=dtype)).abs_()
        values = F.pad(values, (0, -columns % width, 0, -rows % height))
        own.append(values.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)))
    shared = _shared(torch.cat([amax.flatten() for amax in own]).float(), group).to(dtype)
    for piece, like, amax in zip(slices, own, shared.split([t.numel() for t in own]), strict=True):
        rows, columns = piece.weight._encoding.shape
        filled = amax.view(like.shape).repeat_interleave(height, 0).repeat_interleave(width, 1)
        values = piece.placed(filled[:rows, :columns].contiguous())
        if fmt.four_over_six:
            data, scale, _ = _FourOrSix(piece, group).encode(values, dtype)[0]  # type: ignore[misc]
            new = Encoding(fmt, (rows, columns), data, scale)
        else:
            new = Encoding.of(
                values, dtype, quantizer_for(Usage(None, fmt, not columnwise, columnwise))
            )
        part = slice(piece.start // fmt.packing, piece.stop // fmt.packing)
        piece.store(new.bytes(columnwise).flatten()[part], columnwise)
        scale = "scale_t" if columnwise else "scale"
        write_scales(getattr(piece.weight._encoding, scale), getattr(new, scale))


class _FourOrSix(FP4Quantizer):
    """Chooses each block's scale by the errors of all ranks' values in it."""

    def __init__(self, piece: _Slice, ranks: Any) -> None:
        super().__init__(Usage(None, piece.format, True))
        self.piece, self.ranks = piece, ranks

    def _totals(self, errors: Tensor) -> Tensor:
        piece, height = self.piece, self.format.block[0]
        rows, columns = piece.weight._encoding.shape
        own = errors.new_zeros(rows, columns, dtype=torch.bool)
        own.view(-1)[piece.start : piece.stop] = True
        errors.flatten(1)[:rows, :columns].masked_fill_(~own, 0)
        totals = super()._totals(errors)[::height].contiguous()
        _reduce(totals, self.ranks, "SUM")
        return totals.repeat_interleave(height, 0)


def _shared(amax: Tensor, group: Any) -> Tensor:
    _reduce(amax.view(torch.int32), group, "MAX")  # as integers, NaN is the largest
    return amax


def _reduce(tensor: Tensor, group: Any, operation: str) -> None:
    if dist.is_available() and dist.is_initialized():
        Group.of("group", group or dist.group.WORLD).reduce(tensor, operation).wait()
