"""``generate``."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from lamina.common.errors import check_count
from lamina.pytorch.hf.arguments import read_budgets, read_prompts, read_rules
from lamina.pytorch.hf.cached_pass import CachedPass
from lamina.pytorch.hf.caches import Limits, check_pool, make_caches
from lamina.pytorch.hf.gathering import gathered
from lamina.pytorch.hf.key_offsets import with_cache_dtype
from lamina.pytorch.hf.model import convert_head
from lamina.pytorch.hf.own_cache import serve_alone, serve_batches
from lamina.pytorch.hf.own_pass import OwnPass
from lamina.pytorch.hf.sampling import Chooser, Sampling
from lamina.pytorch.hf.schedule import Request, Room, Schedule
from lamina.pytorch.hf.served import (
    Route,
    find_route,
    find_served,
    is_graphable,
    paged_reach,
    rotaries_of,
    serving,
    trained_length,
)
from lamina.pytorch.hf.stepper import Stepper

OnToken = Callable[[int, int], object]
_PAGE_SIZE = 16


def generate(
    model: torch.nn.Module,
    prompts: Iterable[Sequence[int]] | Mapping[str, Any],
    max_new_tokens: int | Sequence[int],
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    repetition_penalty: float | None = None,
    min_new_tokens: int | None = None,
    stop_tokens: int | Iterable[int] | None = None,
    max_batch_size: int | None = None,
    max_sequence_length: int | None = None,
    page_size: int | Literal["auto"] | None = "auto",
    total_num_pages: int | None = None,
    cache_dtype: torch.dtype | None = None,
    num_return_sequences: int = 1,
    on_token: OnToken | None = None,
    should_stop: Callable[[int, list[int]], object] | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, up to and including its first stop token.

    Prompts that do not fit into the batch or the cache wait for their turn. What the paged cache
    cannot hold runs on the model's own, where the keywords for the cache raise; :func:`explain`
    says which it is. A model with your hooks runs one sequence at a time. See ``docs/serving.md``.

    :param model: What :func:`convert` returned.
    :param prompts: Lists of token ids; or a tokenizer's output, which may be padded.
    :param max_new_tokens: One limit for all prompts, or one for each.
    :param temperature: 0 is greedy. Sampling draws on PyTorch's generator.
    :param top_p: Sample from the likeliest tokens whose chances add up to this.
    :param top_k: Sample from this many of the likeliest tokens; 0 for all.
    :param repetition_penalty: As in transformers; by default the ``generation_config``'s.
    :param min_new_tokens: No stop token is among these; by default the ``generation_config``'s.
    :param stop_tokens: By default the model's end-of-sequence tokens.
    :param max_batch_size: By default 256 on a GPU with memory to spare, and otherwise 64.
    :param max_sequence_length: The limit for a prompt and its new tokens; by default the model's
        ``max_position_embeddings``.
    :param page_size: The tokens in a page of the cache, by default 16; ``None`` gives a cache
        without pages.
    :param total_num_pages: By default what a full batch needs, within 80% of the GPU's free memory.
    :param cache_dtype: ``torch.float8_e4m3fn`` stores the cache in FP8, but for layers whose keys
        are too large for it.
    :param num_return_sequences: The answers to each prompt, which follow each other in the result.
    :param on_token: Called with an answer's index in the result and its next token, as each comes.
    :param should_stop: Called with that index and the answer so far. If true, the answer ends.
    """
    wrapped, model = model, find_served(model)
    check_count("num_return_sequences", num_return_sequences)
    for name, function in (("on_token", on_token), ("should_stop", should_stop)):
        if not (function is None or callable(function)):
            raise TypeError(f"{name} is {function!r:.40}; it must be a function")
    size = _PAGE_SIZE if page_size == "auto" else page_size
    for name, limit in (
        ("max_batch_size", max_batch_size),
        ("max_sequence_length", max_sequence_length),
        ("page_size", size),
        ("total_num_pages", total_num_pages),
    ):
        check_count(name, 1 if limit is None else limit)
    if page_size is None and total_num_pages is not None:
        raise ValueError(
            f"total_num_pages is {total_num_pages}; with page_size=None leave it unset"
        )
    lists, sampling = read_prompts(model, prompts), Sampling(temperature, top_p, top_k)
    rules = read_rules(model, sampling, repetition_penalty, min_new_tokens, stop_tokens)
    requests = list(map(Request, lists, read_budgets(max_new_tokens, len(lists))))
    count = int(num_return_sequences)
    outputs: list[list[int]] = [[] for _ in range(len(requests) * count)]
    totals = [len(prompt) + new if new else 0 for prompt, new in requests]
    if any(totals):
        _check_lengths(model, totals, max_sequence_length)

    def emit(index: int, token: int) -> bool:
        outputs[index].append(token)
        if on_token is not None:
            on_token(index, token)
        is_cut = should_stop is not None and should_stop(index, list(outputs[index]))
        return bool(is_cut) or token in rules.stops

    convert_head(model)
    reach = paged_reach(model)
    with gathered(wrapped), serving(model):
        if not any(totals):  # the other ranks have waited for this one's shards
            return outputs
        route = find_route(model, min(max(totals), reach.tokens))
        most = 0 if route.layout is None else reach.tokens
        paged = [
            request if total <= most else request._replace(new_tokens=0)
            for request, total in zip(requests, totals, strict=True)
        ]
        others = {n: requests[n // count] for n in range(len(outputs)) if totals[n // count] > most}
        if route.alone and size is not None:  # one at a time, they stay within a pool that they fit
            needs = [request.pages(size) for request in requests]
            check_pool(needs, size, total_num_pages, f"total_num_pages={total_num_pages}")
        if others:
            beyond = f"beyond {most} tokens, as in prompts[{min(others) // count}], {reach.cause}"
            _refuse_cache_keywords(
                route.cause or beyond,
                page_size=None if route.alone or page_size == "auto" else page_size,
                total_num_pages=None if route.alone else total_num_pages,
                cache_dtype=None if cache_dtype == model.dtype else cache_dtype,
            )
        if wanted := [n for n in range(len(outputs)) if paged[n // count].new_tokens]:
            limits = Limits(max_batch_size, size, total_num_pages)
            runner, current, room = make_pass(model, route, paged, count, limits, cache_dtype)
            # Code that is not known may wait for the GPU, or branch on values.
            graphable = route.decoder is not None and is_graphable(route.decoder)
            queue = [paged[index // count] for index in wanted]
            chooser = Chooser(rules, dict(enumerate(queue)), room.batch, model.device)
            schedule = Schedule(queue, room)
            for number, token in _serve(schedule, Stepper(runner, current, chooser, graphable)):
                if emit(wanted[number], token):
                    schedule.stop(number)
            del current  # and its cache, before the model makes its own
        if route.alone:
            if len(others) > 1:
                slowly = f"hf.generate runs one sequence at a time, since {route.cause}"
                warnings.warn(slowly, stacklevel=2)
            serve_alone(model, others, rules, emit)
        elif others:
            serve_batches(model, others, rules, max_batch_size, emit)
    return outputs


def _refuse_cache_keywords(cause: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(
                f"{name} is {value}; leave it unset, since the model runs on its own cache: {cause}"
            )


def make_pass(
    model: Any,
    route: Route,
    requests: list[Request],
    answers: int,
    limits: Limits,
    cache_dtype: torch.dtype | None,
) -> tuple[Any, CachedPass | OwnPass, Room]:
    """The model that runs on the paged cache, the pass that it takes, and what the cache holds."""
    assert route.layout is not None
    (layout, centers), decoder = with_cache_dtype(model, route.layout, cache_dtype), route.decoder
    caches, room = make_caches(decoder or model, layout, requests, answers, limits)
    for call, (cache, found) in enumerate(zip(caches, centers, strict=True)):
        if found is not None:
            index = call if decoder is None else decoder.layers[call].self_attn.layer_idx
            cache.center_keys(index + 1, found)
    if decoder is None:
        return route.twin, OwnPass(caches), room
    return model, CachedPass(decoder, caches), room


def _serve(schedule: Schedule, stepper: Stepper) -> Iterator[tuple[int, int]]:
    """A step's tokens are read only once the next has started, so that the GPU never waits."""
    previous = None
    while step := schedule.next_step():
        started = step, stepper.run(step)
        if previous is not None:
            yield from schedule.record(previous[0], previous[1]())
        previous = started
    if previous is not None:
        yield from schedule.record(previous[0], previous[1]())


def _check_lengths(model: Any, totals: list[int], limit: int | None) -> None:
    trained, total = trained_length(model), max(totals)
    limit = limit or trained
    reach = f"prompts[{totals.index(total)}] and max_new_tokens make {total} tokens"
    if limit and total > limit:
        raise ValueError(f"{reach}, which exceeds max_sequence_length={limit} by {total - limit}")
    rotates = rotaries_of(model) or any(hasattr(m, "rotary_emb") for m in model.modules())
    if trained and total > trained and not rotates:
        raise ValueError(f"{reach}; the model has embeddings for only {trained} positions")
