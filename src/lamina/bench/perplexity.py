"""``lamina bench perplexity``: what an FP8 KV cache costs a real model on real text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from lamina.bench import report
from lamina.pytorch import hf
from lamina.pytorch.hf.caches import Limits
from lamina.pytorch.hf.generation import make_pass
from lamina.pytorch.hf.schedule import Request
from lamina.pytorch.hf.served import find_route, find_served, paged_reach, serving, trained_length

FP8 = torch.float8_e4m3fn


def losses(model: Any, tokens: list[int], cache_dtype: torch.dtype | None) -> tuple[Tensor, int]:
    """Each next token's loss on the cache of ``hf.generate``, and how many layers are in FP8.

    A prompt attends to its keys as they are stored, so one step gives what decoding would.
    """
    model, count = find_served(model), len(tokens) - 1
    longest = min(paged_reach(model).tokens, trained_length(model) or count)
    if count > longest:
        raise ValueError(f"the context is {count} tokens; this model takes {longest}")
    with serving(model):
        route = find_route(model, count)
        if route.layout is None:
            raise ValueError(f"the model has no FP8 cache: {route.cause}")
        requests, ids = [Request(tokens[:-1], 1)], torch.tensor(tokens, device=model.device)
        runner, current, _ = make_pass(model, route, requests, 1, Limits(1, 16, None), cache_dtype)
        for cache in dict.fromkeys(current.caches):
            cache.pre_step({0: count})
        logits = current.logits(runner, ids[None, :-1], True, torch.arange(count).to(ids))
    found = F.cross_entropy(logits[0].float(), ids[1:], reduction="none")
    return found.double().cpu(), sum(cache.cache_dtype == FP8 for cache in current.caches)


def run(name: str, texts: Mapping[str, str], tokens: int, context: int, json: Path | None) -> None:
    """Score the first ``tokens`` of each text, in pieces of ``context`` that start afresh.

    A model that refuses the FP8 cache is scored on its own, and the summary has the reason.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = {key: tokenizer(text, verbose=False)["input_ids"] for key, text in texts.items()}
    if short := [key for key, found in ids.items() if len(found) < 3]:
        raise ValueError(f"{short[0]} has fewer than 3 tokens")
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model, both = hf.convert(model.to(device)), {}
    refusal, layers = None, 0
    for key, found in ids.items():
        text, pairs = found[: tokens + 1], []
        for start in range(0, len(text) - 1, context):
            piece = text[start : start + context + 1]
            pair = [losses(model, piece, None)[0]]
            try:
                in_fp8, layers = losses(model, piece, FP8)
                pair.append(in_fp8)
            except ValueError as error:
                if layers:  # a refusal depends on the model alone, so this is something else
                    raise
                refusal = str(error)
            pairs.append(torch.stack(pair))
        both[key] = torch.cat(pairs, 1)
    both["all"] = torch.cat(list(both.values()), 1)
    rows = [{"text": key, **_figures(*pair)} for key, pair in both.items()]
    summary = {"dtype": dtype, "context": context, "layers in FP8": layers}
    summary["layers"] = model.config.get_text_config().num_hidden_layers
    summary["transformers"] = transformers.__version__
    if refusal:
        summary["refused"] = refusal
    report.publish(f"{name} with an FP8 cache", rows, json, summary)


def _figures(plain: Tensor, in_fp8: Tensor | None = None) -> report.Row:
    row = {"tokens": len(plain), "perplexity": plain.mean().exp().item()}
    if in_fp8 is None:
        return row
    rises = in_fp8 - plain
    return {
        **row,
        "with FP8": in_fp8.mean().exp().item(),
        "rise, %": 100 * rises.mean().expm1().item(),
        "standard error, %": 100 * rises.std().item() / len(rises) ** 0.5,
    }
