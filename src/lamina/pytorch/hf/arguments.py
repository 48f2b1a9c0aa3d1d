"""The arguments of ``generate``, checked, and the defaults that the model gives them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from numbers import Integral
from typing import Any

from lamina.common.errors import check_count, check_range
from lamina.pytorch.hf.sampling import Rules, Sampling

_NOT_BUILT: dict[str, object] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **{name: [] for name in ("bad_words_ids", "begin_suppress_tokens", "stop_strings")},
    **dict.fromkeys(("forced_bos_token_id", "sequence_bias", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
"""Settings of a ``generation_config`` that change greedy tokens, and the values that do not."""


def read_prompts(model: Any, prompts: Any) -> list[list[int]]:
    """From lists of token ids, or from a tokenizer's output, whose padding is left out."""
    mask = None
    if isinstance(prompts, Mapping):
        if prompts.keys() - {"attention_mask"} != {"input_ids"}:
            raise ValueError(
                f"prompts has the keys {list(prompts)}; it takes only input_ids and attention_mask"
            )
        prompts, mask = prompts["input_ids"], prompts.get("attention_mask")
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is {prompts!r:.40}; it must be a list of lists of token ids")
    lists = [_read_ids(model, f"prompts[{n}]", prompt) for n, prompt in enumerate(prompts)]
    if mask is None:
        _refuse_padding(model, lists)
    else:
        rows = [_plain(row) for row in mask]
        if [isinstance(row, Sequence) and len(row) for row in rows] != list(map(len, lists)):
            raise ValueError("the attention_mask of prompts must have the shape of its input_ids")
        lists = [list(compress(*pair)) for pair in zip(lists, rows, strict=True)]
    if [] in lists:
        raise ValueError(f"prompts[{lists.index([])}] is empty; it needs at least one token")
    return lists


def _refuse_padding(model: Any, lists: list[list[int]]) -> None:
    """A token that also starts or ends texts counts as padding only if it comes twice."""
    if len(set(map(len, lists))) != 1:
        return
    config = model.generation_config
    pads, ends = _listed(config.pad_token_id), _listed(config.eos_token_id)
    marks = ends + _listed(config.bos_token_id)
    runs = [[token] * (2 if token in marks or len(lists) == 1 else 1) for token in pads + ends]
    for number, ids in enumerate(lists):
        for run in runs:
            if run in (ids[: len(run)], ids[-len(run) :]):
                raise ValueError(
                    f"prompts[{number}] looks padded with token {run[0]}; pass the tokenizer's "
                    "whole output, or a dict of input_ids and attention_mask"
                )


def read_budgets(given: Any, prompts: int) -> list[int]:
    """Each prompt's most new tokens."""
    given = _plain(given)
    if isinstance(given, str) or not isinstance(given, Sequence):
        check_count("max_new_tokens", given, least=0)
        return [int(given)] * prompts
    if len(given) != prompts:
        raise ValueError(f"max_new_tokens has {len(given)} entries, for {prompts} prompts")
    for index, budget in enumerate(given):
        check_count(f"max_new_tokens[{index}]", budget, least=0)
    return list(map(int, given))


def read_rules(model: Any, sampling: Sampling, penalty: Any, least: Any, stops: Any) -> Rules:
    """Where the caller has given ``None``, the model's ``generation_config`` decides."""
    config = model.generation_config
    for name, neutral in _NOT_BUILT.items():
        if (value := getattr(config, name, None)) not in (None, neutral):
            raise ValueError(
                f"the model's generation_config.{name} is {value!r:.40}, which hf.generate does "
                "not apply; set it to None, or use model.generate"
            )
    if stops is None:
        stops = _listed(config.eos_token_id)
    else:
        stops = _read_ids(model, "stop_tokens", [stops] if isinstance(stops, Integral) else stops)
    penalty = (config.repetition_penalty or 1) if penalty is None else penalty
    least = (config.min_new_tokens or 0) if least is None else least
    check_range("temperature", sampling.temperature, 0)
    check_range("top_p", sampling.top_p, 0, 1)
    check_count("top_k", sampling.top_k, least=0)
    check_range("repetition_penalty", penalty, 1e-3, 1e3)
    check_count("min_new_tokens", least, least=0)
    return Rules(sampling, float(penalty), int(least), set(stops), _listed(config.suppress_tokens))


def _read_ids(model: Any, name: str, ids: Any) -> list[int]:
    ids = _plain(ids)
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} is {ids!r:.40}; it must be a list of token ids")
    ids, vocabulary = list(ids), model.get_input_embeddings().weight.shape[0]
    for position, token in enumerate(ids):
        if type(token) is not int or not 0 <= token < vocabulary:
            check_count(f"{name}[{position}]", token, least=0)
            check_range(f"{name}[{position}]", token, 0, vocabulary - 1)
            ids[position] = int(token)
    return ids


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(tokens: Any) -> list[int]:
    tokens = _plain(tokens)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
