"""The constant offsets in each layer's keys, which an FP8 cache would round too coarsely.

A rounding error is in proportion to the value. So a channel with a large constant offset, which the
softmax would cancel, brings noise into the scores that can drown what the other channels say.
The cache takes the mean key out first. A layer for which that is not enough keeps its type.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from lamina.pytorch.hf.caches import Layout
from lamina.pytorch.hf.own_pass import Interfaces, interfaced
from lamina.pytorch.hf.served import paged_reach, rotaries_of, trained_length
from lamina.pytorch.quantization.region import autocast

_TOKENS, _PARTS = 32, 4
"""They lie evenly over the model's positions, since RoPE may turn an offset away from its mean."""
_ROUNDING = 0.0265
"""The root mean square of E4M3's relative error, before the choice of a scale lowers it."""
_MOST_NOISE = 0.3
"""In the scores of a layer's worst head. SmolLM2-135M, which FP8 costs under 1%, is near 0.2."""


class Keys(NamedTuple):
    """The noise that rounding brings into a layer's scores, once its keys have lost ``centers``."""

    noise: float
    centers: Tensor | None


def with_cache_dtype(
    model: Any, layout: Layout, cache_dtype: torch.dtype | None
) -> tuple[Layout, list[Tensor | None]]:
    """Also each layer's centers. Raises if most layers' scores would be too noisy in FP8.

    Such a model would save little, and it magnifies the rounding in its other layers.
    """
    found = [Keys(0.0, None)] * len(layout)
    if cache_dtype == torch.float8_e4m3fn and _has_biases(model):
        found = measure_keys(model)
    if 2 * (noisy := sum(keys.noise > _MOST_NOISE for keys in found)) > len(found):
        raise ValueError(
            f"cache_dtype is {cache_dtype}; leave it unset, since the keys of {noisy} of "
            f"{len(found)} layers are too large for it: rounding would move attention's scores by "
            f"more than {_MOST_NOISE}"
        )
    layout = [
        layer._replace(cache_dtype=cache_dtype) if keys.noise <= _MOST_NOISE else layer
        for layer, keys in zip(layout, found, strict=True)
    ]
    return layout, [keys.centers if keys.noise <= _MOST_NOISE else None for keys in found]


def measure_keys(model: Any) -> list[Keys]:
    """For each layer, from a pass over fixed tokens: no prompt decides how another is stored."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    steps = torch.arange(_TOKENS, device=model.device)[None]
    span = min(paged_reach(model).tokens, trained_length(model) or _TOKENS)
    # A fused layer moves RoPE's factor to the softmax, so its cache would not hold these keys.
    gauge = _Gauge(all(getattr(r, "attention_scaling", 1) == 1 for r in rotaries_of(model)))
    twin = interfaced(model)
    for module in twin.modules():
        if isinstance(module, PreTrainedModel):  # a wrapped forward would call the original
            vars(module).pop("forward", None)
    with autocast(enabled=False):
        gauge.run(twin, (steps * 97 + 300) % vocabulary, steps * span // _TOKENS, steps[0, :1])
    return list(map(Keys, torch.stack(gauge.noises).tolist(), gauge.centers))


def _has_biases(model: Any) -> bool:
    return any(name.endswith("bias") for name, _ in model.get_decoder().named_parameters())


class _Gauge(Interfaces):
    """Plain causal attention, which is near enough for the size of the next layer's keys."""

    def __init__(self, may_center: bool) -> None:
        super().__init__()
        self.may_center = may_center
        self.noises: list[Tensor] = []
        self.centers: list[Tensor | None] = []

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Any:
        scale, ratio = kw.get("scaling") or q.shape[3] ** -0.5, q.shape[1] // k.shape[1]
        shifts = self.may_center and not kw.get("softcap") and kw.get("s_aux") is None
        centers = k[0].float().mean(1) if shifts else None
        keys = k.float() if centers is None else k - centers[:, None]
        keys, values = [t.float().repeat_interleave(ratio, 1) for t in (keys, v)]
        squares = [t.float().square().unflatten(2, (_PARTS, -1)).mean(3) for t in (q, keys)]
        self.noises.append((squares[0] * squares[1]).sum(3).max().sqrt() * (scale * _ROUNDING))
        self.centers.append(centers)
        out = F.scaled_dot_product_attention(q.float(), keys, values, is_causal=True, scale=scale)
        return out.transpose(1, 2).to(v.dtype).contiguous(), None
