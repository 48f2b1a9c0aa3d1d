"""Each family against transformers' own model, run in float64."""

import copy

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import Float8CurrentScaling
from tests.hf.models import (
    PACKED,
    PADDING,
    SIZES,
    compare_training,
    gradients,
    ids,
    pair,
    randomize,
)
from tests.support.measure import error

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")


def batch(form):
    """The real tokens, and the arguments. No label is predicted from padding."""
    tokens, real = ids(), torch.tensor(PADDING.get(form, PADDING["none"])).bool()
    inputs = {"attention_mask": real.long()} if form in PADDING else {}
    inputs |= {"position_ids": torch.tensor(PACKED)} if form == "packed" else {}
    labels = tokens.where(real & real.roll(1, 1), -100)
    return real, {"input_ids": tokens, "labels": labels, **inputs}


@pytest.mark.sampled
@pytest.mark.versions
def test_loss_logits_and_gradients(build, family):
    oracle, ours = pair(build(family))
    assert list(ours.state_dict()) == list(oracle.state_dict())
    mixes = family == "gpt-oss" and transformers.__version__.startswith("5.17")  # its documents
    for form in ("plain", "left", "right", "holes", *["packed"] * (not mixes)):
        real, inputs = batch(form)
        compare_training(oracle, ours, real, 2e-5, **inputs)


def test_every_known_family_is_recognized(build, family):
    report = hf.explain(hf.convert(build(family)))

    assert ("not known" in report) == (family == "cohere"), report


@pytest.mark.sampled
def test_fp8_holds_in_a_recompute(build, family):
    plain = build(family).train()
    results, (_, inputs) = [], batch("right")
    for recipe, reentrant in ((None, None), *((Float8CurrentScaling(), r) for r in (None, False))):
        model = hf.convert(copy.deepcopy(plain), recipe=recipe)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs).loss.backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    assert 0.01 < error(results[1], results[0]) < 0.7 and error(results[2], results[1]) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["llama-biased", "mistral", "qwen3", "gemma2", "olmo2", "phi", "modernbert"]
)
def test_training_in_float16(build, name):
    models = pair(build(name), "cuda", torch.float16)
    for form in ("plain", "left", "holes", "packed"):
        real, inputs = batch(form)
        compare_training(*models, real, 2e-2, **inputs)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.sampled
def test_a_cache_filled_from_a_padded_batch_continues(build, family, padding):
    if family == "modernbert":
        pytest.skip("an encoder has no cache")
    oracle, ours = pair(build(family))
    tokens, found = ids(3, 14), []
    mask = torch.nn.functional.pad(torch.tensor(PADDING[padding]), (0, 2), value=1)
    for model in (oracle, ours):
        with torch.no_grad():
            cache = model.base_model(tokens[:, :12], mask[:, :12], use_cache=True)[1]
            found.append(model.base_model(tokens[:, 12:], mask, None, cache)[0])
    assert error(found[1], found[0]) < 2e-5


@pytest.mark.parametrize(
    ("name", "task", "pad", "labels"),
    [
        ("llama", "ForSequenceClassification", 96, {"labels": torch.tensor([0, 1, 1])}),
        ("qwen3", "ForSequenceClassification", 95, {"labels": torch.tensor([0, 1, 1])}),
        ("modernbert", "ForSequenceClassification", 96, {"labels": torch.tensor([0, 1, 1])}),
        ("qwen2", "ForTokenClassification", 96, {"labels": torch.ones(3, 12, dtype=torch.long)}),
        (
            "llama",
            "ForQuestionAnswering",
            96,
            {"start_positions": torch.tensor([3, 1, 0]), "end_positions": torch.tensor([5, 2, 0])},
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_other_heads_read_the_same_outputs(build, name, task, pad, labels):
    """Some of them read outputs at the padding."""
    oracle, ours = pair(build(name, task, pad_token_id=pad))
    mask = torch.tensor(PADDING["right"])
    tokens = (ids() % 90).where(mask.bool(), 96)
    for model in (oracle, ours):
        model(tokens, attention_mask=mask, **labels).loss.backward()
    flat = [torch.cat([g.flatten() for g in gradients(model).values()]) for model in (ours, oracle)]
    assert error(*flat) < 2e-5


@pytest.mark.parametrize("name", ["Llava", "Gemma3"])
def test_vision_models(name):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    extra = {"mm_tokens_per_image": 4} if name == "Gemma3" else {}
    config = getattr(transformers, f"{name}Config")(
        text_config=dict(SIZES), vision_config=vision, image_token_index=96, **extra
    )
    model = randomize(getattr(transformers, f"{name}ForConditionalGeneration")(config))
    oracle, ours = pair(model)
    real, inputs = batch("right")
    inputs["input_ids"] %= 90
    inputs["input_ids"][0, 2:6] = 96
    inputs["token_type_ids"] = (inputs["input_ids"] == 96).long()
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    compare_training(oracle, ours, real, 5e-5, **inputs)
    with te.autocast(recipe=Float8CurrentScaling()):
        in_fp8 = ours(**inputs).logits[real]
    assert 0.005 < error(in_fp8, ours(**inputs).logits[real]) < 0.5
