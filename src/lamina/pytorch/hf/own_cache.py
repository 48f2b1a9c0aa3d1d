"""``generate`` on the model's own cache, where the paged cache cannot serve."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from lamina.pytorch.hf import families
from lamina.pytorch.hf.backbone import foreign_attention
from lamina.pytorch.hf.padded_rows import PaddedRows, can_join, padded
from lamina.pytorch.hf.probe import differ
from lamina.pytorch.hf.sampling import Chooser, Rules
from lamina.pytorch.hf.schedule import Request
from lamina.pytorch.hf.served import foreign_forward, paged_reach, rotaries_of
from lamina.pytorch.hf.twin import twin_of
from lamina.pytorch.quantization.region import autocast
from lamina.pytorch.runtime.autocast_state import current_region

Choose = Callable[[Tensor, list[int]], Tensor]
"""The tokens for logits whose rows have these names."""
Emit = Callable[[int, int], bool]
"""Takes a name and its next token, and says whether that ends the answer."""
_BATCH, _BATCH_TOKENS = 64, 32768
"""The default limits of a batch, whose prompts are all read in one pass."""
_ROWS_PER_FREE_ROW = 8
"""A change of rows copies the whole cache, so it waits until a few have finished."""


def takes_padding(model: Any) -> bool:
    """Whether padding on the left changes no result. Many models count it among the positions."""
    config = model.config.get_text_config()
    if config.model_type not in families.PADDED or foreign_attention(config):
        return False
    if foreign_forward(model) or paged_reach(model).cause:
        return False
    if model.dtype == torch.float64:  # a float32 softmax gives NaN for a row that is all hidden
        return False
    mixers = [
        module
        for module in model.get_decoder().modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    ]
    # The padding is set to zero before a projection, whose bias then reaches the convolution.
    return not any(
        isinstance(child, nn.Linear) and child.bias is not None and "dt_proj" not in name
        for mixer in mixers
        for name, child in mixer.named_modules()
    )


def serve_batches(
    model: Any, requests: dict[int, Request], rules: Rules, max_batch_size: int | None, emit: Emit
) -> None:
    """Hand each request's name and each of its tokens to ``emit``."""
    pads, rows = takes_padding(model), min(max_batch_size or _BATCH, len(requests))
    choose = Chooser(rules, requests, rows, _input_device(model)).for_batch
    if pads and can_join(model):
        with _without_recipe():
            _serve_continuously(twin_of(model, {}), requests, max_batch_size, choose, emit)
        return
    batches = list(_batches(requests, pads, max_batch_size))
    if not pads and len(batches) < len(requests) and _mixes_rows(model):
        batches = [[name] for name in requests]
    for names in batches:  # each on a copy, since some models keep state in their modules
        batch = _Batch({name: requests[name] for name in names}, choose, emit)
        _run(twin_of(model, {}), batch)


def _serve_continuously(
    model: Any, requests: dict[int, Request], max_batch_size: int | None, choose: Choose, emit: Emit
) -> None:
    """Prompts take the rows of sequences that have finished."""
    waiting, batch = deque(_longest_first(requests)), _Batch({}, choose, emit)
    rows: Any = None
    while waiting or any(batch.left.values()):
        running = {name: left for name, left in batch.left.items() if left}
        if (len(batch.left) - len(running)) * _ROWS_PER_FREE_ROW >= len(batch.left):
            kept = [row for row, left in enumerate(batch.left.values()) if left]
            rows = rows.keep(kept) if running else None
            longest = max(len(requests[name].prompt) for name in running or [waiting[0]])
            free = min(_batch_size(longest, max_batch_size) - len(running), len(waiting))
            if names := [waiting.popleft() for _ in range(free)]:
                new = PaddedRows(model, [requests[n].prompt for n in names], _input_device(model))
                rows = rows.join(new) if running else new
            batch.left = running | {name: requests[name].new_tokens for name in names}
        tokens = choose(rows.logits, list(batch.left))
        if not batch.record(tokens):
            rows.advance(tokens)


def serve_alone(model: Any, requests: dict[int, Request], rules: Rules, emit: Emit) -> None:
    """In order, so that hooks see just what a loop over ``model.generate`` would show them."""
    config = model.generation_config
    choose = Chooser(rules, requests, 1, _input_device(model)).for_batch
    try:
        for name, request in requests.items():
            _run(model, _Batch({name: request}, choose, emit))
    finally:
        model.generation_config = config


