"""A stand-in for the grouped GEMM, which is Gluon, so that the interpreter can run the rest."""

import torch

from lamina.pytorch.matmul import grouped
from lamina.pytorch.quantization.registry import dequantize
from lamina.pytorch.quantization.storage import Operand
from tests.support.addresses import at


def _matrix(stack, index):
    if isinstance(stack.data, grouped.Located):
        lowest, offsets = stack.data
        return at(lowest.data_ptr() + 16 * offsets[index].item(), lowest).float()
    scale = None if stack.scale is None else stack.scale[index]
    return dequantize(Operand(stack.data[index], scale, stack.block)).float()


def _rows_of(self, operand, expert, axis=0):
    _, first, count, tile = self.table[self.tiles + expert].tolist()
    if operand.scale is None:
        return operand.data[first : first + count].float(), slice(first, first + count)
    tiles = [_matrix(operand, n) for n in range(tile, tile - count // -128)]
    whole = torch.cat(tiles, axis).transpose(0, axis) if tiles else None
    return whole, slice(first, first + count)


def _rows(self, a, b, bias, out, fast, flipped):
    for expert in range(self.experts):
        rows, own = _rows_of(self, a, expert)
        if own.start < own.stop:
            weight = _matrix(b, expert)
            product = (rows @ (weight if flipped else weight.T))[: len(out[own]), : out.shape[1]]
            out[own] = product if bias is None else product + bias[expert]


def _wgrad(self, grad, x, out, accumulate):
    sides = [*map(grouped._columns, (x, grad) if self.transposed else (grad, x))]
    for expert, total in enumerate(out):
        (a, _), (b, _) = (_rows_of(self, side, expert, 1) for side in sides)
        product = torch.zeros(total.shape) if a is None else (a.T @ b)[: len(total), : len(total.T)]
        total.copy_(product + total if accumulate else product)


def emulate_gemm(monkeypatch):
    monkeypatch.setattr(grouped.Grouped, "_rows", _rows)
    monkeypatch.setattr(grouped.Grouped, "wgrad", _wgrad)
