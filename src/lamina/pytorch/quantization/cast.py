"""Writing a matrix as it is."""

from functools import partial

import torch
from torch import Tensor

from lamina import kernels
from lamina.pytorch.quantization.quantizer import Quantizer
from lamina.pytorch.quantization.storage import QuantizedStorage
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.launch import rows_of


def _reference(x: Tensor, dtype: torch.dtype, quantizer: Quantizer) -> QuantizedStorage:
    """Write the matrix ``x``, rounded to ``dtype`` first. A plain copy may be ``x`` itself."""
    if quantizer.usage.plain != DTYPE_NAMES[x.dtype]:
        return quantizer.reference(x.to(dtype))
    return quantizer.using(plain=None).reference(x)._replace(plain=x)


@kernel_for(_reference)
def cast(x: Tensor, dtype: torch.dtype, quantizer: Quantizer) -> QuantizedStorage:
    usage = quantizer.usage
    if usage.plain == DTYPE_NAMES[x.dtype]:
        if usage.format is None and usage.sums is None and quantizer.amax is None:
            return QuantizedStorage(x)
        return _launch(x, dtype, quantizer.using(plain=None))._replace(plain=x)
    return _launch(x, dtype, quantizer)


def _launch(x: Tensor, dtype: torch.dtype, quantizer: Quantizer) -> QuantizedStorage:
    x = rows_of(x)
    spec_for = partial(kernels.quantize.cast.cast_spec, *x.shape, x.stride(0), DTYPE_NAMES[dtype])
    return quantizer.launch(spec_for, (x,))
