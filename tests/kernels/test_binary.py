"""Triton's C launcher gets from a bound spec exactly what Triton's own Python would give it."""

import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from lamina.kernels.spec import KernelSpec, TensorMap

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.compiles


@triton.jit
def fill(out, absent, numbers, count, value, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, value + numbers[1], at < count)


@triton.jit(do_not_specialize=["row"])
def move(source, flag, target, row):
    target.store([row, 0], source.load([tl.load(flag).to(tl.int32), 0]))


class Pointer(int):
    dtype = tl.float32
    data_ptr = int.__int__


@pytest.fixture
def gpu(monkeypatch, request):
    """A Hopper GPU's driver, with everything that is written in C replaced."""
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia import driver as nvidia

    from lamina.kernels import binary

    functions, encode = itertools.count(100), Mock(side_effect=lambda *fields: fields)
    utils = SimpleNamespace(
        launch=Mock(),
        load_binary=lambda *_: (None, next(functions), 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 1 << 18},
        build_signature_metadata=tuple,
        fill_tma_descriptor=encode,
        fill_tma_descriptor_tiled=encode,
    )
    active = SimpleNamespace(
        utils=utils,
        launcher_cls=nvidia.CudaLauncher,
        get_current_device=lambda: request.node.name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", active)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(nvidia, "compile_module_from_src", lambda **_: utils, raising=False)
    monkeypatch.setattr(nvidia, "PyKernelArg", dict, raising=False)
    monkeypatch.setattr(binary, "_binaries", {})
    return SimpleNamespace(binary=binary, launch=utils.launch, encode=encode)


def check(gpu, spec, *pointers):
    """Launch both ways; returns the number of descriptors that the bound launch encoded."""
    encoded = gpu.encode.call_count
    gpu.binary.bind(spec, pointers, "alike", lambda: 7)(pointers)
    encoded = gpu.encode.call_count - encoded
    compiled = gpu.binary.compile_spec(spec, pointers)
    arguments = *spec.described(pointers), *spec.scalars.values()
    head = compiled.function, compiled.packed_metadata, None, None, None
    compiled.run(*spec.grid, 7, *head, *arguments)
    ours, theirs = (
        [list(value) if isinstance(value, tuple) else value for value in call.args]
        for call in gpu.launch.call_args_list[-2:]
    )
    assert ours == theirs
    return encoded


def filling(count, block=16, value=0.5, **options):
    scalars = {"count": count, "value": value, "BLOCK": block}
    return KernelSpec(fill, (count % 7 + 1, 2, 3), (), scalars, options)


def test_specs_share_a_binary_only_where_triton_would_compile_the_same(gpu):
    specs = [filling(count) for count in (17, 18, 32, 1, 4096, 2**31 + 1, 5)]
    specs += [filling(17, value=2.0), filling(17, block=32), filling(17, num_warps=1)]
    for number, spec in enumerate(specs):
        check(gpu, spec, Pointer(256 << number), None, (1, 16 * number))
    assert len(gpu.binary._binaries) == 6
    for binary in gpu.binary._binaries.values():
        assert binary.launch is gpu.launch and binary.compiled.metadata.enable_fp_fusion


@pytest.mark.parametrize("direct", [True, False])
def test_descriptors_follow_address_shape_and_tile(gpu, monkeypatch, direct):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def moving(rows, row, tile=16):
        fields = {"strides": [64, 1], "block_shape": [tile, 32]}
        maps = {
            "target": TensorMap(TensorDescriptor, {"shape": [rows, 64], **fields}),
            "source": TensorMap(TensorDescriptor, {"shape": [99, 48], **fields}),
        }
        return KernelSpec(move, (1, 1, 1), (), {"row": row}, maps=maps)

    if not direct:
        monkeypatch.setattr(gpu.binary._Binary, "_skip_python", lambda self: False)
    calls = [(moving(50, 3), 512), (moving(50, 16), 512), (moving(50, 3), 768)]
    calls += [(moving(60, 3), 512), (moving(50, 3, tile=32), 512)]
    encoded = [check(gpu, spec, Pointer(at), Pointer(32), Pointer(4096)) for spec, at in calls]
    assert encoded == ([2, 0, 1, 1, 2] if direct else [2] * 5)


def test_kernels_named_ahead_compile_once_in_other_threads(gpu, monkeypatch, tmp_path):
    from triton.backends.nvidia.compiler import CUDABackend

    from lamina.kernels import compile_queue

    both, threads, lower = threading.Barrier(3, timeout=60), [], CUDABackend.make_ttir

    def side_by_side(*arguments):
        threads.append(threading.current_thread())
        both.wait()  # so a turn has ended with the IR, and not with the binary
        return lower(*arguments)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CUDABackend, "make_ttir", staticmethod(side_by_side))
    specs, pointers = [filling(17, block) for block in (16, 32)], (Pointer(256), None, (1, 2))
    for spec in specs * 2:
        gpu.binary.compile_ahead(spec, pointers, "alike", nullcontext)
    compile_queue.claim("another")
    both.wait()
    for spec in specs:
        check(gpu, spec, *pointers)
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_compiling_ahead_leaves_the_programs_warning_filters_alone(gpu, monkeypatch, tmp_path):
    from triton.compiler.code_generator import CodeGenerator

    visit, during, filters = CodeGenerator.visit_Expr, [], warnings.filters

    def visiting(self, node):
        during.append(warnings.filters)
        return visit(self, node)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CodeGenerator, "visit_Expr", visiting)
    spec, pointers = filling(17, 64), (Pointer(256), None, (1, 2))
    gpu.binary.compile_ahead(spec, pointers, "alike", nullcontext)
    check(gpu, spec, *pointers)
    assert during and all(seen is filters for seen in during)


def test_a_slow_kernels_launcher_is_built_while_it_compiles(gpu, monkeypatch, tmp_path):
    from triton.backends.nvidia import driver as nvidia
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.tools.tensor_descriptor import TensorDescriptor

    from lamina.kernels import compile_queue

    if not hasattr(nvidia, "make_launcher"):
        pytest.skip("this release has one launcher for all kernels")
    built, sources, utils = threading.Event(), set(), triton.runtime.driver.active.utils
    lower = CUDABackend.make_ttir

    def build(src, **_):
        sources.add(src)
        built.set()
        return utils

    def after_the_build(*arguments):
        assert built.wait(60)
        return lower(*arguments)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_queue, "_COMPILERS", ThreadPoolExecutor(2))
    monkeypatch.setattr(nvidia, "compile_module_from_src", build)
    monkeypatch.setattr(CUDABackend, "make_ttir", staticmethod(after_the_build))
    view = TensorMap(
        TensorDescriptor, {"shape": [9, 64], "strides": [64, 1], "block_shape": [8, 32]}
    )
    spec = KernelSpec(move, (1, 1, 1), (), {"row": 3}, maps={"source": view, "target": view})
    pointers = Pointer(512), Pointer(32), Pointer(4096)
    gpu.binary.compile_ahead(spec, pointers, "alike", nullcontext)
    compile_queue.claim("another")
    assert built.wait(60)
    check(gpu, spec, *pointers)
    assert len(sources) == 1
