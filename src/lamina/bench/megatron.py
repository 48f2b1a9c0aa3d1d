"""``lamina bench megatron``: a whole Megatron-Core step on one GPU, beside Transformer Engine.

Both libraries have the import name ``transformer_engine``, so each runs in a process of its own:
NVIDIA's as it is installed, and Lamina's with ``compat/src`` first on the path. They start and
build each model side by side, and are then timed in turns.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from lamina.bench.workers import Worker, require, started
from lamina.common.errors import check_choice

Row = dict[str, Any]
VOCABULARY, LENGTH, MICROBATCHES = 32000, 4096, 4
WORKLOADS: dict[str, dict[str, Any]] = {
    # Four layers of Llama-3-8B.
    "dense": {
        "num_layers": 4,
        "hidden_size": 4096,
        "ffn_hidden_size": 14336,
        "num_attention_heads": 32,
        "num_query_groups": 8,
    },
    # Three layers of Qwen3-30B-A3B, with half of its experts.
    "experts": {
        "num_layers": 3,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_query_groups": 4,
        "kv_channels": 128,
        "qk_layernorm": True,
        "num_moe_experts": 64,
        "moe_ffn_hidden_size": 768,
        "moe_router_topk": 8,
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": 1e-3,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_router_fusion": True,
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "tensorwise": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "delayed": {"fp8": "hybrid", "fp8_recipe": "delayed"},
    "blockwise": {"fp8": "e4m3", "fp8_recipe": "blockwise"},
}
COMPAT = Path(__file__).parents[3] / "compat" / "src"


def _compete(
    workers: dict[str, Worker], workload: str, recipe: str, rounds: int, seconds: float
) -> Row:
    """``workers`` go by the prefix of their columns."""
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda w: require(w, "build", workload, recipe), workers.values()))
    turns: dict[str, list[float]] = {prefix: [] for prefix in workers}
    for number in range(rounds):
        for prefix in reversed(workers) if number % 2 else workers:
            turns[prefix].append(require(workers[prefix], "time", seconds)["ms"])
    row: Row = {"workload": workload, "recipe": recipe}
    for prefix, figures in zip(workers, built, strict=True):
        row[f"{prefix}ms"] = statistics.median(turns[prefix])
        row |= {prefix + name: value for name, value in figures.items()}
    return row | ({"speed-up": row["TE ms"] / row["ms"]} if "TE ms" in row else {})


def run(
    workloads: Sequence[str],
    recipes: Sequence[str],
    rounds: int = 3,
    seconds: float = 0.4,
    json: Path | None = None,
) -> None:
    """Time each workload under each recipe; beside NVIDIA's library, if that is installed."""
    for name in workloads:
        check_choice("a workload", name, WORKLOADS)
    for name in recipes:
        check_choice("a recipe", name, RECIPES)
    installed = getattr(find_spec("transformer_engine"), "origin", None)
    nvidias = installed is not None and "+lamina" not in Path(installed).read_text()
    if not COMPAT.is_dir() and (nvidias or installed is None):
        raise ValueError(
            "this needs compat/: install it, or install Lamina from a checkout with -e"
        )
    paths: dict[str, list[Path]] = {"": [COMPAT] if COMPAT.is_dir() else []}
    paths |= {"TE ": []} if nvidias else {}
    rows = []
    with ExitStack() as stack:
        workers = {
            prefix: stack.enter_context(started("lamina.bench.megatron_worker", first=first))
            for prefix, first in paths.items()
        }
        # NVIDIA's library keeps a buffer of each weight's shape, which would count in later peaks.
        by_size = sorted(workloads, key=lambda name: WORKLOADS[name]["hidden_size"])
        for workload, recipe in product(by_size, recipes):
            rows.append(_compete(workers, workload, recipe, rounds, seconds))
            print(rows[-1], flush=True)
    title = "A Megatron-Core step, optimizer included"
    import_module("lamina.bench.report").publish(title, rows, json)
