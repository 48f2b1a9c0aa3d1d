"""Converted models against transformers' own, run in float64."""

import copy
import io
import weakref

import pytest
import torch
from safetensors.torch import load_file

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling
from tests.support.measure import error, qdq

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")

PADDING = {
    "none": [[1] * 12] * 3,
    "left": [[1] * 12, [0] * 5 + [1] * 7, [0] * 11 + [1]],
    "right": [[1] * 12, [1] * 7 + [0] * 5, [1] + [0] * 11],
    "holes": [[1] * 12, [1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1], [0, 1] * 6],
}
PACKED = [[*range(3), *range(8), 0], [*range(12)], [0, 0, *range(10)]]


def pair(model, device="cpu", dtype=torch.float32):
    """The oracle, and the converted model with the same values."""
    model.to(dtype)
    return copy.deepcopy(model).double(), hf.convert(model.to(device))


def ids(*shape):
    return torch.randint(97, shape or (3, 12))


def gradients(model):
    """Under Hugging Face's keys."""
    twin = copy.deepcopy(model)
    for target, source in zip(twin.parameters(), model.parameters(), strict=True):
        target.data = source.grad
    return twin.state_dict()


def compare_training(oracle, ours, real, bound, **inputs):
    weights = torch.randn(*real.shape, 97) * real[..., None]
    results = []
    for model in (oracle, ours):
        placed = {name: value.to(model.device) for name, value in inputs.items()}
        logits = model.train()(**placed, use_cache=model is ours).logits.cpu()
        (logits * weights).sum().backward()
        results.append({"logits": logits[real], **gradients(model)})
    assert results[0].keys() == results[1].keys()
    assert {k: e for k, v in results[0].items() if not (e := error(results[1][k], v)) < bound} == {}


@pytest.mark.parametrize("padding", PADDING)
def test_logits_and_gradients(build, family, padding):
    mask = torch.tensor(PADDING[padding])
    compare_training(*pair(build(family)), mask.bool(), 2e-5, input_ids=ids(), attention_mask=mask)


def test_packed_documents_do_not_mix(build, family):
    positions = torch.tensor(PACKED)
    compare_training(
        *pair(build(family)), positions >= 0, 2e-5, input_ids=ids(), position_ids=positions
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-biased", "mistral"])
@pytest.mark.parametrize("form", ["left", "packed"])
def test_training_in_float16(build, name, form):
    mask = torch.tensor(PADDING.get(form, PADDING["none"]))
    inputs = {"attention_mask": mask} if form == "left" else {"position_ids": torch.tensor(PACKED)}
    models = pair(build(name), "cuda", torch.float16)
    compare_training(*models, mask.bool(), 1e-2, input_ids=ids(), **inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_gradient_checkpointing(build, reentrant, before):
    model = build()
    if before:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    oracle, ours = pair(model)
    if not before:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    ours.model.layers[0].layernorm_mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ours.model.layers[1].self_attention.proj.register_forward_pre_hook(lambda *_: None)
    ours.model.layers[1].self_attention.layernorm_qkv.register_forward_pre_hook(lambda *_: None)
    compare_training(oracle, ours, torch.ones(3, 12, dtype=torch.bool), 2e-5, input_ids=ids())
    assert len(calls) == 2


ROPES = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 8},
    "llama3": {"original_max_position_embeddings": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    "longrope": {
        "original_max_position_embeddings": 8,
        "short_factor": [1.5] * 16,
        "long_factor": [3.0] * 16,
    },
}


@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope(build, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0, **ROPES[kind]}
    oracle, ours = pair(build(rope_parameters=rope, max_position_embeddings=16))
    for tokens in (ids(2, 6), ids(2, 24), ids(2, 6)):
        assert error(ours(tokens).logits, oracle(tokens).logits) < 2e-5
    expected = oracle.generate(tokens[:1, :3], max_new_tokens=5)[:, 3:].tolist()
    assert hf.generate(ours, tokens[:1, :3], 5) == expected
    if kind in ("dynamic", "longrope"):
        with pytest.raises(NotImplementedError, match=kind):
            hf.generate(ours, tokens, 20, max_sequence_length=64)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}],
    ids=str,
)
def test_the_models_own_generate(build, family, padding, options):
    oracle, ours = pair(build(family))
    inputs = {"input_ids": ids(), "attention_mask": torch.tensor(PADDING[padding])}
    inputs |= {"max_new_tokens": 6, "pad_token_id": 0, **options}
    assert torch.equal(ours.generate(**inputs), oracle.generate(**inputs))


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_takes_chunks(build, family, static):
    oracle, ours = pair(build(family))
    cache = transformers.DynamicCache(config=ours.config)
    if static:
        cache = transformers.StaticCache(config=ours.config, max_cache_len=20)
    tokens = ids()
    with torch.no_grad():
        chunks = [ours(part, None, None, cache).logits for part in tokens.split([4, 1, 4, 3], 1)]
    assert error(torch.cat(chunks, 1), oracle(tokens).logits) < 2e-5


