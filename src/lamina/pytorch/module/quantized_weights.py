"""What keeps the weights of a module quantized, if it was built under ``quantized_model_init``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lamina.pytorch.module.parameters import ParameterModule
from lamina.pytorch.quantization.model_init import HOLDING
from lamina.pytorch.quantization.tensor import QuantizedTensor, quantize


class _FirstValues:
    def __init__(self, values: Tensor) -> None:
        self.values: Tensor | None = values.to("cpu", copy=True)

    def get(self) -> Tensor | None:
        return self.values

    def clear(self) -> None:
        self.values = None


class WeightHolder(ParameterModule):
    """Quantizes the parameters in ``weight_names`` once they leave the meta device, if asked to."""

    weight_names: list[str]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._holding = HOLDING.get()

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether the module was built under ``quantized_model_init``."""
        return self._holding is not None

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters in high precision, and then quantize those that are held so."""
        held = {} if defer_init else self._quantized()
        for name, weight in held.items():
            setattr(self, name, nn.Parameter(torch.empty_like(weight)))
        super().reset_parameters(defer_init)
        self._hold(held, first_values=True)

    def _check_pieces(self, pieces: int) -> None:
        if self._holding is not None and pieces > 1:
            raise RuntimeError(
                f"quantized_model_init needs one weight for each GEMM, and not {pieces} pieces; "
                "leave out parameters_split, or pass fuse_qkv_params=True"
            )

    def _quantized(self) -> dict[str, Any]:
        return {n: p for n, p in self._parameters.items() if isinstance(p, QuantizedTensor)}

    def _hold(self, earlier: dict[str, QuantizedTensor], first_values: bool = False) -> None:
        """Quantize each plain weight; into its ``earlier`` parameter, which optimizers may hold."""
        if self._holding is None:
            return
        for name in self.weight_names:
            plain = getattr(self, name)
            if plain.is_meta or isinstance(plain, QuantizedTensor):
                continue
            values, weight = plain.detach(), earlier.get(name)
            if weight is None or weight.is_meta:
                held = quantize(values, self._holding.format)
                weight = nn.Parameter(held, plain.requires_grad)  # type: ignore[assignment]
            else:
                weight.detach().copy_(values)
            vars(weight).update(vars(plain))
            if first_values and self._holding.preserve:
                first = _FirstValues(values)
                vars(weight).update(
                    get_high_precision_init_val=first.get, clear_high_precision_init_val=first.clear
                )
            setattr(self, name, weight)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        """``.to()`` and its kin move the bytes, and change only the type that is reported."""
        if self._holding is None:
            return super()._apply(fn, recurse)

        def convert(tensor: Any) -> Any:
            result = fn(tensor)
            if isinstance(tensor, QuantizedTensor) and not isinstance(result, QuantizedTensor):
                move = torch.zeros_like if tensor.is_meta else Tensor.to
                fp8, scale = (move(t, device=result.device) for t in (tensor._fp8, tensor._scale))
                return tensor._with(fp8, scale, result.dtype)
            return result

        attributes = {name: dict(vars(weight)) for name, weight in self._quantized().items()}
        super()._apply(convert, recurse)
        for name, weight in self._quantized().items():  # PyTorch swaps a subclass's attributes out
            vars(weight).update({**attributes[name], **vars(weight)})
        self._hold({})
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Checkpoints hold ordinary tensors, from which a load finds the same values again."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in self._quantized().items():
                destination[prefix + name] = weight.detach().dequantize()

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._hold({})  # assign=True leaves the checkpoint's tensors in their place
