"""Launch a producer kernel into a Target: the passes and the detours that its recipe needs."""

from collections.abc import Callable
from typing import Any

import torch

from lamina.common.formats import Sink
from lamina.kernels.cast import add_rows_spec, cast_spec
from lamina.kernels.spec import Buffer, KernelSpec
from lamina.pytorch.primitives import twins
from lamina.pytorch.primitives.produced import Produced, Target
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch, new_buffer

SpecFor = Callable[[Sink, int], KernelSpec]
FLOAT32 = Target(Sink("float32"))
_AMAX_ONLY, _AMAX = Sink(), Buffer((1,), "float32", zeroed=True)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """``x`` with adjacent elements along its last dimension; its other strides may be anything."""
    return x if x.stride(-1) == 1 else x.contiguous()


def new_amax(like: torch.Tensor) -> torch.Tensor:
    """A zero that kernels raise to a tensor's largest magnitude."""
    return new_buffer(_AMAX, like.device)


def add_rows(partial: torch.Tensor, dtype: str) -> torch.Tensor:
    """The column sums of a float32 matrix."""
    return launch(add_rows_spec(*partial.shape, dtype), partial)[0]


def produce(
    spec_for: SpecFor, inputs: tuple[Any, ...], target: Target, measured: torch.Tensor | None = None
) -> Produced:
    """Run a producer. ``measured`` is its matrix's amax, if an earlier kernel found it."""
    sink, scales, amax, slot, share = target
    encoding = sink.encoding
    if encoding is not None and capabilities(inputs[0].device).no_fp8:
        return twins.sink.emit(produce(spec_for, inputs, FLOAT32).plain, target)  # type: ignore[arg-type]
    if encoding is not None and encoding.scaling == "current":
        scales = measured
        if scales is None:
            scales = new_amax(inputs[0])
            launch(spec_for(_AMAX_ONLY, 0), *inputs, None, scales)
        if share is not None:
            share(scales)
    outputs = launch(spec_for(sink, slot), *inputs, scales, amax)
    if sink.sums:
        outputs[-1] = add_rows(outputs[-1], sink.sums)
    return Produced.of(outputs, encoding.scaling if encoding else "")


def cast(x: torch.Tensor, dtype: torch.dtype, target: Target) -> Produced:
    """See :func:`lamina.pytorch.primitives.twins.cast`."""
    sink = target.sink
    if sink.plain == DTYPE_NAMES[x.dtype]:
        if sink.encoding is None and sink.sums is None and target.amax is None:
            return Produced(x)
        rest = target._replace(sink=sink._replace(plain=None))
        return cast(x, dtype, rest)._replace(plain=x)
    x = rows_of(x)
    shape = (*x.shape, x.stride(0), DTYPE_NAMES[dtype])
    return produce(lambda sink, slot: cast_spec(*shape, sink, slot), (x,), target)
