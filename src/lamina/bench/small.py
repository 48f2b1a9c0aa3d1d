"""``lamina bench small``: layers so small that the host sets their pace, beside eager PyTorch."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lamina.pytorch as te
from lamina.bench import report, timing
from lamina.bench.layer_peers import WORKLOADS, PlainLayer, attend
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling

RECIPES = {"bf16": None, "current": Float8CurrentScaling(), "delayed": DelayedScaling()}
SMALL, BF16 = WORKLOADS["small"], torch.bfloat16
_, TOKENS, HIDDEN, FFN, HEADS, KV_HEADS, _ = SMALL
_WARM_UP = 24
_LLAMA: dict[str, Any] = {
    "num_gqa_groups": KV_HEADS,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "bias": False,
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "fuse_qkv_params": True,
    "attn_input_format": "bshd",
    "params_dtype": BF16,
}


class Batch(NamedTuple):
    """One step's input and output gradient, and the keywords for Lamina and for the peer."""

    x: Tensor
    grad: Tensor
    ours: dict[str, Any]
    theirs: dict[str, Any]


class Case(NamedTuple):
    """A way to build Lamina's module, the peer, and the batches that both take in turn."""

    ours: Callable[[], nn.Module]
    peer: nn.Module
    batches: Sequence[Batch]
    autocast: bool = False


def _random(*shape: int, dtype: torch.dtype = BF16) -> tuple[Tensor, Tensor]:
    return torch.randn(shape, dtype=dtype).requires_grad_(), torch.randn(shape, dtype=BF16)