def _mixes_rows(model: Any) -> bool:
    """Whether a sequence's logits change with its neighbours, as those of RWKV's steps do."""
    vocabulary, seen = model.get_input_embeddings().weight.shape[0], []

    def choose(logits: Tensor, names: list[int]) -> Tensor:
        seen.append(logits[1].to(model.dtype))
        return tokens.to(logits.device)

    for numbers in ((11, 18, 25), (32, 18, 39)):
        tokens = torch.tensor(numbers) % vocabulary
        requests = {row: Request([token] * 2, 3) for row, token in enumerate(tokens.tolist())}
        _run(twin_of(model, {}), _Batch(requests, choose, lambda *_: False))
    return differ(*torch.stack(seen).unflatten(0, (2, 1, -1)))


def _longest_first(requests: dict[int, Request]) -> list[int]:
    """So that memory runs out at once if it ever does."""
    return sorted(requests, key=lambda n: (-len(requests[n].prompt), -requests[n].new_tokens))


def _batch_size(longest: int, given: int | None) -> int:
    return given or max(min(_BATCH, _BATCH_TOKENS // longest), 1)


def _batches(requests: dict[int, Request], pads: bool, size: int | None) -> Iterator[list[int]]:
    names: list[int] = []
    longest = 0
    for name in _longest_first(requests):
        length = len(requests[name].prompt)
        if names and (len(names) >= _batch_size(longest, size) or not (pads or length == longest)):
            yield names
            names = []
        longest = longest if names else length
        names.append(name)
    if names:
        yield names


class _Batch:
    """Chooses the tokens in transformers' loop, and ends it. A finished row runs on, unheard."""

    def __init__(self, requests: dict[int, Request], choose: Choose, emit: Emit) -> None:
        self.prompts = [request.prompt for request in requests.values()]
        self.left = {name: request.new_tokens for name, request in requests.items()}
        self.choose, self.emit = choose, emit

    def scores(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Scores whose largest is that of the chosen token."""
        tokens = self.choose(logits, list(self.left))
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

    def is_done(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        """Called once the step's tokens are in ``ids``."""
        return ids.new_full((len(ids),), self.record(ids[:, -1]), dtype=torch.bool)

    def record(self, tokens: Tensor) -> bool:
        """Hand on a step's tokens, and say whether every row has finished."""
        for (name, left), token in zip(self.left.items(), tokens.tolist(), strict=True):
            if left:
                self.left[name] = 0 if self.emit(name, token) else left - 1
        return not any(self.left.values())


def _run(model: Any, batch: _Batch) -> None:
    """This replaces the model's ``generation_config``, whose every setting would apply."""
    _forget_earlier_calls(model)
    device = _input_device(model)
    model.generation_config = GenerationConfig(max_new_tokens=max(batch.left.values()))
    given = {}
    if "attention_mask" in inspect.signature(type(model).forward).parameters:
        given["attention_mask"] = padded([[1] * len(p) for p in batch.prompts], device)
    with _without_recipe():
        type(model).generate(
            model,
            padded(batch.prompts, device),
            generation_config=model.generation_config,
            logits_processor=LogitsProcessorList([batch.scores]),
            stopping_criteria=StoppingCriteriaList([batch.is_done]),
            **given,
        )


def _input_device(model: Any) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device  # if offloaded


def _without_recipe() -> AbstractContextManager[Any]:
    """An open region hides the recipe of ``convert``."""
    return autocast(enabled=False) if current_region().outer is None else nullcontext()


def _forget_earlier_calls(model: Any) -> None:
    """Dynamic RoPE would keep the frequencies of the longest sequence that it has seen.

    RecurrentGemma would take a prompt of one token for the next of its last sequence.
    """
    for module in model.modules():
        if "conv1d_state" in vars(module):
            module.conv1d_state = None
    for rotary in rotaries_of(model):
        for name, length in list(vars(rotary).items()):
            kind = name.removesuffix("max_seq_len_cached")
            if kind != name and length > getattr(rotary, "original_max_seq_len", length):
                setattr(rotary, name, rotary.original_max_seq_len)
                setattr(rotary, f"{kind}inv_freq", getattr(rotary, f"{kind}original_inv_freq"))
