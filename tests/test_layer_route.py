"""A layer is five autograd nodes, each of which replays, whatever its options."""

import pytest
import torch

import lamina.pytorch as te
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.attention import offsets
from lamina.pytorch.fused.compaction import move_tokens, read_padding
from lamina.pytorch.fused.rope import rope_split
from tests.support import pretend

PADDED = {"self_attn_mask_type": "padding_causal"}
LLAMA = {"num_gqa_groups": 1, "fuse_qkv_params": True, "hidden_dropout": 0, "attention_dropout": 0}
CASES = {
    "defaults": {},
    "padding": LLAMA | PADDED,
    "packed": LLAMA | PADDED | {"attn_input_format": "thd"},
    "qk norm": LLAMA | {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
    "autocast": LLAMA | {"params_dtype": torch.float32, "qk_norm_type": "L2Normalization"},
}


def nodes(output):
    seen, todo = set(), [output.grad_fn]
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return sum("AccumulateGrad" not in node.name() for node in seen)


def build(case, device):
    """The layer, and a call whose input, mask and offsets differ with the seed."""
    size = 64 if device.type == "cuda" else 16
    options = {"params_dtype": torch.float16, "device": device} | CASES[case]
    layer = te.TransformerLayer(2 * size, 32, 2, **options)
    table = None if case == "defaults" else te.RotaryPositionEmbedding(size)(8).to(device)

    def call(seed):
        torch.manual_seed(seed)
        x = torch.randn(*((8,) if case == "packed" else (4, 2)), 2 * size, device=device).half()
        keywords = {"rotary_pos_emb": table}
        if case == "padding":
            keywords["attention_mask"] = torch.rand(2, 1, 1, 4, device=device) < 0.4
        if case == "packed":
            keywords["cu_seqlens_q"] = torch.tensor([0, 1 + seed, 8], device=device).int()
        with torch.autocast(device.type, torch.float16, enabled=case == "autocast"):
            return x, layer(x.requires_grad_(), **keywords)

    return layer, call


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_four_nodes_or_five_with_padding(device, case):
    assert nodes(build(case, device)[1](0)[1]) == 4 + (case == "padding")


@pytest.mark.parametrize("child", ["", "proj", "core_attention", "layernorm_qkv"])
def test_a_hook_costs_one_node(child):
    (layer, call), seen = build("defaults", torch.device("cpu")), []
    layer.self_attention.get_submodule(child).register_forward_hook(lambda *_: seen.append(child))
    assert nodes(call(0)[1]) == 5 and seen == [child]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_node_replays_with_the_same_bits(kernel_device, replays, monkeypatch, case):
    monkeypatch.setattr(offsets, "may_inspect", lambda tensor: False)  # as on a GPU
    layer, call = build(case, kernel_device)

    def step(seed):
        x, y = call(seed)
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), x.detach())

    plain = step(1)
    step(2)
    assert not replays
    replayed = step(1)
    assert list(replays.values()) == [1] * (10 if case == "padding" else 8)
    assert all(map(torch.equal, plain, replayed))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["padding", "packed", "qk norm"])
@pytest.mark.versions
def test_compiled_equals_eager(device, case):
    torch.compiler.reset()
    (layer, call), results = build(case, device), []
    for _ in range(2):
        x, y = call(1)
        results.append([y, *torch.autograd.grad(y, (x, *layer.parameters()), x.detach())])
        layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*results, rtol=0.01, atol=0.01)


@pytest.mark.compiles
def test_the_kernels_for_padding_and_offsets_compile(monkeypatch):
    binaries = pretend.compile_only(monkeypatch, (9, 0))
    x, cu = torch.zeros(4, 2, 4, 64, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.int32)
    places = read_padding(torch.zeros(2, 1, 1, 4, dtype=torch.bool))[1]
    move_tokens(places, x.split([2, 1, 1], 2), True, False)
    move_tokens(places, [x.flatten(2)], False, True)
    tables = torch.zeros(4, 1, 1, 64, dtype=torch.bfloat16), None, cu
    for heads in (x, x[:, :, :2]):
        rope_split(heads, tables, RopeProblem(1, 1, True, False, True))
    assert len(binaries) == 5 and "ld.global.v4" in binaries[1].asm["ptx"]
