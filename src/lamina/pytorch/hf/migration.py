"""``migrate_optimizer_state``."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_QKV, _MLP = "self_attention.layernorm_qkv.", "layernorm_mlp."


def _gemm(prefix: str, *children: str) -> dict[str, list[str]]:
    return {prefix + kind: [f"{child}.{kind}" for child in children] for kind in ("weight", "bias")}


_LAYER = {
    "self_attention.q_norm.weight": ["self_attn.q_norm.weight"],
    "self_attention.k_norm.weight": ["self_attn.k_norm.weight"],
    _QKV + "layer_norm_weight": ["input_layernorm.weight"],
    **_gemm(_QKV, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    **_gemm("self_attention.proj.", "self_attn.o_proj"),
    _MLP + "layer_norm_weight": ["post_attention_layernorm.weight"],
    **_gemm(_MLP + "fc1_", "mlp.gate_proj", "mlp.up_proj"),
    **_gemm(_MLP + "fc2_", "mlp.down_proj"),
}
"""A stacked layer's parameters in their order, each with those whose rows it held."""

Stacked = dict[str, list[Tensor]]


def migrate_optimizer_state(
    state: dict[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    groups: Sequence[Sequence[str]] | None = None,
) -> dict[str, Any]:
    """A ``state_dict`` for ``optimizer``, from one saved when ``convert`` stacked the parameters.

    Each value that had its parameter's shape is cut into rows, and each scalar is copied. A group
    takes the settings, such as the learning rate, of the saved group in the same place.

    :param state: What the earlier optimizer's ``state_dict()`` gave. It is not changed.
    :param optimizer: A new optimizer for ``model``, with as many groups as the earlier one.
    :param groups: Each saved group's parameters by their earlier names, such as
        ``"model.layers.0.layernorm_mlp.fc1_weight"``. These are needed only if the groups were
        neither like ``optimizer``'s nor ``Trainer``'s, or not in the model's order.
    """
    saved, template = state["param_groups"], optimizer.state_dict()["param_groups"]
    if len(saved) != len(template):
        raise ValueError(f"state has {len(saved)} groups, and optimizer {len(template)}")
    stacked = _stacked(model)
    guesses = _guesses(saved, stacked, optimizer) if groups is None else [groups]
    names = next((guess for guess in guesses if _fits(guess, state, stacked)), None)
    if names is None:
        raise ValueError(
            "state does not have the shapes of this model's stacked parameters; if its groups were "
            "chosen or ordered in another way, name their parameters in groups"
        )
    members = [p for group in optimizer.param_groups for p in group["params"]]
    places, result = {id(p): place for place, p in enumerate(members)}, {}
    for name, values in _entries(names, state):
        for number, piece in enumerate(stacked[name]):
            if id(piece) not in places:
                raise ValueError(f"state has values for {name}, which optimizer does not train")
            result[places[id(piece)]] = {
                key: _cut(value, stacked[name], number) for key, value in values.items()
            }
    return {
        "state": dict(sorted(result.items())),
        "param_groups": [
            new | {key: value for key, value in old.items() if key not in ("params", "param_names")}
            for new, old in zip(template, saved, strict=True)
        ],
    }


def _stacked(model: nn.Module) -> Stacked:
    """The earlier names in their order, each with the parameters that it stood for."""
    parameters, found = dict(model.named_parameters()), {}
    for name, parameter in parameters.items():
        if (layer := re.match(r".*\blayers\.\d+\.", name)) is None:
            found[name] = [parameter]
            continue
        for old, keys in _LAYER.items():
            if all(layer[0] + key in parameters for key in keys):
                found[layer[0] + old] = [parameters[layer[0] + key] for key in keys]
    return found  # type: ignore[return-value]


def _guesses(saved: list[Any], stacked: Stacked, optimizer: Any) -> Iterator[list[list[str]]]:
    if all("param_names" in group for group in saved):
        yield [group["param_names"] for group in saved]
        return
    members = [{id(p) for p in group["params"]} for group in optimizer.param_groups]
    yield [[name for name, pieces in stacked.items() if id(pieces[0]) in ids] for ids in members]
    trained = [name for name, pieces in stacked.items() if pieces[0].requires_grad]
    decayed = [name for name in trained if not re.search("bias|norm", name)]
    yield [decayed, [name for name in trained if name not in decayed]]  # Trainer's


def _entries(names: Sequence[Sequence[str]], state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for group, saved in zip(names, state["param_groups"], strict=True):
        for name, index in zip(group, saved["params"], strict=True):
            if index in state["state"]:
                yield name, state["state"][index]


def _fits(names: Sequence[Sequence[str]], state: dict[str, Any], stacked: Stacked) -> bool:
    if [len(group) for group in names] != [len(g["params"]) for g in state["param_groups"]]:
        return False
    for name, values in _entries(names, state):
        if (pieces := stacked.get(name)) is None:
            return False
        shape = sum(map(len, pieces)), *pieces[0].shape[1:]
        shapes = [value.shape for value in values.values() if isinstance(value, Tensor)]
        if any(found not in ((), shape) for found in shapes):
            return False
    return True


def _cut(value: Any, pieces: list[Tensor], number: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.split([*map(len, pieces)])[number] if value.dim() else value).clone()
