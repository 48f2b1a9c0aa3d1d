"""``generate``."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import torch

from lamina.common.errors import check_count, check_range
from lamina.pytorch.attention.inference import InferenceParams
from lamina.pytorch.hf import families
from lamina.pytorch.hf.attention import Attention
from lamina.pytorch.hf.backbone import Backbone
from lamina.pytorch.hf.batch import rope_follows_length
from lamina.pytorch.hf.mlp import MLP
from lamina.pytorch.hf.model import convert_head
from lamina.pytorch.hf.override import part_of
from lamina.pytorch.hf.recognition import recognize
from lamina.pytorch.hf.sampling import choose
from lamina.pytorch.hf.schedule import Schedule, pages_needed
from lamina.pytorch.hf.stepper import CachedPass, Stepper
from lamina.pytorch.runtime.inputs import autocast_dtype

_CACHE_SHARE = 0.8
"""The most of a GPU's free memory that the cache takes by default."""


def generate(
    model: torch.nn.Module,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
    max_batch_size: int = 64,
    max_sequence_length: int | None = None,
    page_size: int | None = 16,
    total_num_pages: int | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, up to and including its first stop token.

    Prompts that do not fit into the batch or the cache wait for their turn. See
    ``docs/huggingface.md``.

    :param model: What :func:`convert` returned.
    :param prompts: Lists of token ids.
    :param temperature: 0 is greedy. Sampling draws on PyTorch's generator.
    :param top_p: Sample from the likeliest tokens whose chances add up to this.
    :param stop_tokens: By default the model's end-of-sequence tokens.
    :param max_sequence_length: The limit for a prompt and its new tokens; by default the model's
        ``max_position_embeddings``.
    :param page_size: The tokens in a page of the cache; ``None`` gives a cache without pages.
    :param total_num_pages: By default what a full batch needs, within 80% of the GPU's free memory.
    """
    model = _find_model(model)
    check_count("max_new_tokens", max_new_tokens, least=0)
    check_range("temperature", temperature, 0)
    check_range("top_p", top_p, 0, 1)
    check_count("max_batch_size", max_batch_size)
    limits = max_sequence_length, page_size, total_num_pages
    for name, limit in zip(
        ("max_sequence_length", "page_size", "total_num_pages"), limits, strict=True
    ):
        check_count(name, 1 if limit is None else limit)
    if page_size is None and total_num_pages is not None:
        raise ValueError(
            f"total_num_pages is {total_num_pages}; with page_size=None leave it unset"
        )
    lists = _read_prompts(model, prompts)
    stops = _read_stop_tokens(model, stop_tokens)
    if not lists or not max_new_tokens:
        return [[] for _ in lists]
    length = _check_lengths(model, lists, max_new_tokens, max_sequence_length)
    with _serving(model):
        size, batch = page_size or length, min(max_batch_size, len(lists))
        needs = [pages_needed(prompt, max_new_tokens, size) for prompt in lists]
        pages = _count_pages(model, needs, batch, size, total_num_pages)
        batch = min(batch, pages)
        params = _make_cache(model, batch, length, page_size, pages)
        sample = partial(choose, temperature=temperature, top_p=top_p)
        stepper = Stepper(model, CachedPass(model.model, params, length), sample)
        return _serve(Schedule(lists, max_new_tokens, stops, batch, (pages, size)), stepper)


def _find_model(model: Any) -> Any:
    """The causal LM, inside PEFT's wrapper if its adapters are all in the layers."""
    adapters = getattr(model, "peft_config", {}).values()
    if hasattr(model, "get_base_model") and not any(a.is_prompt_learning for a in adapters):
        model = model.get_base_model()
    name = type(model).__name__
    if part_of(model, object) is None:
        raise TypeError(f"model is a {name}; it must be what hf.convert returned")
    if reason := _obstacle(model):
        raise TypeError(f"model is a {name}, whose {reason}; use model.generate")
    convert_head(model)
    return model


def _obstacle(model: Any) -> str:
    """Steps call the model's parts, so its own ``forward`` must add nothing to them."""
    decoder: Any = getattr(model, "model", None)
    backbone = part_of(decoder, Backbone)
    if not recognize(model, families.PLAIN_HEADS) or backbone is None or not backbone.form.bare:
        return "own forward hf.generate would skip"
    if reason := backbone.declines(decoder, has_masks=False):
        return f"attention hf.generate cannot replace: {reason}"
    rotary = backbone.known_rotary(decoder)
    if rotary is None or isinstance(rotary.rope_type, dict):
        return "rotary embedding hf.generate cannot replace"
    width, scale = 2 * len(rotary.inv_freq), rotary.attention_scaling
    for layer in decoder.layers:
        attention, mlp = part_of(layer.self_attn, Attention), part_of(layer.mlp, MLP)
        if attention is None or not attention.takes(layer.self_attn, width, scale):
            return "attention is not fused"
        if mlp is None or not mlp.form.inputs:
            return "MLP is not fused"
    return ""


def _serve(schedule: Schedule, stepper: Stepper) -> list[list[int]]:
    """A step's tokens are read only once the next has started, so that the GPU never waits."""
    previous = None
    while step := schedule.next_step():
        started = step, stepper.run(step)
        if previous is not None:
            schedule.record(previous[0], previous[1]())
        previous = started
    if previous is not None:
        schedule.record(previous[0], previous[1]())
    return schedule.outputs


@contextmanager
def _serving(model: Any) -> Iterator[None]:
    """No gradients and no dropout, on the model's GPU."""
    training = [module for module in model.modules() if module.training]
    device = model.device
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        for module in training:
            module.training = True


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


def _check_lengths(model: Any, prompts: list[list[int]], new_tokens: int, limit: int | None) -> int:
    """The most tokens that a sequence will have in the cache."""
    config, rotary = model.config, model.model.rotary_emb
    limit = limit or config.max_position_embeddings
    lengths = [len(prompt) for prompt in prompts]
    total = max(lengths) + new_tokens
    reach = f"prompts[{lengths.index(max(lengths))}] and max_new_tokens make {total} tokens"
    if total > limit:
        raise ValueError(f"{reach}, which exceeds max_sequence_length={limit} by {total - limit}")
    trained = config.max_position_embeddings
    if rotary.rope_type == "longrope":
        trained = config.rope_parameters["original_max_position_embeddings"]
    if rope_follows_length(rotary) and total > trained:
        raise NotImplementedError(
            f"{reach}; beyond {trained}, rope_type {rotary.rope_type!r} needs model.generate"
        )
    return total - 1


def _token_shape(model: Any) -> tuple[int, int, torch.dtype]:
    """The heads, head size and type of a token's keys."""
    weight = model.get_input_embeddings().weight
    dtype = autocast_dtype(weight) or weight.dtype
    return model.config.num_key_value_heads, model.model.layers[0].self_attn.head_dim, dtype


def _count_pages(model: Any, needs: list[int], batch: int, size: int, given: int | None) -> int:
    """The size of the pool, which is never more than a full batch could use."""
    useful, limit = sum(sorted(needs)[-batch:]), f"total_num_pages={given}"
    if given is None and model.device.type == "cuda":
        heads, head_size, dtype = _token_shape(model)
        page_bytes = 2 * len(model.model.layers) * size * heads * head_size * dtype.itemsize
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        given = int(_CACHE_SHARE * (torch.cuda.mem_get_info()[0] + unused)) // page_bytes
        limit = f"the {given} that the GPU has room for"
    if given is not None and max(needs) > given:
        raise ValueError(
            f"prompts[{needs.index(max(needs))}] and max_new_tokens need {max(needs)} pages of "
            f"{size} tokens, which exceeds {limit} by {max(needs) - given}"
        )
    return min(useful, given or useful)


def _make_cache(
    model: Any, batch: int, length: int, page_size: int | None, pages: int
) -> InferenceParams:
    paging: dict[str, Any] = {}
    if page_size is not None:
        paging = {"is_paged": True, "page_size": page_size, "total_num_pages": pages}
    with model.device:
        return InferenceParams(batch, length, *_token_shape(model), **paging)
