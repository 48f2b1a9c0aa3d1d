"""MXFP8 and NVFP4 on Blackwell's tensor cores, through PyTorch."""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina.common.formats import FP4, MXFP8_BLOCK, BlockShape, QuantFormat, Usage
from lamina.pytorch.matmul import reference
from lamina.pytorch.quantization.microscaled import split_scales
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities


def is_usable(a: Operand, b: Operand) -> bool:
    """Whether the GPU multiplies such operands, and has been seen to do it right."""
    facts = capabilities(a.data.device)
    if facts.capability < (10, 0) or facts.no_fp8 or len(a.data) % 128 or a.data.is_meta:
        return False
    return _passes(a.data.device, a.data.dtype, b.data.dtype, (1, a.block[1]))


def product(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """``a @ b.T`` in ``dtype`` or float32, and any factors that its rows and columns still lack."""
    is_mxfp8 = a.block[1] == MXFP8_BLOCK
    (x, x_scale, rows), (weight, weight_scale, columns) = map(_prepared, (a, b), shape)
    kind = F.ScalingType.BlockWise1x32 if is_mxfp8 else F.ScalingType.BlockWise1x16
    swizzle = F.SwizzleType.SWIZZLE_32_4_4
    result = torch.bfloat16 if is_mxfp8 and dtype is torch.bfloat16 else torch.float32
    whole = F.scaled_mm(
        x, weight.t(), x_scale, kind, weight_scale, kind, swizzle, swizzle, output_dtype=result
    )
    return whole[: shape[0], : shape[1]].contiguous(), rows, columns


def _prepared(operand: Operand, rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
    assert operand.scale is not None
    if operand.block[1] == MXFP8_BLOCK:
        return operand.data, _swizzled(operand.scale).view(torch.float8_e8m0fnu), None
    scale, factors, _ = split_scales(operand.scale)
    data = operand.data.view(torch.float4_e2m1fn_x2)
    return data, _swizzled(scale).view(torch.float8_e4m3fn), factors[:rows, 0].contiguous()


def _swizzled(scale: Tensor) -> Tensor:
    """Tiles of 128x4 scales, in each of which rows that are 32 apart lie side by side."""
    rows, columns = scale.shape
    return scale.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).flatten()


@cache
def _passes(device: torch.device, left: torch.dtype, right: torch.dtype, block: BlockShape) -> bool:
    """Compare small products with the reference. Blocks differ in size, so their scales' order
    shows."""
    generator, sides, shape = torch.Generator().manual_seed(0), [], (200, 360)
    for rows, dtype in zip(shape, (left, right), strict=True):
        values = torch.randn(rows, 512 // block[1], block[1] + 1, generator=generator, device="cpu")
        values = (values[:, :, 1:] * values[:, :, :1].exp2()).flatten(1).to(device)
        fmt = QuantFormat(FP4 if dtype is torch.uint8 else DTYPE_NAMES[dtype], block)
        sides.append(quantizer_for(Usage(None, fmt, True)).reference(values).operand())
    expected = reference.matmul(sides[0], sides[1], shape, torch.float32)
    try:
        errors = []
        for dtype in (torch.float32, torch.bfloat16):
            actual, down, across = product(sides[0], sides[1], shape, dtype)
            actual = reference.rescale(actual, down, across, torch.float32)
            errors.append((actual - expected).norm() / expected.norm())
        if (error := torch.stack(errors).max().item()) < 5e-3:
            return True
        fault = f"it is off by {error:.2g}"
    except (RuntimeError, ValueError) as refusal:
        fault = str(refusal)
    warnings.warn(
        f"PyTorch's block-scaled GEMM failed its check on {device} for {left} and {right}, "
        f"so these products are computed from the decoded values: {fault}",
        stacklevel=2,
    )
    return False
