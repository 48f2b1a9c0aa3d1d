"""What an MLP's activation keeps for backward, and whether it ends a GEMM, in both frameworks."""

from typing import Literal

from lamina.kernels.spec import ceil_div

Keeps = Literal["", "product", "slopes"]
"""What forward leaves for the activation's backward."""
WIDE = 4096
"""The narrowest activation that saves memory in FP8 by keeping its slopes."""
FEWEST_WAVES, SHALLOWEST = 8, 1024
"""Below so many tiles for each multiprocessor, or terms in each sum, an epilogue does not pay."""


def keeps_slopes(width: int) -> bool:
    """Whether an activation of that width does, if its gradient is cast to FP8."""
    return width >= WIDE and width % 128 == 0


def epilogue_pays(shape: tuple[int, int], depth: int, width: int, processors: int) -> bool:
    """Whether a product of that ``shape`` should end in an activation of that ``width``."""
    tiles = ceil_div(shape[0], 128) * ceil_div(shape[1], 256)
    return width % 128 == 0 and depth >= SHALLOWEST and tiles >= FEWEST_WAVES * processors