def test_masks_of_scores_embeddings_and_hidden_states(build):
    oracle, ours = pair(build())
    visible = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    x = torch.randn(3, 12, 72)
    for mask in (visible, torch.where(visible, torch.randn(12, 12), torch.finfo().min)):
        wide = mask.double() if mask.is_floating_point() else mask
        actual = ours(inputs_embeds=x, attention_mask=mask, output_hidden_states=True)
        expected = oracle(inputs_embeds=x.double(), attention_mask=wide, output_hidden_states=True)
        assert error(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states)) < 2e-5
    assert torch.equal(ours(inputs_embeds=x, return_dict=False)[0], ours(inputs_embeds=x).logits)


def test_init_weights_keeps_values(build):
    theirs = build()
    ours = hf.convert(copy.deepcopy(theirs))
    ours.init_weights()
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), rtol=0, atol=0)


def test_init_weights_fills_an_empty_model(build):
    config = build("qwen3").config
    with torch.device("meta"):
        ours = hf.convert(transformers.Qwen3ForCausalLM(config))
    ours.to_empty(device="cpu").init_weights()
    for key, value in ours.state_dict().items():
        if value.dim() == 2:
            assert value.std().item() == pytest.approx(config.initializer_range, rel=0.1), key
        else:
            assert (value == float("norm" in key)).all(), key


def test_bad_calls(build):
    ours = hf.convert(build())
    with pytest.raises(NotImplementedError, match="output_attentions"):
        ours(ids(), output_attentions=True)
    with pytest.raises(NotImplementedError, match="output_hidden_states"):
        ours(ids(), output_hidden_states=[1])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 7\]"):
        ours(ids(), attention_mask=torch.ones(3, 7))


@pytest.mark.parametrize("form", ["left", "packed"])
def test_compiles_to_one_graph(build, form):
    ours, tokens = hf.convert(build()), ids()
    inputs = {"attention_mask": torch.tensor(PADDING["left"])}
    inputs = inputs if form == "left" else {"position_ids": torch.tensor(PACKED)}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert error(compiled(tokens, **inputs).logits, ours(tokens, **inputs).logits) < 1e-5


