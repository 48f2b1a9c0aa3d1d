"""A framework-free description of one kernel launch.

A kernel's parameters are its input pointers, then its output pointers, then its scalars and
constants. Any pointer may be ``None``, which switches that part of the kernel off. Kernels
allocate nothing, and a buffer that is updated in place counts as an input.

Each kernel has a pure ``*_spec`` function, decorated with :func:`cached_spec`, that maps shapes,
strides and options to a :class:`KernelSpec`. A framework's adapter allocates the outputs, launches,
and remembers the compiled binary on the spec.

A pointer that the spec gives a :class:`TensorMap` reaches the kernel as a TMA descriptor instead.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

cached_spec = lru_cache(maxsize=2048)


class Buffer(NamedTuple):
    """A contiguous output. ``dtype`` is a name that PyTorch and JAX share, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str
    zeroed: bool = False


class _Address(int):
    data_ptr = int.__int__


class TensorMap(NamedTuple):
    """How the copy engine sees the memory at a pointer, which must be a multiple of 16."""

    descriptor: type
    """Triton's or Gluon's ``TensorDescriptor``."""
    fields: Mapping[str, Any]
    """Its arguments other than ``base``."""

    def describe(self, tensor: Any) -> Any:
        """A checked descriptor to compile with. ``tensor`` needs ``dtype`` and ``data_ptr()``."""
        return self.descriptor(tensor, **self.fields)

    def binder(self, tensor: Any) -> Callable[[int], Any]:
        """A quick function from the address of a tensor like this one to its descriptor."""
        kind, checked = self.descriptor, {**vars(self.describe(tensor)), "base": None}

        def at(address: int) -> Any:
            descriptor: Any = object.__new__(kind)  # the checks cost as much as a launch
            descriptor.__dict__.update(checked, base=_Address(address))
            return descriptor

        return at


@dataclass(frozen=True, eq=False, slots=True)
class KernelSpec:
    """Everything about a launch except its input pointers and its stream."""

    kernel: Any
    grid: tuple[int, int, int]
    outputs: tuple[Buffer | None, ...]
    scalars: Mapping[str, Any]
    """The parameters that follow the pointers, by name."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Triton's compile options, such as ``num_warps``. ``enable_fp_fusion`` defaults to true."""
    maps: Mapping[str, TensorMap] = field(default_factory=dict)
    """The pointers that become descriptors, by name."""
    launchers: dict[Hashable, Any] = field(default_factory=dict)
    """The adapters' cache, which is evicted together with the spec."""

    def __post_init__(self) -> None:
        # Fused multiply-adds decide the last bit, and Triton's own default varies by release.
        object.__setattr__(self, "options", {"enable_fp_fusion": True, **self.options})

    def described(self, tensors: Sequence[Any]) -> list[Any]:
        """The kernel's pointer arguments: ``tensors``, with descriptors where it takes those."""
        named = zip(self.kernel.arg_names, tensors, strict=False)
        return [self.maps[name].describe(t) if name in self.maps else t for name, t in named]


def ceil_div(size: int, unit: int) -> int:
    """The number of units that cover ``size``."""
    return (size + unit - 1) // unit


def round_up(size: int, unit: int) -> int:
    """The first multiple of ``unit`` that is at least ``size``."""
    return ceil_div(size, unit) * unit


def power_of_two(size: int) -> int:
    """The first power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()
