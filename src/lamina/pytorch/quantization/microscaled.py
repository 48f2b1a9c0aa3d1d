"""MXFP8 and NVFP4, whose blocks are short and whose scales are bytes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina import kernels
from lamina.common.formats import (
    FLOAT32_MAX,
    HADAMARD_NEGATED,
    MXFP8_BLOCK,
    NVFP4_BLOCK,
    NVFP4_TAIL,
    ROUNDING_ROUNDS,
    QuantFormat,
)
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.quantization.blockwise import CutBlocks
from lamina.pytorch.quantization.float8 import convert, scale_for, transpose_bytes
from lamina.pytorch.quantization.quantizer import Forms, Quantizer, amax_of
from lamina.pytorch.quantization.shards import Shards
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES, DTYPES, capabilities
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.philox import philox
from lamina.pytorch.runtime.rng import draw_seed

_E4M3 = QuantFormat("float8_e4m3fn")


class _Microscaled(Quantizer):
    __slots__ = ()

    def sharded(self, group: Group, rows: int, dtype: torch.dtype) -> tuple[Quantizer, Shards]:
        return CutBlocks.of(self, group, rows, dtype)

    @staticmethod
    def rows(whole: Operand, data: Tensor, first: int) -> Operand:
        assert whole.scale is not None
        return Operand(data, whole.scale[first : first + data.shape[0]], whole.block)


class MXQuantizer(_Microscaled):
    """Each block's scale is the least power of two under which its amax fits."""

    __slots__ = ()

    def encode(self, x: Tensor, dtype: torch.dtype) -> Forms:
        fmt, native = self.format, not capabilities(x.device).no_fp8
        layout = *x.shape, x.stride(0), DTYPE_NAMES[dtype]
        outputs = launch(kernels.quantize.mxfp8.cast_spec(*layout, self.usage, native), x)
        if not native:
            outputs[::2] = [t if t is None else t.view(DTYPES[fmt.dtype]) for t in outputs[::2]]
        return _forms(outputs, fmt)

    @staticmethod
    def decode(operand: Operand, rows: int) -> tuple[Tensor, None]:
        data = operand.data
        spec = kernels.quantize.mxfp8.decode_spec(rows, data.shape[1], DTYPE_NAMES[data.dtype])
        if capabilities(data.device).no_fp8:
            data = data.view(torch.uint8)
        return launch(spec, data, operand.scale)[0], None

    @staticmethod
    def dequantize(operand: Operand) -> Tensor:
        assert operand.scale is not None
        blocks = operand.data.float().unflatten(1, (operand.scale.shape[1], MXFP8_BLOCK))
        return (blocks * _power(operand.scale.int())[:, :, None]).flatten(1)

    @staticmethod
    def transpose(operand: Operand) -> Operand | None:
        data, scale, block = operand
        if block[0] == 1 or scale is None:
            return None
        return Operand(transpose_bytes(data), _transposed_scales(scale, MXFP8_BLOCK), block)

    def _encode(self, values: Tensor) -> Forms:
        values = _padded(values, self.format)
        rowwise = self._operand(values) if self.usage.rowwise else None
        return rowwise, self._operand(values.t()) if self.usage.columnwise else None

    def _operand(self, values: Tensor) -> Operand:
        fmt, blocks = self.format, _blocks(values, MXFP8_BLOCK)
        amax = _over_squares(blocks.abs().amax(2), fmt, torch.amax)
        fraction, exponent = torch.frexp(amax.double() / torch.full_like(amax, fmt.top))
        exponent = (exponent + 127 - (fraction == 0.5).int()).clamp(min=0) * (amax > 0)
        exponent = exponent.masked_fill(amax.isinf(), 254).masked_fill(amax.isnan(), 255)
        data = convert(blocks * _power(254 - exponent)[:, :, None], fmt).view(torch.uint8)
        data = data.masked_fill(amax.isnan()[:, :, None], 0x7F).flatten(1).view(DTYPES[fmt.dtype])
        return Operand(data, exponent.to(torch.uint8), fmt.block)


