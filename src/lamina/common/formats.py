"""The layouts of quantized matrices."""

import math
from typing import NamedTuple

FP8_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
FLOAT32_MAX = 3.4028234663852886e38
BLOCK = 128
"""The edge of a block that shares one scale, under block scaling."""

BlockShape = tuple[int, int]
"""The rows and columns that share a scale, in a matrix whose columns a GEMM reduces."""
PER_TENSOR: BlockShape = (0, 0)
ROW_BLOCKS: BlockShape = (1, BLOCK)
SQUARE_BLOCKS: BlockShape = (BLOCK, BLOCK)


class QuantFormat(NamedTuple):
    """How one tensor is quantized."""

    dtype: str
    block: BlockShape = PER_TENSOR
    power_of_two: bool = False

    @property
    def blocked(self) -> bool:
        """Whether there are many scales."""
        return self.block != PER_TENSOR

    def data_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The stored shape: zeros pad both edges to what cuBLASLt takes."""
        unit = BLOCK if self.blocked else 16
        return (rows + unit - 1) // unit * unit, (columns + unit - 1) // unit * unit

    def scale_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """The shape of the inverse scales, laid out as cuBLASLt reads them.

        For row blocks that is ``[column block, row]``. For square ones it is ``[row block, column
        block]``, with the column blocks padded to a multiple of 4 and the padding set to zero.
        """
        rows, columns = self.data_shape(rows, columns)
        if self.block == ROW_BLOCKS:
            return columns // BLOCK, rows
        if self.block == SQUARE_BLOCKS:
            return rows // BLOCK, (columns // BLOCK + 3) // 4 * 4
        return (1,)

    def scale_count(self, rows: int, columns: int) -> int:
        """The number of inverse scales, padding included."""
        return math.prod(self.scale_shape(rows, columns))


def expert_tiles(rows: int, experts: int) -> int:
    """Enough tiles of ``BLOCK`` rows for each expert's to begin a new one, however they divide."""
    return rows // BLOCK + experts


class Usage(NamedTuple):
    """The forms in which a kernel writes the matrix that it computes, all in one pass."""

    plain: str | None = None
    """The type of a high-precision copy."""
    format: QuantFormat | None = None
    rowwise: bool = False
    """The matrix in FP8."""
    columnwise: bool = False
    """Its transpose in FP8, which the backward GEMMs need."""
    sums: str | None = None
    """The type of its column sums, which are a bias's gradient."""
    seldom: bool = False
    """Whether this is a measuring pass that a delayed scale nearly always makes needless."""
    repeated: bool = False
    """Whether the matrix was cast before, and the scales given are that cast's inverse scale."""
