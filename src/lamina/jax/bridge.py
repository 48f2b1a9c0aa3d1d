"""Run Lamina's launches inside XLA programs. No other module knows how that is done.

A *program* is a function of a :class:`Recorder` and some :class:`Ref` s. :func:`run` records it
while JAX traces, compiles its kernels, and emits one custom call. When XLA executes that call,
Python launches the kernels on XLA's stream. It only launches, so XLA may capture it in a CUDA graph
and replay that without coming back.
"""

import ctypes
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from lamina.common.gemm_problem import WORKSPACE_BYTES, GemmProblem
from lamina.common.hardware import fp8_obstacle, kernel_obstacle
from lamina.kernels.spec import Buffer, KernelSpec

OLDEST_JAX = (0, 10, 2)

Pointers = list[Any]
Launch = Callable[[int, Pointers], None]
"""Takes a stream, and an address or ``None`` for each pointer."""


@dataclass(frozen=True)
class Gpu:
    """What launch descriptions need to know of this process's GPUs, which are all alike."""

    capability: tuple[int, int]
    processors: int
    ordinals: tuple[int, ...]
    no_fp8: str = ""
    """Why FP8 is emulated; empty if the hardware does it."""
    platform: str = "cuda"


@cache
def gpu() -> Gpu | None:
    """The GPUs that can run the kernels. If the installation is in the way, this warns, once."""
    if jax.__version_info__ < OLDEST_JAX or not find_spec("jax.experimental.buffer_callback"):
        needed = ".".join(map(str, OLDEST_JAX))
        return _decline(f"The kernels need JAX {needed} or later, and this is {jax.__version__}")
    devices = [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]
    if not devices:
        return None
    major, minor = map(int, devices[0].compute_capability.split("."))
    if obstacle := kernel_obstacle((major, minor)):
        return _decline(obstacle)
    ordinals = tuple(device.local_hardware_id for device in devices)
    return Gpu((major, minor), devices[0].core_count, ordinals, fp8_obstacle((major, minor)))


def _decline(reason: str) -> Any:
    warnings.warn(f"{reason}. Lamina runs their slower references in jax.numpy.", stacklevel=3)


def takes(*arrays: Any) -> bool:
    """Whether kernels can read these pytrees of arrays."""
    readable = (x.size and x.dtype != jnp.float64 for x in jax.tree.leaves(arrays))
    return gpu() is not None and all(readable)


