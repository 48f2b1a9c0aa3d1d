"""Bad input raises, names its argument and changes no state; recipes take what TE's take."""

import warnings

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format
from lamina.pytorch.attention.rope import apply_rotary_pos_emb
from lamina.pytorch.quantization import gemm_quantizers as quantizers
from tests.support.training import assert_same, small_layer, train

CONSTRUCTORS = {
    "in_features": lambda: te.Linear(0, 4),
    "out_features": lambda: te.Linear(4, 2.5),
    "params_dtype": lambda: te.Linear(4, 4, params_dtype=torch.int32),
    "parallel_mode": lambda: te.Linear(4, 4, parallel_mode="diagonal"),
    "parameters_split": lambda: te.Linear(4, 5, parameters_split=("a", "b")),
    "init_method": lambda: te.Linear(4, 4, init_method="xavier"),
    "normalization": lambda: te.LayerNormLinear(4, 4, normalization="rms"),
    "eps": lambda: te.RMSNorm(4, eps=-1),
    "normalized_shape": lambda: te.LayerNorm(),
    "activation": lambda: te.LayerNormMLP(4, 4, activation="mish"),
    "activation_params": lambda: small_layer(
        activation="clamped_swiglu", activation_params={"b": 1}
    ),
    "has no parameters": lambda: te.LayerNormMLP(4, 4, activation_params={"limit": 1}),
    "num_gqa_groups": lambda: te.MultiheadAttention(32, 4, num_gqa_groups=3),
    "qk_norm_type": lambda: small_layer(qk_norm_type="max"),
    "hidden_dropout": lambda: small_layer(hidden_dropout=1.5),
    "fuse_qkv_params": lambda: small_layer(fuse_wgrad_accumulation=True),
    "parallel_attention_mlp": lambda: small_layer(
        parallel_attention_mlp=True, layer_type="decoder"
    ),
    "self_attn_mask_type": lambda: small_layer(self_attn_mask_type="causal_padding"),
    "rotary_percent": lambda: te.RotaryPositionEmbedding(10, 0.5),
    "interpolation_factor": lambda: te.RotaryPositionEmbedding(8, 1, -2, 64),
    "max_seq_len": lambda: te.RotaryPositionEmbedding(8)(4.5),
    "cu_seqlens": lambda: apply_rotary_pos_emb(
        torch.ones(4, 1, 2), torch.ones(9, 1, 1, 2), "thd", cu_seqlens=torch.tensor([0, 3, 1, 4])
    ),
    "fp8_format": lambda: DelayedScaling(fp8_format=Format.E5M2),
    "amax_history_len": lambda: DelayedScaling(amax_history_len=0),
    "amax_compute_algo": lambda: DelayedScaling(amax_compute_algo="mean"),
    "backward_override": lambda: DelayedScaling(backward_override="dequantized"),
    "x_block_scaling_dim": lambda: Float8BlockScaling(x_block_scaling_dim=2),
    "recipe": lambda: te.autocast(recipe="delayed").__enter__(),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_bad_options(name):
    with pytest.raises((ValueError, TypeError), match=name):
        CONSTRUCTORS[name]()


X = torch.ones(6, 2, 32)
CALLS = [
    ("hidden_states", {"hidden_states": X[..., :31]}),
    ("hidden_states", {"hidden_states": X[0]}),
    ("hidden_states", {"hidden_states": X.long()}),
    ("dtype", {"hidden_states": X.half(), "encoder_output": X.half()}),
    ("device", {"hidden_states": X.to("meta")}),
    ("encoder_output", {"encoder_output": None}),
    ("rotary_pos_emb", {"rotary_pos_emb": torch.ones(5, 1, 1, 16)}),
    ("rotary_pos_emb", {"rotary_pos_emb": torch.ones(6, 16)}),
    ("attention_mask", {"self_attn_mask_type": "arbitrary", "attention_mask": X > 0}),
    ("core_attention_bias", {"core_attention_bias_type": "post_scale_bias"}),
    ("is_first_microbatch", {"is_first_microbatch": "no"}),
    ("window_size", {"enc_dec_window_size": (-5, 0)}),
]


@pytest.mark.parametrize(("name", "wrong"), CALLS)
@pytest.mark.sampled
def test_bad_calls_change_no_state(name, wrong):
    layer = small_layer(layer_type="decoder")
    train(layer, lambda x: layer(x, encoder_output=x), "delayed", X.shape, [0])
    before = layer.state_dict()
    with te.autocast(), pytest.raises((ValueError, TypeError), match=name):
        layer(**{"hidden_states": 50 * X, "encoder_output": X} | wrong)
    assert_same(layer.state_dict(), before)


def test_options_that_are_not_built_say_so():
    layer = te.Linear(32, 4, device="cpu")
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(layer(X).sum(), layer.weight, create_graph=True)


def test_main_grad_must_exist():
    with pytest.raises(ValueError, match="main_grad"):
        te.Linear(32, 4, fuse_wgrad_accumulation=True, device="cpu")(X).sum().backward()


def test_recipes_take_unknown_keywords():
    class Subclass(DelayedScaling):
        def __init__(self):
            super().__init__(2, device=0, params_dtype=None, override_linear_precision=(False,) * 3)

    with warnings.catch_warnings(action="error"):
        recipe = Subclass()
    assert recipe.margin == 2
    with pytest.raises(NotImplementedError, match="override_linear_precision"):
        DelayedScaling(override_linear_precision=(False, False, True))
    assert recipe.delayed()
    assert not Float8CurrentScaling.delayed()
    with pytest.warns(UserWarning, match="margins"):
        assert DelayedScaling(margins=3) == DelayedScaling()
    recipe.amax_history_len = -1
    with pytest.raises(ValueError, match="amax_history_len"), te.autocast(recipe=recipe):
        pass


def test_emulation_warns_once():
    quantizers._warn.cache_clear()
    layer = te.Linear(32, 4, device="cpu")
    with pytest.warns(UserWarning, match="emulated") as caught:
        for recipe in (None, Float8BlockScaling()):
            with te.autocast(recipe=recipe):
                layer(X)
    assert len(caught) == 1


def test_availability_describes_the_hardware():
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    available, reason = te.is_fp8_available(return_reason=True)
    assert available == te.is_fp8_available() == (capability >= (8, 9)) == (reason == "")
    assert te.is_bf16_available() == (capability >= (8, 0))
    assert te.is_nvfp4_available() == (capability >= (10, 0))
    assert len(te.get_cudnn_version()) == 3
