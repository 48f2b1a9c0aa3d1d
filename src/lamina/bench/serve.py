"""``lamina bench serve``: prompts of mixed lengths, beside transformers' ``generate_batch``."""

import copy
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from lamina.bench import report
from lamina.pytorch import hf

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
"""Llama-3.2-1B's."""
PROMPTS, LENGTHS, NEW_TOKENS = 256, (16, 512), 64
PEER = "transformers, generate_batch"

Contenders = dict[str, Callable[[], list[list[int]]]]


def contenders() -> Contenders:
    """Each gives every prompt's answer."""
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SHAPE)
        peer: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ours, rng = hf.convert(copy.deepcopy(peer.eval())), random.Random(0)
    prompts = [rng.choices(range(1000), k=rng.randint(*LENGTHS)) for _ in range(PROMPTS)]

    def batched() -> list[list[int]]:
        greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
        results = peer.generate_batch(prompts, greedy, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    serve = partial(hf.generate, ours, prompts, NEW_TOKENS, stop_tokens=())
    in_fp8 = partial(serve, cache_dtype=torch.float8_e4m3fn)
    return {"lamina": serve, "lamina, FP8 cache": in_fp8, PEER: batched}


def measure(field: Contenders, rounds: int, json: Path | None) -> None:
    """Time whole calls, with their prompts and their captures. Each must have run once before."""
    turns: dict[str, list[float]] = {name: [] for name in field}
    for number in range(rounds):
        for name in reversed(field) if number % 2 else field:
            torch.cuda.synchronize()
            start = time.perf_counter()
            tokens = sum(map(len, field[name]()))
            turns[name].append(time.perf_counter() - start)
            if tokens != PROMPTS * NEW_TOKENS:
                raise RuntimeError(f"{name} gave {tokens} tokens, not {PROMPTS * NEW_TOKENS}")
    seconds = {name: statistics.median(times) for name, times in turns.items()}
    rows = [
        {
            "server": name,
            "seconds": taken,
            "tokens a second": round(PROMPTS * NEW_TOKENS / taken),
            "vs generate_batch": seconds[PEER] / taken,
        }
        for name, taken in seconds.items()
    ]
    title = f"Llama-3.2-1B shape, {NEW_TOKENS} new tokens for each of {PROMPTS} prompts"
    report.publish(title, rows, json, {"transformers": transformers.__version__})
