"""Run a function's launches again without running its Python.

A tape lists the function's allocations and launches, with each pointer as an offset into one of
its tensors. A replay allocates afresh and launches on the current stream, so unlike a CUDA graph it
holds no memory and fixes no address. A function that does anything else to a tensor than launch on
it, view it or read its layout gets no tape, and runs as written.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lamina.kernels.spec import round_up

Launcher = Callable[[list[Any]], object]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Place = tuple[int, int]
"""The number of a tensor, and an offset into it in bytes."""

_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_ALIGNMENT = 512  # that of PyTorch's allocator
_PLAIN_CALLS = 2  # so that a shape which comes once is never recorded
MOST_BYTES = 256 << 20
"""The most that a taped call may allocate. All of it is held at once."""
_READS = {"__get__", "data_ptr", "dim", "element_size", "get_device", "is_contiguous", "numel"}
_READS |= {"__len__", "size", "stride"}
_VIEWS = {"contiguous", "flatten", "reshape", "t", "view"}


class _Tape(NamedTuple):
    """Tensors are numbered from the arguments on, through those that a replay allocates."""

    layouts: list[Layout]
    zeroed: list[int]
    places: list[Place]
    launches: list[tuple[Launcher, list[int]]]
    """Each with its pointers, as positions among the places. -1 is ``None``."""
    results: list[int]
    views: list[tuple[int, Sequence[int], Sequence[int], int]]
    """The results that are views: the position, shape, strides and offset in elements."""

    def replay(self, tensors: Sequence[Any], addresses: list[int]) -> list[Any]:
        fresh = [_empty(*layout) for layout in self.layouts]
        known: list[Any] = [*tensors, *fresh, None]
        for number in self.zeroed:
            known[number].zero_()
        addresses += map(Tensor.data_ptr, fresh)
        pointers = [*[addresses[number] + offset for number, offset in self.places], None]
        for launcher, positions in self.launches:
            launcher([pointers[position] for position in positions])
        results = [known[number] for number in self.results]
        for position, shape, strides, offset in self.views:
            base = results[position]
            results[position] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return results


class _Recorder(TorchFunctionMode):
    """Watches one call. It keeps every tensor alive, so that no two share an ``id``."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.tensors, self.given = list(arguments), len(arguments)
        self.numbers = {id(t): (n, t) for n, t in enumerate(arguments) if t is not None}
        self.launches: list[tuple[Launcher, list[Place | None]]] = []
        self.used: set[int] = set()
        self.zeroed: set[int] = set()
        self.spoiled, self.bytes = False, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        number, source = self.numbers.get(id(args[0]) if args else 0, (-1, None))
        if name in _VIEWS and source is not None and _is_view(result, source):
            self.numbers.setdefault(id(result), (number, result))
        elif name == "zero_" and number >= self.given and source is self.tensors[number]:
            self.zeroed.add(number)
            self.spoiled |= number in self.used
        elif name == "__int__":  # of a handle, whose object's tensors are among the arguments
            self.spoiled |= args[0].is_cuda
        else:
            self.spoiled |= name not in _READS or isinstance(result, Tensor)
        return result

    def allocated(self, tensor: Tensor) -> None:
        self.bytes += tensor.nbytes
        self.spoiled |= self.bytes > MOST_BYTES
        if self.spoiled:
            self.numbers, self.tensors = {}, []
        else:
            self.numbers[id(tensor)] = len(self.tensors), tensor
            self.tensors.append(tensor)

    def launched(self, launcher: Launcher, tensors: Sequence[Any]) -> None:
        # A null pointer is never read, and Triton takes None for it.
        present = [None if isinstance(t, Tensor) and not t.data_ptr() else t for t in tensors]
        places = [self._place(tensor) for tensor in present]
        self.used.update(place[0] for place in places if place)
        self.launches.append((launcher, places))

    def _place(self, tensor: Any) -> Place | None:
        if id(tensor) not in self.numbers:
            self.spoiled |= tensor is not None
            return None
        number = self.numbers[id(tensor)][0]
        return number, tensor.data_ptr() - self.tensors[number].data_ptr()

    def finish(self, results: Sequence[Any]) -> _Tape | None:
        """The tape of the call that gave ``results``, if it can have one."""
        sources = [self._place(result) for result in results]
        if self.spoiled:
            return None
        layouts, zeroed, homes = self._homes({source[0] for source in sources if source})
        positions: dict[Place, int] = {}
        launches = [
            (run, [positions.setdefault(p, len(positions)) if p else -1 for p in places])
            for run, places in self.launches
        ]
        places = [(homes[number][0], homes[number][1] + offset) for number, offset in positions]
        views = [
            (position, result.shape, result.stride(), source[1] // result.element_size())
            for position, (result, source) in enumerate(zip(results, sources, strict=True))
            if source and result is not self.tensors[source[0]]
        ]
        numbers = [homes[source[0]][0] if source else -1 for source in sources]
        return _Tape(layouts, zeroed, places, launches, numbers, views)

    def _homes(self, returned: set[int]) -> tuple[list[Layout], list[int], dict[int, Place]]:
        """What a replay allocates and zeroes, and where each tensor then lies.

        Scratch tensors share one allocation, and those that start as zeros another.
        """
        homes = {number: (number, 0) for number in range(self.given)}
        layouts: list[Layout] = []
        zeroed: list[int] = []
        fresh = range(self.given, len(self.tensors))
        for zero in (False, True):
            alike = [number for number in fresh if (number in self.zeroed) == zero]
            first = self.given + len(layouts)
            for number in filter(returned.__contains__, alike):
                tensor = self.tensors[number]
                homes[number] = self.given + len(layouts), 0
                layouts.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
            size, scratch = 0, [number for number in alike if number not in returned]
            for number in scratch:
                homes[number] = self.given + len(layouts), size
                size += round_up(self.tensors[number].untyped_storage().nbytes(), _ALIGNMENT)
            layouts += [((size,), (1,), torch.uint8)] if scratch else []
            zeroed += range(first, self.given + len(layouts)) if zero else ()
        return layouts, zeroed, homes


def _is_view(result: Tensor, source: Tensor) -> bool:
    shared = result.untyped_storage()._cdata == source.untyped_storage()._cdata
    return shared and result.dtype is source.dtype


class _Entry:
    calls = 0
    tape: _Tape | None = None


class _Thread(threading.local):
    """Each thread's own tapes, because a GEMM's launch writes to its plan."""

    def __init__(self) -> None:
        self.recorder: _Recorder | None = None
        self.entry = lru_cache(maxsize=256)(lambda *key: _Entry())


_thread = _Thread()


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """``torch.empty`` on the current GPU, without its dispatch.

    Whoever launches on this memory must say so through :func:`launched`.
    """
    tensor = _empty(shape, strides, dtype)
    if _thread.recorder is not None:
        _thread.recorder.allocated(tensor)
    return tensor


def launched(launcher: Launcher, tensors: Sequence[Any]) -> None:
    """Note that ``launcher`` was called with a list of the addresses of ``tensors``."""
    if _thread.recorder is not None:
        _thread.recorder.launched(launcher, tensors)


def _on_current_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == torch._C._cuda_getDevice()


def taped(
    function: Callable[[Any, Sequence[Any]], Sequence[Any]],
    options: Hashable,
    tensors: Sequence[Any],
) -> Sequence[Any]:
    """``function(options, tensors)``, from a tape once such a call has become usual.

    What it launches must follow from ``options`` and the tensors' layouts. It returns tensors or
    ``None``. The first of ``tensors`` is present, and names the device.
    """
    if not _on_current_gpu(tensors[0]):
        return function(options, tensors)
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.get_device(), address & 15)
        for t, address in zip(tensors, addresses, strict=True)
    ]
    entry = _thread.entry(function, options, *layouts)
    if entry.tape is not None:
        return entry.tape.replay(tensors, addresses)
    entry.calls += 1
    if entry.calls != _PLAIN_CALLS + 1:
        return function(options, tensors)
    # A tensor that is given twice now may be two tensors in a later call.
    first: dict[int, int] = {}
    tensors = [
        t if t is None or first.setdefault(id(t), n) == n else t.detach()
        for n, t in enumerate(tensors)
    ]
    _thread.recorder = recorder = _Recorder(tensors)
    try:
        with recorder:
            results = function(options, tensors)
    finally:
        _thread.recorder = None
    entry.tape = recorder.finish(results)
    return results
