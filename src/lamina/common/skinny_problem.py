"""A linear layer on a few rows, as in a decoding step."""

from typing import NamedTuple

MOST_ROWS = 256
"""Beyond this, reading the weight is no longer all that the layer costs."""


class SkinnyProblem(NamedTuple):
    """The output's width, and what surrounds the product."""

    out_features: int
    eps: float = 0.0
    """That of the RMSNorm in front, if a gamma is given."""
    gate: str = ""
    """If set, the product is twice as wide, and this function of its first half multiplies the
    second. The names are those of ``Activation.function``."""
    starts: tuple[int, ...] = ()
    """The first row of each of the weight's pieces but the first."""
    gamma_offset: float = 0.0

    @property
    def weight_rows(self) -> int:
        """Those of all its pieces."""
        return self.out_features * (2 if self.gate else 1)
