"""Which quantizer serves which format. A new format is one file, and one entry here."""

from torch import Tensor

from lamina.common.formats import PER_TENSOR, ROW_BLOCKS, SQUARE_BLOCKS, BlockShape, Usage
from lamina.pytorch.quantization.blockwise import Float8BlockQuantizer
from lamina.pytorch.quantization.float8 import Float8Quantizer
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import Operand

QUANTIZERS: dict[BlockShape, type[Quantizer]] = {
    PER_TENSOR: Float8Quantizer,
    ROW_BLOCKS: Float8BlockQuantizer,
    SQUARE_BLOCKS: Float8BlockQuantizer,
}


def quantizer_for(
    usage: Usage, scales: Tensor | None = None, amax: Tensor | None = None, slot: int = 0
) -> Quantizer:
    """The quantizer that writes ``usage``."""
    if usage.format is None:
        return Quantizer(usage, None, amax, slot)
    return QUANTIZERS[usage.format.block](usage, scales, amax, slot)


def quantizer_of(operand: Operand) -> type[Quantizer]:
    """The class of the quantizer that wrote ``operand``."""
    return Quantizer if operand.scale is None else QUANTIZERS[operand.block]


def dequantize(operand: Operand) -> Tensor:
    """The numbers that ``operand`` stands for, padding included; in float32 if it is quantized."""
    return quantizer_of(operand).dequantize(operand)
