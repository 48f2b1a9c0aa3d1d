"""Let the interpreter run the experts' kernels, with a stand-in for the GEMM, which is Gluon.

The stand-in gets what the kernel gets: addresses, descriptors and scalars.
"""

import math
from dataclasses import replace
from types import SimpleNamespace

import torch

from lamina.common.formats import BLOCK, PER_TENSOR
from lamina.jax import bridge
from lamina.jax.primitives import trial
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from tests.jax.interpreted import _tensor
from tests.support import experts

_LAUNCHED = []  # one for all tests, since JAX keeps their traces


def interpret_experts(monkeypatch, trials=False):
    """Returns the list that the names of launched kernels go to. New buffers hold NaN."""
    bind, execute, launched = bridge._bind_kernel, bridge._execute, _LAUNCHED
    launched.clear()
    facts = replace(bridge.gpu(), ordinals=(0, 1))

    def bind_kernel(spec, refs, ordinal):
        name = spec.kernel.fn.__name__
        run = _gemm(spec, refs) if name == "multiply_experts" else bind(spec, refs, ordinal)
        return lambda *call: (launched.append(name), run(*call))

    def on_garbage(recorder, context, outputs, *inputs):
        for buffer, out in zip(recorder.buffers, outputs, strict=True):
            size = math.prod(buffer.shape) * getattr(torch, buffer.dtype).itemsize
            _tensor(bridge._address(out), "uint8", size).fill_(255)
        execute(recorder, context, outputs, *inputs)

    monkeypatch.setattr(bridge, "gpu", lambda: facts)
    monkeypatch.setattr(bridge, "_bind_kernel", bind_kernel)
    monkeypatch.setattr(bridge, "_execute", on_garbage)
    monkeypatch.setattr(trial, "is_tried", lambda: not trials)
    return launched


def _gemm(spec, refs):
    scalars = SimpleNamespace(**spec.scalars)
    blocks = [(rows, BLOCK) if rows else PER_TENSOR for rows in (scalars.A_ROWS, scalars.B_ROWS)]

    def launch(stream, pointers):
        pairs = zip(refs, pointers, strict=True)
        a, b, out, _, table, _, *scales, bias = (
            ref and _tensor(address, ref.dtype, *ref.shape) for ref, address in pairs
        )
        a, b = map(Operand, (a, b), scales, blocks)
        call = SimpleNamespace(table=table, transposed=False, **spec.scalars)
        if not scalars.REDUCES:
            return experts._rows(call, a, b, bias, out, False, scalars.TRANSPOSED)
        sides = (QuantizedStorage(columnwise=side) for side in (a, b))
        return experts._wgrad(call, *sides, out, scalars.ACCUMULATE)

    return launch
