"""Padded prompts, a ``generation_config`` and the ends of answers, against ``model.generate``."""

import copy

import pytest
import torch

hf = pytest.importorskip("lamina.pytorch.hf")
from lamina.pytorch.hf import generation, sampling, schedule  # noqa: E402
from tests.hf.test_generate_unknown import PROMPTS, make  # noqa: E402

CONV = {"layer_types": ["conv", "full_attention"]}
ROUTES = {"llama": {}, "lfm2": CONV, "mpt": {"n_heads": 4}}
"""The paged cache; the model's own with rows that change; and with one batch after another."""
BUDGETS = [9, 4, 7, 8]


def alone(model, **options):
    """transformers' greedy answers, in float64."""
    oracle = copy.deepcopy(model).cpu().double()
    return [
        oracle.generate(torch.tensor([p]), max_new_tokens=n, **options)[0, len(p) :].tolist()
        for p, n in zip(PROMPTS, BUDGETS, strict=True)
    ]


@pytest.mark.parametrize("name", ROUTES)
def test_the_generation_config_applies(name, device, monkeypatch):
    monkeypatch.setattr(schedule, "PROMPT_TOKENS", 8)
    model = make(name, **ROUTES[name])
    free = alone(model)
    settings = {"repetition_penalty": 1.7, "min_new_tokens": 3, "suppress_tokens": [free[1][0]]}
    model.generation_config.update(eos_token_id=[*range(0, 97, 5), free[0][0]], **settings)
    expected = [answer for answer in alone(model) for _ in range(2)]
    ours, options = hf.convert(model.to(device)), {"max_batch_size": 3, "num_return_sequences": 2}
    assert hf.generate(ours, PROMPTS, BUDGETS, **options) == expected
    ours.generation_config.suppress_tokens = None
    off = {"repetition_penalty": 1, "min_new_tokens": 0, "stop_tokens": ()}
    assert hf.generate(ours, PROMPTS, BUDGETS, **off) == free != expected[::2]


def test_a_penalty_follows_each_sequences_own_tokens(device):
    """Below 1 it favours them, so that a token of another sequence would show."""
    model = make("llama")
    expected = alone(model, repetition_penalty=0.3)
    options = {"repetition_penalty": 0.3, "max_batch_size": 2}
    assert hf.generate(hf.convert(model.to(device)), PROMPTS, BUDGETS, **options) == expected


@pytest.mark.gpu
def test_graphs_draw_what_eager_steps_do(monkeypatch):
    ours = hf.convert(make("llama").cuda())
    options = {"temperature": 1.0, "top_k": 1, "repetition_penalty": 2.0, "min_new_tokens": 6}
    options |= {"stop_tokens": range(20), "max_batch_size": 3}
    replayed = hf.generate(ours, PROMPTS, 14, **options)
    monkeypatch.setattr(generation, "is_graphable", lambda _: False)
    assert hf.generate(ours, PROMPTS, 14, **options) == replayed


@pytest.mark.parametrize(
    "setting", [{"num_beams": 2}, {"no_repeat_ngram_size": 3}, {"stop_strings": ["."]}], ids=str
)
def test_a_setting_that_is_not_built_raises(setting):
    ours = hf.convert(make("llama"))
    ours.generation_config.update(num_beams=1, min_length=0, bad_words_ids=[])
    hf.generate(ours, [[1]], 1)
    ours.generation_config.update(**setting)
    with pytest.raises(ValueError, match=rf"generation_config\.{next(iter(setting))} is"):
        hf.generate(ours, [[1]], 1)


def test_top_p_counts_the_chances_that_top_k_leaves(device):
    logits = torch.tensor([0.1, 0.3, 0.15, 0.25, 0.2], device=device).log().expand(4000, 5)
    for top_p, expected in ((1, [0, 30, 0, 25, 20]), (0.7, [0, 30, 0, 25, 0])):
        shares = sampling.choose(logits, 1.0, top_p, 3).bincount(minlength=5).cpu() / 4000
        expected = torch.tensor(expected) / sum(expected)
        assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().max() < 0.03


@pytest.mark.parametrize("name", ROUTES)
def test_one_answer_ends_and_the_others_go_on(name):
    model, seen = make(name, **ROUTES[name]), []
    expected = alone(model)
    expected[0], expected[2] = expected[0][:3], expected[2][:1]
    options = {"max_batch_size": 2, "on_token": lambda *pair: seen.append(pair)}
    options["should_stop"] = lambda index, answer: index in (0, 2) and answer == expected[index]
    assert hf.generate(hf.convert(model), PROMPTS, BUDGETS, **options) == expected
    assert len(seen) == sum(map(len, expected))


@pytest.mark.parametrize("marks", [{"pad_token_id": 0}, {"eos_token_id": [0, 1]}], ids=str)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_left_out_or_refused(side, marks):
    model = make("llama")
    model.generation_config.update(**marks)
    expected, ours = alone(model), hf.convert(model)
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, PROMPTS)], True, padding_side=side)
    assert hf.generate(ours, {"input_ids": ids, "attention_mask": ids != 0}, BUDGETS) == expected
    with pytest.raises(ValueError, match=r"prompts\[1\] looks padded with token 0"):
        hf.generate(ours, ids, BUDGETS)
