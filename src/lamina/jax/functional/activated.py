"""A GEMM and the activation after it, or that activation's backward: one kernel where that pays."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lamina.common.formats import PER_TENSOR, QuantFormat, Usage
from lamina.common.gemm_problem import DEEPEST
from lamina.common.prologue import Activation
from lamina.jax import bridge
from lamina.jax.functional.scaling import GRADIENT, INPUT
from lamina.jax.functional.writer import Writer, marked
from lamina.jax.primitives import reference
from lamina.jax.primitives.dispatch import KERNELS, compute, matmul
from lamina.jax.primitives.storage import Epilogue, Operand, QuantizedStorage, Quantizer, Slopes
from lamina.jax.primitives.trial import noise, passes
from lamina.planning.mlp import Keeps, epilogue_pays


class Product(NamedTuple):
    """The arguments of a :func:`~lamina.jax.primitives.dispatch.matmul` that has not run yet."""

    a: Operand
    b: Operand
    shape: tuple[int, int]
    dtype: str
    fast: bool
    bias: Array | None = None
    names: tuple[str, ...] = ()
    """What the policies of ``jax.checkpoint`` call its result, or else that of its epilogue."""

    def run(self, addend: Array | None = None) -> Array:
        """Multiply."""
        sides = self.a, self.b, self.shape, self.dtype
        y: Array = marked(matmul(*sides, self.fast, self.bias, addend), *self.names)
        return y


def activated(
    x: Product | Array, activation: Activation, writer: Writer, usage: Usage, keeps: Keeps
) -> tuple[QuantizedStorage, Any]:
    """Write the activation of ``x``, and give what it ``keeps``."""
    slopes, fmt = keeps == "slopes", usage.format
    if isinstance(x, Product):
        one_scale = fmt is not None and fmt.emitted and not fmt.blocked and usage.plain is None
        epilogue = Epilogue(activation, x.shape[0], x.dtype, x.fast, usage, slopes)
        if keeps != "product" and x.fast and one_scale and _fuses(False, x, epilogue, writer):
            stored = _forward(x, epilogue, writer)
            return stored, stored.slopes
        x = x.run()
    producer = reference.activate_with_slopes if slopes else reference.activate
    stored = writer.write(INPUT, usage, producer, activation, x)
    return stored, stored.slopes if slopes else x


def activated_backward(
    grad: Product | Array, kept: Any, activation: Activation, writer: Writer, usage: Usage
) -> QuantizedStorage:
    """Write the gradient of the activation's input."""
    slopes = isinstance(kept, Slopes)
    if isinstance(grad, Product):
        epilogue = Epilogue(activation, grad.shape[0], grad.dtype, grad.fast, usage, slopes)
        if slopes and _is_delayed(writer, GRADIENT, usage) and _fuses(True, grad, epilogue, writer):
            return writer.write(
                GRADIENT, usage, reference.multiply_slopes, epilogue, *grad[:2], kept
            )
        grad = grad.run()
    producer = reference.slopes_backward if slopes else reference.activate_backward
    return writer.write(GRADIENT, usage, producer, activation, grad, kept)


def _is_delayed(writer: Writer, slot: int, usage: Usage) -> bool:
    """Whether an epilogue can cast, without knowing the whole result."""
    fmt = usage.format
    return writer.delayed_scale(slot) is not None and bool(fmt and fmt == QuantFormat(fmt.dtype))


def _forward(x: Product, epilogue: Epilogue, writer: Writer) -> QuantizedStorage:
    """Under current scaling the epilogue finds the amax, and the cast is a pass of its own."""
    usage, producer = epilogue.usage, reference.multiply_activate
    arrays = x.a, x.b, None if x.bias is None else x.bias.astype(x.dtype)
    if _is_delayed(writer, INPUT, usage):
        stored = writer.write(INPUT, usage, producer, epilogue, *arrays)
    else:
        first = Usage(x.dtype)
        options = epilogue._replace(usage=first), Quantizer(first, True)
        found = compute(producer, options, (None, None), *arrays)
        stored = writer.write(INPUT, usage, reference.cast, x.dtype, found.plain, amax=found.amax)
        stored = stored._replace(slopes=found.slopes)
    stored = marked(stored, *x.names)
    return stored


def _fuses(backward: bool, x: Product, epilogue: Epilogue, writer: Writer) -> bool:
    """Only FP8 factors with one scale each get an epilogue."""
    facts, sides, depth = bridge.gpu(), (x.a, x.b), x.a.data.shape[1]
    if facts is None or facts.no_fp8 or (facts.capability, facts.platform) != ((9, 0), "cuda"):
        return False
    types = tuple(side.data.dtype.name for side in sides)
    one_scale = all(side.scale is not None and side.block == PER_TENSOR for side in sides)
    if not one_scale or "e4m3" not in types[1]:
        return False
    width = x.shape[1] // (1 + (epilogue.activation.gated and not backward))
    if jnp.dtype(x.dtype).itemsize != 2 or depth > DEEPEST or not KERNELS.value:
        return False
    if not epilogue_pays(x.shape, depth, width, facts.processors):
        return False
    delayed = backward or _is_delayed(writer, INPUT, epilogue.usage)
    case = backward, epilogue._replace(rows=200), types, delayed, x.bias is not None
    return passes("MLP's fused GEMM", _try, case)


def _try(case: tuple[bool, Epilogue, tuple[str, ...], bool, bool], kernels: bool) -> Any:
    """Sums of small whole numbers are exact on both sides."""
    (backward, epilogue, types, delayed, biased), width = case, 384
    activation, rows, dtype, fast, usage, _ = epilogue
    total = width * (1 + activation.gated)
    shape, scale = (rows, width if backward else total), jnp.full(1, 0.125, jnp.float32)
    *sides, bias, x = noise(dtype, *((n, 272) for n in shape), (total,), (rows, total))
    a, b = (
        Operand(jnp.pad(side.round(), [(0, -len(side) % 16), (0, 0)]).astype(kind), scale)
        for side, kind in zip(sides, types, strict=True)
    )
    writer = Writer(dtype, scales=jnp.full(3, 7, jnp.float32) if delayed else None)
    with KERNELS(kernels):
        if backward:
            kept = reference.activate_with_slopes(activation, Quantizer(Usage()), None, x).slopes
            return writer.write(GRADIENT, usage, reference.multiply_slopes, epilogue, a, b, kept)
        stored = _forward(
            Product(a, b, shape, dtype, fast, bias if biased else None), epilogue, writer
        )
    return stored._replace(slopes=None), stored.slopes and reference.decoded(stored.slopes)
