"""The GEMM behind every layer."""

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.formats import PER_TENSOR, ROW_BLOCKS, SQUARE_BLOCKS
from lamina.common.gemm_problem import DEEPEST, reduction_slices
from lamina.kernels.spec import Buffer, round_up
from lamina.pytorch.matmul import block_scaled, reference
from lamina.pytorch.matmul.routes import ROUTES
from lamina.pytorch.quantization.registry import quantizer_of
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities, runs_kernels
from lamina.pytorch.runtime.dry_run import for_other_lengths
from lamina.pytorch.runtime.launch import launch, new_buffer
from lamina.pytorch.runtime.replay import allocate

_BLOCK_PAIRS = {(ROW_BLOCKS, SQUARE_BLOCKS), (SQUARE_BLOCKS, ROW_BLOCKS), (ROW_BLOCKS, ROW_BLOCKS)}
_INT32_DEPTH = 2**31 // 128**2
"""The shortest int8 reduction whose sum may not fit in int32."""
_HAS_BLOCK_SCALING = tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2])) >= (12, 9)


def matmul(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: torch.dtype,
    *,
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> torch.Tensor:
    """``a @ b.T + bias + addend``, as a contiguous matrix of ``shape`` and ``dtype``.

    ``shape`` leaves out the padding of FP8 operands. Both operands are FP8, or both have one
    high-precision type; ``dtype`` may be float32 for 16-bit operands. ``bias`` and ``addend`` have
    ``dtype`` and any strides. The result goes to ``out`` if that is given, which may be ``addend``.
    FP8 scales should be aligned to 16 bytes: others cost a copy. int8 operands, padded like FP8
    ones and aligned, give int32 and take neither bias nor addend.
    """
    x = a.data
    if x.dtype is torch.int8 and not isinstance(x, FakeTensor) and x.shape[1] >= _INT32_DEPTH:
        return _without_overflow(x, b.data, shape, out)
    on_gpu = x.is_cuda or (x.is_meta and runs_kernels(x))  # the latter in a dry run
    if not on_gpu or isinstance(x, FakeTensor) or x.dtype is torch.float64:
        return reference.matmul(a, b, shape, dtype, bias, addend, out)
    device, k = x.device, x.shape[1]
    if not k or 0 in shape:
        return _finish(x.new_zeros(shape, dtype=dtype), shape, dtype, bias, addend, out)
    if (index := device.index) is not None and torch._C._cuda_getDevice() != index:
        with torch.cuda.device(device):
            options = {"bias": bias, "addend": addend, "out": out}
            return matmul(a, b, shape, dtype, **options, fast_accumulation=fast_accumulation)
    if a.scale is None:
        return _multiply(a, b, shape, dtype, bias, addend, out, False)
    if a.scale.dtype is torch.uint8 and a.block[1] == b.block[1] and runs_kernels(x):
        return _microscaled(a, b, shape, dtype, bias, addend, out)
    if not _is_native(a, b, device):
        return _emulate(a, b, shape, dtype, bias, addend, out)
    a, b = _aligned(a), _aligned(b)
    if a.block != PER_TENSOR:  # the scales' layout fixes the sizes
        padded, fast_accumulation = (x.shape[0], b.data.shape[0]), False
    else:
        padded = shape[0], round_up(shape[1], 16)
    if k > DEEPEST and a.block == PER_TENSOR:
        product = _in_slices(a, b, padded, fast_accumulation)
        return _finish(product, shape, dtype, bias, addend, out)
    wide = dtype if bias is None and addend is None else torch.float32
    # cuBLASLt has no float32 bias for FP8 operands.
    if padded == shape and (bias is None or dtype is not torch.float32):
        if index is None and a.block != PER_TENSOR:
            with for_other_lengths():  # whose rows are padded
                _finish(x.new_empty(shape, dtype=wide), shape, dtype, bias, addend, out)
        return _multiply(a, b, shape, dtype, bias, addend, out, fast_accumulation)
    product = _multiply(a, b, padded, wide, None, None, None, fast_accumulation)
    return _finish(product, shape, dtype, bias, addend, out)


def rescale(
    sums: torch.Tensor, rows: torch.Tensor | None, columns: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Contiguous int32 ``sums`` times float32 factors for each row and column, as ``dtype``."""
    if not runs_kernels(sums):
        return reference.rescale(sums, rows, columns, dtype)
    from lamina.kernels.split_k import finish_spec

    out = torch.empty_like(sums, dtype=dtype)
    launch(finish_spec(*sums.shape, 1, True), sums, rows, columns, None, None, out)
    return out


def _multiply(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    out: torch.Tensor | None,
    fast_accumulation: bool,
) -> torch.Tensor:
    x, weight = a.data, b.data
    if (index := x.get_device()) < 0:  # a dry run
        return x.new_empty(shape, dtype=dtype) if out is None else out
    route = ROUTES.find(
        index,
        shape,
        x.shape[1],
        (x.dtype, a.block, x.stride()),
        (weight.dtype, b.block, weight.stride()),
        dtype,
        fast_accumulation,
        bias is not None,
        addend is not None,
    )
    direct = out is not None and out.is_contiguous() and not out.data_ptr() & 15
    result = out if direct and out is not None else allocate(shape, (shape[1], 1), dtype)
    bias = bias if bias is None else packed(bias)
    route(a, b, result, bias, addend if addend is None else packed(addend))
    return result if direct or out is None else out.copy_(result)


def _in_slices(a: Operand, b: Operand, shape: tuple[int, int], fast: bool) -> torch.Tensor:
    """The float32 product, a slice of the reduction at a time.

    Over 163,840 tokens at once, cuBLASLt's FP8 weight gradients take up to 1.6 times as long.
    """
    total = None
    for part in reduction_slices(a.data.shape[1]):
        left, right = (side._replace(data=side.data[:, part]) for side in (a, b))
        total = _multiply(left, right, shape, torch.float32, None, total, total, fast)
    assert total is not None
    return total


def _without_overflow(
    x: torch.Tensor, weight: torch.Tensor, shape: tuple[int, int], out: torch.Tensor | None
) -> torch.Tensor:
    """The int32 product of a very long reduction, which is added up in int64 and checked."""
    total = x.new_zeros(shape, dtype=torch.int64)
    for sides in zip(x.split(DEEPEST, 1), weight.split(DEEPEST, 1), strict=True):
        total += matmul(Operand(packed(sides[0])), Operand(packed(sides[1])), shape, torch.int32)
    sums = total.int() if out is None else out.copy_(total)
    if not torch.equal(sums.long(), total):
        raise OverflowError(
            f"a sum of {x.shape[1]} int8 products does not fit in int32; "
            f"multiply at most {_INT32_DEPTH - 16} columns at a time"
        )
    return sums


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor`` if it is contiguous and aligned, and otherwise such a copy."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _aligned(operand: Operand) -> Operand:
    data, scale, block = operand
    assert scale is not None
    if (data.data_ptr() | scale.data_ptr()) & 15:
        return Operand(packed(data), packed(scale), block)
    return operand


def _is_native(a: Operand, b: Operand, device: torch.device) -> bool:
    """Whether the GPU's FP8 units can multiply these operands."""
    facts = capabilities(device)
    if facts.no_fp8 or a.data.dtype is b.data.dtype is torch.float8_e5m2:
        return False
    if a.block == PER_TENSOR and b.block == PER_TENSOR:
        return True
    pair_exists = (a.block, b.block) in _BLOCK_PAIRS
    return pair_exists and facts.capability == (9, 0) and _HAS_BLOCK_SCALING


def _emulate(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    if a.block != PER_TENSOR or b.block != PER_TENSOR:  # only float32 holds the scaled values
        return reference.matmul(a, b, shape, dtype, bias, addend, out)
    # Every FP8 value is also a float16 value. The scales' product could leave float32's range.
    x, weight = Operand(a.data[: shape[0]].half()), Operand(b.data.half())
    product = matmul(x, weight, (shape[0], b.data.shape[0]), torch.float32)
    assert a.scale is not None and b.scale is not None
    return _finish(product.mul_(a.scale).mul_(b.scale), shape, dtype, bias, addend, out)


def _microscaled(
    a: Operand,
    b: Operand,
    shape: tuple[int, int],
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """MXFP8 or NVFP4. Where no tensor core takes them, bfloat16 holds their values exactly."""
    from lamina.kernels.split_k import finish_spec

    if block_scaled.is_usable(a, b):
        alone = bias is None and addend is None and out is None
        product, rows, columns = block_scaled.product(a, b, shape, dtype if alone else None)
        if alone and rows is None and product.dtype is dtype:
            return product
    else:
        decode = quantizer_of(a).decode
        (x, rows), (weight, columns) = decode(a, shape[0]), decode(b, shape[1])
        sides = Operand(x), Operand(weight)
        if rows is None and dtype in (torch.bfloat16, torch.float32):
            return matmul(*sides, shape, dtype, bias=bias, addend=addend, out=out)
        product = matmul(*sides, shape, torch.float32)
        del x, weight, sides
    result = out
    if result is None or not result.is_contiguous():
        result = new_buffer(Buffer(shape, DTYPE_NAMES[dtype]), product.device)
    terms = [None if term is None else packed(term) for term in (bias, addend)]
    launch(finish_spec(*shape, 1, True), product, rows, columns, *terms, result)
    return result if out is None or out is result else out.copy_(result)


def _finish(
    product: torch.Tensor,
    shape: tuple[int, int],
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Cut ``shape`` out of a contiguous, padded ``product``; then add, and round once."""
    result = out
    if result is None or not result.is_contiguous():
        result = new_buffer(Buffer(shape, DTYPE_NAMES[dtype]), product.device)
    terms = [None if term is None else packed(term) for term in (bias, addend)]
    if runs_kernels(product):
        from lamina.kernels.split_k import trim_spec

        launch(trim_spec(*shape, product.shape[1]), product, None, None, *terms, result)
    else:
        corner = product[: shape[0], : shape[1]]
        result.copy_(sum((term.float() for term in terms if term is not None), corner))
    return result if out is None or out is result else out.copy_(result)
