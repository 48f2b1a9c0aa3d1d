"""``hf.generate`` on a model's own cache, against transformers on one prompt at a time."""

import copy

import pytest
import torch

from lamina.common.recipe import Float8CurrentScaling
from tests.hf.models import SIZES, randomize

hf = pytest.importorskip("lamina.pytorch.hf")
import transformers  # noqa: E402

from lamina.pytorch.hf import families, own_cache, sampling  # noqa: E402

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
DELTA_EXPERTS = DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}
CONV = {"layer_types": ["conv", "full_attention"]}
PADDED = {
    "qwen3_5_text": DELTA,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "bloom": {},
    "falcon": {"alibi": True},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "falcon_mamba": {},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "lfm2": CONV,
    "lfm2_moe": CONV | EXPERTS | {"num_dense_layers": 1},
    "mamba": {},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "olmo_hybrid": DELTA,
    "qwen3_5_moe_text": DELTA_EXPERTS,
    "qwen3_next": DELTA_EXPERTS,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 8},
}
PROMPTS = [[*range(3, 24)], [7], [90, 0, 41, 8, 1, 60], [5, 6, 0, 9, 70, 1], [9]]


def make(name, **changes):
    sizes = SIZES | {"hidden_size": 64, "head_dim": 16} | PADDED.get(name, {}) | changes
    if name in ("falcon", "zamba2"):
        del sizes["head_dim"]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(sizes))
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def alone(model, prompts, budgets):
    """The tokens and their logits. Each prompt gets a model that has seen no other."""
    options = {"output_logits": True, "return_dict_in_generate": True, "forced_eos_token_id": None}
    budgets = [budgets] * len(prompts) if isinstance(budgets, int) else budgets
    tokens, logits = [], []
    for ids, count in zip([torch.tensor([prompt]) for prompt in prompts], budgets, strict=True):
        mask = torch.ones_like(ids)
        output = copy.deepcopy(model).generate(
            ids, attention_mask=mask, max_new_tokens=count, **options
        )
        tokens.append(output.sequences[0, -count:].tolist())
        logits += output.logits
    return tokens, torch.cat(logits).double()


@pytest.fixture
def compare(monkeypatch):
    """Checks the logits too, since a small leak seldom changes a token. Gives each step's rows."""
    seen, choose = [], sampling.choose
    monkeypatch.setattr(sampling, "choose", lambda x, *how: seen.append(x.cpu()) or choose(x, *how))

    def run(model, prompts=PROMPTS, count=3, device="cpu", prepare=hf.convert, **options):
        tokens, logits = alone(model, prompts, count)
        assert hf.generate(prepare(model.to(device)), prompts, count, **options) == tokens
        nearest = torch.cdist(logits, torch.cat(seen).double()).amin(1)
        assert (nearest / logits.norm(dim=1)).max() < 1e-4
        return [len(step) for step in seen]

    return run


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.sampled
def test_prompts_of_any_lengths_take_the_rows_that_others_leave(compare, name):
    """The longest leaves first, so that the padding shrinks too."""
    assert compare(make(name), count=[1, 3, 4, 2, 3], max_batch_size=3) == [3, 3, 3, 3, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_rows_change_on_a_gpu(compare, name):
    assert compare(make(name), count=[1, 3, 4, 2, 3], device="cuda", max_batch_size=3)[-1] == 1


@pytest.mark.parametrize("name", sorted(families.PADDED - PADDED.keys()))
@pytest.mark.sampled
def test_so_they_do_where_accelerate_has_placed_the_weights(compare, name):
    accelerate = pytest.importorskip("accelerate")

    def prepare(model):
        if name in ("llama", "qwen2", "gemma3_text"):
            return accelerate.cpu_offload(hf.convert(model), "cpu")
        return accelerate.dispatch_model(hf.convert(model), {"": "cpu"}, force_hooks=True)

    model = make(name, sliding_window=5, num_local_experts=2, **EXPERTS)
    assert compare(model, prepare=prepare) == [5] * 3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bart", {"decoder_layers": 2, "encoder_layers": 2, "decoder_ffn_dim": 32}),
        ("lfm2", {"conv_bias": True}),
        ("mamba", {"use_bias": True}),
        ("mpt", {}),
        ("recurrent_gemma", {"lru_width": 64, "block_types": ["recurrent", "attention"]}),
    ],
)
@pytest.mark.sampled
def test_only_prompts_of_one_length_do_where_padding_would_count(compare, device, name, changes):
    assert compare(make(name, **changes), device=device)[::3] == [1, 2, 2]


def test_a_model_that_mixes_its_rows_runs_them_one_by_one(compare, trusted_hooks):
    model = make("lfm2", conv_bias=True)
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + x.mean(0))
    assert set(compare(model)) == {1}


def test_rwkv(compare):
    compare(make("rwkv"))


FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
TRAINED = {"rope_theta": 100.0, "factor": 2.0, "original_max_position_embeddings": 12}
DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0},
    "max_position_embeddings": 12,
}
LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 24, "no_rope_layers": [1, 0]}
SCALES = {"rope_type": "yarn", "short_mscale": 1.0, "long_mscale": 2.0}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", DYNAMIC),
        ("cohere", DYNAMIC),
        (
            "phi3",
            {
                "rope_parameters": {"rope_type": "longrope"} | TRAINED | FACTORS,
                "original_max_position_embeddings": 12,
            },
        ),
        ("phimoe", {"rope_parameters": SCALES | TRAINED, "num_local_experts": 2}),
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 12}),
        ("llama4_text", LLAMA4 | {"floor_scale": 12, "attn_scale": 1.0}),
    ],
)
@pytest.mark.sampled
def test_only_sequences_beyond_its_reach_leave_the_paged_cache(compare, name, changes):
    def prepare(model):
        model(torch.arange(40)[None])  # dynamic RoPE remembers this
        return hf.convert(model)

    model, prompts = make(name, **changes), [[*range(n, 2 * n)] for n in (8, 21, 11, 15, 7)]
    rows = compare(model, prompts, 4, prepare=prepare, max_sequence_length=64)
    assert rows == [2] * 4 + [1] * 12
    assert "; beyond 12 tokens the model's own cache" in hf.explain(model)
    with pytest.raises(ValueError, match=r"page_size is 4.*beyond 12 tokens, as in prompts\[1\]"):
        hf.generate(model, prompts, 4, max_sequence_length=64, page_size=4)


def test_stops_budgets_streams_and_several_answers():
    model, seen = make("lfm2"), []
    free, budgets = alone(model, PROMPTS, 6)[0], [6, 0, 2, 6, 5]
    stop = free[0][2]
    expected = [row[:n] for row, n in zip(free, budgets, strict=True) for _ in range(2)]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    model.generation_config.update(eos_token_id=stop, do_sample=True, temperature=9.0)
    options = {"num_return_sequences": 2, "on_token": lambda *pair: seen.append(pair)}
    assert hf.generate(hf.convert(model), PROMPTS, budgets, max_batch_size=3, **options) == expected
    assert [[token for n, token in seen if n == index] for index in range(10)] == expected
    assert model.generation_config.temperature == 9


def test_a_prompt_of_one_token_does_not_go_on_from_an_earlier_call():
    model = make("recurrent_gemma", block_types=["recurrent", "attention"], lru_width=64)
    expected = alone(model, [[7]], 5)[0]
    model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=2)
    assert hf.generate(hf.convert(model), [[7]], 5) == expected


def test_a_batch_ends_with_its_last_answer(trusted_hooks):
    ours, steps = hf.convert(make("lfm2")), []
    ours.lm_head.register_forward_hook(lambda *_: steps.append(1))
    assert [*map(len, hf.generate(ours, PROMPTS, 50, stop_tokens=range(97)))] == [1] * 5
    assert len(steps) == 1


def test_a_sampled_token_is_the_one_that_the_model_reads_next():
    model = make("lfm2")
    oracle, options = copy.deepcopy(model).double(), {"temperature": 2.0, "top_p": 0.2}
    answers = hf.generate(hf.convert(model), PROMPTS[2:3], 6, num_return_sequences=8, **options)
    assert len(set(map(tuple, answers))) == 8
    ids = torch.tensor([PROMPTS[2] + answer for answer in answers])
    chances = (oracle(ids[:, :-1]).logits[:, -6:] / 2).softmax(2)
    likelier = chances * (chances > chances.gather(2, ids[:, -6:, None]))
    assert 0.1 < likelier.sum(2).max() < 0.2


def test_the_training_recipe_does_not_apply_and_a_failed_callback_leaves_nothing(compare):
    def prepare(model):
        hf.convert(model.train(), recipe=Float8CurrentScaling())
        with pytest.raises(ZeroDivisionError):
            hf.generate(model, PROMPTS, 1, on_token=lambda *_: 1 / 0)
        assert torch.is_grad_enabled() and all(module.training for module in model.modules())
        return model

    compare(make("qwen3_5_text", attention_dropout=0.5), prepare=prepare)


@pytest.mark.parametrize("name", ["lfm2", "gpt_neox"])
def test_lora_and_a_trained_head(compare, name):
    peft = pytest.importorskip("peft")
    head = "embed_out" if hasattr(model := make(name), "embed_out") else "lm_head"
    options = {"init_lora_weights": False, "modules_to_save": [head]}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    torch.nn.init.normal_(model.get_output_embeddings().modules_to_save["default"].weight)
    compare(model.eval())


@pytest.mark.parametrize(
    "keywords", [{"cache_dtype": torch.float8_e4m3fn}, {"page_size": 16}, {"total_num_pages": 9}]
)
def test_keywords_for_the_paged_cache_raise(keywords, trusted_hooks):
    ours = hf.convert(make("lfm2"))
    ours.lm_head.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=rf"{next(iter(keywords))} is .*own cache.*conv layers"):
        hf.generate(ours, PROMPTS, 2, **keywords)


def test_a_default_batch_is_limited_in_tokens(compare, monkeypatch):
    monkeypatch.setattr(own_cache, "_BATCH_TOKENS", 20)
    assert compare(make("lfm2"))[::3] == [1, 3, 1]


def test_explain_names_each_route(build):
    routes = {
        build(): "the paged cache",
        build("cohere"): "the paged cache, through transformers' attention interface",
        build("cohere").to("meta"): "chooses its cache when it is called",
        make("lfm2"): "the model's own cache, in padded batches: it has conv layers",
    }
    for model, route in routes.items():
        assert hf.explain(hf.convert(model)).endswith(f"\nhf.generate: {route}")


def test_refuses_an_encoder_with_a_decoder():
    config = transformers.T5Config(vocab_size=97, d_model=16, d_ff=16, num_layers=1)
    with pytest.raises(TypeError, match=r"not a causal language model; use model\.generate"):
        hf.generate(hf.convert(transformers.T5ForConditionalGeneration(config)), [[1]], 2)