def test_trains_in_fp8_under_autocast(build, device):
    ours, tokens = hf.convert(build().to(device)).train(), ids().to(device)
    optimizer, losses = torch.optim.AdamW(ours.parameters(), 3e-3), []
    for _ in range(8):
        with torch.autocast(device.type, torch.bfloat16), te.autocast(recipe=DelayedScaling()):
            losses.append(ours(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2 and ours.model.layers[0].layernorm_mlp.fp8


def test_saves_hugging_faces_own_keys(build, family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path / "theirs")
    hf.convert(model).save_pretrained(tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
    assert len({(tmp_path / name / "config.json").read_text() for name in ("ours", "theirs")}) == 1


def test_loads_hugging_faces_keys_in_shards(build, family):
    source, ours = build(family), hf.convert(build(family))
    items = list(source.state_dict().items())
    report = ours.load_state_dict(dict(items[::2]), strict=False)
    assert (
        set(report.missing_keys) == {key for key, _ in items[1::2]} and not report.unexpected_keys
    )
    ours.load_state_dict(dict(items[1::2]), strict=False)
    assert all(torch.equal(ours.state_dict()[key], value) for key, value in items)
    with pytest.raises(RuntimeError, match=r"k_proj.weight has shape \[3, 72\]"):
        ours.load_state_dict(
            dict(items) | {"model.layers.0.self_attn.k_proj.weight": torch.ones(3, 72)}
        )


def test_copies_and_pickles(build):
    ours, tokens, file = hf.convert(build()), ids(), io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for twin in (copy.deepcopy(ours), torch.load(file, weights_only=False), hf.convert(ours)):
        assert torch.equal(twin(tokens).logits, ours(tokens).logits)
        assert twin.state_dict().keys() == ours.state_dict().keys()


def test_frees_each_layer_before_it_stacks_the_next(build, monkeypatch):
    model, alive, cat = build(num_hidden_layers=3), [], torch.cat
    old = [weakref.ref(layer.mlp.up_proj.weight) for layer in model.model.layers]
    model.model.layers[1].requires_grad_(False)

    def counting_cat(pieces):
        alive.append(sum(weight() is not None for weight in old))
        return cat(pieces)

    monkeypatch.setattr(torch, "cat", counting_cat)
    assert hf.convert(model) is model
    assert alive == [3, 3, 2, 2, 1, 1] and all(weight() is None for weight in old)
    for layer, trains in zip(model.model.layers, (True, False, True), strict=True):
        assert isinstance(layer, te.TransformerLayer) and not layer.training
        assert {parameter.requires_grad for parameter in layer.parameters()} == {trains}


def test_fp8_weights(build, tmp_path):
    model, tokens = build(), ids()
    stacked = torch.cat(
        [model.model.layers[0].mlp.get_submodule(f"{n}_proj").weight for n in ("gate", "up")]
    )
    with te.quantized_model_init():
        hf.convert(model)
    weight = model.model.layers[0].layernorm_mlp.fc1_weight
    assert (
        isinstance(weight, te.QuantizedTensor) and error(weight.dequantize(), qdq(stacked)) < 1e-6
    )
    model.save_pretrained(tmp_path)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).double()
    assert error(model(tokens).logits, oracle(tokens).logits) < 2e-5
    state = build().state_dict()
    model.load_state_dict(state)
    assert all(error(value, state[key]) < 0.04 for key, value in model.state_dict().items())


@pytest.mark.parametrize("name", ["GemmaForCausalLM", "Qwen3MoeForCausalLM", "LlamaModel"])
def test_refuses_other_architectures_by_name(name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class(num_hidden_layers=1))
    before = list(model.modules())
    with pytest.raises(TypeError, match=f"model is a {name}"):
        hf.convert(model)
    assert list(model.modules()) == before


def test_converts_a_model_that_has_given_hidden_states(build):
    model, tokens = build(), ids()
    expected = model(tokens, output_hidden_states=True).logits
    assert error(hf.convert(model)(tokens).logits, expected) < 2e-5


SPOILED = {
    "Sequential": lambda m: setattr(m.mlp, "up_proj", torch.nn.Sequential(m.mlp.up_proj)),
    "freeze all or none": lambda m: m.self_attn.k_proj.requires_grad_(False),
    "float64": lambda m: m.input_layernorm.double(),
    "wrapped forward": lambda m: setattr(m, "forward", m.forward),
    "has a hook": lambda m: m.mlp.register_forward_hook(lambda module, args, out: 2 * out),
    "Tanh": lambda m: setattr(m.mlp, "act_fn", torch.nn.Tanh()),
    "sizes of": lambda m: setattr(m.mlp, "up_proj", torch.nn.Linear(72, 8, bias=False)),
    "no place": lambda m: setattr(m.mlp, "down_proj", torch.nn.Linear(88, 72)),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_fault_in_the_last_layer_leaves_the_model_untouched(build, message):
    model = build()
    SPOILED[message](model.model.layers[-1])
    before = list(model.modules())
    with pytest.raises((TypeError, ValueError), match=message):
        hf.convert(model)
    assert list(model.modules()) == before and type(model.model) is transformers.LlamaModel
