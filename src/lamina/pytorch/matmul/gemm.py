"""One GEMM as a public function, run the way that ``lamina tune`` found fastest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.common.errors import check_choice
from lamina.pytorch.matmul.dense import matmul, packed, rescale
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_TYPES = (torch.int8, *_FP8, *_FLOATS, torch.float64)
_ONES: dict[torch.device, torch.Tensor] = {}


class _Options(NamedTuple):
    dtype: torch.dtype


def gemm(
    a: torch.Tensor,
    weight: torch.Tensor,
    row_scale: torch.Tensor | None = None,
    column_scale: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """``a @ weight.T``, for ``a`` of ``[..., k]`` and ``weight`` of ``[n, k]``.

    int8 gives exact int32 sums. With a ``row_scale`` (one value for each row of ``a``) or a
    ``column_scale`` (one for each row of ``weight``) it gives their product with the sums, in
    float32. FP8 takes single values as scales, and gives bfloat16. Other types give their own, and
    have gradients. ``out_dtype`` picks another floating-point type.
    """
    _check_operands(a, weight)
    rows, columns = math.prod(a.shape[:-1]), weight.shape[0]
    _check_scale("row_scale", row_scale, a, a.shape[:-1])
    _check_scale("column_scale", column_scale, a, (columns,))
    results = _result_types(a.dtype, row_scale is not None or column_scale is not None)
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, results)
    flat = a if a.dim() == 2 else a.reshape(rows, a.shape[-1])
    dtype, inputs = out_dtype or results[0], (flat, weight, row_scale, column_scale)
    recorded = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if recorded or not a.is_cuda or is_traced(a):
        (out,) = _GEMM(_Options(dtype), *inputs)
    else:  # in decoding, the operator's wrapper would cost as much as half the GEMM
        out = _product(flat, weight, inputs[2:], dtype)
    return out if a.dim() == 2 else out.view(*a.shape[:-1], columns)


def _check_operands(a: torch.Tensor, weight: torch.Tensor) -> None:
    for name, tensor in (("a", a), ("weight", weight)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor.dtype not in _TYPES:
            raise TypeError(f"{name} is {tensor.dtype}; it must be int8, FP8 or floating-point")
    if a.dtype != weight.dtype and not (a.dtype in _FP8 and weight.dtype in _FP8):
        raise TypeError(f"a is {a.dtype} and weight is {weight.dtype}; they must have one type")
    if a.device != weight.device:
        raise ValueError(f"a is on {a.device} and weight on {weight.device}; they must be together")
    if weight.dim() != 2 or a.dim() == 0 or a.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and weight {tuple(weight.shape)}; "
            "they must be [..., k] and [n, k]"
        )


def _check_scale(
    name: str, scale: torch.Tensor | None, a: torch.Tensor, shape: Sequence[int]
) -> None:
    if scale is None:
        return
    if a.element_size() != 1:
        raise ValueError(f"{name} is for int8 and FP8, and a is {a.dtype}; leave it unset")
    if not isinstance(scale, torch.Tensor) or scale.dtype not in (*_FLOATS, torch.float64):
        found = getattr(scale, "dtype", type(scale).__name__)
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor")
    if scale.device != a.device:
        raise ValueError(f"{name} is on {scale.device}; it must be on {a.device}, as a is")
    count = math.prod(shape)
    if scale.numel() != 1 and (a.dtype in _FP8 or scale.numel() != count):
        allowed = "one value under FP8" if a.dtype in _FP8 else f"{count} values, or one"
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must hold {allowed}")
    if scale.dim() > 1:  # a transposed grid has the right count, and would scale the wrong rows
        edges = [size for size in scale.shape if size != 1]
        if len(edges) > 1 and edges != [size for size in shape if size != 1]:
            raise ValueError(
                f"{name} has shape {tuple(scale.shape)}; it must be {tuple(shape)}, or flat"
            )


def _result_types(dtype: torch.dtype, scaled: bool) -> Sequence[torch.dtype]:
    """The default comes first."""
    if dtype == torch.int8:
        return _FLOATS[::-1] if scaled else (torch.int32, *_FLOATS)
    if dtype in _FP8:
        return _FLOATS
    return (dtype, torch.float32) if dtype in _FLOATS[:2] else (dtype,)


def _padded(matrix: torch.Tensor, pad_rows: bool) -> torch.Tensor:
    """An 8-bit matrix as the GPU's kernels take it."""
    rows, columns = -matrix.shape[0] % 16 if pad_rows else 0, -matrix.shape[1] % 16
    if rows or columns:
        raw = torch.nn.functional.pad(matrix.view(torch.int8), (0, columns, 0, rows))
        matrix = raw.view(matrix.dtype)
    return packed(matrix)


