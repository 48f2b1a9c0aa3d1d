"""A new number of tokens compiles nothing."""

import pytest
import torch

import lamina.pytorch as te
from lamina.common import recipe
from lamina.pytorch.runtime import launch
from tests.support import pretend

binary = pytest.importorskip("lamina.kernels.binary")
LLAMA = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu"}
LAYERS = {
    "llama": LLAMA | {"num_gqa_groups": 1, "hidden_dropout": 0, "attention_dropout": 0},
    "qk-norm": LLAMA | {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
    "defaults": {},
}
RECIPES = [None, recipe.DelayedScaling(), recipe.Float8CurrentScaling()]
RECIPES += [recipe.Float8BlockScaling()]


@pytest.mark.compiles
@pytest.mark.parametrize("chosen", RECIPES, ids=lambda chosen: type(chosen).__name__)
@pytest.mark.parametrize(("name", "layout"), [*zip(LAYERS, ["thd", "bshd", "sbhd"], strict=True)])
def test_a_layer_keeps_its_binaries(name, layout, chosen, monkeypatch):
    binaries = {}

    def run(spec, tensors, device):
        key = binary._identify(spec, len(tensors), launch._pointers(tensors, device)[1])[0]
        if spec.kernel.__name__ != "update_scales":
            binaries.setdefault(key, (spec.kernel.__name__, length))

    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=132)
    monkeypatch.setattr(launch, "_run", run)
    options = LAYERS[name] | {"attn_input_format": layout, "params_dtype": torch.bfloat16}
    mask = "padding_causal" if layout == "thd" else "causal"
    layer = te.TransformerLayer(128, 128, 2, self_attn_mask_type=mask, device="cpu", **options)
    rope = te.RotaryPositionEmbedding(64)
    for length in (256, 37, 48, 129, 640, 1000):
        tokens = {"sbhd": (length, 2), "bshd": (2, length), "thd": (length,)}[layout]
        x = torch.zeros(*tokens, 128, dtype=torch.bfloat16, requires_grad=True)
        cu = torch.tensor([0, 5, length], dtype=torch.int32)
        packed = {"cu_seqlens_q": cu, "cu_seqlens_kv": cu, "max_seqlen_q": length}
        packed = packed | {"max_seqlen_kv": length} if layout == "thd" else {}
        with te.autocast(enabled=chosen is not None, recipe=chosen):
            y = layer(x, rotary_pos_emb=rope(length).cpu(), **packed)
        y.backward(x.detach())
    assert [found for found in binaries.values() if found[1] != 256] == []