class FP4Quantizer(_Microscaled):
    """The matrix's amax gives a float32 scale, and each block's an E4M3 one under it."""

    __slots__ = ()

    def encode(self, x: Tensor, dtype: torch.dtype) -> Forms:
        fmt, usage, nvfp4 = self.format, self.usage, kernels.quantize.nvfp4
        if fmt.four_over_six:
            return super().encode(x, dtype)
        layout = *x.shape, x.stride(0), DTYPE_NAMES[dtype], usage
        (amax,) = launch(nvfp4.measure_spec(*layout), x)
        self._share(amax)
        by_row = x.abs().amax(1).to(dtype).float() if fmt.row_scaled and usage.rowwise else None
        seed = draw_seed(x.device) if fmt.stochastic else None
        spec = nvfp4.cast_spec(*layout, not capabilities(x.device).no_fp8)
        return _forms(launch(spec, x, amax, by_row, seed), fmt)

    @staticmethod
    def decode(operand: Operand, rows: int) -> tuple[Tensor, Tensor]:
        spec = kernels.quantize.nvfp4.decode_spec(rows, 2 * operand.data.shape[1])
        values, factors = launch(spec, operand.data, operand.scale)
        return values, factors

    @staticmethod
    def dequantize(operand: Operand) -> Tensor:
        """A rotated transpose stays rotated."""
        scale, factor, _ = split_scales(operand.scale)
        pairs = _from_e2m1(torch.stack([operand.data, operand.data >> 4], 2))
        blocks = pairs.view(*scale.shape, NVFP4_BLOCK)
        return (blocks * scale.view(torch.float8_e4m3fn).float()[:, :, None]).flatten(1) * factor

    @staticmethod
    def transpose(operand: Operand) -> Operand | None:
        data, scales, block = operand
        if block[0] == 1 or scales is None:
            return None
        even, odd = data[::2], data[1::2]
        pairs = (even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)
        flipped = torch.stack([half.t() for half in pairs], 1).flatten(0, 1)
        scale = _transposed_scales(scales[:, :-NVFP4_TAIL], NVFP4_BLOCK)
        tails = scales[:1, -NVFP4_TAIL:].sum(0, dtype=torch.uint8).expand(len(scale), -1)
        return Operand(flipped, torch.cat([scale, tails], 1), block)

    def _encode(self, values: Tensor) -> Forms:
        fmt, usage = self.format, self.usage
        values, rowwise, columnwise = _padded(values, fmt), None, None
        flipped = rotate(values.t()) if fmt.rotated and usage.columnwise else values.t()
        amax = torch.stack([amax_of(values), amax_of(flipped)])
        self._share(amax)
        seed = draw_seed(values.device)[0] if fmt.stochastic else None
        if usage.rowwise:
            whole = values.abs().amax(1) if fmt.row_scaled else amax[0]
            rowwise = self._operand(values, whole, seed, 0)
        if usage.columnwise:
            columnwise = self._operand(flipped, amax[1], seed, 1)
        return rowwise, columnwise

    def _operand(self, values: Tensor, whole: Tensor, seed: Tensor | None, stream: int) -> Operand:
        fmt, blocks = self.format, _blocks(values, NVFP4_BLOCK)
        whole = whole.expand(len(values))[:, None]
        scale = scale_for(whole, fmt)
        amax = _over_squares(blocks.abs().amax(2), fmt, torch.amax)
        draws = None if seed is None else _draws(seed, amax.shape, stream)
        own, codes = _codes(blocks, amax * (scale * (1 / 6)), amax, scale, draws)
        if fmt.four_over_six:
            tried = (own, codes), _codes(blocks, amax * (scale * (1 / 4)), amax, scale, draws)
            six, four = (self._totals(_errors(blocks, *each, scale, fmt)) for each in tried)
            own = torch.where(four < six, tried[1][0], own)
            codes = torch.where((four < six)[:, :, None], tried[1][1], codes)
        data = (codes[:, :, ::2] | (codes[:, :, 1::2] << 4)).flatten(1)
        tails = torch.cat([scale.reciprocal(), whole], 1).view(torch.uint8)
        return Operand(data.contiguous(), torch.cat([own, tails], 1), fmt.block)

    def _totals(self, errors: Tensor) -> Tensor:
        """Each block's error, from ``[row, column block, value]``."""
        return _over_squares(errors.sum(2), self.format, torch.sum)


