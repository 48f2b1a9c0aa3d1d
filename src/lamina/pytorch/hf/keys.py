"""Hugging Face's names for a decoder layer's parameters, in and out of a state_dict."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

_QKV, _MLP = "self_attention.layernorm_qkv.", "layernorm_mlp."
_GEMMS = {
    _QKV: ("self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."),
    "self_attention.proj.": ("self_attn.o_proj.",),
    _MLP + "fc1_": ("mlp.gate_proj.", "mlp.up_proj."),
    _MLP + "fc2_": ("mlp.down_proj.",),
}
PIECES = {
    _QKV + "layer_norm_weight": ("input_layernorm.weight",),
    _MLP + "layer_norm_weight": ("post_attention_layernorm.weight",),
    "self_attention.q_norm.weight": ("self_attn.q_norm.weight",),
    "self_attention.k_norm.weight": ("self_attn.k_norm.weight",),
} | {
    ours + kind: tuple(prefix + kind for prefix in theirs)
    for ours, theirs in _GEMMS.items()
    for kind in ("weight", "bias")
}
"""For each of Lamina's parameters, those of Hugging Face's whose rows it stacks."""

State = MutableMapping[str, Tensor]


def _cut(layer: Any, name: str, stacked: Tensor) -> Iterator[tuple[str, Tensor]]:
    names, attention = PIECES[name], layer.self_attention
    shares = [1] * len(names)
    if name.startswith(_QKV) and len(names) > 1:
        shares[0] = attention.num_attention_heads // attention.num_gqa_groups
    rows = [len(stacked) // sum(shares) * share for share in shares]
    return zip(names, stacked.split(rows) if len(rows) > 1 else [stacked], strict=True)


def export_keys(layer: Any, state: State, prefix: str, metadata: Any) -> None:
    """A state_dict hook that leaves exactly Hugging Face's keys, as views of the parameters."""
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        if name in PIECES:
            state.update({prefix + n: piece for n, piece in _cut(layer, name, state.pop(key))})
        elif name.endswith("_extra_state"):
            del state[key]


def import_keys(
    layer: Any,
    state: State,
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """A hook before a load. A piece that is absent, as in one shard of many, keeps its values."""
    for name, parameter in layer.named_parameters():
        if name not in PIECES or prefix + name in state:
            continue
        pieces, changed = [], False
        for piece_name, current in _cut(layer, name, parameter.detach()):
            given = state.pop(key := prefix + piece_name, None)
            if given is None:
                missing.append(key)
            elif given.shape != current.shape:
                errors.append(f"{key} has shape {list(given.shape)}, not {list(current.shape)}")
                given = None
            changed |= given is not None
            device = parameter.device if given is None or not parameter.is_meta else given.device
            pieces.append(current if given is None else given.to(device))
        if not changed:
            state[prefix + name] = parameter
        else:
            state[prefix + name] = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
