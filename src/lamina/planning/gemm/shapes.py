"""The GEMMs that a user asks to tune: their types, their passes and ranges of M."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lamina.common.errors import check_count
from lamina.common.gemm_problem import GemmProblem, Side
from lamina.kernels.spec import round_up

DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn", "bf16": "bfloat16", "fp16": "float16"}
PASSES = ("forward", "dgrad", "wgrad")
LARGEST_SIZE = 2**31 - 1
SPELLINGS = {
    **{name: name for name in DTYPES},
    **{full: name for name, full in DTYPES.items()},
    "half": "fp16",
    "float8": "fp8",
    "e4m3": "fp8",
}
_STEPS = ((4, 1), (16, 4), (64, 16), (256, 32), (512, 64), (1024, 128), (8192, 1024))
_LAST_STEP = 4096


class Shape(NamedTuple):
    """One GEMM of a linear layer that maps ``m`` tokens from ``k`` features to ``n``."""

    m: int
    k: int
    n: int
    dtype: str
    direction: str = "forward"

    def sizes(self) -> tuple[int, int, int]:
        """The M, K and N of the GEMM itself."""
        m, k, n = self[:3]
        return {"forward": (m, k, n), "dgrad": (m, n, k), "wgrad": (n, m, k)}[self.direction]

    def problem(self) -> GemmProblem:
        """The call as the layers make it, padding included."""
        (m, k, n), name, forward = self.sizes(), DTYPES[self.dtype], self.direction == "forward"
        if self.dtype in ("bf16", "fp16"):
            a, b = Side(name, self.direction == "wgrad"), Side(name, not forward)
            return GemmProblem(m, k, n, a, b, name)
        k, n = round_up(k, 16), round_up(n, 16)
        if self.dtype == "int8":
            return GemmProblem(m, k, n, Side(name), Side(name), "int32")
        a, b = (Side(x, scaling="tensor") for x in (name if forward else "float8_e5m2", name))
        return GemmProblem(m, k, n, a, b, "bfloat16", fast_accumulation=forward)


def dtype_name(spelling: object) -> str:
    """The short name of a type, given as "bf16", "BFloat16" or ``torch.bfloat16``."""
    name = SPELLINGS.get(str(spelling).strip().lower().removeprefix("torch."))
    if name is None:
        raise ValueError(f"{spelling!r} is not a type; use one of {', '.join(DTYPES)}")
    return name


def check_size(name: str, value: Any) -> None:
    """Raise unless ``value`` can be an edge of a matrix."""
    check_count(name, value)
    if value > LARGEST_SIZE:
        raise ValueError(f"{name} is {value}; it must be at most {LARGEST_SIZE}")


def walk(start: int, end: int) -> Iterator[int]:
    """The M to tune from ``start`` to ``end``, both included, in steps that grow with M."""
    m = start
    while m < end:
        yield m
        m += next((step for limit, step in _STEPS if m < limit), _LAST_STEP)
    yield end


def with_backward(shapes: Iterable[Shape]) -> Iterator[Shape]:
    """Each shape, then its two backward GEMMs. int8 has none."""
    for shape in shapes:
        for direction in PASSES[: 1 if shape.dtype == "int8" else None]:
            yield shape._replace(direction=direction)
