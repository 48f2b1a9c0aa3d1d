"""Cross entropy's passes over the logits."""

from torch import Tensor

from lamina.kernels.softmax import gradient_spec, statistics_spec
from lamina.pytorch.primitives.fused.sink import rows_of
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.launch import launch


def softmax_statistics(logits: Tensor, mean: bool) -> Tensor:
    """See :func:`lamina.pytorch.primitives.twins.softmax_statistics`."""
    logits = rows_of(logits)
    return launch(statistics_spec(*logits.shape, logits.stride(0), mean), logits)[0]


def softmax_gradient(
    logits: Tensor, by_row: tuple[Tensor, ...], peak: float, floor: float
) -> Tensor:
    """See :func:`lamina.pytorch.primitives.twins.softmax_gradient`."""
    logits = rows_of(logits)
    spec = gradient_spec(*logits.shape, logits.stride(0), DTYPE_NAMES[logits.dtype], peak, floor)
    return launch(spec, logits, *(values.contiguous() for values in by_row))[0]
