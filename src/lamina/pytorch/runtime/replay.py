"""Run a function's launches again without running its Python.

A launch list holds the function's allocations and launches, with each pointer as an offset into one
of its tensors. A replay allocates afresh and launches on the current stream, so unlike a CUDA graph
it holds no memory and fixes no address. A function that does anything else to a tensor than launch
on it, view it or read its layout gets no list, and runs as written.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from lamina.kernels.spec import round_up
from lamina.pytorch.runtime.dry_run import DRY_RUN
from lamina.pytorch.runtime.launch_graphs import LaunchGraphs, launch_graphs

Launcher = Callable[[list[Any]], object]
Body = Callable[[Any, Sequence[Any]], Sequence[Any]]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Place = tuple[int, int]
"""The number of a tensor, and an offset into it in bytes."""

_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_alias = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_Guards: Any = torch._C._dynamo.guards.TensorGuards
_ALIGNMENT = 512  # that of PyTorch's allocator
PLAIN_CALLS = 8
"""The calls before a recording, which costs about what so many replays save."""
MOST_BYTES = 256 << 20
"""The most that a recorded call may allocate. A larger one keeps the GPU busy without help."""
_READS = {"__get__", "data_ptr", "dim", "element_size", "get_device", "is_contiguous", "numel"}
_READS |= {"__len__", "size", "stride", "is_floating_point"}
_VIEWS = {"contiguous", "flatten", "reshape", "t", "view", "unflatten", "split", "__getitem__"}
_VIEWS |= {"expand", "narrow", "transpose", "unbind", "unsqueeze"}


class LaunchList(NamedTuple):
    """Tensors are numbered from the present arguments on, through those that a replay allocates."""

    layouts: list[Layout]
    zeroed: list[int]
    places: list[Place]
    launches: list[tuple[Launcher, list[int]]]
    """Each with its pointers, as positions among the places. -1 is ``None``."""
    results: list[int]
    views: list[tuple[int, tuple[int, ...], tuple[int, ...], int]]
    """The results that are views: the position, shape, strides and offset in elements."""
    graphs: LaunchGraphs | None

    def replay(self, tensors: Sequence[Any], addresses: list[int]) -> list[Any]:
        """The results for ``tensors``, which lie at ``addresses``."""
        fresh = [_empty(*layout) for layout in self.layouts]
        known: list[Any] = [*tensors, *fresh, None]
        addresses += map(Tensor.data_ptr, fresh)
        if self.graphs is None:
            self._issue(known, addresses)
        else:
            self.graphs.run(tuple(addresses), self._issue, known, addresses)
        results = [known[number] for number in self.results]
        for position, shape, strides, offset in self.views:
            base = results[position]
            if self.results[position] >= len(tensors):
                results[position] = _alias(base, shape, strides, offset)
            else:  # it must share the argument's version counter
                start = base.storage_offset() + offset
                results[position] = base.as_strided(shape, strides, start).detach()
        return results

    def _issue(self, tensors: list[Tensor], addresses: list[int]) -> None:
        for number in self.zeroed:
            tensors[number].zero_()
        pointers = [*[addresses[number] + offset for number, offset in self.places], None]
        for launcher, positions in self.launches:
            launcher([pointers[position] for position in positions])


class _Recorder(TorchFunctionMode):
    """Watches one call. It keeps every tensor alive, so that no two share an ``id``."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.tensors, self.given = list(arguments), len(arguments)
        self.numbers = {id(t): (n, t) for n, t in enumerate(arguments)}
        self.launches: list[tuple[Launcher, list[Place | None]]] = []
        self.used: dict[int, tuple[int, int]] = {}
        """The first and the last launch that use each tensor."""
        self.zeroed: set[int] = set()
        self.spoiled, self.bytes, self.allowance = False, 0, 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        number, source = self.numbers.get(id(args[0]) if args else 0, (-1, None))
        parts = result if isinstance(result, tuple) else (result,)
        if name in _VIEWS and source is not None and all(_is_view(t, source) for t in parts):
            for part in parts:
                self.numbers.setdefault(id(part), (number, part))
        elif name == "zero_" and number >= self.given and source is self.tensors[number]:
            self.zeroed.add(number)
            self.spoiled |= number in self.used
        else:
            self.spoiled |= name not in _READS or isinstance(result, Tensor)
        return result

    def allocated(self, tensor: Tensor) -> None:
        self.bytes += tensor.nbytes
        self.spoiled |= self.bytes > MOST_BYTES * self.allowance
        if self.spoiled:
            self.numbers, self.tensors = {}, []
        else:
            self.numbers[id(tensor)] = len(self.tensors), tensor
            self.tensors.append(tensor)

    def launched(self, launcher: Launcher, tensors: Sequence[Any]) -> None:
        # A null pointer is never read, and Triton takes None for it.
        present = [None if isinstance(t, Tensor) and not t.data_ptr() else t for t in tensors]
        places = [self._place(tensor) for tensor in present]
        now = len(self.launches)
        for number, _ in filter(None, places):
            self.used[number] = self.used.get(number, (now,))[0], now
        self.launches.append((launcher, places))

    def _place(self, tensor: Any) -> Place | None:
        if id(tensor) not in self.numbers:
            self.spoiled |= tensor is not None
            return None
        number = self.numbers[id(tensor)][0]
        return number, tensor.data_ptr() - self.tensors[number].data_ptr()

    def finish(self, results: Sequence[Any]) -> LaunchList | None:
        """The launches of the call that gave ``results``, if it can be replayed."""
        sources = [self._place(result) for result in results]
        if self.spoiled:
            return None
        layouts, zeroed, homes = self._homes(results, sources)
        positions: dict[Place, int] = {}
        launches = [
            (run, [positions.setdefault(p, len(positions)) if p else -1 for p in places])
            for run, places in self.launches
        ]
        places = [(homes[number][0], homes[number][1] + offset) for number, offset in positions]
        views = [
            (position, tuple(result.shape), result.stride(), source[1] // result.element_size())
            for position, (result, source) in enumerate(zip(results, sources, strict=True))
            if source and result is not self.tensors[source[0]]
        ]
        numbers = [homes[source[0]][0] if source else -1 for source in sources]
        graphs = launch_graphs() if launches and self.tensors[0].is_cuda else None
        return LaunchList(layouts, zeroed, places, launches, numbers, views, graphs)

    def _homes(
        self, results: Sequence[Any], sources: list[Place | None]
    ) -> tuple[list[Layout], list[int], dict[int, Place]]:
        """What a replay allocates and zeroes, and where each tensor then lies.

        Scratch tensors share one allocation, and those that start as zeros another.
        """
        for result, source in reversed([*zip(results, sources, strict=True)]):
            if source and source[0] >= self.given and _fills(result, self.tensors[source[0]]):
                self.tensors[source[0]] = result  # allocated in its last shape, it needs no view
        returned = {source[0] for source in sources if source}
        homes = {number: (number, 0) for number in range(self.given)}
        layouts: list[Layout] = []
        zeroed: list[int] = []
        for zero in (False, True):
            alike = [n for n in range(self.given, len(self.tensors)) if (n in self.zeroed) == zero]
            first = self.given + len(layouts)
            for number in filter(returned.__contains__, alike):
                tensor = self.tensors[number]
                homes[number] = self.given + len(layouts), 0
                layouts.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
            if spans := self._packed([n for n in alike if n not in returned], reuse=not zero):
                homes |= {n: (self.given + len(layouts), span.start) for n, span in spans.items()}
                layouts.append(((max(span.stop for span in spans.values()),), (1,), torch.uint8))
            zeroed += range(first, self.given + len(layouts)) if zero else ()
        return layouts, zeroed, homes

    def _packed(self, scratch: list[int], reuse: bool) -> dict[int, range]:
        """Each tensor's bytes in one allocation; with ``reuse``, over those no longer needed."""
        spans: dict[int, range] = {}
        lives = {number: self.used.get(number, (0, 0)) for number in scratch}
        for number in sorted(scratch, key=lives.__getitem__):
            start = 0
            size = round_up(self.tensors[number].untyped_storage().nbytes(), _ALIGNMENT)
            live = [s for n, s in spans.items() if not reuse or lives[n][1] >= lives[number][0]]
            for span in sorted(live, key=lambda span: span.start):
                if span.start < start + size:
                    start = max(start, span.stop)
            spans[number] = range(start, start + size)
        return spans


def _is_view(result: Tensor, source: Tensor) -> bool:
    shared = result.untyped_storage()._cdata == source.untyped_storage()._cdata
    return shared and result.dtype is source.dtype


def _fills(view: Tensor, whole: Tensor) -> bool:
    return view.is_contiguous() and whole.is_contiguous() and view.numel() == whole.numel() > 0


class _Entry:
    calls = 0
    launches: LaunchList | None = None
    guards: Any = None
    """Tells in one call whether tensors are laid out like the recorded ones."""


class _Site:
    """A function with its options. It tries the layouts that came last before looking any up."""

    last: _Entry | None = None
    guards: Any = None
    launches: Any = None


class _Thread(threading.local):
    """Each thread's own launch lists, because a GEMM's launch writes to its plan."""

    def __init__(self) -> None:
        self.recorder: _Recorder | None = None
        self.site = lru_cache(maxsize=2048)(lambda *key: _Site())
        self.entry = lru_cache(maxsize=16384)(lambda *key: _Entry())


_thread = _Thread()


def forget() -> None:
    """Drop every thread's launch lists, after a change in what a call would launch."""
    global _thread
    _thread = _Thread()


def cancel() -> None:
    """Say that the running function does something that a replay would leave out."""
    if DRY_RUN.device:
        raise RuntimeError("a dry run must have no effects")
    if _thread.recorder is not None:
        _thread.recorder.spoiled = True


def allow(factor: int) -> None:
    """Say that the running function has so many launches that it may allocate ``factor`` times
    as much as others, and still be bound by the host."""
    if _thread.recorder is not None:
        _thread.recorder.allowance = factor


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """``torch.empty`` on the current GPU, without its dispatch.

    Whoever launches on this memory must say so through :func:`launched`.
    """
    if DRY_RUN.device:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    tensor = _empty(shape, strides, dtype)
    if _thread.recorder is not None:
        _thread.recorder.allocated(tensor)
    return tensor


def launched(launcher: Launcher, tensors: Sequence[Any]) -> None:
    """Note that ``launcher`` was called with a list of the addresses of ``tensors``."""
    if _thread.recorder is not None:
        _thread.recorder.launched(launcher, tensors)


def _on_current_gpu(tensor: Tensor) -> bool:
    on_gpu = tensor.is_cuda and tensor.__class__ is not FakeTensor
    return on_gpu and tensor.get_device() == torch._C._cuda_getDevice()


def replayed(function: Body, options: Hashable, tensors: Sequence[Any]) -> Sequence[Any]:
    """``function(options, tensors)``, from a launch list once such a call has become usual.

    What it launches must follow from ``options`` and the tensors' layouts. It returns tensors or
    ``None``. The first of ``tensors`` that is present names the device.
    """
    if _thread.recorder is not None:  # a part of a larger function
        return function(options, tensors)
    present = [t for t in tensors if t is not None]
    if not _on_current_gpu(present[0]):
        return plainly(function, options, tensors)
    addresses = [*map(Tensor.data_ptr, present)]
    site = _thread.site(function, options, *[t is None for t in tensors])
    if site.guards is not None and not gcd(*addresses) & 15 and site.guards.check(*present):
        return site.launches.replay(present, addresses)
    layouts = [(t.shape, t.stride(), t.dtype, t.get_device()) for t in present]
    entry = _thread.entry(site, *layouts, *[address & 15 for address in addresses])
    if entry.launches is not None:
        if site.last is entry and not gcd(*addresses) & 15:  # twice in a row
            site.guards, site.launches = entry.guards, entry.launches
        site.last = entry
        return entry.launches.replay(present, addresses)
    entry.calls += 1
    if entry.calls != PLAIN_CALLS + 1:
        return plainly(function, options, tensors)
    # A tensor that is given twice now may be two tensors in a later call.
    seen: dict[int, int] = {}
    distinct = [
        t if t is None or seen.setdefault(id(t), n) == n else t.detach()
        for n, t in enumerate(tensors)
    ]
    present = [t for t in distinct if t is not None]
    sizes, strides = [list(t.shape) for t in present], [list(t.stride()) for t in present]
    entry.guards = _Guards(*present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    _thread.recorder = recorder = _Recorder(present)
    try:
        with recorder, torch._C._DisableAutocast():
            results = function(options, distinct)
    finally:
        _thread.recorder = None
    entry.launches = recorder.finish(results)
    return _detached(results, dict(zip(map(id, distinct), tensors, strict=True)))


def plainly(function: Body, options: Any, tensors: Sequence[Any]) -> Sequence[Any]:
    """The same call, never replayed. ``torch.autocast`` is off inside it."""
    with torch._C._DisableAutocast():
        return _detached(function(options, tensors), {id(t): t for t in tensors})


def _detached(results: Sequence[Any], known: dict[int, Any]) -> list[Any]:
    """Autograd would refuse to let a view be changed in place, and a saved one keeps its base."""
    for t in results:
        if t is not None and id(t) not in known:
            known[id(t)] = t.detach() if t._is_view() else t
    return [t if t is None else known[id(t)] for t in results]