def _llama(qk_norm: bool = False, padded: bool = False, autocast: bool = False) -> Case:
    dtype, length = torch.float32 if autocast else BF16, TOKENS // 4 if padded else TOKENS
    options: dict[str, Any] = _LLAMA | {"params_dtype": dtype}
    ours: dict[str, Any] = {"rotary_pos_emb": te.RotaryPositionEmbedding(HIDDEN // HEADS)(length)}
    core = partial(attend, is_causal=True)
    if qk_norm:
        options |= {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True}
    if padded:
        lengths = torch.linspace(length // 4, length, TOKENS // length)
        ours["attention_mask"] = (torch.arange(length) >= lengths[:, None])[:, None, None]
        options["self_attn_mask_type"] = "padding_causal"
        visible = ~ours["attention_mask"] & torch.ones(length, length, dtype=torch.bool).tril()
        core = partial(attend, attn_mask=visible)
    theirs = {"angles": torch.rand(length, 1, HIDDEN // HEADS // 2), "core": core}
    batch = Batch(*_random(TOKENS // length, length, HIDDEN, dtype=dtype), ours, theirs)
    peer = PlainLayer(SMALL, qk_norm=qk_norm).to(dtype)
    return Case(
        partial(te.TransformerLayer, HIDDEN, FFN, HEADS, **options), peer, [batch], autocast
    )


def _defaults() -> Case:
    """LayerNorm, GELU, biases, both dropouts, and three weights for q, k and v."""
    peer = PlainLayer(SMALL._replace(kv_heads=HEADS, gpt=True), dropout=0.1).to(BF16)
    theirs = {"angles": None, "core": partial(attend, is_causal=True, dropout_p=0.1)}
    options: dict[str, Any] = {"params_dtype": BF16, "attn_input_format": "bshd"}
    ours = partial(te.TransformerLayer, HIDDEN, FFN, HEADS, **options)
    return Case(ours, peer, [Batch(*_random(1, TOKENS, HIDDEN), {}, theirs)])


def _packed(lengths: int) -> Case:
    """Four documents a step. Their total goes through so many ``lengths`` from 256 to 767."""
    draw, batches = random.Random(0), []
    table = te.RotaryPositionEmbedding(HIDDEN // HEADS)(2 * TOKENS)
    for tokens in draw.sample(range(TOKENS // 2, TOKENS * 3 // 2), lengths):
        offsets = torch.tensor([0, *sorted(draw.sample(range(1, tokens), 3)), tokens]).int()
        ours = {"rotary_pos_emb": table, "cu_seqlens_q": offsets}
        core = partial(_attend_packed, offsets, tokens)
        theirs = {"angles": torch.rand(tokens, 1, HIDDEN // HEADS // 2), "core": core}
        batches.append(Batch(*_random(tokens, HIDDEN), ours, theirs))
    options: dict[str, Any] = _LLAMA | {
        "attn_input_format": "thd",
        "self_attn_mask_type": "padding_causal",
    }
    build = partial(te.TransformerLayer, HIDDEN, FFN, HEADS, **options)
    return Case(build, PlainLayer(SMALL).to(BF16), batches)


def _attend_packed(offsets: Tensor, longest: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    lengths = offsets, offsets, longest, longest
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False)[0]


def _lone(ours: Callable[..., nn.Module], width: int, *peer: nn.Module) -> Case:
    batches = [Batch(*_random(TOKENS, HIDDEN), {}, {})]
    plain = peer[0] if len(peer) == 1 else nn.Sequential(*peer)
    return Case(partial(ours, HIDDEN, width, params_dtype=BF16), plain.to(BF16), batches)


def _mlp() -> Case:
    inner = nn.Linear(HIDDEN, FFN), nn.GELU("tanh"), nn.Linear(FFN, HIDDEN)
    return _lone(te.LayerNormMLP, FFN, nn.LayerNorm(HIDDEN), *inner)


CASES: dict[str, Callable[[], Case]] = {
    "defaults": _defaults,
    "llama": _llama,
    "padding": partial(_llama, padded=True),
    "qk-norm": partial(_llama, qk_norm=True),
    "autocast": partial(_llama, autocast=True),
    "packed": partial(_packed, TOKENS),
    "packed-recurring": partial(_packed, 16),
    "linear": lambda: _lone(te.Linear, HIDDEN, nn.Linear(HIDDEN, HIDDEN)),
    "mlp": _mlp,
}


def steps_of(name: str) -> dict[str, timing.Step]:
    """A training step of the peer, and of Lamina under each recipe, all warmed up."""
    with torch.device("cuda"):
        case = CASES[name]()
        modules = {"eager": case.peer, **{recipe: case.ours() for recipe in RECIPES}}
    steps: dict[str, timing.Step] = {}
    for label, module in modules.items():
        batches, parameters = itertools.cycle(case.batches), [*module.parameters()]
        steps[label] = partial(_step, label, module, parameters, batches, case.autocast)
        for _ in range(_WARM_UP * (len(case.batches) if name == "packed-recurring" else 1)):
            steps[label]()
    return steps


def _step(
    label: str, module: nn.Module, parameters: list[Any], batches: Iterator[Batch], autocast: bool
) -> None:
    x, grad, ours, theirs = next(batches)
    forward: Callable[..., Tensor] = partial(_autocast, module) if autocast else module
    if (recipe := RECIPES.get(label)) is None:
        y = forward(x, **(theirs if label == "eager" else ours))
    else:
        with te.autocast(recipe=recipe):
            y = forward(x, **ours)
    y.backward(grad)
    for leaf in (x, *parameters):
        leaf.grad = None


def _autocast(module: nn.Module, x: Tensor, **keywords: Any) -> Tensor:
    with torch.autocast("cuda", BF16):
        return module(x, **keywords)


def run(names: Sequence[str], json: Path | None, seconds: float) -> None:
    """Time each case. A ratio is eager PyTorch's time in bfloat16 over Lamina's."""
    rows = []
    for name in names:
        times = timing.interleaved(steps_of(name), rounds=5, seconds=seconds)
        row: report.Row = {"case": name, **{f"{label} ms": ms for label, ms in times.items()}}
        rows.append(row | {f"{label} ratio": times["eager"] / times[label] for label in RECIPES})
    report.publish("Small layers, forward and backward", rows, json)
