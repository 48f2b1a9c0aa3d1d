"""Launch a :class:`KernelSpec` on PyTorch tensors, skipping Triton's per-call specialisation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from lamina.kernels.spec import Buffer, KernelSpec
from lamina.pytorch.runtime.device import DTYPES
from lamina.pytorch.runtime.replay import Launcher, allocate, launched

_ANY_NUMBER = 2**40 + 1
"""Triton types this as 64 bits, and assumes nothing else of it."""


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
        _run(spec, (*inputs, *outputs), device)
    return outputs


def new_buffer(buffer: Buffer, device: torch.device) -> torch.Tensor:
    """Scratch memory for launches, allocated in a way that a tape can repeat."""
    with torch.cuda.device(device.index if device.index is not None else -1):
        return _allocate(buffer, device.index)


def _allocate(buffer: Buffer, index: int | None) -> torch.Tensor:
    if index is None:
        tensor = torch.empty(buffer.shape, dtype=DTYPES[buffer.dtype], device="cpu")
    else:
        tensor = allocate(*_layout(buffer))
    return tensor.zero_() if buffer.zeroed else tensor


@lru_cache(maxsize=4096)
def _layout(buffer: Buffer) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    shape = tuple(buffer.shape)
    return shape, torch.empty(shape, device="meta").stride(), DTYPES[buffer.dtype]


def _run(spec: KernelSpec, tensors: Sequence[Any], device: torch.device) -> None:
    if device.index is None:
        spec.kernel[spec.grid](*_described(spec, tensors), **spec.scalars, **spec.options)
        return
    # Beyond what the spec fixes, a binary depends on each pointer's type and alignment.
    key: list[Any] = [device.index]
    pointers: list[Any] = []
    for tensor in tensors:
        if tensor is None or tensor.__class__ is tuple:
            pointers.append(tensor)
            key.append(None)
        else:
            pointer = tensor.data_ptr()
            pointers.append(pointer)
            key.append((tensor.dtype, "unaligned") if pointer & 15 else tensor.dtype)
    signature = tuple(key)
    launcher = spec.launchers.get(signature)
    if launcher is None:
        launcher = spec.launchers[signature] = _bind(spec, tensors, device.index)
    launcher(pointers)
    launched(launcher, tensors)


def compile_spec(spec: KernelSpec, tensors: Sequence[torch.Tensor | None]) -> Any:
    """Triton's binary for ``spec`` on pointers like these."""
    general = [(_ANY_NUMBER,) * len(t) if isinstance(t, tuple) else t for t in tensors]
    arguments = _described(spec, general)
    return spec.kernel.run(*arguments, grid=spec.grid, warmup=True, **spec.scalars, **spec.options)


def _described(spec: KernelSpec, tensors: Sequence[Any]) -> list[Any]:
    named = zip(spec.kernel.arg_names, tensors, strict=False)
    return [spec.maps[name].describe(t) if name in spec.maps else t for name, t in named]


def _bind(spec: KernelSpec, tensors: Sequence[torch.Tensor | None], index: int) -> Launcher:
    binary = compile_spec(spec, tensors)
    run = binary.run  # loads the binary, which sets binary.function
    head = (binary.function, binary.packed_metadata, None, None, None)
    tail = [spec.scalars[name] for name in spec.kernel.arg_names[len(tensors) :]]
    x, y, z = spec.grid
    current_stream = torch._C._cuda_getCurrentRawStream
    if not spec.maps:
        return lambda pointers: run(x, y, z, current_stream(index), *head, *pointers, *tail)
    binders = [
        (position, spec.maps[name].binder(tensors[position]))
        for position, name in enumerate(spec.kernel.arg_names)
        if name in spec.maps
    ]

    def run_with_descriptors(pointers: list[Any]) -> None:
        for position, descriptor_at in binders:
            pointers[position] = descriptor_at(pointers[position])
        run(x, y, z, current_stream(index), *head, *pointers, *tail)

    return run_with_descriptors


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """``x`` with adjacent elements along its last dimension; its other strides may be anything."""
    return x if x.stride(-1) == 1 else x.contiguous()
