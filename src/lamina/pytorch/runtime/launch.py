"""Launch a :class:`KernelSpec` on PyTorch tensors, skipping Triton's per-call specialisation."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from lamina.kernels.spec import Buffer, KernelSpec
from lamina.pytorch.runtime.device import DTYPES
from lamina.pytorch.runtime.dry_run import DRY_RUN
from lamina.pytorch.runtime.replay import allocate, launched


def launch(spec: KernelSpec, *inputs: Any) -> list[Any]:
    """Run ``spec`` on the current stream and return its outputs, ``None`` where it has none.

    The first input must be a tensor: it names the device. Others may be ``None``, or a tuple of
    64-bit integers, whose length the spec fixes.
    """
    device = inputs[0].device
    index = device.index  # None on the CPU, where Triton's interpreter runs
    if index is not None and torch._C._cuda_getDevice() != index:
        with torch.cuda.device(device):
            return launch(spec, *inputs)
    outputs = [None if buffer is None else _allocate(buffer, index) for buffer in spec.outputs]
    if 0 not in spec.grid:
        (_compile if DRY_RUN.device else _run)(spec, (*inputs, *outputs), device)
    return outputs


def new_buffer(buffer: Buffer, device: torch.device) -> torch.Tensor:
    """Scratch memory for launches, allocated in a way that a replay can repeat."""
    index = device.index
    if index is None or torch._C._cuda_getDevice() == index:
        return _allocate(buffer, index)
    with torch.cuda.device(index):
        return _allocate(buffer, index)


def _allocate(buffer: Buffer, index: int | None) -> torch.Tensor:
    if index is None and not DRY_RUN.device:
        tensor = torch.empty(buffer.shape, dtype=DTYPES[buffer.dtype], device="cpu")
    else:
        tensor = allocate(*_layout(buffer))
    return tensor.zero_() if buffer.zeroed else tensor


@lru_cache(maxsize=4096)
def _layout(buffer: Buffer) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    strides = [1]
    for size in reversed(buffer.shape):
        strides.insert(0, strides[0] * (size or 1))
    return tuple(buffer.shape), tuple(strides[1:]), DTYPES[buffer.dtype]


def _run(spec: KernelSpec, tensors: Sequence[Any], device: torch.device) -> None:
    if device.index is None:
        spec.kernel[spec.grid](*spec.described(tensors), **spec.scalars, **spec.options)
        return
    pointers, signature = _pointers(tensors, device)
    launcher = spec.launchers.get(signature)
    if launcher is None:
        from lamina.kernels.binary import bind

        stream = partial(torch._C._cuda_getCurrentRawStream, device.index)
        launcher = spec.launchers[signature] = bind(spec, tensors, signature, stream)
    launcher(pointers)
    launched(launcher, tensors)


def _compile(spec: KernelSpec, tensors: Sequence[Any], _: torch.device) -> None:
    from lamina.kernels.binary import compile_ahead

    device: Any = DRY_RUN.device
    kinds, on_device = _pointers(tensors, device)[1], partial(torch.cuda.device, device)
    compile_ahead(spec, tensors, kinds, on_device, DRY_RUN.spare)


def _pointers(tensors: Sequence[Any], device: torch.device) -> tuple[list[Any], tuple[Any, ...]]:
    """The addresses, and what a binary depends on beyond its spec: their types and alignments."""
    key: list[Any] = [device.index]
    pointers: list[Any] = []
    for tensor in tensors:
        if tensor is None or tensor.__class__ is tuple:
            pointers.append(tensor)
            key.append(tensor and len(tensor))
        else:
            pointer = tensor.data_ptr()
            pointers.append(pointer)
            key.append((tensor.dtype, "unaligned") if pointer & 15 else tensor.dtype)
    return pointers, tuple(key)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """``x`` with adjacent elements along its last dimension; its other strides may be anything."""
    return x if x.stride(-1) == 1 else x.contiguous()
