"""Launch a :class:`KernelSpec` on raw addresses, through as little of Triton's Python as can be.

Specs that differ only in sizes share a binary, so a new token count costs a dictionary lookup.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from itertools import compress
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import driver

from lamina.kernels import compile_queue
from lamina.kernels.spec import KernelSpec, TensorMap

_TYPE_ONLY = False, False, False
_ANY_NUMBER = 2**40 + 1
"""Triton types this as 64 bits, and assumes nothing else of it."""
_UNUSED = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)  # later releases take more


def compile_spec(spec: KernelSpec, tensors: Sequence[Any]) -> Any:
    """Triton's compiled kernel for ``spec`` on pointers like these."""
    general = [(_ANY_NUMBER,) * len(t) if type(t) is tuple else t for t in tensors]
    arguments = spec.described(general)
    return spec.kernel.run(*arguments, grid=spec.grid, warmup=True, **spec.scalars, **spec.options)


class _Binary:
    """A loaded kernel: ``launch(*grid, stream, *head, *arguments)`` runs it.

    With ``packs``, the arguments go as one sequence.
    """

    def __init__(self, spec: KernelSpec, tensors: Sequence[Any]) -> None:
        self.compiled = compiled = compile_spec(spec, tensors)  # it owns the loaded code
        self.launch, self.packs = compiled.run, False  # reading `run` sets `function`
        self.head = (compiled.function, compiled.packed_metadata, None, None, None)
        names, direct = spec.kernel.arg_names, self._skip_python()
        positions = sorted(map(names.index, spec.maps))
        formats = getattr(compiled.metadata, "tensordesc_meta", None) or [None] * len(positions)
        self.encoders = [
            (at, names[at], _encoder(spec.maps[names[at]], tensors[at], form, direct))
            for at, form in zip(positions, formats, strict=True)
        ][::-1]

    def _skip_python(self) -> bool:
        """Call Triton's C launcher from now on, unless each launch needs more than that.

        Releases order its arguments differently, so Triton's own wrapper is asked for the order.
        """
        run, marker = self.launch, object()
        scratch = run.global_scratch_size or run.profile_scratch_size
        if scratch or knobs.compilation.instrumentation_mode:
            return False
        probe, passed = copy.copy(run), list[Any]()
        probe.launch = lambda *arguments: passed.extend(arguments)
        probe(1, 1, 1, 0, *self.head, marker)
        launch = run.launch
        if inspect.isfunction(launch):  # a wrapper that encodes the descriptors at every call
            launch = inspect.getclosurevars(launch).nonlocals.get("launcher")
        if launch is None or passed[:4] != [1, 1, 1, 0] or passed[-1] not in (marker, (marker,)):
            return False
        self.launch, self.head, self.packs = launch, tuple(passed[4:-1]), passed[-1] is not marker
        return True


def _encoder(view: TensorMap, tensor: Any, form: Any, direct: bool) -> Callable[..., list[Any]]:
    """A function from an address, a shape and strides to the launcher's arguments for them."""
    descriptor_at = view.binder(tensor)

    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Any]:
        descriptor = descriptor_at(address)
        descriptor.shape, descriptor.strides = list(shape), list(strides)
        return make_tensordesc_arg(descriptor, form, *_UNUSED) if direct else [descriptor]

    return encode


@lru_cache(maxsize=4096)
def _encoded(encode: Callable[..., list[Any]], *view: Any) -> list[Any]:
    """A descriptor is plain data, and an allocator hands out the same addresses at each step."""
    return encode(*view)


@cache
def _scalar_parameters(kernel: Any, pointers: int) -> tuple[list[Any], ...]:
    """Their names, and which of them are constants, specialised, or told apart only by type."""
    parameters = kernel.params[pointers:]
    kinds = [0 if p.is_constexpr else 2 if p.do_not_specialize else 1 for p in parameters]
    return [p.name for p in parameters], *([k == kind for k in kinds] for kind in range(3))


