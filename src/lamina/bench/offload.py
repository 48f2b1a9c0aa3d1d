"""``lamina bench offload``: the time that it costs to halve a model's activation memory."""

import gc
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lamina.bench import report, timing
from lamina.bench.te import libraries

LAYERS, OFFLOADED = 16, (0, 5, 6, 8)


class Workload(NamedTuple):
    """Llama's layers in bfloat16, on one sequence."""

    tokens: int
    hidden: int
    ffn: int
    heads: int
    fp8: bool = False


WORKLOADS = {
    "8b": Workload(8192, 4096, 14336, 32),
    "8b-fp8": Workload(8192, 4096, 14336, 32, fp8=True),
    "70b": Workload(4096, 8192, 28672, 64),
    "1b-long": Workload(32768, 2048, 8192, 32),
}
"""Named after the Llama whose width they have."""


class Training:
    """Forward and backward, with the first ``offloaded`` layers' activations on the host."""

    def __init__(self, te: Any, layers: Sequence[Any], workload: Workload, offloaded: int) -> None:
        self.layers, self.held = layers, 0
        recipes = import_module(te.__name__.replace(".pytorch", ".common.recipe"))
        self.region = partial(te.autocast, workload.fp8, recipe=recipes.Float8CurrentScaling())
        self.offload = te.get_cpu_offload_context(offloaded > 0, offloaded, len(layers))
        like = next(layers[0].parameters()).detach()
        self.x = like.new_empty(workload.tokens, 1, len(like)).normal_().requires_grad_()

    def __call__(self) -> None:
        (context, sync), x, before = self.offload, self.x, torch.cuda.memory_allocated()
        with self.region():
            for layer in self.layers:
                with context:
                    x = layer(x)
                x = sync(x)
        self.held = torch.cuda.memory_allocated() - before
        x.backward(self.x.detach())
        for leaf in (self.x, *(p for layer in self.layers for p in layer.parameters())):
            leaf.grad = None


def build(te: Any, workload: Workload, count: int = LAYERS) -> list[Any]:
    """The model's layers."""
    options = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu"}
    options |= {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    return [te.TransformerLayer(*workload[1:4], num_gqa_groups=8, **options) for _ in range(count)]


def measure(library: str, name: str, rounds: int = 2) -> list[report.Row]:
    """A row for each number of offloaded layers. Memory is what the GPU holds when forward ends."""
    te, workload = import_module(f"{library}.pytorch"), WORKLOADS[name]
    layers = build(te, workload)
    steps = {str(n): Training(te, layers, workload, n) for n in OFFLOADED}
    times = timing.interleaved(steps, rounds, count=1)
    return [
        {"workload": name, "library": library, "offloaded": n}
        | {"ms": times[n], "time": times[n] / times["0"]}
        | {"GiB": step.held / 2**30, "memory": step.held / steps["0"].held}
        for n, step in steps.items()
    ]


def run(workloads: Sequence[str], json: Path | None) -> None:
    """Each workload without offload, and with it. "time" and "memory" compare the two."""
    rows = []
    for name in workloads:
        for library in libraries():
            rows += measure(library, name)
            gc.collect()
            torch.cuda.empty_cache()
    report.publish(f"CPU offload in {LAYERS} layers", rows, json)