def split_scales(scales: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Views of an NVFP4 operand's block scales, and of each row's decoding factor and amax."""
    tails = scales[:, -NVFP4_TAIL:].view(torch.float32)
    return scales[:, :-NVFP4_TAIL], tails[:, :1], tails[:, 1:]


def rotate(values: Tensor, undo: bool = False) -> Tensor:
    """Each 16 values of a row times ``diag(signs) @ H / 4``, or times the inverse of that."""
    signs = _signs(values.device)
    blocks = _blocks(values, NVFP4_BLOCK)
    blocks = blocks if undo else blocks * signs
    for apart in (1, 2, 4, 8):
        first, second = blocks.unflatten(2, (8 // apart, 2, apart)).unbind(3)
        blocks = torch.stack([first + second, first - second], 3).flatten(2)
    return (blocks * signs if undo else blocks).flatten(1)


def _codes(
    blocks: Tensor, wanted: Tensor, amax: Tensor, scale: Tensor, draws: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The bytes of the block scales nearest to those ``wanted``, and the values' codes."""
    own = convert(wanted, _E4M3)
    nonzero = own.float() > 0
    factor = (scale / torch.where(nonzero, own.float(), 1.0)).clamp(max=FLOAT32_MAX / 2)
    fits = amax * factor <= 16  # always, unless the matrix has a NaN or an infinity
    blocks, factor = torch.where((fits & nonzero)[:, :, None], blocks, 0.0), factor[:, :, None]
    if draws is None:
        size = blocks.abs() * factor.double()
        place = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round()
    else:  # such a float16 holds the code, above nine bits of fraction
        place = ((blocks.abs() * (factor * 2.0**-14)).half().view(torch.int16) + draws) >> 9
    codes = place.clamp(max=7).to(torch.uint8) | (blocks.signbit().to(torch.uint8) << 3)
    return own.view(torch.uint8).masked_fill(~fits, 0x7F), codes


def _errors(blocks: Tensor, own: Tensor, codes: Tensor, scale: Tensor, fmt: QuantFormat) -> Tensor:
    """Each value's; in float64, so that a square block and its transpose choose alike."""
    steps = own.view(torch.float8_e4m3fn).double()[:, :, None]
    decoded = _from_e2m1(codes) * steps
    error = (decoded - blocks.double() * scale[:, :, None]).abs()
    return error if fmt.four_over_six == "MAE" else error**2


def _draws(seed: Tensor, shape: torch.Size, stream: int) -> Tensor:
    """Nine random bits for each value, from one call of Philox for each block."""
    rows, blocks, n = (torch.arange(size, device=seed.device) for size in (*shape, NVFP4_BLOCK))
    words = philox(seed, blocks, rows[:, None], stream, 0, ROUNDING_ROUNDS)
    return (words[:, :, n // 8 * 2 + n % 4 // 2] >> (n % 2 * 7 + n % 8 // 4 * 16)) & 511


def _forms(outputs: list[Any], fmt: QuantFormat) -> Forms:
    data, scale, data_t, scale_t = outputs
    rowwise = None if data is None else Operand(data, scale, fmt.block)
    return rowwise, None if data_t is None else Operand(data_t, scale_t, fmt.block)


def _padded(values: Tensor, fmt: QuantFormat) -> Tensor:
    rows, columns = fmt.padded_shape(*values.shape)
    return F.pad(values.float(), (0, columns - values.shape[1], 0, rows - values.shape[0]))


def _blocks(values: Tensor, size: int) -> Tensor:
    return values.contiguous().unflatten(1, (values.shape[1] // size, size))


def _over_squares(rows: Tensor, fmt: QuantFormat, reduce: Any) -> Tensor:
    """Figures ``[row, column block]``, reduced over the rows of each square block."""
    if (height := fmt.block[0]) == 1:
        return rows
    return reduce(rows.unflatten(0, (len(rows) // height, height)), 1).repeat_interleave(height, 0)


def _transposed_scales(scales: Tensor, size: int) -> Tensor:
    return scales[::size].t().repeat_interleave(size, 0).contiguous()


def _power(exponent: Tensor) -> Tensor:
    """``2 ** (exponent - 127)``, or NaN outside 0 to 254."""
    values = (exponent << 23).clamp(min=0x00400000).view(torch.float32)
    return values.masked_fill(exponent & 255 == 255, torch.nan)


def _signs(device: torch.device) -> Tensor:
    """Made on the device, since a CUDA graph cannot capture a copy from the host."""
    return 0.25 - 0.5 * (HADAMARD_NEGATED >> torch.arange(NVFP4_BLOCK, device=device) & 1).float()


def _from_e2m1(codes: Tensor) -> Tensor:
    """The low four bits of each byte, as those of a float16 that is 2**14 times too small."""
    codes = codes.short()
    return (((codes & 7) << 9) | ((codes & 8) << 12)).view(torch.float16).float() * 2.0**14
