"""Small random models of each family."""

import pytest
import torch

SIZES = {
    "vocab_size": 97,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": ("Llama", {}),
    "llama-biased": ("Llama", {"mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("Mistral", {"sliding_window": 5}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"attention_bias": True}),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def build():
    """A transformers model in which every gain and bias matters, and attention is sharp."""
    transformers = pytest.importorskip("transformers")

    def make(family="llama", **changes):
        name, options = FAMILIES[family]
        config = getattr(transformers, f"{name}Config")(**{**SIZES, **options, **changes})
        model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
        for key, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, float("norm" in key), 0.15)
        return model

    return make
