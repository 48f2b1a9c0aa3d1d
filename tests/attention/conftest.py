"""The fixture that sends one test through every back end."""

from typing import NamedTuple

import pytest
import torch

import lamina.pytorch as te

_GPU = [pytest.mark.gpu]
_TARGETS = [
    pytest.param(("reference", "cpu"), id="reference-cpu"),
    pytest.param(("reference", "cuda:0"), id="reference-cuda", marks=_GPU),
    pytest.param(("cudnn", "cuda:0"), id="cudnn", marks=_GPU),
    pytest.param(("triton", "cuda:0"), id="triton", marks=_GPU),
    pytest.param(("hopper", "cuda:0"), id="hopper", marks=[*_GPU, pytest.mark.hopper]),
]


class Target(NamedTuple):
    backend: str
    device: torch.device

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype).requires_grad_()

    def offsets(self, values, padded=None):
        cu = torch.tensor(values, dtype=torch.int32, device=self.device)
        arguments = {"cu_seqlens_q": cu, "cu_seqlens_kv": cu}
        if padded:
            slots = cu.new_tensor(padded)
            arguments |= {"cu_seqlens_q_padded": slots, "cu_seqlens_kv_padded": slots}
        return arguments

    def require(self, module, *args, **kwargs):
        """Skip if a specialised back end declines the call. The general ones never may."""
        with te.attention_backend(self.backend):
            lines = module.explain(*args, **kwargs).splitlines()
        if not lines[0].startswith(self.backend):
            assert self.backend in ("cudnn", "hopper"), lines
            pytest.skip(next(line for line in lines if line.startswith(self.backend)))

    def attend(self, module, *args, **kwargs):
        self.require(module, *args, **kwargs)
        with te.attention_backend(self.backend):
            return module(*args, **kwargs)


@pytest.fixture(params=_TARGETS)
def target(request):
    return Target(request.param[0], torch.device(request.param[1]))
