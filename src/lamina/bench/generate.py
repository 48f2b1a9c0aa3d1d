"""``lamina bench generate``: a Llama-3-8B shape with random weights, beside transformers."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

import lamina.pytorch as te
from lamina.bench import report
from lamina.pytorch import hf

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
PROMPT, SHORT, LONG = 512, 8, 136
BATCHES, DEVICE = (1, 32), "cuda"
PEER = "transformers, compiled"
COMPILE = transformers.CompileConfig(dynamic=False)
"""By default, the second batch size would be compiled for dynamic shapes, which is slower."""

Contenders = dict[tuple[str, int], Callable[[int], object]]
"""By name and batch size, a function that generates so many tokens for each prompt."""


def contenders() -> Contenders:
    """Every contender on the same weights and prompts, warmed up."""
    with torch.device(DEVICE):
        ours = hf.convert(_model())
    in_fp8 = _sharing(ours)
    with te.quantized_model_init():
        hf.convert(in_fp8)
    prompts = torch.randint(1000, (max(BATCHES), PROMPT), device=DEVICE)
    field: Contenders = {}
    for name, model in (("lamina", ours), ("lamina, FP8 weights", in_fp8)):
        for batch in BATCHES:
            field[name, batch] = partial(
                hf.generate, model, prompts[:batch].tolist(), stop_tokens=()
            )
    for batch in BATCHES:
        field[PEER, batch] = _compiled(_sharing(ours), prompts[:batch])
    for generate in field.values():
        generate(LONG)
        generate(SHORT)
    return field


def measure(field: Contenders, rounds: int, json: Path | None) -> None:
    """A token's time is the difference of a long and a short call, which leaves out the prompt."""
    turns: dict[tuple[str, int], list[tuple[float, float]]] = {key: [] for key in field}
    graphs = counters["stats"]["unique_graphs"]
    for number in range(rounds):
        for key in reversed(field) if number % 2 else field:
            long, short = (_milliseconds(field[key], tokens) for tokens in (LONG, SHORT))
            turns[key].append(((long - short) / (LONG - SHORT), long))
    medians = {
        key: [statistics.median(column) for column in zip(*times, strict=True)]
        for key, times in turns.items()
    }
    rows = [
        {
            "model": name,
            "batch": batch,
            "ms a step": step,
            "tokens a second": round(1e3 * batch / step),
            "whole call, ms": whole,
            "vs compiled": medians[PEER, batch][0] / step,
            "whole call vs compiled": medians[PEER, batch][1] / whole,
        }
        for (name, batch), (step, whole) in medians.items()
    ]
    title = f"Llama-3-8B shape, {LONG} new tokens after {PROMPT}"
    summary = {
        "transformers": transformers.__version__,
        "graphs compiled before timing": graphs,
        "graphs compiled while timing": counters["stats"]["unique_graphs"] - graphs,
        "graphs left out of CUDA graphs": counters["inductor"]["cudagraph_skips"],
    }
    report.publish(title, rows, json, summary)


def _compiled(model: Any, prompts: torch.Tensor) -> Callable[[int], object]:
    """``model.generate`` on one static cache, which every call reuses.

    ``cache_implementation="static"`` would allocate one in each call, and CUDA graphs are
    recorded again when its addresses change.
    """
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + LONG)
    mask = torch.ones_like(prompts)  # or the pad token would count as padding

    def generate(tokens: int) -> object:
        cache.reset()
        return model.generate(
            prompts,
            attention_mask=mask,
            past_key_values=cache,
            compile_config=COMPILE,
            do_sample=False,
            pad_token_id=0,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
        )

    return generate


def _model() -> Any:
    config = transformers.LlamaConfig(**SHAPE)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _sharing(converted: Any) -> Any:
    """A plain transformers model that shares the weights of ``converted``."""
    with torch.device("meta"):
        model = _model()
    model.load_state_dict(converted.state_dict(), assign=True)
    model.model.rotary_emb = converted.model.rotary_emb
    return model


def _milliseconds(generate: Callable[[int], object], tokens: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    generate(tokens)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3
