"""PEFT's LoRA adapters, beside a fused GEMM.

All adapters of a GEMM share two small products: one with their A matrices stacked, and one with
their B matrices as blocks of a single matrix. The large GEMM adds the result in its epilogue.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lamina.pytorch.hf.override import is_watched
from lamina.pytorch.matmul.dense import matmul
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.inputs import as_matrix, autocast_dtype
from lamina.pytorch.runtime.operator import is_traced


class Adapter(NamedTuple):
    """``scale * dropout(x) @ a.T @ b.T``, for the GEMM's outputs from ``first`` on."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    first: int


def unwrap(child: Any, first: int) -> tuple[Any, list[Adapter]]:
    """The base layer and the active adapters of plain LoRA; any other child stands for itself."""
    kind = type(child)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ != "Linear":
        return child, []
    if is_watched(child) or (child.disable_adapters and child.merged):
        return child, []
    base, adapters = child.base_layer, []
    for name in () if child.disable_adapters or child.merged else child.active_adapters:
        if name not in child.lora_A:
            continue
        a, b, dropout = child.lora_A[name], child.lora_B[name], child.lora_dropout[name]
        if name in child.lora_variant or not (_is_matrix(a) and _is_matrix(b)):
            return child, []
        if type(dropout) not in (nn.Identity, nn.Dropout) or is_watched(dropout):
            return child, []
        # PEFT keeps adapters in float32 so that their gradients do not vanish in float16.
        if base.weight.dtype == torch.float16 != a.weight.dtype and not autocast_dtype(a.weight):
            return child, []
        chance = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        adapters.append(Adapter(a.weight, b.weight, child.scaling[name], chance, first))
    return base, adapters


def _is_matrix(module: Any) -> bool:
    if type(module) is not nn.Linear or module.bias is not None or is_watched(module):
        return False
    return type(module.weight) in (nn.Parameter, Tensor) and not is_traced(module.weight)


def adapt(
    x: Tensor, adapters: Sequence[Adapter], width: int, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """``x``, for the large GEMM alone to read; and ``residual`` plus all that the adapters add."""
    if any(adapter.dropout for adapter in adapters):  # each has a mask of its own
        parts = [F.linear(F.dropout(x, a.dropout), a.a.to(x.dtype)) for a in adapters]
        low = torch.cat(parts, -1)
    else:
        x, low = _Down.apply(x, *[adapter.a for adapter in adapters])
    blocks = [(adapter.first, adapter.scale) for adapter in adapters]
    return x, _Up.apply(blocks, width, low, residual, *[adapter.b for adapter in adapters])


class _Down(torch.autograd.Function):
    """Hands ``x`` on, so that backward adds to the large GEMM's gradient where that lies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *matrices: Tensor) -> tuple[Tensor, Tensor]:
        stacked = (matrices[0] if len(matrices) == 1 else torch.cat(matrices)).to(x.dtype)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, stacked)
        ctx.ranks, ctx.dtype, again = [len(a) for a in matrices], matrices[0].dtype, x.view_as(x)
        ctx.set_materialize_grads(False)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(again)
        return again, F.linear(x, stacked)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_grad: Any, low_grad: Tensor) -> Any:
        (x, stacked), grad = ctx.saved_tensors, as_matrix(low_grad)
        if ctx.needs_input_grad[0]:
            x_grad = x_grad.contiguous()
            as_matrix(x_grad).addmm_(grad, stacked)
        if x is None:
            return x_grad, *[None] * len(ctx.ranks)
        return x_grad, *(grad.t() @ as_matrix(x)).to(ctx.dtype).split(ctx.ranks)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blocks: Any, width: int, low: Tensor, residual: Any, *matrices: Tensor
    ) -> Tensor:
        whole, ctx.blocks, rank = low.new_zeros(width, low.shape[-1]), [], 0
        for (first, scale), b in zip(blocks, matrices, strict=True):
            place = slice(first, first + len(b)), slice(rank, rank := rank + b.shape[1])
            torch.mul(b, scale, out=whole[place])
            ctx.blocks.append((place, scale, b.dtype))
        ctx.save_for_backward(low, whole)
        rows = as_matrix(low)
        operands, shape = (Operand(rows), Operand(whole)), (len(rows), width)
        output = matmul(*operands, shape, low.dtype, addend=as_matrix(residual))
        return output.view(*low.shape[:-1], width)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (low, whole), rows = ctx.saved_tensors, as_matrix(grad)
        found: list[Any] = [None] * len(ctx.blocks)
        if any(ctx.needs_input_grad[4:]):
            every = (rows.t() @ as_matrix(low)).to(ctx.blocks[0][2])
            found = [every[place] * scale for place, scale, _ in ctx.blocks]
        residual_grad = grad if ctx.needs_input_grad[3] else None
        return None, None, (rows @ whole).view(low.shape), residual_grad, *found
