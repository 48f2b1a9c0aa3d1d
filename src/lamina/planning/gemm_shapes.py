"""The GEMMs that a user asks to tune: their types, ranges of M, and a model's shapes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lamina.common.errors import check_count
from lamina.common.gemm_problem import GemmProblem, Side
from lamina.kernels.spec import round_up

DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn", "bf16": "bfloat16", "fp16": "float16"}
PASSES = ("forward", "dgrad", "wgrad")
LARGEST_SIZE = 2**31 - 1
SPELLINGS = {
    **{name: name for name in DTYPES},
    **{full: name for name, full in DTYPES.items()},
    "half": "fp16",
    "float8": "fp8",
    "e4m3": "fp8",
}
_STEPS = ((4, 1), (16, 4), (64, 16), (256, 32), (512, 64), (1024, 128), (8192, 1024))
_LAST_STEP = 4096
_UNSAID: dict[str, dict[str, Any]] = {
    "bloom": {"hidden_act": "gelu"},
    "falcon": {"hidden_act": "gelu"},
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256},
    "gemma3_text": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4},
}
"""What the configs of each ``model_type`` may leave out, because it is that family's default."""


class Shape(NamedTuple):
    """One GEMM of a linear layer that maps ``m`` tokens from ``k`` features to ``n``."""

    m: int
    k: int
    n: int
    dtype: str
    direction: str = "forward"

    def sizes(self) -> tuple[int, int, int]:
        """The M, K and N of the GEMM itself."""
        m, k, n = self[:3]
        return {"forward": (m, k, n), "dgrad": (m, n, k), "wgrad": (n, m, k)}[self.direction]

    def problem(self) -> GemmProblem:
        """The call as the layers make it, padding included."""
        (m, k, n), name, forward = self.sizes(), DTYPES[self.dtype], self.direction == "forward"
        if self.dtype in ("bf16", "fp16"):
            a, b = Side(name, self.direction == "wgrad"), Side(name, not forward)
            return GemmProblem(m, k, n, a, b, name)
        k, n = round_up(k, 16), round_up(n, 16)
        if self.dtype == "int8":
            return GemmProblem(m, k, n, Side(name), Side(name), "int32")
        a, b = (Side(x, scaling="tensor") for x in (name if forward else "float8_e5m2", name))
        return GemmProblem(m, k, n, a, b, "bfloat16", fast_accumulation=forward)


def dtype_name(spelling: object) -> str:
    """The short name of a type, given as "bf16", "BFloat16" or ``torch.bfloat16``."""
    name = SPELLINGS.get(str(spelling).strip().lower().removeprefix("torch."))
    if name is None:
        raise ValueError(f"{spelling!r} is not a type; use one of {', '.join(DTYPES)}")
    return name


def check_size(name: str, value: Any) -> None:
    """Raise unless ``value`` can be an edge of a matrix."""
    check_count(name, value)
    if value > LARGEST_SIZE:
        raise ValueError(f"{name} is {value}; it must be at most {LARGEST_SIZE}")


def walk(start: int, end: int) -> Iterator[int]:
    """The M to tune from ``start`` to ``end``, both included, in steps that grow with M."""
    m = start
    while m < end:
        yield m
        m += next((step for limit, step in _STEPS if m < limit), _LAST_STEP)
    yield end


def with_backward(shapes: Iterable[Shape]) -> Iterator[Shape]:
    """Each shape, then its two backward GEMMs. int8 has none."""
    for shape in shapes:
        for direction in PASSES[: 1 if shape.dtype == "int8" else None]:
            yield shape._replace(direction=direction)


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
