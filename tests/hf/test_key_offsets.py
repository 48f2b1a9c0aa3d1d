"""An FP8 cache takes constant offsets from the keys, and leaves out the layers with others."""

import copy

import pytest
import torch
import torch.nn.functional as F

hf = pytest.importorskip("lamina.pytorch.hf")
from lamina.bench.perplexity import FP8, losses  # noqa: E402
from lamina.pytorch.hf import key_offsets  # noqa: E402
from tests.hf.test_generate import regret  # noqa: E402
from tests.hf.test_generate_unknown import PROMPTS, make  # noqa: E402

TOKENS = [(n * n + 5) % 97 for n in range(100)]
SLOW, FAST = [6, 7, 14, 15], [0, 2, 8, 9]  # channels, by how RoPE turns them


def with_offsets(name, layers, channels=FAST):
    """Qwen2's later layers have a window."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model = make(name, num_hidden_layers=3, rope_parameters=rope, **window)
    for layer in layers:
        if name == "gpt_neox":
            bias = model.gpt_neox.layers[layer].attention.query_key_value.bias.view(4, 3, 16)[:, 1]
        else:
            bias = model.model.layers[layer].self_attn.k_proj.bias
        bias.data.view(-1, 16)[:, channels] += torch.tensor([100.0, -83, 61, 92])
    return model


@pytest.mark.parametrize(
    ("name", "layers", "channels"),
    [("qwen2", [0, 2], SLOW), ("qwen2", [0], FAST), ("gpt_neox", [1], SLOW)],
)
def test_offsets_do_not_reach_the_result(name, layers, channels, device, monkeypatch):
    model, ids = with_offsets(name, layers, channels), torch.tensor(TOKENS)
    oracle, ours = copy.deepcopy(model).double(), hf.convert(model.to(device))
    expected = F.cross_entropy(oracle(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    found, in_fp8 = losses(ours, TOKENS, FP8)
    assert in_fp8 == 3 - len(layers) * (channels is FAST)
    outputs = hf.generate(ours, PROMPTS, 8, cache_dtype=FP8, page_size=4, max_batch_size=3)
    assert regret(oracle, PROMPTS, outputs) < 0.5  # chance would give 4
    monkeypatch.setattr(key_offsets, "_has_biases", lambda _: False)
    unguarded = losses(ours, TOKENS, FP8)[0]
    assert (found - expected).norm() < (unguarded - expected).norm() / 3


def test_a_compiled_forward_is_measured_too():
    ours = hf.convert(with_offsets("qwen2", [1]))
    ours.forward = torch.compile(ours.forward, backend="eager")
    assert losses(ours, TOKENS, FP8)[1] == 2


def test_raises_if_most_layers_could_not_be_in_fp8():
    with pytest.raises(ValueError, match=r"cache_dtype is .*keys of 2 of 3 layers are too large"):
        hf.generate(hf.convert(with_offsets("qwen2", [0, 2])), PROMPTS, 2, cache_dtype=FP8)


def test_only_an_fp8_cache_in_a_model_with_biases_takes_the_extra_pass(build, monkeypatch):
    monkeypatch.setattr(key_offsets, "measure_keys", lambda _: pytest.fail("it was measured"))
    assert losses(hf.convert(build()), TOKENS, FP8)[1] == 2
    assert losses(hf.convert(build("qwen2")), TOKENS, None)[1] == 0


def test_the_noise_is_what_rounding_gives():
    q, k, gauge = torch.randn(1, 2, 200, 64), torch.randn(1, 1, 200, 64), key_offsets._Gauge(True)
    gauge.attend(None, q, k + 50, k, scaling=0.3)
    scales = k.abs().amax(3, keepdim=True) / 448
    errors = (k / scales).to(FP8).double() * scales - k
    assert gauge.noises[0] == pytest.approx((0.3 * q.double() @ errors.mT).std().item(), rel=0.1)


@pytest.mark.parametrize("option", [{"softcap": 30.0}, {"s_aux": torch.zeros(2)}], ids=str)
def test_scores_that_a_shift_would_change_are_not_shifted(option):
    q, gauge = torch.randn(1, 2, 8, 16), key_offsets._Gauge(True)
    gauge.attend(None, q, q + 500, q, **option)
    assert gauge.centers == [None] and gauge.noises[0] > 1
