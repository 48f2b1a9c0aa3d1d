"""``quantized_model_init``: modules whose weights are stored in FP8."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from lamina.common.formats import QuantFormat
from lamina.common.precision import precision_of
from lamina.common.recipe import Recipe
from lamina.pytorch.quantization.region import check_context, get_default_recipe


class WeightStorage(NamedTuple):
    """How weights are stored, and whether their first values are kept too."""

    format: QuantFormat
    preserve: bool


WEIGHT_STORAGE: ContextVar[WeightStorage | None] = ContextVar("quantized_model_init", default=None)


@contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules built inside the block store their GEMM weights as :class:`QuantizedTensor`.

    ``recipe`` chooses between one scale a weight and block scales. With
    ``preserve_high_precision_init_val`` each weight keeps a CPU copy of its first values, behind
    ``get_high_precision_init_val()`` and ``clear_high_precision_init_val()``.
    """
    check_context(enabled, recipe)
    storage = None
    if fmt := precision_of(recipe or get_default_recipe(), bool(enabled)).weight:
        storage = WeightStorage(fmt, bool(preserve_high_precision_init_val))
    token = WEIGHT_STORAGE.set(storage)
    try:
        yield
    finally:
        WEIGHT_STORAGE.reset(token)


fp8_model_init = quantized_model_init
