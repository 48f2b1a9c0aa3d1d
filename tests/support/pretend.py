"""Make Lamina send CPU tensors to its kernels, to interpret them or only to compile them."""

import torch

from lamina.pytorch.runtime import device, launch


def cpu_is_a_gpu(monkeypatch, capability, processors):
    no_fp8 = "" if capability >= (8, 9) else "pretending to have no FP8 units"
    facts = device.Capabilities(capability, processors, no_kernels="", no_fp8=no_fp8)
    monkeypatch.setitem(device.KNOWN, torch.device("cpu"), facts)


def compile_only(monkeypatch, capability):
    """Compile each launch for a GPU instead of running it; returns the list of binaries."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from lamina.kernels import binary

    architecture = capability[0] * 10 + capability[1]

    class NoGpu:
        def get_current_device(self):
            return f"sm_{architecture}"  # Triton keeps one cache of binaries per device

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", architecture, 32)

    binaries = []

    def compile_spec(spec, tensors, device):
        binaries.append(binary.compile_spec(spec, tensors))

    assert not triton.knobs.runtime.interpret
    cpu_is_a_gpu(monkeypatch, capability, processors=132)
    monkeypatch.setattr(driver, "_active", NoGpu())
    monkeypatch.setattr(launch, "_run", compile_spec)
    return binaries
