"""The language towers of vision models run on Lamina's attention, without their padding."""

from unittest import mock

import pytest
import torch

from tests.hf.models import PACKED, PADDING, SIZES, compare_training, ids, pair, randomize
from tests.support.measure import error

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")
QWENS = ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe"]


def qwen(name):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = SIZES | {"hidden_size": 128, "rope_parameters": rope}
    if "Moe" in name:
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    vision |= {"hidden_size": 16, "out_hidden_size": 128, "intermediate_size": 16}
    if name == "Qwen2VL":
        vision |= {"embed_dim": 16, "hidden_size": 128}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=vision, image_token_id=96, experts_implementation="eager"
    )
    return randomize(getattr(transformers, f"{name}ForConditionalGeneration")(config))


def rows_of_the_gemms(model, **inputs):
    spy = mock.patch.object(
        hf.attention.Attention, "attend", autospec=True, side_effect=hf.attention.Attention.attend
    )
    with spy as attend:
        model(**inputs)
    return [call.args[2].shape[:2].numel() for call in attend.call_args_list]


def padded(form):
    tokens, real = ids() % 90, torch.tensor(PADDING[form]).bool()
    labels = tokens.where(real & real.roll(1, 1), -100)
    return real, {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}


@pytest.mark.parametrize("name", QWENS)
@pytest.mark.parametrize("form", ["none", "left", "right"])
@pytest.mark.sampled
def test_qwen_with_an_image(name, form):
    (oracle, ours), (real, inputs) = pair(qwen(name)), padded(form)
    inputs["input_ids"][0, 2:6] = 96
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 96).long()
    inputs |= {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    compare_training(oracle, ours, real, 5e-5, **inputs)
    assert rows_of_the_gemms(ours, **inputs) == [real.sum()] * 2
    if form == "left":
        del inputs["labels"]
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        found = [torch.stack(m.eval().generate(**inputs, **options).logits) for m in (ours, oracle)]
        assert error(*found) < 5e-5


@pytest.mark.parametrize("name", ["Qwen2_5_VL", "Qwen3VL"])
def test_qwen_with_packed_documents(name):
    positions = torch.cat([torch.tensor(PACKED)[None], torch.randint(9, (3, 3, 12))])
    real, tokens = torch.ones(3, 12).bool(), ids() % 90
    compare_training(*pair(qwen(name)), real, 5e-5, input_ids=tokens, position_ids=positions)


@pytest.mark.parametrize("name", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VLMoe", "Gemma3", "Llava"])
@pytest.mark.sampled
def test_generate_from_text(name):
    if name in QWENS:
        model = qwen(name)
    else:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = getattr(transformers, f"{name}Config")(
            text_config=dict(SIZES), vision_config=vision, image_token_index=96
        )
        model = randomize(getattr(transformers, f"{name}ForConditionalGeneration")(config))
    (oracle, ours), prompts = pair(model), [[3, 1, 4, 1, 5], [9, 2]]
    for prompt, output in zip(prompts, hf.generate(ours, prompts, 4, stop_tokens=()), strict=True):
        logits = oracle(input_ids=torch.tensor([prompt + output[:-1]])).logits
        assert logits[0, -4:].argmax(1).tolist() == output
    with torch.no_grad():  # the pass that precedes an FP8 cache reaches every layer
        assert len(hf.key_offsets.measure_keys(ours)) == len(ours.get_decoder().layers)


@pytest.mark.parametrize("with_types", [False, True])
def test_gemma3_without_an_image(with_types):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = SIZES | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, image_token_index=96, mm_tokens_per_image=4
    )
    oracle, ours = pair(randomize(transformers.Gemma3ForConditionalGeneration(config)))
    real, inputs = padded("left")
    inputs |= {"token_type_ids": torch.zeros_like(real, dtype=torch.long)} if with_types else {}
    compare_training(oracle, ours, real, 5e-5, **inputs)
    assert rows_of_the_gemms(ours, **inputs) == [real.sum()] * 2
    del inputs["labels"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found = [torch.stack(m.eval().generate(**inputs, **options).logits) for m in (ours, oracle)]
    assert error(*found) < 5e-5
