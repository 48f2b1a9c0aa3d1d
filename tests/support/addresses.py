"""Let calls replay on the CPU, by making interpreted kernels and GEMMs work from addresses."""

import ctypes

import torch

from lamina.pytorch.matmul import dense as matmul
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime import launch, replay


def at(address, like):
    """The memory at ``address``, seen with the layout of ``like``."""
    if not address:
        return like
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    memory = (ctypes.c_char * (span * like.element_size())).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


def by_address(work, tensors):
    """Launch ``work(*tensors)`` as a GPU would: unseen by PyTorch, and on nothing but pointers."""

    def launcher(pointers):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            work(*map(at, pointers, tensors))

    launcher([None if t is None else t.data_ptr() for t in tensors])
    replay.launched(launcher, tensors)


def empty(shape, strides, dtype):
    """New memory that holds NaN, so that reading it shows."""
    with torch._C.DisableTorchFunction():
        tensor = torch._C._dynamo.guards._empty_strided_cpu(shape, strides, dtype)
        tensor.untyped_storage().fill_(255)
    return tensor


def replay_on_the_cpu(monkeypatch):
    run, allocate, multiply = launch._run, launch._allocate, matmul.reference.matmul

    def run_by_address(spec, tensors, device):
        by_address(lambda *seen: run(spec, seen, device), tensors)

    def multiply_by_address(a, b, shape, dtype, bias, addend, out):
        def work(x, x_scale, weight, weight_scale, *terms):
            operands = Operand(x, x_scale, a.block), Operand(weight, weight_scale, b.block)
            multiply(*operands, shape, dtype, *terms)

        out = replay.allocate(shape, (shape[1], 1), dtype) if out is None else out
        by_address(work, (*a[:2], *b[:2], bias, addend, out))
        return out

    monkeypatch.setattr(replay, "_empty", empty)
    monkeypatch.setattr(replay, "_on_current_gpu", lambda tensor: True)
    monkeypatch.setattr(launch, "_run", run_by_address)
    monkeypatch.setattr(matmul.reference, "matmul", multiply_by_address)
    monkeypatch.setattr(launch, "_allocate", lambda buffer, index: allocate(buffer, 0))
