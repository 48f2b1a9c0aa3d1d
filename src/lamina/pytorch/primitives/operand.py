"""One side of a GEMM."""

from typing import NamedTuple

import torch

from lamina.common.formats import BLOCK


class Operand(NamedTuple):
    """A matrix ``[rows, reduction]``.

    In high precision ``data`` is the matrix itself, and may be a transposed view. In FP8 it is
    contiguous and padded with zeros, and ``scale`` holds the float32 inverse scales; both follow
    :class:`lamina.common.formats.Encoding`. A GEMM's route may be given a slice of the columns.
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    scaling: str = ""
    """The ``Encoding.scaling`` of an FP8 operand."""

    def values(self) -> torch.Tensor:
        """The float32 numbers that an FP8 operand stands for, padding included."""
        assert self.scale is not None
        data, (rows, columns) = self.data.float(), self.data.shape
        if self.scaling == "rows":
            blocks = data.view(rows, columns // BLOCK, BLOCK)
            return (blocks * self.scale.t()[:, :, None]).view(rows, columns)
        if self.scaling == "tiles":
            blocks = data.view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
            return (blocks * self.scale[:, None, : columns // BLOCK, None]).view(rows, columns)
        return data * self.scale
