"""Launches of the kernels, with their views of memory."""

from typing import Any, NamedTuple

from lamina.common.formats import FP8_MAX, Usage
from lamina.common.prologue import Activation
from lamina.kernels.activation import activation_scalars
from lamina.kernels.attention.hopper.shim import TensorDescriptor, gl
from lamina.kernels.mlp.backward import gemm_slopes_backward
from lamina.kernels.mlp.forward import gemm_activation
from lamina.kernels.mlp.plain import gemm_plain_activation
from lamina.kernels.slopes import slope_buffers
from lamina.kernels.spec import Buffer, KernelSpec, TensorMap, cached_spec, ceil_div

# Four warpgroups start with equal shares of the registers, and then trade them.
_OPTIONS = {"num_warps": 4, "maxnreg": 128}
_BAND_BYTES = 16 << 20
"""So much of the first factor stays in L2 while its rows go through the columns together."""


class Problem(NamedTuple):
    """A product beside an activation. FP8 factors are contiguous along ``depth``."""

    num_rows: int
    width: int
    """That of the activation's output: a multiple of 128."""
    depth: int
    dtype: str
    """What the product is rounded to, as it would be if it were stored."""
    activation: Activation
    processors: int


class Pass(NamedTuple):
    """Where a launch finds its delayed scale and records its amax."""

    slot: int = 0
    amax_slot: int = 0
    seldom: bool = False
    """Whether it only finds the amax, and only if there is no delayed scale."""


def _view(shape: tuple[int, ...], box: tuple[int, int] = (64, 64), bits: int = 8) -> TensorMap:
    layout = gl.NVMMASharedLayout(min(box[1] * bits // 8, 128), bits, rank=2)
    fields = {"shape": [*shape], "strides": [shape[1], 1], "block_shape": [*box], "layout": layout}
    return TensorMap(TensorDescriptor, fields)


def _sizes(problem: Problem, itemsize: int) -> dict[str, int]:
    row_bytes = problem.depth * itemsize
    return {
        "num_rows": problem.num_rows,
        "width": problem.width,
        "steps": ceil_div(row_bytes, 128),
        "band": min(ceil_div(_BAND_BYTES, 128 * row_bytes), 16),
    }


def _spec(
    kernel: Any,
    problem: Problem,
    columns: tuple[int, int],
    usage: Usage,
    step: Pass,
    more: tuple[Buffer | None, ...],
    maps: dict[str, TensorMap],
    scalars: dict[str, Any],
) -> KernelSpec:
    """``columns`` are the product's and the result's.

    The outputs are the result and its inverse scale, the same for its transpose, and ``more``.
    """
    fmt, shape = usage.format, (problem.num_rows, columns[1])
    outputs: list[Any] = [Buffer(shape, problem.dtype), None, None, None]
    if fmt is not None:
        inverse = Buffer((1,), "float32")
        outputs[:2] = Buffer(fmt.data_shape(*shape), fmt.dtype), inverse
        if usage.columnwise:
            outputs[2:] = Buffer(fmt.data_shape(*shape[::-1]), fmt.dtype), inverse
            maps["transposed"] = _view(outputs[2].shape)
    maps["a"] = _view((problem.num_rows, problem.depth), (128, 128))
    maps["b"] = _view((columns[0], problem.depth), (128, 128))
    maps["output"] = _view(outputs[0].shape, bits=8 if fmt else 16)
    scalars = scalars | {
        **_sizes(problem, 1),
        "slot": step.slot,
        "amax_slot": step.amax_slot,
        "seldom": int(step.seldom),
        "top": FP8_MAX[fmt.dtype] if fmt else 0.0,
        "DTYPE": getattr(gl, problem.dtype),
    }
    return KernelSpec(
        kernel, (problem.processors, 1, 1), (*outputs, *more), scalars, _OPTIONS, maps
    )


@cached_spec
def forward_spec(problem: Problem, usage: Usage, slopes: bool, step: Pass) -> KernelSpec:
    """The activation, in high precision if ``usage`` has no format; and perhaps its slopes."""
    rows, total = problem.num_rows, problem.width * (1 + problem.activation.gated)
    more = slope_buffers(rows, total) if slopes else (None, None)
    maps = {"slopes": _view((rows, total))} if slopes else {}
    scalars, columns = activation_scalars(problem.activation), (total, problem.width)
    return _spec(gemm_activation, problem, columns, usage, step, more, maps, scalars)


@cached_spec
def backward_spec(problem: Problem, usage: Usage, precise: bool, step: Pass) -> KernelSpec:
    """The gradient of the activation's input in FP8, and perhaps each 64 rows' column sums.

    If ``usage`` has no format, the result is the product, and the amax still that gradient's.
    """
    rows, parts = problem.num_rows, 1 + problem.activation.gated
    total, scalars = problem.width * parts, {"PARTS": parts, "PRECISE": precise}
    sums = Buffer((ceil_div(rows, 64), total), "float32") if usage.sums else None
    maps = {"slopes": _view((rows, total))}
    columns = problem.width, total if usage.format else problem.width
    return _spec(gemm_slopes_backward, problem, columns, usage, step, (sums,), maps, scalars)


def _plain_spec(
    problem: Problem, backward: bool, outputs: tuple[Buffer | None, ...], maps: dict[str, TensorMap]
) -> KernelSpec:
    maps["a"] = _view((problem.num_rows, problem.depth), (128, 64), 16)
    scalars = {**_sizes(problem, 2), **activation_scalars(problem.activation), "BACKWARD": backward}
    grid, options = (problem.processors, 1, 1), {"num_warps": 4, "maxnreg": 168}
    return KernelSpec(gemm_plain_activation, grid, outputs, scalars, options, maps)


@cached_spec
def plain_forward_spec(problem: Problem, keeps: bool) -> KernelSpec:
    """From 16-bit factors and a bias: the product if it ``keeps`` that, and its activation."""
    rows, total = problem.num_rows, problem.width * (1 + problem.activation.gated)
    source, output = (Buffer((rows, n), problem.dtype) for n in (total, problem.width))
    maps = {
        "b": _view((total, problem.depth), (128, 64), 16),
        "output": _view(output.shape, bits=16),
    }
    if keeps:
        maps["source"] = _view(source.shape, bits=16)
    return _plain_spec(problem, False, (source if keeps else None, output, None), maps)


@cached_spec
def plain_backward_spec(problem: Problem, sums: bool, in_place: bool) -> KernelSpec:
    """The gradient of the activation's input, and perhaps each 64 rows' column sums.

    The weight is ``[depth, width]``. With ``in_place``, the gradient's memory is one more input.
    """
    shape = problem.num_rows, problem.width * (1 + problem.activation.gated)
    partial = Buffer((ceil_div(shape[0], 64), shape[1]), "float32") if sums else None
    whole, weight = _view(shape, bits=16), _view((problem.depth, problem.width), (64, 256), 16)
    outputs = (partial,) if in_place else (Buffer(shape, problem.dtype), partial)
    return _plain_spec(problem, True, outputs, {"b": weight, "source": whole, "output": whole})
