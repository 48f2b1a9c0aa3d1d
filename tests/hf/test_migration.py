"""Optimizer states that a release with stacked parameters saved after two steps of AdamW.

The file also has each model before and after a third step. "llama" had one group, "qwen2" a group
for matrices and one for vectors, and "qwen3" the groups of ``Trainer``.
"""

import json
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors")
hf = pytest.importorskip("lamina.pytorch.hf")

SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
CASES = {"llama": {"mlp_bias": True}, "qwen2": {}, "qwen3": {"attention_bias": True}}


def saved(case):
    """The model, a new optimizer, the earlier one's state, and the weights after one more step."""
    path = Path(__file__).parent / "data/stacked_optimizers.safetensors"
    found, state = {"before": {}, "after": {}}, {}
    with safetensors.safe_open(path, "pt") as file:
        groups, keys = json.loads(file.metadata()[case]), file.keys()
        for key in (key for key in keys if key.startswith(case)):
            _, kind, *names = key.split("/")
            place = state.setdefault(int(names[0]), {}) if kind == "state" else found[kind]
            place[names[-1]] = file.get_tensor(key)
    config = transformers.AutoConfig.for_model(case, **SIZES, **CASES[case])
    model = hf.convert(transformers.AutoModelForCausalLM.from_config(config))
    model.load_state_dict(found["before"])
    ranks = [(1, 2)] if case == "llama" else [(2,), (1,)]
    optimizer = torch.optim.AdamW(
        [{"params": [p for p in model.parameters() if p.dim() in dims]} for dims in ranks]
    )
    return model, optimizer, {"state": state, "param_groups": groups}, found["after"]


@pytest.mark.parametrize("case", CASES)
def test_training_goes_on_as_it_would_have(case):
    model, optimizer, state, expected = saved(case)
    optimizer.load_state_dict(hf.migrate_optimizer_state(state, model, optimizer))
    tokens = torch.arange(18).view(2, 9) * 7 % 11
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    torch.testing.assert_close(dict(model.state_dict()), expected, atol=3e-6, rtol=0)


def test_a_state_that_does_not_fit_is_refused():
    model, optimizer, state, _ = saved("llama")
    with pytest.raises(ValueError, match="name their parameters in groups"):
        hf.migrate_optimizer_state(state, model, optimizer, groups=[["lm_head.weight"]])
    with pytest.raises(ValueError, match="state has 2 groups"):
        hf.migrate_optimizer_state(saved("qwen2")[2], model, optimizer)
    state["state"][2]["exp_avg"] = torch.ones(3)
    with pytest.raises(ValueError, match="does not have the shapes"):
        hf.migrate_optimizer_state(state, model, optimizer)
