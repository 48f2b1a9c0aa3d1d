"""``lamina bench jax``: attention and the gpt layer, forward and backward, each as one jit."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import lamina.jax as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling, Recipe

Step = Callable[[], Any]
RECIPES = {
    "lamina bf16": None,
    "lamina delayed": DelayedScaling(),
    "lamina current": Float8CurrentScaling(),
}
TOKENS, HIDDEN, FFN, HEADS = (8, 2048), 4096, 16384, 32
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


def interleaved(steps: Mapping[str, Step], seconds: float, rounds: int = 3) -> dict[str, float]:
    """Milliseconds per call, as :func:`lamina.bench.timing.interleaved` finds them for PyTorch."""
    counts = {name: max(2, round(1e3 * seconds / _turn(step, 2))) for name, step in steps.items()}
    order = [name for n in range(rounds) for name in list(steps)[:: (-1) ** n]]
    turns = [(name, _turn(steps[name], counts[name])) for name in order]
    return {name: statistics.median(ms for who, ms in turns if who == name) for name in steps}


def _turn(step: Step, calls: int) -> float:
    moments = []
    for count in (max(1, calls // 5), calls):  # the lead-in lets the clocks settle
        for _ in range(count - 1):
            step()
        jax.block_until_ready(step())
        moments.append(time.perf_counter())
    return (moments[1] - moments[0]) * 1e3 / calls


def _noise(*shapes: tuple[int, ...]) -> list[Array]:
    return [jax.random.normal(jax.random.key(n), s, jnp.bfloat16) for n, s in enumerate(shapes)]


def _both_passes(function: Callable[..., Any]) -> Callable[..., Any]:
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


def layer_steps() -> dict[str, Step]:
    """The gpt layer. Under delayed scaling, the steps start from scales that have settled."""
    grad, x = _noise(*[(*TOKENS, HIDDEN)] * 2)
    ours = te.flax.TransformerLayer(
        HIDDEN,
        FFN,
        HEADS,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_bias=True,
        enable_relative_embedding=False,
        scale_attn_logits=True,
        scaled_query_init=False,
        dtype=jnp.bfloat16,
    )

    def prepared(layer: nn.Module, recipe: Recipe | None) -> Step:
        with te.autocast(recipe is not None, recipe):
            variables: Any = jax.jit(layer.init)(jax.random.key(0), x)
        step = _both_passes(te.autocast(recipe is not None, recipe)(layer.apply))
        for _ in range(2):
            gradients, _ = step(grad, variables, x)[1]
            variables = {**gradients, "params": variables["params"]}
        return partial(step, grad, variables, x)

    steps = {name: prepared(ours, recipe) for name, recipe in RECIPES.items()}
    return {"flax bf16": prepared(PlainLayer(), None), **steps}


def run(seconds: float, json: Path | None) -> None:
    """Time both workloads. "speedup" is the first row's time over this row's."""
    fields = {"attention 4x4096": attention_steps(), "gpt layer": layer_steps()}
    for steps in fields.values():
        for step in 2 * list(steps.values()):  # the second run captures the CUDA graphs
            jax.block_until_ready(step())
    rows = []
    for workload, steps in fields.items():
        times = interleaved(steps, seconds)
        peer = next(iter(times.values()))
        rows += [
            {"workload": workload, "contender": name, "ms": ms, "speedup": peer / ms}
            for name, ms in times.items()
        ]
    from lamina.bench import report  # imports PyTorch, which the timed code must not need

    versions = {"jax": jax.__version__, "flax": flax.__version__}
    report.publish("JAX, forward and backward", rows, json, versions)