def _tile(name: str, view: TensorMap) -> Hashable:
    """What of a descriptor is compiled in: all but its shape and strides."""
    fields = {**view.fields, "block_shape": tuple(view.fields["block_shape"])}
    del fields["shape"], fields["strides"]
    return name, view.descriptor, *fields.items()


_binaries: dict[Hashable, _Binary] = {}


def _identify(spec: KernelSpec, pointers: int, kinds: Hashable) -> tuple[Hashable, tuple[Any, ...]]:
    """The key of a launch's binary, and its arguments after the pointers."""
    names, constant, variable, general = _scalar_parameters(spec.kernel, pointers)
    tail = tuple(map(spec.scalars.__getitem__, names))
    key = (
        spec.kernel,
        kinds,
        tuple(compress(tail, constant)),
        native_specialize_impl(BaseBackend, tuple(compress(tail, variable)), False, True, True),
        *[native_specialize_impl(BaseBackend, v, *_TYPE_ONLY) for v in compress(tail, general)],
        *spec.options.items(),
        *map(_tile, spec.maps, spec.maps.values()),
    )
    return key, tail


def compile_ahead(
    spec: KernelSpec,
    tensors: Sequence[Any],
    kinds: Hashable,
    on_device: Callable[[], AbstractContextManager[Any]],
    spare: bool = False,
) -> None:
    """Have another thread put what :func:`bind` will need into Triton's cache.

    If the launch is ``spare``, all others come first.
    """
    compile_queue.prepare()  # while the driver's first use runs a C compiler
    key, launcher = _identify(spec, len(tensors), kinds)[0], driver.active.launcher_cls

    def build_early(source: Any) -> None:  # its C code needs no more of the metadata
        launcher(source, SimpleNamespace(tensordesc_meta=[{}] * len(spec.maps)))

    def work() -> None:
        with on_device():
            device = driver.active.get_current_device()
            compile_queue.end_turn_after_ir(spec.kernel, device, build_early if spec.maps else None)
            compiled = compile_spec(spec, tensors)
            compile_queue.end_turn()
            launcher(compiled.src, compiled.metadata)  # Triton 3.6 builds this with a C compiler

    if key not in _binaries:  # kernels with descriptors take ten times as long as the others
        compile_queue.add(key, bool(spec.maps), work, spare)


def _load(key: Hashable, spec: KernelSpec, tensors: Sequence[Any]) -> _Binary:
    compile_queue.claim(key)
    return _binaries.setdefault(key, _Binary(spec, tensors))


def bind(
    spec: KernelSpec, tensors: Sequence[Any], kinds: Hashable, stream: Callable[[], int]
) -> Callable[[Sequence[Any]], object]:
    """A function that launches ``spec`` on ``stream()``, given addresses of tensors like these.

    ``kinds`` must tell apart devices, and each pointer's type, presence and alignment to 16 bytes.
    The device must be the current one.
    """
    (key, tail), maps = _identify(spec, len(tensors), kinds), spec.maps
    binary = _binaries.get(key) or _load(key, spec, tensors)
    launch, head, packs, (x, y, z) = binary.launch, binary.head, binary.packs, spec.grid
    if not maps and packs:
        return lambda pointers: launch(x, y, z, stream(), *head, (*pointers, *tail))
    if not maps:
        return lambda pointers: launch(x, y, z, stream(), *head, *pointers, *tail)
    views = [
        (at, encode, tuple(maps[name].fields["shape"]), tuple(maps[name].fields["strides"]))
        for at, name, encode in binary.encoders
    ]

    def launch_with_descriptors(pointers: Sequence[Any]) -> None:
        arguments = [*pointers, *tail]
        for at, encode, shape, strides in views:  # from the last, as each takes several places
            arguments[at : at + 1] = _encoded(encode, arguments[at], shape, strides)
        launch(x, y, z, stream(), *head, *([arguments] if packs else arguments))

    return launch_with_descriptors
