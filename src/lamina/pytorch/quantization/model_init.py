"""``quantized_model_init``: modules whose weights are stored in FP8."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from lamina.common.formats import QuantFormat
from lamina.common.precision import precision_of
from lamina.common.recipe import QuantizerRole, Recipe
from lamina.pytorch.quantization.region import check_context, get_default_recipe


class WeightStorage(NamedTuple):
    """How weights are stored, and whether their first values are kept too."""

    format: QuantFormat
    preserve: bool
    recipe: Recipe
    marked: bool = False
    """Whether Megatron-FSDP has taken the module over on the meta device."""


_ASKED: ContextVar[tuple[Recipe, bool] | None] = ContextVar("quantized_model_init", default=None)


def weight_storage(module_type: str = "linear", name: str = "") -> WeightStorage | None:
    """That of a module which is built here. A custom recipe chooses by its type and its name."""
    if (asked := _ASKED.get()) is None:
        return None
    recipe, preserve = asked
    fmt = precision_of(recipe, True, QuantizerRole(module_type, name=name)).weight
    return None if fmt is None else WeightStorage(fmt, preserve, recipe)


@contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules built inside the block store their GEMM weights as :class:`QuantizedTensor`.

    ``recipe`` chooses their format. With ``preserve_high_precision_init_val`` each weight keeps a
    CPU copy of its first values, behind ``get_high_precision_init_val()`` and
    ``clear_high_precision_init_val()``.
    """
    check_context(enabled, recipe)
    asked = recipe or get_default_recipe(), bool(preserve_high_precision_init_val)
    token = _ASKED.set(asked if enabled else None)
    try:
        yield
    finally:
        _ASKED.reset(token)


fp8_model_init = quantized_model_init
