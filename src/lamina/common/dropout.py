"""A dropout probability in the form that kernels and references share."""

from typing import NamedTuple


class Rate(NamedTuple):
    """An element is kept, times ``gain``, if its 24 random bits reach ``threshold``."""

    threshold: int
    gain: float

    @classmethod
    def of(cls, probability: float) -> "Rate":
        """The rate that drops elements with this probability."""
        return cls(round(probability * 2**24), 1 / (1 - probability) if probability < 1 else 0.0)
