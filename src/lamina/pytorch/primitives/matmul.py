"""The GEMM behind every layer."""

import torch

from lamina.pytorch.primitives.operand import Operand


def matmul(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: torch.dtype,
    *,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> torch.Tensor:
    """``a @ b.T + bias + addend``, as a contiguous matrix of ``shape`` and ``dtype``.

    ``shape`` leaves out the padding of FP8 operands. Both operands are FP8, or both have one
    high-precision type; ``dtype`` may be float32 for 16-bit operands. ``bias`` and ``addend`` have
    ``dtype`` and any strides. The result goes to ``out`` if that is given, which may be ``addend``.
    """
    if a.scale is not None:
        product = a.values()[: shape[0]] @ b.values()[: shape[1]].t()
    else:
        wide = torch.promote_types(a.data.dtype, torch.float32)
        product = a.data.to(wide) @ b.data.to(wide).t()
    if bias is not None:
        product += bias
    if addend is not None:
        product += addend
    return product.to(dtype) if out is None else out.copy_(product)
