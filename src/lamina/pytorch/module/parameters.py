"""Making a module's parameters, at once or later from the meta device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lamina.pytorch.module.base import BaseModule
from lamina.pytorch.runtime.device import DeviceLike, resolve
from lamina.pytorch.runtime.inputs import FLOATS
from lamina.pytorch.runtime.rng import can_pickle

Initializer = Callable[[torch.Tensor], Any]


def default_weight(weight: torch.Tensor) -> None:
    """Transformer Engine's initialisation of a GEMM's weight."""
    nn.init.normal_(weight, std=0.023)


class InitOnly:
    """A user's function that only ``reset_parameters`` calls. If it is a lambda or the like, a
    pickle leaves it out rather than fail."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        if self.function is None:
            raise RuntimeError(
                "this module was pickled without its init_method; reset_parameters needs it to "
                "be a function that pickle can name"
            )
        return self.function(*args)

    def __deepcopy__(self, memo: Any) -> "InitOnly":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InitOnly, (self.function if can_pickle(self.function) else None,)


class ParameterModule(BaseModule):
    """A module that remembers how each of its parameters is initialised, and marked."""

    _is_fsdp_managed_module = False
    """``fully_shard`` sets this, once it has replaced the module's parameters."""

    def __init__(self, dtype: torch.dtype | None, device: DeviceLike) -> None:
        super().__init__()
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"params_dtype is {dtype!r}; it must be one of {FLOATS}")
        self.params_dtype = dtype or torch.get_default_dtype()
        self._first_device = resolve(device)
        self._initializers: dict[str, tuple[Initializer, dict[str, Any]]] = {}

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters; those on the meta device get memory on the default device."""
        if defer_init:
            return
        for name, (initialize, attributes) in self._initializers.items():
            parameter = getattr(self, name)
            if parameter.is_meta:
                data = torch.empty_like(parameter, device=resolve("cuda"))
                parameter = nn.Parameter(data, parameter.requires_grad)
                setattr(self, name, parameter)
            vars(parameter).update(attributes)
            with torch.no_grad():
                self._initialize(name, parameter, initialize)

    def _initialize(self, name: str, parameter: torch.Tensor, initialize: Initializer) -> None:
        fill(parameter, initialize)

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], initialize: Initializer, **attributes: Any
    ) -> None:
        """Register a parameter, which ``_finish`` fills. ``attributes`` are set on it."""
        parameter = nn.Parameter(
            torch.empty(shape, dtype=self.params_dtype, device=self._first_device)
        )
        vars(parameter).update(attributes)
        self.register_parameter(name, parameter)
        self._initializers[name] = (initialize, attributes)

    def _add_norm(
        self,
        prefix: str,
        shape: tuple[int, ...],
        beta: bool,
        zero_centered: bool,
        **attributes: Any,
    ) -> None:
        fill = nn.init.zeros_ if zero_centered else nn.init.ones_
        self._add_parameter(prefix + "weight", shape, fill, **attributes)
        if beta:
            self._add_parameter(prefix + "bias", shape, nn.init.zeros_, **attributes)

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        """The parameters of these names, and ``None`` for an empty name."""
        own = self._parameters  # getattr finds a parameter only after raising an exception
        return [own[n] if n in own else getattr(self, n) if n else None for n in names]

    def _mark(self, **attributes: Any) -> None:
        """Set attributes on every parameter, now and after each ``reset_parameters``."""
        for name, (initialize, earlier) in self._initializers.items():
            self._initializers[name] = (initialize, earlier | attributes)
            vars(getattr(self, name)).update(attributes)

    def _restore_marks(self) -> None:
        """PyTorch replaces parameters without their attributes, by which trainers sum gradients."""
        for name, (_, attributes) in self._initializers.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(attributes | vars(parameter))

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._restore_marks()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._restore_marks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore_marks()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_is_fsdp_managed_module":  # the compiler would take a property for True
            self._restore_marks()

    def _finish(self) -> None:
        self.reset_parameters(defer_init=self._first_device.type == "meta")


def fill(parameter: Any, initialize: Initializer) -> None:
    """A shard of FSDP2's is cut from the whole, so any initializer gives one device's values."""
    if not hasattr(parameter, "device_mesh"):
        initialize(parameter)
        return
    from torch.distributed.tensor import distribute_tensor  # slow to import

    whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    initialize(whole)
    layout = parameter.device_mesh, parameter.placements
    parameter.copy_(distribute_tensor(whole, *layout, src_data_rank=None))
