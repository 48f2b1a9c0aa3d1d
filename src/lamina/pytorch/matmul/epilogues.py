"""GEMMs for Hopper that end in an activation, or in its backward."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.formats import PER_TENSOR, QuantFormat, Usage
from lamina.common.prologue import Activation
from lamina.kernels.spec import KernelSpec, cached_spec
from lamina.pytorch.fused.slopes import Slopes
from lamina.pytorch.matmul.dense import matmul, packed
from lamina.pytorch.quantization.quantizer import Quantizer, add_rows, new_amax
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch


class Product(NamedTuple):
    """The arguments of a :func:`~lamina.pytorch.matmul.dense.matmul` that has not run yet."""

    a: Operand
    b: Operand
    shape: tuple[int, int]
    dtype: torch.dtype
    fast: bool
    bias: Tensor | None = None

    def run(self, out: Tensor | None = None) -> Tensor:
        """Multiply."""
        sides = self.a, self.b, self.shape, self.dtype
        return matmul(*sides, bias=self.bias, out=out, fast_accumulation=self.fast)


def has_delayed_scale(quantizer: Quantizer) -> bool:
    """Whether an epilogue can cast for ``quantizer``, without knowing the whole result."""
    fmt = quantizer.usage.format
    return quantizer.scales is not None and fmt is not None and fmt == QuantFormat(fmt.dtype)


def _problem(x: Product, width: int, activation: Activation) -> Any:
    a, dtype = x.a.data, DTYPE_NAMES[x.dtype]
    sizes, processors = (x.shape[0], width, a.shape[1]), capabilities(a.device).processors
    return kernels.mlp.specs.Problem(*sizes, dtype, activation, processors)


def _with_delayed_scale(
    spec_for: Callable[[Any], KernelSpec], inputs: tuple[Any, ...], quantizer: Quantizer
) -> list[Any]:
    """The first launch returns at once, unless there is no history and the amax must be found."""
    step, slot, measured = kernels.mlp.specs.Pass, quantizer.slot, new_amax(inputs[0])
    inputs = *inputs, quantizer.scales, measured
    outputs = launch(spec_for(step(slot, 0, seldom=True)), *inputs, measured)
    amax, at = (measured, 0) if quantizer.amax is None else (quantizer.amax, slot)
    launch(_given_outputs(spec_for(step(slot, at))), *inputs, amax, *outputs)
    return outputs


@cached_spec
def _given_outputs(spec: KernelSpec) -> KernelSpec:
    return replace(spec, outputs=(), launchers={})


def fused_forward(
    x: Product, activation: Activation, quantizer: Quantizer, slopes: bool
) -> tuple[QuantizedStorage, Slopes | None]:
    """The activation in the GEMM's epilogue. Current scaling takes its amax from there."""
    specs, usage, width = kernels.mlp.specs, quantizer.usage, x.shape[1] // (1 + activation.gated)
    problem, bias = _problem(x, width, activation), None if x.bias is None else packed(x.bias)
    inputs = x.a.data, x.b.data, x.a.scale, x.b.scale, bias
    if has_delayed_scale(quantizer):
        spec_for = partial(specs.forward_spec, problem, usage, slopes)
        *forms, data, scale = _with_delayed_scale(spec_for, inputs, quantizer)
        result = QuantizedStorage.of((None, *forms, None), PER_TENSOR)
    else:
        spec, amax = specs.forward_spec(problem, Usage(), slopes, specs.Pass()), new_amax(x.a.data)
        values, _, _, _, data, scale = launch(spec, *inputs, None, None, amax)
        cast_for = partial(kernels.quantize.cast.cast_spec, *values.shape, width, problem.dtype)
        result = quantizer.launch(cast_for, (values,), amax)
    return result, Slopes(data, scale) if slopes else None


def fused_backward(
    grad: Product, slopes: Slopes, activation: Activation, quantizer: Quantizer
) -> QuantizedStorage:
    """The activation's backward in the GEMM's epilogue. Current scaling takes only its amax."""
    specs, usage, kept = kernels.mlp.specs, quantizer.usage, [*map(packed, slopes)]
    problem = _problem(grad, grad.shape[1], activation)
    inputs = grad.a.data, grad.b.data, grad.a.scale, grad.b.scale, *kept
    if not has_delayed_scale(quantizer):
        spec = specs.backward_spec(problem, Usage(), not grad.fast, specs.Pass())
        amax = new_amax(grad.a.data)
        product = launch(spec, *inputs, None, None, amax)[0]
        cast_for = partial(kernels.slopes.backward_spec, *grad.shape, 1 + activation.gated)
        return quantizer.launch(cast_for, (product, *kept), amax)
    spec_for = partial(specs.backward_spec, problem, usage, not grad.fast)
    *forms, sums = _with_delayed_scale(spec_for, inputs, quantizer)
    sums = add_rows(sums, usage.sums) if usage.sums else None
    return QuantizedStorage.of((None, *forms, sums), PER_TENSOR)


def plain_forward(
    x: Product, activation: Activation, keeps: bool
) -> tuple[QuantizedStorage, Tensor | None]:
    """The activation in a 16-bit GEMM's epilogue, and the product if it ``keeps`` that."""
    problem = _problem(x, x.shape[1] // (1 + activation.gated), activation)
    spec = kernels.mlp.specs.plain_forward_spec(problem, keeps)
    source, output, _ = launch(spec, x.a.data, x.b.data, None if x.bias is None else packed(x.bias))
    return QuantizedStorage(output), source


def plain_backward(
    grad: Product, source: Tensor, activation: Activation, sums: str | None, in_place: bool
) -> QuantizedStorage:
    """The activation's backward in a 16-bit GEMM's epilogue. ``sums`` is that of a ``Usage``."""
    problem, source = _problem(grad, grad.shape[1], activation), packed(source)
    spec = kernels.mlp.specs.plain_backward_spec(problem, sums is not None, in_place)
    given = [source] if in_place else []
    output, shares = given + launch(spec, grad.a.data, grad.b.data, None, source, *given)
    return QuantizedStorage(output, sums=add_rows(shares, sums) if sums else None)
