"""``lamina bench jax``: attention, layers and experts, forward and backward, each as one jit."""

import json as json_format
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import lamina.jax as te
from lamina.bench import jax_experts, layer_peers, report, te_workloads, timing
from lamina.bench.layer import RECIPES
from lamina.bench.workers import Worker, require, started
from lamina.common.recipe import DelayedScaling, Recipe
from lamina.jax.primitives.dispatch import KERNELS

Step = Callable[[], Any]
Turn = Callable[[int], float]
"""Runs so many calls, and gives the milliseconds of one."""
GPT, LLAMA = layer_peers.WORKLOADS["gpt"], layer_peers.WORKLOADS["llama"]
HIDDEN, FFN, HEADS = GPT[2:5]
_cudnn = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


class PlainLayer(nn.Module):
    """The gpt layer from Flax's own modules, with cuDNN's attention."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        types: dict[str, Any] = {"dtype": x.dtype, "param_dtype": x.dtype}
        qkv = nn.Dense(3 * HIDDEN, **types)(nn.LayerNorm(**types)(x))
        q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(qkv, 3, -1))
        x += nn.Dense(HIDDEN, **types)(_cudnn(q, k, v).reshape(x.shape))
        wide = nn.gelu(nn.Dense(FFN, **types)(nn.LayerNorm(**types)(x)))
        return x + nn.Dense(HIDDEN, **types)(wide)


def interleaved(turns: Mapping[str, Turn], seconds: float, rounds: int = 3) -> dict[str, float]:
    """Milliseconds per call: the median of ``rounds`` turns, whose order reverses every round."""
    for turn in turns.values():  # compiles, and captures the CUDA graphs
        turn(2)
    counts = {name: max(2, round(1e3 * seconds / turn(2))) for name, turn in turns.items()}
    order = [name for n in range(rounds) for name in list(turns)[:: (-1) ** n]]
    times = [(name, turns[name](counts[name])) for name in order]
    return {name: statistics.median(ms for who, ms in times if who == name) for name in turns}


def _turns(steps: Mapping[str, Step]) -> dict[str, Turn]:
    return {name: partial(timing.wall_turn, s, jax.block_until_ready) for name, s in steps.items()}


def _noise(*shapes: tuple[int, ...]) -> list[Array]:
    return [jax.random.normal(jax.random.key(n), s, jnp.bfloat16) for n, s in enumerate(shapes)]


def _both_passes(function: Callable[..., Any]) -> Any:
    def step(grad: Array, *arguments: Any) -> Any:
        out, backward = jax.vjp(function, *arguments)
        return out, backward(grad)

    return jax.jit(step)


def attention_steps() -> dict[str, Step]:
    """Causal attention on 4 x 4096 tokens, with 32 query heads and 8 key heads of size 128."""
    arrays = _noise(*((4, 4096, heads, 128) for heads in (32, 32, 8, 8)))
    ours = partial(te.flax.DotProductAttention(128, 32, 8).apply, {})
    contenders: dict[str, Any] = {"cuDNN": _cudnn, "lamina": ours}
    return {name: partial(_both_passes(call), *arrays) for name, call in contenders.items()}


def layer_of(shape: layer_peers.Workload) -> nn.Module:
    """The layer of ``lamina bench layer``."""
    hidden, ffn, heads, kv_heads, gpt = shape[2:]
    return te.flax.TransformerLayer(
        hidden,
        ffn,
        heads,
        kv_heads,
        "layernorm" if gpt else "rmsnorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp_activations=("gelu",) if gpt else ("silu", "linear"),
        use_bias=gpt,
        enable_relative_embedding=False,
        enable_rotary_pos_emb=not gpt,
        rotary_pos_emb_group_method="alternate",
        scale_attn_logits=True,
        scaled_query_init=False,
        dtype=jnp.bfloat16,
    )


def layer_steps(
    layer: nn.Module, shape: layer_peers.Workload, recipes: Mapping[str, Any]
) -> dict[str, Step]:
    """A step under each recipe. Under delayed scaling, it starts from scales that have settled."""
    grad, x = _noise(*[shape[:3]] * 2)
    delayed = [recipe for recipe in recipes.values() if isinstance(recipe, DelayedScaling)]
    with te.autocast(bool(delayed), next(iter(delayed), None)), KERNELS(False):  # compiles less
        made: Any = jax.jit(layer.init)(jax.random.key(0), x)

    def settled(recipe: Recipe | None) -> Step:
        step = _both_passes(te.autocast(recipe is not None, recipe)(layer.apply))
        variables = made if recipe in delayed else {"params": made["params"]}
        for _ in range(2):
            variables = {**step(grad, variables, x)[1][0], "params": made["params"]}
        return partial(step, grad, variables, x)

    with ThreadPoolExecutor() as pool:  # XLA compiles them side by side
        return dict(zip(recipes, pool.map(settled, recipes.values()), strict=True))


def beside_first(workload: str, steps: Mapping[str, Step], seconds: float) -> list[report.Row]:
    """The rows of a workload whose first contender is the peer."""
    times = interleaved(_turns(steps), seconds)
    return _rows(workload, times, dict.fromkeys(times, next(iter(times.values()))))


def pytorch_worker(shape: layer_peers.Workload) -> AbstractContextManager[Worker]:
    """The process that runs Lamina's layer in PyTorch. It ends with its ``with`` block."""
    return started("lamina.bench.jax_worker", json_format.dumps(shape))