def _factor(scale: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    if scale is not None:
        return (
            scale
            if scale.shape == (1,) and scale.dtype is torch.float32
            else scale.float().reshape(1)
        )
    if device not in _ONES:  # kept, because filling it would cost as much as a small GEMM
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return torch.ones(1, dtype=torch.float32, device=device)
        _ONES[device] = torch.tensor([1.0], dtype=torch.float32, device=device)
    return _ONES[device]


def _int8(a: Any, weight: Any, scales: Tensors, dtype: torch.dtype) -> torch.Tensor:
    m, n = a.shape[0], weight.shape[0]
    a, weight = _padded(a, False), _padded(weight, True)
    sums = matmul(Operand(a), Operand(weight), (m, weight.shape[0]), torch.int32)
    if weight.shape[0] != n:
        sums = sums[:, :n].clone(memory_format=torch.contiguous_format)
    if dtype is torch.int32:
        return sums
    rows, columns = (
        scale if scale is None else scale.float().reshape(-1).expand(count).contiguous()
        for scale, count in zip(scales, (m, n), strict=True)
    )
    return rescale(sums, rows, columns, dtype)


def _product(a: Any, weight: Any, scales: Tensors, dtype: torch.dtype) -> torch.Tensor:
    if a.dtype is torch.int8:
        return _int8(a, weight, scales, dtype)
    shape = a.shape[0], weight.shape[0]
    if a.dtype not in _FP8:
        return matmul(Operand(a), Operand(weight), shape, dtype)
    left = Operand(_padded(a, False), _factor(scales[0], a.device))
    right = Operand(_padded(weight, True), _factor(scales[1], a.device))
    return matmul(left, right, shape, dtype, fast_accumulation=True)


def _forward(options: _Options, inputs: Tensors, needs: Sequence[bool], local: Any) -> Any:
    a, weight, *scales = inputs
    if a.is_meta:
        return _fake_forward(options, inputs, needs, local)
    return (_product(a, weight, scales, options.dtype),), (a, weight)


def _fake_forward(options: _Options, inputs: Tensors, needs: Sequence[bool], local: Any) -> Any:
    a, weight = inputs[:2]
    return (a.new_empty((a.shape[0], weight.shape[0]), dtype=options.dtype),), (a, weight)


def _backward(
    options: _Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
) -> Tensors:
    a, weight = saved
    if a.element_size() == 1:
        raise NotImplementedError(f"gemm has no gradient for {a.dtype}; train with te.Linear")
    grad = grads[0].to(a.dtype)
    da = dweight = None
    if needs[0]:
        da = matmul(Operand(grad), Operand(weight.t()), tuple(a.shape), a.dtype)
    if needs[1]:
        dweight = matmul(Operand(grad.t()), Operand(a.t()), tuple(weight.shape), a.dtype)
    return da, dweight, None, None


def _fake_backward(
    options: _Options, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
) -> Tensors:
    wanted = zip(saved, needs, strict=False)
    return *(t.new_empty(t.shape) if need else None for t, need in wanted), None, None


_GEMM = Operator("gemm", _Options, _forward, _backward, fakes=(_fake_forward, _fake_backward))
