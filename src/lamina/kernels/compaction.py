"""Turn a padding mask into offsets, and move each sequence's real tokens to its front and back."""

from typing import Any

import triton
import triton.language as tl

from lamina.kernels.spec import Buffer, KernelSpec, cached_spec


@triton.jit(
    do_not_specialize=["batch", "length", "row_stride"], do_not_specialize_on_alignment=["hidden"]
)
def read_padding(
    hidden: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
) -> None:
    """The first program writes the offsets, and each other one the places of one sequence."""
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        total = batch * 0
        for first in range(0, batch, 8):
            rows = first + tl.arange(0, 8)
            counts = tl.zeros((8, 512), tl.int32)
            for start in range(0, length, 512):
                columns = start + tl.arange(0, 512)[None, :]
                at = (
                    hidden + rows[:, None].to(tl.int64) * row_stride + columns.to(tl.int64) * stride
                )
                inside = (rows[:, None] < batch) & (columns < length)
                counts += (inside & (tl.load(at, inside) == 0)).to(tl.int32)
            lengths = tl.sum(counts, 1)
            tl.store(offsets + 1 + rows, total + tl.cumsum(lengths, 0), rows < batch)
            total += tl.sum(lengths, 0)
    else:
        row, seen = tl.program_id(0).to(tl.int64) - 1, batch * 0
        for begin in range(0, length, 1024):
            index = begin + tl.arange(0, 1024)
            flags = tl.load(hidden + row * row_stride + index.to(tl.int64) * stride, index < length)
            real = (index < length) & (flags == 0)
            running = seen + tl.cumsum(real.to(tl.int32), 0)
            place = tl.where(real, running - 1, length - 1 - index + running)
            tl.store(places + row * length + index, place, index < length)
            seen += tl.sum(real.to(tl.int32), 0)


@cached_spec
def padding_spec(batch: int, length: int, row_stride: int, stride: int) -> KernelSpec:
    """Outputs: the offsets, and ``[batch, length]``, where each token goes in its sequence.

    Padding fills a sequence from its end.
    """
    outputs = Buffer((batch + 1,), "int32"), Buffer((batch, length), "int32")
    scalars = {"batch": batch, "length": length, "row_stride": row_stride, "stride": stride}
    return KernelSpec(read_padding, (batch + 1, 1, 1), outputs, scalars, {"num_warps": 4})


@triton.jit
def _copy_token(
    source: tl.tensor,
    target: tl.tensor,
    strides: tl.tuple,
    route: tl.tuple,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    if source is not None:
        source += route[0] * strides[0] + route[1] * strides[1]
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            at = source + (columns // SIZE).to(tl.int64) * strides[2] + columns % SIZE
            tl.store(
                target + route[2] * WIDTH + columns, tl.load(at, columns < WIDTH), columns < WIDTH
            )


@triton.jit(do_not_specialize=["outer", "inner"])
def move_tokens(
    places: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a_out: tl.tensor,
    b_out: tl.tensor,
    c_out: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    strides: tl.tuple,
    A_WIDTH: tl.constexpr,
    A_SIZE: tl.constexpr,
    B_WIDTH: tl.constexpr,
    B_SIZE: tl.constexpr,
    C_WIDTH: tl.constexpr,
    C_SIZE: tl.constexpr,
    SEQUENCE_FIRST: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    row, column = (tl.program_id(0) // inner).to(tl.int64), (tl.program_id(0) % inner).to(tl.int64)
    if SEQUENCE_FIRST:
        new_row, new_column = tl.load(places + column * outer + row).to(tl.int64), column
    else:
        new_row, new_column = row, tl.load(places + row * inner + column).to(tl.int64)
    if BACK:
        route = (new_row, new_column, row * inner + column)
    else:
        route = (row, column, new_row * inner + new_column)
    _copy_token(a, a_out, strides[0], route, A_WIDTH, A_SIZE)
    _copy_token(b, b_out, strides[1], route, B_WIDTH, B_SIZE)
    _copy_token(c, c_out, strides[2], route, C_WIDTH, C_SIZE)


@cached_spec
def move_spec(
    layouts: tuple[tuple[Any, Any], ...], dtype: str, sequence_first: bool, back: bool
) -> KernelSpec:
    """Move the tokens of up to three tensors ``[outer, inner, heads, size]`` or ``[outer, inner,
    width]``, whose shapes and strides are ``layouts``, to their places or ``back`` from them."""
    outer, inner = layouts[0][0][:2]
    scalars = {"outer": outer, "inner": inner, "SEQUENCE_FIRST": sequence_first, "BACK": back}
    three = (*layouts, *layouts[:1] * 2)[:3]
    scalars["strides"] = tuple((*strides[:-1], 0)[:3] for _, strides in three)
    for name, (shape, _) in zip("ABC", three, strict=True):
        heads = shape[2] if len(shape) == 4 else 1
        scalars |= {f"{name}_WIDTH": heads * shape[-1], f"{name}_SIZE": shape[-1]}
    outputs = (*[Buffer(tuple(shape), dtype) for shape, _ in layouts], None, None)[:3]
    return KernelSpec(move_tokens, (outer * inner, 1, 1), outputs, scalars, {"num_warps": 4})
