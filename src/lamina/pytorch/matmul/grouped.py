"""The casts and GEMMs of a linear layer, each in one launch for all experts."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.formats import BLOCK, PER_TENSOR, QuantFormat, Usage, expert_tiles
from lamina.common.prologue import Activation
from lamina.kernels.spec import Buffer
from lamina.pytorch.matmul.dense import packed
from lamina.pytorch.quantization.delayed.state import FORWARD_SLOTS
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.quantizer import Quantizer, new_amax
from lamina.pytorch.quantization.storage import Operand, QuantizedStorage
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch, new_buffer

Matrices = Tensor | Sequence[Tensor]
"""One for each expert: a stack, or tensors of their own."""


class Located(NamedTuple):
    """Matrices as :func:`locate` found them."""

    lowest: Tensor
    offsets: Tensor


class Rows(NamedTuple):
    """A matrix that a cast computes as it goes: ``x`` itself, unless more fields are set."""

    x: Tensor
    origins: Tensor | None = None
    """With these, each row is a copy of a token, as in :mod:`lamina.pytorch.moe.routing`."""
    slots: int = 0
    weights: Tensor | None = None
    source: Tensor | None = None
    """With this, the matrix is its gradient, and ``x`` that of its ``activation``."""
    activation: Activation | None = None
    """Without ``source``, the matrix is the activation of ``x``, times a weight for each row."""


class Grouped:
    """The experts that share ``rows`` rows as :meth:`plan` said. The counts stay on the device.

    Weights are ``[outputs, inputs]``, unless they are stored ``transposed``.
    """

    keeps_offsets = False
    """Whether tables of addresses may outlast the call. Compiled code may own the memory pool."""

    def __init__(
        self, table: Tensor, experts: int, rows: int, q: GemmQuantizers, transposed: bool = False
    ) -> None:
        self.table, self.experts, self.tiles = table, experts, expert_tiles(rows, experts)
        self.q, self.transposed = q, transposed

    @staticmethod
    def plan(counts: Tensor, rows: int) -> Tensor:
        """The table for experts that have so many rows each."""
        spec = kernels.experts.tables.table_spec(rows, counts.shape[0])
        return launch(spec, counts.contiguous())[0]

    @staticmethod
    def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a result, on the device of ``like``."""
        return new_buffer(Buffer(shape, DTYPE_NAMES[dtype]), like.device)

    def cast_rows(self, rows: Rows, quantizer: Quantizer, step: int) -> QuantizedStorage:
        """The forms that expert 0's ``quantizer`` asks for. ``step`` separates the slots.

        A plain copy is ``rows.x`` itself.
        """
        x, origins, slots, weights, source, activation = rows
        usage, scales, measured = quantizer.usage._replace(plain=None), quantizer.scales, None
        if usage.format is None and usage.sums is None:
            return QuantizedStorage(x)
        inputs = [
            t if t is None else t.contiguous() for t in (x, self.table, origins, weights, source)
        ]
        problem = self.tiles, x.shape[1], DTYPE_NAMES[self.q.dtype], slots, activation
        options = quantizer.slot, step, activation is not None and source is None

        def run(usage: Usage, amax: Tensor | None) -> list[Any]:
            spec = kernels.experts.cast.rows_spec(*problem, usage, *options)
            return launch(spec, *inputs, scales, measured, amax)

        if quantizer.measures:
            measured = new_amax(x, self.experts)
            run(Usage(seldom=scales is not None), None)
        _, *forms, sums = run(usage, quantizer.amax)
        if sums is not None:
            spec = kernels.experts.cast.sums_spec(*sums.shape, self.experts, usage.sums)
            (sums,) = launch(spec, sums, self.table)
        return _storage((x if quantizer.usage.plain else None, *forms, sums), usage)

    def cast_weights(self, weights: Matrices, quantizer: Quantizer) -> QuantizedStorage:
        """A stack of each form, in FP8 of ``[outputs, inputs]``. A plain one may be ``weights``."""
        usage, first = quantizer.usage, weights[0]
        if usage.format is None and first.dtype is self.q.dtype:
            return QuantizedStorage(weights)
        if self.transposed:
            usage = usage._replace(rowwise=usage.columnwise, columnwise=usage.rowwise)
        finished = measured = None
        if quantizer.measures:
            measured = new_amax(first, self.experts)
            finished = new_buffer(Buffer((self.experts,), "int32", zeroed=True), first.device)
        plain, *forms, _ = self._cast(
            weights, usage, quantizer.slot, finished, measured, quantizer.amax
        )
        return _storage(
            (plain, *(forms[2:] + forms[:2] if self.transposed else forms), None), usage
        )

    def transpose_weights(self, weights: Operand) -> QuantizedStorage:
        """The transposes of weights that are stored in FP8, with one scale or in square blocks."""
        data, scale, block = weights
        usage = Usage(None, QuantFormat(DTYPE_NAMES[data[0].dtype]), columnwise=True)
        # An amax of zero gives the scale 1.
        flipped = self._cast(data, usage, 0, None, new_amax(data[0]), None)[3]
        if scale is not None and block != PER_TENSOR:
            scale = scale[..., : flipped.shape[1] // BLOCK].mT
            scale = torch.nn.functional.pad(scale, (0, -scale.shape[2] % 4)).contiguous()
        return QuantizedStorage(None, None, Operand(flipped, scale, block))

    def fprop(self, x: QuantizedStorage, w: QuantizedStorage, bias: Any, out: Tensor) -> None:
        """Fill ``out`` with each expert's rows of ``x`` times its weight, plus its bias."""
        flipped = self.transposed and w.rowwise is None
        self._rows(x.operand(), w.operand(), bias, out, self.q.precision.fast.fprop, flipped)

    def dgrad(self, grad: QuantizedStorage, w: QuantizedStorage, out: Tensor) -> None:
        """The same for the gradient of ``x``."""
        flipped = not self.transposed and w.columnwise is None
        self._rows(grad.operand(), _columns(w), None, out, self.q.precision.fast.dgrad, flipped)

    def wgrad(
        self, grad: QuantizedStorage, x: QuantizedStorage, out: Matrices, accumulate: bool
    ) -> None:
        """Write, or add, each weight's gradient to its contiguous and aligned matrix of ``out``."""
        a, b = map(_columns, (x, grad) if self.transposed else (grad, x))
        lowest, offsets, _ = locate(out, self.keeps_offsets)
        product = self._product(a, b, lowest, self.q.precision.fast.wgrad)
        spec = kernels.experts.gemm_specs.columns_spec(product, *lowest.shape[-2:], accumulate)
        self._multiply(spec, a, b._replace(data=packed(b.data)), lowest, offsets, None)

    def fill_spare(self, out: Tensor) -> None:
        """Write zeros in the rows that no expert has; if the counts were bad, NaN in all rows."""
        launch(kernels.experts.tables.spare_spec(*out.shape, self.experts), out, self.table)

    def flag_bad_counts(self, out: Matrices, accumulated: bool) -> None:
        """If the counts were bad, write NaN in the parameters' gradients ``out``.

        Separate or ``accumulated`` ones get it only in their very first row. That costs no launch
        for each expert and no pass over them, and shows in any norm of the gradients.
        """
        if isinstance(out, Tensor) and not accumulated:
            launch(kernels.experts.tables.flag_spec(out.numel(), len(self.table)), out, self.table)
        else:
            out[0][0].masked_fill_(self.table.view(torch.bool)[-1, 0], torch.nan)

    def _cast(self, weights: Matrices, usage: Usage, slot: int, finished: Any, *amax: Any) -> Any:
        lowest, offsets, _copies = locate(weights, self.keeps_offsets)
        problem = tuple(lowest.shape[-2:]), self.experts, DTYPE_NAMES[self.q.dtype]
        options = finished is not None, usage, slot, FORWARD_SLOTS
        spec = kernels.experts.cast.weights_spec(*problem, *options)
        return launch(spec, lowest, offsets, finished, None, *amax)

    def _rows(
        self, a: Operand, b: Operand, bias: Any, out: Tensor, fast: bool, flipped: bool
    ) -> None:
        lowest, offsets, _copies = locate(b.data, self.keeps_offsets)
        problem = self._product(a, b, out, fast), out.shape[1], tuple(lowest.shape[-2:]), flipped
        spec = kernels.experts.gemm_specs.rows_spec(*problem)
        bias = bias if bias is None else bias.contiguous()
        self._multiply(spec, a, b._replace(data=lowest), out, offsets, bias)

    def _multiply(
        self, spec: Any, a: Operand, b: Operand, out: Tensor, offsets: Any, bias: Any
    ) -> None:
        mapped = b.scale if "b_scales" in spec.maps else None
        launch(
            spec, packed(a.data), b.data, out, mapped, self.table, offsets, a.scale, b.scale, bias
        )

    def _product(self, a: Operand, b: Operand, out: Tensor, fast: bool) -> Any:
        formats = (a.block, b.block), 8 * a.data.itemsize, 8 * out.itemsize
        processors = capabilities(out.device).processors
        return kernels.experts.gemm_specs.Product(
            self.experts, self.tiles, *formats, fast, processors
        )


def write_numbers(numbers: Sequence[int], device: torch.device) -> Tensor:
    """``numbers`` in int64 on ``device``, with no copy that the host waits for."""
    chunk, count = kernels.experts.tables.CHUNK, len(numbers)
    padded = (*numbers, *[0] * (-count % chunk))
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    for start in range(0, count, chunk):
        part = table[start:] if start else table
        launch(kernels.experts.tables.WRITE_NUMBERS, part, padded[start : start + chunk])
    return table if count == len(padded) else table[:count]


def _storage(outputs: Sequence[Any], usage: Usage) -> QuantizedStorage:
    return QuantizedStorage.of(outputs, usage.format.block if usage.format else PER_TENSOR)


def _columns(matrix: QuantizedStorage) -> Operand:
    """The transpose in FP8. In 16 bits the kernel reads the matrix as it stands."""
    return matrix.columnwise or Operand(matrix.plain)


def locate(matrices: Matrices, keep: bool) -> tuple[Tensor, Tensor | None, Matrices]:
    """The matrix with the lowest address, the table of offsets from it unless a stack, and all.

    One that is strided or unaligned is copied. The table holds only addresses, so the caller keeps
    the matrices until its launch.
    """
    if isinstance(matrices, Tensor):
        return packed(matrices), None, matrices
    if isinstance(matrices, Located):
        return *matrices, matrices
    addresses, first = tuple(map(Tensor.data_ptr, matrices)), matrices[0]
    if math.gcd(16, *addresses) < 16 or not all(map(Tensor.is_contiguous, matrices)):
        matrices = [*map(packed, matrices)]
        addresses = tuple(map(Tensor.data_ptr, matrices))
    if keep and first.is_cuda and not torch.cuda.is_current_stream_capturing():
        stream = torch._C._cuda_getCurrentRawStream(first.get_device())
        lowest, offsets = _known_offsets(addresses, first.device, stream)
    else:
        lowest, offsets = _offsets(addresses, first.device)
    return matrices[lowest], offsets, matrices


def _offsets(addresses: tuple[int, ...], device: torch.device, stream: int = 0) -> Any:
    least = min(addresses)
    numbers = [(address - least) >> 4 for address in addresses]
    return addresses.index(least), write_numbers(numbers, device)


_known_offsets = lru_cache(maxsize=1024)(_offsets)
"""Parameters seldom move. A table serves only the stream that wrote it, and no CUDA graph."""
