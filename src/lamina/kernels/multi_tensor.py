"""Kernels that work on many tensors in one launch, through a table on the device.

The table is int64 ``[2 + lists, count]``: each tensor's first chunk, its number of elements, and
its address in each list. A program takes one chunk. A whole chunk of aligned tensors moves in
vectors; any other goes in masked pieces.
"""

from typing import Any

import triton
import triton.language as tl

from lamina.kernels.quantize.emit import LARGEST
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec

SCALE_CHUNK, NORM_CHUNK = 8192, 16384
PIECE = tl.constexpr(512)
WORDS = 128
"""The entries of a table that one launch writes."""


def element_type(name: str | None) -> Any:
    """Triton's type of this name."""
    return name and (tl.float8e4nv if name == "float8_e4m3fn" else getattr(tl, name))


@triton.jit(do_not_specialize=["start"])
def write_table(table: tl.tensor, words: tl.tuple, start: tl.tensor, WORDS: tl.constexpr) -> None:
    for n in tl.static_range(WORDS):
        tl.store(table + start + n, words[n])


@cached_spec
def write_table_spec(start: int) -> KernelSpec:
    """The entries travel as arguments, so a CUDA graph that captures this needs no host memory."""
    return KernelSpec(write_table, (1, 1, 1), (), {"start": start, "WORDS": WORDS})


@triton.jit
def locate(
    table: tl.tensor, count: tl.tensor, LISTS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """This program's tensor, its chunk's first element and size, and whether that is whole."""
    chunk = tl.program_id(0)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(table + middle) <= chunk
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    start = (chunk - tl.load(table + low)) * CHUNK
    size = tl.minimum(tl.load(table + count + low) - start, CHUNK).to(tl.int32)
    addresses = start * 0
    for n in tl.static_range(LISTS):
        addresses |= tl.load(table + (2 + n) * count + low)
    return low, start, size, (size == CHUNK) & (addresses % 16 == 0)


@triton.jit
def _pointers(
    place: tl.tuple, mask: tl.tensor, LIST: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    entry, count, offsets = place
    base = tl.load(entry + (2 + LIST) * count).to(tl.pointer_type(TYPE))
    if mask is None:  # four elements a thread in every type, so that none changes threads
        base = tl.multiple_of(base, TYPE.primitive_bitwidth // 2)
    return base + offsets


@triton.jit
def read(place: tl.tuple, mask: tl.tensor, LIST: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """``place`` is the tensor's column of the table, the number of tensors, and the offsets."""
    if mask is None:
        values = tl.load(_pointers(place, mask, LIST, TYPE))
    else:
        values = tl.load(_pointers(place, mask, LIST, TYPE), mask, 0.0)
    return values


@triton.jit
def write(
    place: tl.tuple, mask: tl.tensor, values: tl.tensor, LIST: tl.constexpr, TYPE: tl.constexpr
) -> None:
    """The reverse of :func:`read`."""
    tl.store(_pointers(place, mask, LIST, TYPE), values.to(TYPE), mask)


@triton.jit
def _scale_block(
    place: tl.tuple,
    mask: tl.tensor,
    flag: tl.tensor,
    factor: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    values = read(place, mask, 0, SOURCE).to(tl.float32)
    entry, count, _ = place  # clipping multiplies in place by 1, unless the norm is too large
    apart = tl.load(entry + 2 * count) != tl.load(entry + 3 * count)
    if SOURCE != TARGET or (factor != 1) | apart:
        write(place, mask, values * factor, 1, TARGET)
    if tl.min((tl.abs(values) <= LARGEST).to(tl.int32)) == 0:
        tl.store(flag, 1)


@triton.jit(do_not_specialize=["count"])
def scale_tensors(
    table: tl.tensor,
    flag: tl.tensor,
    factor_at: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    tensor, start, size, whole = locate(table, count, 2, CHUNK)
    if factor_at is not None:
        factor = tl.load(factor_at)
    if whole:
        place = table + tensor, count, start + tl.arange(0, CHUNK)
        _scale_block(place, None, flag, factor, SOURCE, TARGET)
    else:
        for first in range(0, size, PIECE):
            at = first + tl.arange(0, PIECE)
            piece = table + tensor, count, start + at
            _scale_block(piece, at < size, flag, factor, SOURCE, TARGET)


def scale_spec(count: int, chunks: int, source: str, target: str, factor: float) -> KernelSpec:
    """Inputs: the table, the flag of non-finite values, and a factor that replaces ``factor``."""
    types = {"SOURCE": element_type(source), "TARGET": element_type(target)}
    scalars = {"count": count, "factor": factor, **types, "CHUNK": SCALE_CHUNK}
    return KernelSpec(scale_tensors, (chunks, 1, 1), (), scalars, {"num_warps": 8})


@triton.jit
def _sum_of_squares(
    place: tl.tuple, mask: tl.tensor, factor: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    values = read(place, mask, 0, TYPE).to(tl.float32) * factor
    return tl.sum(values * values)


@triton.jit(do_not_specialize=["count"])
def chunk_norms(
    table: tl.tensor,
    flag: tl.tensor,
    factor_at: tl.tensor,
    norms: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    tensor, start, size, whole = locate(table, count, 1, CHUNK)
    factor, total = tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32)
    if factor_at is not None:
        factor = tl.load(factor_at)
    if whole:
        place = table + tensor, count, start + tl.arange(0, CHUNK)
        total = _sum_of_squares(place, None, factor, TYPE)
    else:
        for first in range(0, size, 4 * PIECE):
            at = first + tl.arange(0, 4 * PIECE)
            total += _sum_of_squares((table + tensor, count, start + at), at < size, factor, TYPE)
    tl.store(norms + tl.program_id(0), tl.sqrt_rn(total))
    if (total > LARGEST) | (total != total):
        tl.store(flag, 1)


@cached_spec
def chunk_norms_spec(count: int, chunks: int, dtype: str) -> KernelSpec:
    """Inputs as for :func:`scale_spec`. The output is each chunk's norm."""
    scalars = {"count": count, "TYPE": element_type(dtype), "CHUNK": NORM_CHUNK}
    outputs = (Buffer((chunks,), "float32"),)
    return KernelSpec(chunk_norms, (chunks, 1, 1), outputs, scalars, {"num_warps": 8})


@triton.jit(do_not_specialize=["count"])
def tensor_norms(
    table: tl.tensor, parts: tl.tensor, norms: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> None:
    tensor = tl.program_id(0)
    parts += tl.load(table + tensor)
    chunks = tl.cdiv(tl.load(table + count + tensor), CHUNK).to(tl.int32)
    squares = tl.zeros((PIECE,), tl.float32)
    for first in range(0, chunks, PIECE):
        at = first + tl.arange(0, PIECE)
        part = tl.load(parts + at, at < chunks, 0.0)
        squares += part * part
    tl.store(norms + tensor, tl.sqrt_rn(tl.sum(squares)))


@cached_spec
def tensor_norms_spec(count: int) -> KernelSpec:
    """From the table and the chunks' norms to each tensor's."""
    scalars = {"count": count, "CHUNK": NORM_CHUNK}
    return KernelSpec(tensor_norms, (count, 1, 1), (Buffer((count,), "float32"),), scalars)
