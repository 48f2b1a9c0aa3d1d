"""What keeps the weights of a module quantized, if it was built under ``quantized_model_init``."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lamina.pytorch.quantization.fsdp import gather_as_bytes
from lamina.pytorch.quantization.grouped_tensor import GroupedTensor
from lamina.pytorch.quantization.model_init import WeightStorage
from lamina.pytorch.quantization.tensor import QuantizedTensor, quantize
from lamina.pytorch.quantization.tensor_classes import FSDP_MARK


class _FirstValues:
    def __init__(self, values: Tensor) -> None:
        self.values: Tensor | None = values.to("cpu", copy=True)

    def get(self) -> Tensor | None:
        return self.values

    def clear(self) -> None:
        self.values = None


def quantized_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters that are quantized, by name."""
    return {n: p for n, p in module._parameters.items() if isinstance(p, QuantizedTensor)}


def lent_weights(module: Any) -> set[str]:
    """The names of plain weights that the user has assigned, perhaps to tie them to an embedding.
    To quantize one would cut it off from its other owners, and from the optimizer."""
    if module._weight_storage is None or module._is_new:
        return set()
    weights = {name: getattr(module, name) for name in module.weight_names}
    return {n for n, w in weights.items() if not (w.is_meta or isinstance(w, QuantizedTensor))}


def has_masters(module: nn.Module) -> bool:
    """Whether any of the module's own parameters has a master copy."""
    return any(weight._has_master for weight in quantized_parameters(module).values())


def restore_masters(module: nn.Module, values: dict[str, Any]) -> None:
    """Make the ``values`` that were just loaded the master copies of the weights that train."""
    for name, weight in quantized_parameters(module).items():
        trains = weight.requires_grad and not weight._shared.external
        if trains and getattr(values.get(name), "shape", None) == weight.shape:
            weight._take_master()
            weight.detach().copy_(values[name].detach())


def quantize_weights(
    module: Any,
    storage: WeightStorage,
    lent: Container[str] = (),
    earlier: dict[str, Any] | None = None,
) -> None:
    """Quantize each plain weight that is not ``lent``. Freshly initialised ones go into their
    ``earlier`` parameters, which optimizers may hold."""
    if module._is_fsdp_managed_module:  # FSDP owns the parameters, and keeps its shards plain
        for name in module.weight_names:
            if hasattr(weight := getattr(module, name), "device_mesh"):
                gather_as_bytes(module, weight, storage.format)
        return
    for name in module.weight_names:
        plain = getattr(module, name)
        if plain.is_meta or isinstance(plain, QuantizedTensor) or hasattr(plain, "device_mesh"):
            continue
        if name in lent:
            continue
        values, weight = plain.detach(), (earlier or {}).get(name)
        if weight is None or weight.is_meta:
            store = GroupedTensor.of if values.dim() == 3 else quantize
            weight = nn.Parameter(store(values, storage.format), plain.requires_grad)
        else:
            weight.detach().copy_(values)
        vars(weight).update(vars(plain) | ({FSDP_MARK: True} if storage.marked else {}))
        if earlier is not None and storage.preserve:
            first = _FirstValues(values)
            vars(weight).update(
                get_high_precision_init_val=first.get,
                clear_high_precision_init_val=first.clear,
                _first_values=first,
            )
        setattr(module, name, weight)


@contextmanager
def in_high_precision(module: nn.Module, storage: WeightStorage | None) -> Iterator[None]:
    """Inside the block the weights are plain and blank, for their initializers to fill."""
    earlier, lent = quantized_parameters(module), lent_weights(module)
    for name, weight in earlier.items():
        setattr(module, name, nn.Parameter(torch.empty_like(weight)))
    try:
        yield
    except BaseException:
        module._parameters.update(earlier)
        raise
    if storage is not None:
        quantize_weights(module, storage, lent, earlier)


def apply_to(module: nn.Module, apply: Callable[..., Any], fn: Callable[..., Any]) -> None:
    """``apply(fn)``, for ``.to()`` and its kin: they move the bytes, and change only the type that
    is reported."""

    def convert(tensor: Any) -> Any:
        result = fn(tensor)
        if isinstance(tensor, QuantizedTensor) and not isinstance(result, QuantizedTensor):
            move = torch.zeros_like if tensor.is_meta else Tensor.to
            return tensor._map(lambda inner: move(inner, device=result.device), result.dtype)
        return result

    attributes = {name: dict(vars(w)) for name, w in quantized_parameters(module).items()}
    apply(convert)
    for name, weight in quantized_parameters(module).items():  # PyTorch swaps attributes out
        vars(weight).update({**attributes[name], **vars(weight)})
