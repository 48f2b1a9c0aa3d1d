"""A converted layer, which fuses each norm and each residual into the GEMM next to it."""

from typing import Any

from torch import Tensor, nn

from lamina.pytorch.hf.attention import Attention
from lamina.pytorch.hf.families import LayerForm
from lamina.pytorch.hf.mlp import MLP
from lamina.pytorch.hf.override import fusable, is_watched


class Layer:
    """A child that cannot be fused is called, just as the layer's own forward would call it."""

    def __init__(self, form: LayerForm) -> None:
        self.form = form

    def __call__(self, layer: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or self.form.parallel:
            return own(layer, *args, **kwargs)
        kwargs.setdefault("attention_mask", None)
        return self._mlp(layer, self._attention(layer, args[0], kwargs))

    def around(self, layer: Any, branch: int) -> tuple[Any, Any, float]:
        """The modules before and after a branch, or ``None``; and the branch's factor."""
        names = self.form.before[branch], self.form.after[branch]
        before, after = [getattr(layer, name) if name else None for name in names]
        if type(after) is nn.Dropout and not ((after.training and after.p) or is_watched(after)):
            after = None
        return before, after, layer.residual_multiplier if self.form.scaled else 1

    def _attention(self, layer: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        child, (norm, after, factor) = getattr(layer, self.form.attention), self.around(layer, 0)
        part, add = fusable(child, Attention), after is None and factor == 1
        if part is not None and part.fuses(child, kwargs):
            output = part.branch(child, x, norm, add, kwargs)
            return output if add else _join(x, output, after, factor)
        normed = x if norm is None else norm(x)
        if self.form.attention == "attn":  # hooks see the arguments as the layer passes them
            return _join(x, child(normed, **kwargs)[0], after, factor)
        return _join(x, child(hidden_states=normed, **kwargs)[0], after, factor)

    def _mlp(self, layer: Any, x: Tensor) -> Tensor:
        child, (norm, after, factor) = layer.mlp, self.around(layer, 1)
        part, add = fusable(child, MLP), after is None and factor == 1
        if part is not None and (activation := part.activation(child)) is not None:
            output = part.branch(child, activation, x, norm, add)
            return output if add else _join(x, output, after, factor)
        output = child(x if norm is None else norm(x))
        return _join(x, output[0] if isinstance(output, tuple) else output, after, factor)


def _join(x: Tensor, branch: Tensor, after: Any, factor: float) -> Tensor:
    return x.add(branch if after is None else after(branch), alpha=factor)
