"""Make Lamina send CPU tensors to its kernels, to interpret them or only to compile them."""

import re

import torch

from lamina.pytorch.runtime import device, launch


def cpu_is_a_gpu(monkeypatch, capability, processors):
    no_fp8 = "" if capability >= (8, 9) else "pretending to have no FP8 units"
    facts = device.Capabilities(capability, processors, no_kernels="", no_fp8=no_fp8)
    monkeypatch.setitem(device.KNOWN, torch.device("cpu"), facts)


def _stop_before_machine_code(monkeypatch, cache):
    from triton.backends.nvidia import compiler

    def name_only(self, source, metadata, *_):
        metadata["name"] = re.search(r"ptx_kernel void @(\w+)", source)[1]
        return ""

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr(compiler.llvm, "optimize_module", lambda *_, **__: None)
    monkeypatch.setattr(compiler.CUDABackend, "make_ptx", name_only)
    monkeypatch.setattr(compiler.CUDABackend, "make_cubin", lambda *_: b"")


def compile_only(monkeypatch, capability, metadata_in=None):
    """Compile each launch for a GPU instead of running it; returns the list of binaries.

    With ``metadata_in``, a folder, they have their name and shared memory but no machine code,
    which is most of the work. That folder then stands in for Triton's cache.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from lamina.kernels import binary

    architecture = capability[0] * 10 + capability[1]

    class NoGpu:
        def get_current_device(self):
            return architecture, metadata_in  # Triton keeps one cache of binaries per device

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", architecture, 32)

    binaries = []

    def compile_spec(spec, tensors, device):
        binaries.append(binary.compile_spec(spec, tensors))

    assert not triton.knobs.runtime.interpret
    if metadata_in:
        _stop_before_machine_code(monkeypatch, metadata_in)
    cpu_is_a_gpu(monkeypatch, capability, processors=132)
    monkeypatch.setattr(driver, "_active", NoGpu())
    monkeypatch.setattr(launch, "_run", compile_spec)
    return binaries
