"""A GEMM without its tensors, and the ways in which one can be run."""

from typing import NamedTuple

ITEM_BYTES = {
    "int8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int32": 4,
}
ALIGNMENT = 16
"""The bytes to which pointers and rows must be aligned for the fast kernels."""
WORKSPACE_BYTES = 32 << 20
"""The most scratch memory that one GEMM may ask for. It is what cuBLAS recommends on Hopper."""


class Side(NamedTuple):
    """How one operand ``[rows, k]`` is stored."""

    dtype: str
    transposed: bool = False
    """Whether it lies in memory as ``[k, rows]``."""
    scaling: str = ""
    """For FP8: "tensor", "rows" or "tiles", with the layouts of ``formats.Encoding``."""
    pitch: int = 0
    """Elements from one stored row to the next; 0 if there are no gaps."""


class GemmProblem(NamedTuple):
    """``out[m, n] = a[m, k] @ b[n, k].T + bias[n] + addend[m, n]``; the last two are contiguous."""

    m: int
    k: int
    n: int
    a: Side
    b: Side
    out: str
    fast_accumulation: bool = False
    bias: bool = False
    addend: bool = False


class LtConfig(NamedTuple):
    """One cuBLASLt kernel and its settings, in the order in which the library numbers them."""

    algorithm: int
    tile: int = 0
    split_k: int = 1
    reduction: int = 0
    swizzle: int = 0
    custom: int = 0
    stages: int = 0
    inner_shape: int = 0
    cluster_shape: int = 0
