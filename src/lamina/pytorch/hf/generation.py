"""``generate``."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch

from lamina.common.errors import check_count, check_range
from lamina.pytorch.hf.cached_pass import CachedPass
from lamina.pytorch.hf.caches import Limits, check_pool, make_caches
from lamina.pytorch.hf.key_offsets import with_cache_dtype
from lamina.pytorch.hf.model import convert_head
from lamina.pytorch.hf.own_cache import serve_alone, serve_batches
from lamina.pytorch.hf.own_pass import OwnPass
from lamina.pytorch.hf.sampling import choose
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
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
    max_batch_size: int | None = None,
    max_sequence_length: int | None = None,
    page_size: int | Literal["auto"] | None = "auto",
    total_num_pages: int | None = None,
    cache_dtype: torch.dtype | None = None,
    num_return_sequences: int = 1,
    on_token: OnToken | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, up to and including its first stop token.

    Prompts that do not fit into the batch or the cache wait for their turn. What the paged cache
    cannot hold runs on the model's own, where the keywords for the cache raise; :func:`explain`
    says which it is. A model with your hooks runs one sequence at a time. See ``docs/serving.md``.

    :param model: What :func:`convert` returned.
    :param prompts: Lists of token ids.
    :param max_new_tokens: One limit for all prompts, or one for each.
    :param temperature: 0 is greedy. Sampling draws on PyTorch's generator.
    :param top_p: Sample from the likeliest tokens whose chances add up to this.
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
    """
    model = find_served(model)
    check_count("num_return_sequences", num_return_sequences)
    if not (on_token is None or callable(on_token)):
        raise TypeError(f"on_token is {on_token!r:.40}; it must be a function")
    check_range("temperature", temperature, 0)
    check_range("top_p", top_p, 0, 1)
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
    lists = _read_prompts(model, prompts)
    stops = _read_stop_tokens(model, stop_tokens)
    requests = list(map(Request, lists, _read_budgets(max_new_tokens, len(lists))))
    count = int(num_return_sequences)
    outputs: list[list[int]] = [[] for _ in range(len(requests) * count)]
    if not any(request.new_tokens for request in requests):
        return outputs
    totals = [len(prompt) + new if new else 0 for prompt, new in requests]
    _check_lengths(model, totals, max_sequence_length)

    def emit(index: int, token: int) -> None:
        outputs[index].append(token)
        if on_token is not None:
            on_token(index, token)

    convert_head(model)
    reach, sample = paged_reach(model), partial(choose, temperature=temperature, top_p=top_p)
    with serving(model):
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
            schedule = Schedule([paged[index // count] for index in wanted], stops, room)
            for number, token in _serve(schedule, Stepper(runner, current, sample, graphable)):
                emit(wanted[number], token)
            del current  # and its cache, before the model makes its own
        if route.alone:
            if len(others) > 1:
                slowly = f"hf.generate runs one sequence at a time, since {route.cause}"
                warnings.warn(slowly, stacklevel=2)
            serve_alone(model, others, stops, sample, emit)
        elif others:
            serve_batches(model, others, stops, max_batch_size, sample, emit)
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


def _read_ids(model: Any, name: str, ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} is {ids!r:.40}; it must be a list of token ids")
    ids, vocabulary = list(ids), model.get_input_embeddings().weight.shape[0]
    for position, token in enumerate(ids):
        if type(token) is not int or not 0 <= token < vocabulary:
            check_count(f"{name}[{position}]", token, least=0)
            check_range(f"{name}[{position}]", token, 0, vocabulary - 1)
            ids[position] = int(token)
    return ids


def _read_prompts(model: Any, prompts: Any) -> list[list[int]]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is {prompts!r:.40}; it must be a list of lists of token ids")
    lists = [_read_ids(model, f"prompts[{n}]", prompt) for n, prompt in enumerate(prompts)]
    if [] in lists:
        raise ValueError(f"prompts[{lists.index([])}] is empty; it needs at least one token")
    return lists


def _read_stop_tokens(model: Any, given: Any) -> set[int]:
    tokens = model.generation_config.eos_token_id if given is None else given
    tokens = [tokens] if isinstance(tokens, Integral) else tokens
    return set(tokens or ()) if given is None else set(_read_ids(model, "stop_tokens", tokens))


def _read_budgets(given: Any, prompts: int) -> list[int]:
    """Each prompt's most new tokens."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Sequence):
        check_count("max_new_tokens", given, least=0)
        return [int(given)] * prompts
    if len(given) != prompts:
        raise ValueError(f"max_new_tokens has {len(given)} entries, for {prompts} prompts")
    for index, budget in enumerate(given):
        check_count(f"max_new_tokens[{index}]", budget, least=0)
    return list(map(int, given))


def _check_lengths(model: Any, totals: list[int], limit: int | None) -> None:
    trained, total = trained_length(model), max(totals)
    limit = limit or trained
    reach = f"prompts[{totals.index(total)}] and max_new_tokens make {total} tokens"
    if limit and total > limit:
        raise ValueError(f"{reach}, which exceeds max_sequence_length={limit} by {total - limit}")
    rotates = rotaries_of(model) or any(hasattr(m, "rotary_emb") for m in model.modules())
    if trained and total > trained and not rotates:
        raise ValueError(f"{reach}; the model has embeddings for only {trained} positions")
