"""``lamina bench layer``: forward and backward of one layer, in eager mode, beside the peers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import lamina.pytorch as te
from lamina.bench import report, timing
from lamina.bench.layer_peers import WORKLOADS, PlainLayer, Workload
from lamina.common import recipe

RECIPES = {
    "lamina bf16": None,
    "lamina delayed": recipe.DelayedScaling(),
    "lamina current": recipe.Float8CurrentScaling(),
    "lamina block": recipe.Float8BlockScaling(),
}
GRAPHED = {f"{name}, graphed": RECIPES[name] for name in ("lamina bf16", "lamina delayed")}
"""Timed on the small workload, which is bound by the host."""
RECOMPUTING = {"lamina delayed, checkpoint_mlp": RECIPES["lamina delayed"]}
OURS = RECIPES | GRAPHED | RECOMPUTING
EXTRAS = {"llama": [*RECOMPUTING], "gpt": [], "small": [*GRAPHED]}
PEERS = {
    "llama": ("eager", "compile", "torchao", "torchao rowwise"),
    "gpt": ("eager", "torchao"),
    "small": ("eager",),
}


class Contender:
    """A layer, with the input and the output gradient that it trains on."""

    def __init__(self, name: str, workload: Workload, x: torch.Tensor, grad: torch.Tensor) -> None:
        self.x, self.grad = x, grad
        self.layer, self.forward = (
            _ours(name, workload, x) if name in OURS else _peer(name, workload)
        )

    def step(self) -> None:
        """Forward and backward. The weights are cast again, as they are after an update."""
        self.forward(self.x).backward(self.grad)
        self.layer.zero_grad()
        self.x.grad = None

    def held_mib(self) -> float:
        """The memory that forward leaves allocated for backward, its output included."""
        before = torch.cuda.memory_allocated()
        output = self.forward(self.x)
        held = torch.cuda.memory_allocated() - before
        del output
        return held / 2**20


def random_data(shape: Workload) -> tuple[torch.Tensor, torch.Tensor]:
    """An input and an output gradient."""
    x, grad = torch.randn(2, *shape[:3], device="cuda", dtype=torch.bfloat16)
    return x.requires_grad_(), grad


def contenders(shape: Workload, names: Sequence[str]) -> dict[str, Contender]:
    """The named contenders on one random input, each after two steps."""
    x, grad = random_data(shape)
    field = {name: Contender(name, shape, x, grad) for name in names}
    for contender in (*field.values(), *field.values()):
        contender.step()
    return field


def run(workloads: Sequence[str], seconds: float, json: Path | None) -> None:
    """Time each workload. A column "vs PEER" is that peer's time over the row's."""
    fields = {
        name: contenders(WORKLOADS[name], [*RECIPES, *EXTRAS[name], *PEERS[name]])
        for name in workloads
    }
    rows = []
    for workload, field in fields.items():
        steps = {name: contender.step for name, contender in field.items()}
        times = timing.interleaved(steps, seconds=seconds)
        for name, contender in field.items():
            row = {"workload": workload, "layer": name, "ms": times[name]}
            ratios = {f"vs {peer}": times[peer] / times[name] for peer in PEERS[workload]}
            held = None if name in GRAPHED else round(contender.held_mib())  # a graph keeps its own
            rows.append({**row, "held MiB": held, **ratios})
    report.publish("One layer, forward and backward", rows, json)


def _ours(
    name: str, workload: Workload, sample: torch.Tensor
) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
    _, length, hidden, ffn, heads, kv_heads, gpt = workload
    layer = te.TransformerLayer(
        hidden,
        ffn,
        heads,
        num_gqa_groups=kv_heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        bias=gpt,
        activation="gelu" if gpt else "swiglu",
        normalization="LayerNorm" if gpt else "RMSNorm",
        attn_input_format="bshd",
        checkpoint_mlp=name in RECOMPUTING,
    )
    angles = None if gpt else te.RotaryPositionEmbedding(hidden // heads)(length)
    chosen = OURS[name]
    fp8: dict[str, Any] = {"enabled": chosen is not None, "recipe": chosen}
    if name in GRAPHED:
        te.make_graphed_callables(layer, (sample,), sample_kwargs={"rotary_pos_emb": angles}, **fp8)

    def forward(x: torch.Tensor) -> torch.Tensor:
        with te.autocast(**fp8):
            return layer(x, rotary_pos_emb=angles)

    return layer, forward


def _peer(name: str, workload: Workload) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
    with torch.device("cuda"):
        layer = PlainLayer(workload).bfloat16()
        angles = torch.rand(workload.length, 1, workload.hidden // workload.heads // 2)
    if name.startswith("torchao"):
        from torchao import float8

        scaling = "rowwise" if name.endswith("rowwise") else "tensorwise"
        config = float8.Float8LinearConfig.from_recipe_name(scaling)
        float8.convert_to_float8_training(layer, config=config)
    call: Any = layer if name == "eager" else torch.compile(layer, dynamic=False)
    return layer, lambda x: call(x, angles)
