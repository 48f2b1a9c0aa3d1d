"""Read the shapes of a model's weights from its Hugging Face ``config.json``."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.planning.gemm.shapes import check_size

_UNSAID: dict[str, dict[str, Any]] = {
    "bloom": {"hidden_act": "gelu"},
    "falcon": {"hidden_act": "gelu"},
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256},
    "gemma3_text": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4},
}
"""What the configs of each ``model_type`` may leave out, because it is that family's default."""


def model_weights(path: Path, ranks: int) -> list[tuple[int, int]]:
    """(K, N) of one rank's QKV, output and two MLP GEMMs, from a Hugging Face ``config.json``."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, as a model's config.json does")
    try:
        return _weights(_UNSAID.get(str(config.get("model_type")), {}) | config, ranks)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _weights(config: Mapping[str, Any], ranks: int) -> list[tuple[int, int]]:
    def size(*names: str, default: int | None = None) -> int:
        name = next((name for name in names if config.get(name) is not None), None)
        if name is not None:
            check_size(name, config[name])
            return int(config[name])
        if default is None:
            raise ValueError(f"it has no {names[0]}")
        return default

    def share(name: str, whole: int) -> int:
        if whole % ranks:
            raise ValueError(f"a tensor-parallel size of {ranks} does not divide {name} ({whole})")
        return whole // ranks

    if config.get("kv_lora_rank"):
        raise ValueError("latent attention has no single QKV GEMM; list its shapes in a table")
    hidden, heads = size("hidden_size", "n_embd", "n_embed"), size("num_attention_heads", "n_head")
    head = size("head_dim", default=hidden // heads)
    groups = size("num_key_value_heads", default=1 if config.get("multi_query") else heads)
    if config.get("new_decoder_architecture"):  # Falcon then ignores multi_query
        groups = size("num_kv_heads", default=heads)
    family = config.get("model_type")
    implied = 4 * hidden if "n_embd" in config or family in ("bloom", "falcon") else None
    if config.get("moe_intermediate_size"):
        width = size("moe_intermediate_size")
    elif family == "qwen":  # the first Qwen counts the gate too
        width = size("intermediate_size") // 2
    elif family == "falcon":
        width = size("ffn_hidden_size", default=implied)
    else:
        width = size("intermediate_size", "ffn_dim", "n_inner", default=implied)
    width = share("intermediate_size", width)
    queries = share("num_attention_heads", heads) * head
    # With more ranks than key heads, each rank holds a copy of one.
    keys = head * (1 if ranks % groups == 0 else share("num_key_value_heads", groups))
    fc1 = 2 * width if _is_gated(config) else width
    return [(hidden, queries + 2 * keys), (queries, hidden), (hidden, fc1), (width, hidden)]


def _is_gated(config: Mapping[str, Any]) -> bool:
    """A config does not say. SiLU always comes with a gate, and GELU does in two families."""
    names = ("hidden_act", "hidden_activation", "activation_function")
    activation = str(next((config[name] for name in names if config.get(name)), "silu"))
    always = any(name in str(config.get("model_type")) for name in ("gemma", "modernbert"))
    return always or activation in ("silu", "swish") or activation.endswith("glu")