def beside_pytorch(worker: Worker, steps: Mapping[str, Step], seconds: float) -> list[report.Row]:
    """The Llama layer, whose peer is Lamina's layer in PyTorch under the same recipe."""
    turns: dict[str, Turn] = {}
    for name, turn in _turns(steps).items():
        turns |= {f"{name}, PyTorch": partial(_ask, worker, name), name: turn}
    times = interleaved(turns, seconds)
    return _rows("llama layer", times, {name: times[f"{name}, PyTorch"] for name in steps})


def _ask(worker: Worker, name: str, calls: int) -> float:
    return require(worker, name, calls)["ms"]


def beside_ragged_dot(
    workload: str, shape: Any, recipes: Mapping[str, Any], seconds: float
) -> tuple[list[report.Row], dict[str, str]]:
    """An expert block, whose peer is the fastest form of ``ragged_dot``; and how each form did."""
    arrays, notes, once = jax_experts.inputs(shape), dict[str, str](), dict[str, float]()

    def block(recipe: Recipe | None, *arrays: Array) -> Array:
        with te.autocast(recipe is not None, recipe):
            return te.moe.moe(*arrays, num_experts_per_tok=shape.chosen)[0]

    with ThreadPoolExecutor(1) as pool:  # one form at a time, since one of them sets a flag
        peers = {
            name: pool.submit(
                build, _both_passes(partial(jax_experts.block, shape.chosen)), *arrays
            )
            for name, build in jax_experts.COMPILERS.items()
        }
        ours = {
            n: _both_passes(partial(block, r)).lower(*arrays).compile() for n, r in recipes.items()
        }
    for name, peer in peers.items():
        try:
            once[name] = timing.wall_turn(partial(peer.result(), *arrays), jax.block_until_ready, 1)
            note = f"{once[name]:.2f} ms in one call"
        except Exception as error:  # such as one that copies the rows for each expert
            note = f"{type(error).__name__}: {error}".splitlines()[0]
        notes[f"{workload}, {name}"] = note
    best = sorted(once, key=once.__getitem__)[:1]
    programs = {name: peers[name].result() for name in best} | ours
    steps: dict[str, Step] = {name: partial(program, *arrays) for name, program in programs.items()}
    times = interleaved(_turns(steps), seconds)
    return _rows(workload, times, dict.fromkeys(times, times[best[0]]) if best else {}), notes


def _rows(
    workload: str, times: Mapping[str, float], peers: Mapping[str, float]
) -> list[report.Row]:
    rows: list[report.Row] = []
    for name, ms in times.items():
        speedup = peers[name] / ms if name in peers else None
        rows.append({"workload": workload, "contender": name, "ms": ms, "speedup": speedup})
        print(f"{workload}, {name}: {ms:.2f} ms", flush=True)
    return rows


def run(seconds: float, json: Path | None) -> None:
    """Time the workloads, one at a time. "speedup" is the peer's time over this row's."""
    summary: report.Row = {"jax": jax.__version__, "flax": flax.__version__}
    with pytorch_worker(LLAMA) as worker:
        with ThreadPoolExecutor() as pool:  # all compile before any is timed
            plain = pool.submit(layer_steps, PlainLayer(), GPT, {"flax bf16": None})
            gpt, llama = [pool.submit(layer_steps, layer_of(s), s, RECIPES) for s in (GPT, LLAMA)]
        rows = beside_first("attention 4x4096", attention_steps(), seconds)
        rows += beside_first("gpt layer", plain.result() | gpt.result(), seconds)
        rows += beside_pytorch(worker, llama.result(), seconds)
    stateless = {name: recipe for name, recipe in RECIPES.items() if "delayed" not in name}
    for name in ("experts-qwen3", "experts-mixtral"):
        found, notes = beside_ragged_dot(name, te_workloads.WORKLOADS[name], stateless, seconds)
        rows, summary = rows + found, summary | notes
    report.publish("JAX, forward and backward", rows, json, summary)
