"""From the same weights, a JAX layer and a PyTorch layer agree on outputs and gradients."""

import jax
import numpy as np
import pytest
import torch

import lamina.jax as te
import lamina.pytorch as tep
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from tests.jax.helpers import GPU, as_float64, assert_near, both_passes, noise, random_variables

RECIPES = {
    "plain": None,
    "delayed": DelayedScaling(amax_history_len=2, margin=1),
    "current": Float8CurrentScaling(),
}
STYLES = {  # the options in JAX, and in PyTorch
    "gpt": ({"use_bias": True}, {}),
    "llama": (
        {
            "layernorm_type": "rmsnorm",
            "mlp_activations": ("silu", "linear"),
            "enable_rotary_pos_emb": True,
            "rotary_pos_emb_group_method": "alternate",
        },
        {"normalization": "RMSNorm", "activation": "swiglu", "bias": False},
    ),
    "grouped": (
        {"num_gqa_groups": 1, "zero_centered_gamma": True, "window_size": (5, 0), "use_bias": True}
        | {"apply_residual_connection_post_layernorm": True, "enable_rotary_pos_emb": True},
        {"num_gqa_groups": 1, "zero_centered_gamma": True, "window_size": (5, 0)}
        | {"apply_residual_connection_post_layernorm": True, "rotary_pos_interleaved": True},
    ),
    "decoder": (
        {"layer_type": te.flax.TransformerLayerType.DECODER, "output_layernorm": True}
        | {"mlp_activations": ("squared_relu",), "use_bias": True},
        {"layer_type": "decoder", "output_layernorm": True, "activation": "srelu"},
    ),
}


def in_pytorch_layout(params):
    """JAX's parameters, or their gradients, under PyTorch's names."""
    state = {}

    def put(prefix, *modules, **names):
        for ours, theirs in names.items():
            if parts := [as_float64(module[ours]) for module in modules if ours in module]:
                flat = [x.reshape(len(x), -1).T if "kernel" in ours else x.ravel() for x in parts]
                state[f"{prefix}.{theirs}"] = np.concatenate(flat)

    norm = {"scale": "layer_norm_weight", "ln_bias": "layer_norm_bias"}
    dense = {"kernel": "weight", "bias": "bias"}
    own = params.get("attention") or params["self_attention"]
    parts = [own[name] for name in ("qkv", "query", "kv") if name in own]
    put(f"self_attention.{'layernorm_' * ('scale' in parts[0])}qkv", *parts, **norm, **dense)
    put("self_attention.proj", own["out"], **dense)
    if cross := params.get("encoder_decoder_attention"):
        for ours, theirs in (("query", "layernorm_query"), ("kv", "key_value"), ("out", "proj")):
            put(f"inter_attention.{theirs}", cross[ours], **norm, **dense)
    mlp = {"wi_kernel": "fc1_weight", "wi_bias": "fc1_bias"}
    put("layernorm_mlp", params["mlp"], **norm, **mlp, wo_kernel="fc2_weight", wo_bias="fc2_bias")
    put("layernorm", params.get("output_layernorm", {}), scale="weight", ln_bias="bias")
    return state


class Pair:
    """One layer in each framework, with the same weights."""

    def __init__(self, style, recipe, place):
        on_gpu, (ours, theirs) = place == "gpu", STYLES[style]
        self.device, self.dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
        hidden, ffn, rows = (256, 512, 160) if on_gpu else (32, 40, 12)
        self.shape, self.recipe = (2, rows, hidden), recipe
        shared = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "layernorm_epsilon": 1e-5}
        fixed = {"enable_relative_embedding": False, "scale_attn_logits": True, "dtype": self.dtype}
        layer = te.flax.TransformerLayer(hidden, ffn, 2, **shared, **fixed, **ours)
        with te.autocast(recipe is not None, recipe):
            self.variables = random_variables(layer, *[np.zeros(self.shape, np.float32)] * 2)
        self.ours = both_passes(te.autocast(recipe is not None, recipe)(layer.apply))
        fixed = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "device": self.device}
        fixed |= {"attn_input_format": "bshd", "params_dtype": getattr(torch, self.dtype)}
        self.theirs = tep.TransformerLayer(hidden, ffn, 2, **shared, **fixed, **theirs)
        for name, value in in_pytorch_layout(self.variables["params"]).items():
            self.theirs.get_parameter(name).data.copy_(torch.tensor(value))
        self.angles = None
        if layer.enable_rotary_pos_emb:
            neighbours = "rotary_pos_interleaved" in theirs
            rope = tep.RotaryPositionEmbedding(hidden // 2, interleaved=neighbours)
            self.angles = rope(rows).to(self.device)

    def step(self, seed):
        """Each framework's output and gradients."""
        arrays = noise(seed, 3, *self.shape, dtype=self.dtype)
        out, (grads, *input_grads) = self.ours(arrays[0], self.variables, *arrays[1:])
        self.variables = te.update_collections({"params": self.variables["params"]}, grads)
        found = out, input_grads, in_pytorch_layout(grads["params"])
        tensors = torch.tensor(as_float64(arrays)).to(self.device, getattr(torch, self.dtype))
        grad, x, memory = (tensor.clone().requires_grad_() for tensor in tensors)
        self.theirs.zero_grad()
        with tep.autocast(self.recipe is not None, recipe=self.recipe):
            out = self.theirs(x, encoder_output=memory, rotary_pos_emb=self.angles)
        out.backward(grad)
        input_grads = [x.grad, torch.zeros_like(x) if memory.grad is None else memory.grad]
        named = self.theirs.named_parameters()
        return found, (out, input_grads, {name: p.grad for name, p in named if p.numel()})


@pytest.mark.parametrize(
    ("style", "recipe", "place"),
    [
        *((style, "plain", "cpu") for style in STYLES),
        ("gpt", "delayed", "cpu"),
        ("llama", "current", "cpu"),
        ("gpt", "current", "interpreter"),
        ("llama", "delayed", "interpreter"),
        pytest.param("grouped", "plain", "gpu", marks=GPU.marks),
        pytest.param("gpt", "delayed", "gpu", marks=GPU.marks),
        pytest.param("gpt", "current", "gpu", marks=GPU.marks),
    ],
)
def test_a_layer_agrees_with_pytorch(style, recipe, place):
    pair = Pair(style, RECIPES[recipe], place)
    # FP8 itself is off by 5% to 15% here. Rounding in another order flips a few of its values.
    tolerances = {"plain": 0.015, "fp8": 0.03} if place == "gpu" else {"plain": 1e-5, "fp8": 2e-3}
    steps = 1 if recipe != "delayed" else 2 if place == "interpreter" else 4
    for step in range(steps):
        assert_near(*pair.step(step), tolerances["plain" if recipe == "plain" else "fp8"])
    assert jax.tree.leaves(pair.variables.get("fp8_metas")) or recipe != "delayed"
