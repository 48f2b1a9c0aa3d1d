"""A linear layer on a few rows: RMSNorm, product, bias, gate and residual.

Such a layer costs what reading its weight costs, so the point is to keep memory busy: a program
asks for the start of its weight before it waits for the previous kernel. An FP8 weight is widened
in registers, and the input keeps its precision.
"""

from lamina.kernels.skinny.one_row import one_row_spec
from lamina.kernels.skinny.several_rows import several_rows_specs

__all__ = ["one_row_spec", "several_rows_specs"]