def either(kernels: Callable[..., Any], reference: Callable[..., Any], *arrays: Any) -> Any:
    """``kernels(*arrays)``, unless the program turns out to be compiled for a CPU."""
    facts = gpu()
    assert facts is not None

    def alike(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: varying_like(function(*arrays), arrays)

    branches = {"default": alike(reference), facts.platform: alike(kernels)}
    return jax.lax.platform_dependent(*arrays, **branches)


def varying_like(arrays: Any, others: Any) -> Any:
    """``arrays``, typed to vary along each axis of a ``shard_map`` that one of ``others`` does."""
    axes = {name for x in jax.tree.leaves(others) for name in _varies_along(x)}

    def retype(x: jax.Array) -> jax.Array:
        missing = axes - _varies_along(x)
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(retype, arrays)


def _varies_along(x: jax.Array) -> frozenset[str]:
    kind = jax.typeof(x)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


@dataclass(frozen=True)
class Ref:
    """A view of one of the custom call's buffers. It has what specs read of a PyTorch tensor."""

    slot: int | None
    """``None`` for a null pointer."""
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    offset: int = 0
    """In bytes."""

    def stride(self) -> tuple[int, ...]:
        """Elements from one index to the next, along each axis."""
        return self.strides or tuple(math.prod(self.shape[n + 1 :]) for n in range(len(self.shape)))

    def data_ptr(self) -> int:
        """An address with this view's alignment, for Triton's compiler. XLA aligns every buffer."""
        return self.offset

    def unbind(self, axis: int) -> list["Ref"]:
        """A view for each index along ``axis``."""
        shape, strides = list(self.shape), list(self.stride())
        count, step = shape.pop(axis), strides.pop(axis) * jnp.dtype(self.dtype).itemsize
        first = replace(self, shape=tuple(shape), strides=tuple(strides))
        return [replace(first, offset=self.offset + n * step) for n in range(count)]

    def broadcast(self, shape: tuple[int, ...]) -> "Ref":
        """A view that repeats each axis of extent 1."""
        steps = (step * (n > 1) for step, n in zip(self.stride(), self.shape, strict=True))
        return replace(self, shape=shape, strides=tuple(steps))

    def view(self, dtype: str) -> "Ref":
        """The same address as a pointer to another type."""
        return replace(self, dtype=dtype)


def absent(dtype: str) -> Ref:
    """A null pointer that is never read."""
    return Ref(None, (0,), dtype)


class Recorder:
    """Notes a program's launches. They may update in place any buffer but the program's inputs."""

    def __init__(self, facts: Gpu, inputs: int) -> None:
        self.facts, self._inputs = facts, inputs
        self.buffers: list[Buffer] = []
        self.steps: list[tuple[dict[int, Launch], Sequence[Ref | None]]] = []

    def allocate(self, buffer: Buffer) -> Ref:
        """A new buffer."""
        ref = Ref(self._inputs + len(self.buffers), tuple(buffer.shape), buffer.dtype)
        self.buffers.append(buffer)
        if buffer.zeroed and (size := math.prod(ref.shape) * jnp.dtype(ref.dtype).itemsize):
            self._record(partial(_bind_zeroing, size), [ref])
        return ref

    def launch(self, spec: KernelSpec, *inputs: Ref | None) -> list[Any]:
        """Run ``spec`` and return its outputs, ``None`` where it has none."""
        outputs = [None if buffer is None else self.allocate(buffer) for buffer in spec.outputs]
        if 0 not in spec.grid:
            refs = [*inputs, *outputs]
            self._record(partial(_bind_kernel, spec, refs), refs)
        return outputs

    def multiply(self, problem: GemmProblem, *inputs: Ref | None) -> Ref:
        """An FP8 GEMM in cuBLASLt, of ``a``, ``b``, their inverse scales, bias and addend."""
        out = self.allocate(Buffer((problem.m, problem.n), problem.out))
        workspace = self.allocate(Buffer((WORKSPACE_BYTES,), "uint8"))
        self._record(partial(_bind_gemm, problem), [*inputs, out, workspace])
        return out

    def _record(self, bind: Callable[[int], Launch], refs: Sequence[Ref | None]) -> None:
        # Loading a binary can wait for the device, which must not happen amid collectives.
        launches = {}
        for ordinal in self.facts.ordinals:
            with _using(ordinal):
                launches[ordinal] = bind(ordinal)
        self.steps.append((launches, refs))


def run(program: Callable[..., Any], *arrays: Any) -> Any:
    """``program(recorder, *refs)`` as one XLA operation.

    ``arrays`` and the result are pytrees. The result's leaves must be whole new buffers.
    """
    from jax.experimental.buffer_callback import buffer_callback

    facts, (leaves, structure) = gpu(), jax.tree.flatten(arrays)
    assert facts is not None
    recorder = Recorder(facts, len(leaves))
    refs = [Ref(slot, x.shape, x.dtype.name) for slot, x in enumerate(leaves)]
    results = program(recorder, *jax.tree.unflatten(structure, refs))
    outputs = buffer_callback(
        partial(_execute, recorder),
        [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in recorder.buffers],
        vmap_method="sequential",
        command_buffer_compatible=True,
    )(*leaves)
    return varying_like(jax.tree.map(lambda ref: outputs[ref.slot - len(leaves)], results), leaves)


_capsule_contents = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _address(buffer: Any) -> int:
    capsule = buffer.__dlpack__()  # the CUDA array interface has no bfloat16 and no FP8
    return int(_capsule_contents(capsule, b"dltensor")[0])


def _execute(recorder: Recorder, context: Any, outputs: list[Any], *inputs: Any) -> None:
    bases = {None: 0} | dict(enumerate(map(_address, (*inputs, *outputs))))
    ordinal = outputs[0].__dlpack_device__()[1]
    with _using(ordinal):
        for launches, refs in recorder.steps:
            pointers = [ref and bases[ref.slot] + ref.offset for ref in refs]
            launches[ordinal](context.stream, pointers)


def _bind_kernel(spec: KernelSpec, refs: Sequence[Ref | None], ordinal: int) -> Launch:
    names = spec.kernel.arg_names
    arguments = [
        spec.maps[name].describe(ref) if name in spec.maps else ref
        for name, ref in zip(names, refs, strict=False)
    ]
    binary = spec.kernel.run(
        *arguments, grid=spec.grid, warmup=True, **spec.scalars, **spec.options
    )
    run = binary.run
    head = (binary.function, binary.packed_metadata, None, None, None)
    tail = [spec.scalars[name] for name in names[len(refs) :]]
    binders = [
        (n, spec.maps[name].binder(refs[n])) for n, name in enumerate(names) if name in spec.maps
    ]

    def launch(stream: int, pointers: Pointers) -> None:
        for position, descriptor_at in binders:
            pointers[position] = descriptor_at(pointers[position])
        run(*spec.grid, stream, *head, *pointers, *tail)

    return launch


def _bind_zeroing(size: int, ordinal: int) -> Launch:
    return lambda stream, pointers: _cuda("cuMemsetD8Async", pointers[0], 0, size, stream)


def _bind_gemm(problem: GemmProblem, ordinal: int) -> Launch:
    from lamina.vendor.cublaslt import Plan

    plan, lock = Plan(problem, ordinal), threading.Lock()
    if not (algorithms := plan.suggestions(1)):
        raise RuntimeError(f"cuBLASLt has no algorithm for {problem}; run this layer without FP8")
    algorithm = algorithms[0]

    def launch(stream: int, pointers: Pointers) -> None:
        a, b, a_scale, b_scale, bias, addend, out, workspace = pointers
        with lock:
            plan.point_at(a_scale, b_scale, bias or 0)
            plan.run(algorithm, a, b, addend or out, out, workspace, stream)

    return launch


def _cuda(function: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *values = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if values else None


_current = threading.local()


@cache
def _context(ordinal: int) -> Any:
    _install_triton_driver()
    _keep_triton_from_importing_torch()
    return _cuda("cuDevicePrimaryCtxRetain", _cuda("cuDeviceGet", ordinal))


@contextmanager
def _using(ordinal: int) -> Iterator[None]:
    """Make a GPU this thread's current one, for CUDA and for Triton."""
    _cuda("cuCtxPushCurrent", _context(ordinal))
    _current.ordinal = ordinal
    try:
        yield
    finally:
        del _current.ordinal
        _cuda("cuCtxPopCurrent")


@cache
def _install_triton_driver() -> None:
    """Triton's own driver asks PyTorch for the device. This one does so only outside the bridge."""
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
    from triton.runtime import driver

    class Driver(CudaDriver):
        def __init__(self) -> None:
            self.utils, self.launcher_cls = CudaUtils(), CudaLauncher

        def __getattr__(self, name: str) -> Any:
            facts = gpu()
            if facts is None or not hasattr(_current, "ordinal"):
                return getattr(driver.default, name)
            answers = {
                "get_current_device": lambda: _current.ordinal,
                "get_current_stream": lambda device: 0,  # asked while compiling, and not used
                "get_device_capability": lambda device: facts.capability,
            }
            if name not in answers:
                raise AttributeError(name)
            return answers[name]

    driver.set_active(Driver())


@cache
def _keep_triton_from_importing_torch() -> None:
    """Triton 3.6 tries that once, when it first looks at a kernel's argument."""
    import triton
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    if triton.__version__.startswith("3.6.") and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            native_specialize_impl(BaseBackend, 0, False, True, True)
        finally:
            del sys.modules["torch"]
