"""Changing what a module computes, and nothing else about it.

A converted module has a subclass of its own class, under the same name, whose ``forward`` calls the
object in ``module._lamina`` with the module, the class's own ``forward``, and the arguments. That
object is no module and holds no parameter, so names, keys and the order of both stay as they were.
"""

import inspect
from functools import cache, partial, wraps
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

from lamina.pytorch.module.quantized_weights import apply_to

Part = TypeVar("Part")
_LINEAR = nn.Linear.forward
COLLECTORS = ("transformers.utils.output_capturing",)
"""The home of the hooks that transformers leaves behind to collect hidden states."""
SHARDERS = "torch.distributed.fsdp", "torch.distributed._composable"
"""The homes of FSDP's hooks, which gather and free a module's parameters."""


def override(module: Any, part: object) -> None:
    """Let ``part`` compute the module's output."""
    if not hasattr(type(module), "_lamina"):
        module.__class__ = _subclass(module.__class__)
    module._lamina = part


def part_of(module: Any, kind: type[Part]) -> Part | None:
    """What computes the module's output, if that is a ``kind``."""
    part = module._lamina if module is not None and hasattr(type(module), "_lamina") else None
    return part if isinstance(part, kind) else None


def fusable(module: Any, kind: type[Part]) -> Part | None:
    """:func:`part_of` a module that need not be called, since nothing would notice."""
    part = part_of(module, kind)
    return None if part is None or is_watched(module) else part


def is_linear(module: Any) -> bool:
    """Whether its class computes what ``nn.Linear`` does."""
    return isinstance(module, nn.Linear) and inspect.unwrap(type(module).forward) is _LINEAR


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 holds its parameters, which are then whole only during a call."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a wrapped ``forward`` must see the module's calls."""
    return has_hooks(module, COLLECTORS) or bool(torch_module._has_any_global_hook())


def has_hooks(module: nn.Module, harmless: tuple[str, ...]) -> bool:
    """Whether it has a ``forward`` of its own, or a hook from outside the ``harmless`` packages."""
    if module._backward_hooks or module._backward_pre_hooks or "forward" in module.__dict__:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return not all(str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


@cache
def _subclass(base: Any) -> type:
    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._lamina is None:  # made by ``type(converted)(config)``
            return base.forward(self, *args, **kwargs)
        return self._lamina(self, base.forward, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    def apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        apply_to(self, partial(base._apply, self, recurse=recurse), fn)
        return self

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members: dict[str, Any] = {"forward": forward, "__reduce_ex__": reduce, "_lamina": None}
    if issubclass(base, nn.Linear):  # its weight may be stored in FP8
        members["_apply"] = apply
    if isinstance(loss := getattr(base, "loss_function", None), property):
        own: Any = loss.fget
        members["loss_function"] = loss.getter(lambda self: _loss_of(self, own(self)))
    return type(base)(base.__name__, (base,), names | members)


def _loss_of(model: Any, own: Any) -> Any:
    return own if model._lamina is None else model._lamina.loss_function(own)


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))
