"""A layer is a few autograd nodes, each of which replays, whatever its options."""

import copy

import pytest
import torch

import lamina.pytorch as te
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch import small_layer
from lamina.pytorch.attention import backends, offsets
from lamina.pytorch.fused.compaction import move_tokens, read_padding
from lamina.pytorch.fused.rope import rope_split
from lamina.pytorch.runtime import replay
from tests.support import pretend
from tests.support.measure import error
from tests.support.oracle import randomize
from tests.support.training import assert_same, region, train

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


def make_large(monkeypatch):
    monkeypatch.setattr(small_layer, "MOST_BYTES", 1 << 14)


@pytest.mark.parametrize("case", CASES)
def test_a_small_layer_is_one_node_and_a_large_one_four(device, case, monkeypatch):
    call = build(case, device)[1]
    assert nodes(call(0)[1]) == (5 if case == "padding" else 1)
    make_large(monkeypatch)
    assert nodes(call(0)[1]) == (5 if case == "padding" else 4)


@pytest.mark.parametrize("recipe", [None, "current", "delayed"])
@pytest.mark.parametrize("frozen", ["nothing", "proj", "mlp"])
@pytest.mark.sampled
def test_one_node_gives_the_bits_of_four(device, recipe, frozen, monkeypatch):
    layer = randomize(build("defaults", device)[0].bfloat16())
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(frozen not in name)
    learners = torch.nn.ParameterList(p for p in layer.parameters() if p.requires_grad)
    twin, twin_learners = copy.deepcopy((layer, learners))
    how = {"recipe": recipe, "shape": (8, 2, layer.hidden_size), "dtype": torch.bfloat16}
    one = train(learners, layer, **how)
    make_large(monkeypatch)
    assert_same([one, layer.state_dict()], [train(twin_learners, twin, **how), twin.state_dict()])


@pytest.mark.parametrize(
    ("recipe", "options", "shared"),
    [
        (None, {}, True),
        ("current", {"bias": False, "normalization": "RMSNorm"}, True),
        ("current", {}, False),
        (None, {"layernorm_epsilon": 0.0}, False),
    ],
)
def test_packed_batches_of_nearby_lengths_run_as_one_shape(
    device, recipe, options, shared, monkeypatch
):
    options = PADDED | {"attn_input_format": "thd", "device": device} | options
    layer = randomize(te.TransformerLayer(128, 64, 2, params_dtype=torch.bfloat16, **options))
    table, rows = te.RotaryPositionEmbedding(64)(16).to(device), set()

    def step(tokens):
        torch.manual_seed(tokens)
        x, grad = torch.randn(2, tokens, 128, device=device).bfloat16()
        cu = torch.tensor([0, 5, tokens], device=device).int()
        with region(recipe):
            y = layer(x.requires_grad_(), rotary_pos_emb=table, cu_seqlens_q=cu, max_seqlen_q=16)
        rows.add(len(y.grad_fn.saved_tensors[5]))  # a norm's statistics
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)

    monkeypatch.setattr(offsets, "may_inspect", lambda tensor: False)  # as on a GPU
    monkeypatch.setattr(small_layer, "ROW_STEP", 32)
    found = [*step(9), *step(20)]
    assert rows == ({32} if shared else {9, 20})
    make_large(monkeypatch)
    for ours, exact in zip(found, [*step(9), *step(20)], strict=True):
        assert ours.shape == exact.shape and error(ours, exact.double().cpu()) < 0.01


def test_a_qk_norm_without_eps_gets_no_rows_of_zeros(device, monkeypatch):
    monkeypatch.setattr(offsets, "may_inspect", lambda tensor: False)  # as on a GPU
    options = PADDED | {"attn_input_format": "thd", "device": device, "qk_norm_eps": 0.0}
    x, cu = torch.randn(11, 64, device=device), torch.tensor([0, 5, 11], device=device).int()
    for kind in (None, "RMSNorm"):  # the two must not share a plan
        layer = te.TransformerLayer(64, 64, 2, qk_norm_type=kind, **options)
        layer(x, cu_seqlens_q=cu).sum().backward()
        assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_a_subclass_of_attention_needs_no_proj():
    class Bare(te.MultiheadAttention):
        def forward(self, x, **_):
            seen.append(x)
            return x, None

    layer, seen = te.TransformerLayer(32, 32, 2, device="cpu"), []
    layer.self_attention = Bare(32, 2, input_layernorm=True, device="cpu")
    del layer.self_attention.proj
    assert layer(torch.randn(4, 2, 32)).shape == (4, 2, 32) and len(seen) == 1


@pytest.mark.parametrize("child", ["", "proj", "core_attention", "layernorm_qkv"])
def test_a_hook_costs_one_node(child):
    (layer, call), seen = build("defaults", torch.device("cpu")), []
    layer.self_attention.get_submodule(child).register_forward_hook(lambda *_: seen.append(child))
    assert nodes(call(0)[1]) == 5 and seen == [child]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "large"), [(case, case not in ("defaults", "packed")) for case in CASES]
)
def test_every_node_replays_with_the_same_bits(kernel_device, replays, monkeypatch, case, large):
    monkeypatch.setattr(small_layer, "ROW_STEP", 16)
    if large:
        make_large(monkeypatch)
    monkeypatch.setattr(offsets, "may_inspect", lambda tensor: False)  # as on a GPU
    layer, call = build(case, kernel_device)

    def step(seed):
        x, y = call(seed)
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), x.detach())

    plain = step(1)
    step(2)
    assert not replays
    replayed = step(1)
    assert list(replays.values()) == [1] * (10 if case == "padding" else 8 if large else 2)
    assert all(map(torch.equal, plain, replayed))


@pytest.mark.slow
def test_the_parts_of_a_small_layer_replay_where_the_whole_cannot(
    kernel_device, replays, monkeypatch
):
    general = backends.load("triton")
    attend = general.forward
    monkeypatch.setattr(general, "forward", lambda *call: replay.cancel() or attend(*call))
    call = build("defaults", kernel_device)[1]
    with torch.no_grad(), te.attention_backend("triton"):
        results = [call(1)[1] for _ in range(4)]
    assert list(replays.values()) == [1] * 3
    assert_same(results[0], results[-1])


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
