"""RoPE, MultiheadAttention and TransformerLayer against float64."""

import copy
import itertools
import random

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.attention.rope import apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb
from lamina.pytorch.fused.dropout import bias_dropout_add
from tests.support import oracle
from tests.support.measure import error
from tests.support.oracle import RECIPES, assert_follows, randomize
from tests.support.training import region, small_layer

HIDDEN, HEADS, SIZE = 32, 4, 16


def project(p, prefix, x, names, o):
    """The heads of each of ``names``, from a weight in any of the three orders."""
    counts = [HEADS if name == "query" else o["num_gqa_groups"] for name in names]
    if prefix + "weight" not in p:
        return [oracle.linear(p, f"{prefix}{n}_", x).unflatten(-1, (-1, SIZE)) for n in names]
    heads = oracle.linear(p, prefix, x).unflatten(-1, (-1, SIZE))
    if not o["qkv_weight_interleaved"] or len(names) == 1:
        return heads.split(counts, 1)
    groups = o["num_gqa_groups"]
    owner = [n for _ in range(groups) for n, c in enumerate(counts) for _ in range(c // groups)]
    return [heads[:, torch.tensor(owner) == n] for n in range(len(names))]


def attention(p, prefix, x, memory, angles, o):
    """One block's output and its norm's output, for one sequence."""
    normed = x
    if memory is not None:
        normed = oracle.input_norm(p, prefix + "layernorm_query.", x)
        (q,) = project(p, prefix + "layernorm_query.", normed, ["query"], o)
        k, v = project(p, prefix + "key_value.", memory, ["key", "value"], o)
    else:
        first = prefix + ("qkv." if o["output_layernorm"] else "layernorm_qkv.")
        normed = x if o["output_layernorm"] else oracle.input_norm(p, first, x)
        q, k, v = project(p, first, normed, ["query", "key", "value"], o)

    def rotate(t, name):
        return (
            t if angles is None else oracle.rope(t, angles[: len(t)], o["rotary_pos_interleaved"])
        )

    def normalize(t, name):
        if o["qk_norm_type"] == "L2Normalization":
            return t / (t.pow(2).sum(-1, keepdim=True) + 1e-6).sqrt()
        if o["qk_norm_type"] is None:
            return t
        return oracle.norm(t, p[f"{prefix}{name}.weight"], p.get(f"{prefix}{name}.bias"), 1e-6)

    for step in (normalize, rotate) if o["qk_norm_before_rope"] else (rotate, normalize):
        q, k = step(q, "q_norm"), step(k, "k_norm")
    return oracle.linear(p, prefix + "proj.", oracle.attend(q, k, v, memory is None)), normed


def layer_oracle(p, x, memory, angles, o):
    post = o["apply_residual_connection_post_layernorm"]
    attended, normed = attention(p, "self_attention.", x, None, angles, o)
    if o["parallel_attention_mlp"]:
        normed = oracle.input_norm(p, "layernorm_mlp.", x)
        return x + attended + oracle.mlp(p, "layernorm_mlp.", normed, o["activation"])
    x = attended + (normed if post else x)
    if memory is not None:
        attended, normed = attention(p, "inter_attention.", x, memory, angles, o)
        x = attended + (normed if post else x)
    normed = oracle.input_norm(p, "layernorm_mlp.", x)
    x = oracle.mlp(p, "layernorm_mlp.", normed, o["activation"]) + (normed if post else x)
    if o["output_layernorm"]:
        return oracle.norm(x, p["layernorm.weight"], p.get("layernorm.bias"))
    return x


def draw_options(seed):
    draw = random.Random(seed)
    parallel = seed % 6 == 5
    switches = (
        "fuse_qkv_params qkv_weight_interleaved rotary_pos_interleaved qk_norm_before_rope bias"
    )
    return {
        **{name: draw.random() < 0.6 for name in switches.split()},
        "num_gqa_groups": draw.choice([1, 2, 4]),
        "attn_input_format": draw.choice(["sbhd", "bshd", "thd"]),
        "normalization": draw.choice(["LayerNorm", "RMSNorm"]),
        "activation": draw.choice(["gelu", "swiglu"]),
        "qk_norm_type": draw.choice([None, None, "RMSNorm", "LayerNorm", "L2Normalization"]),
        "parallel_attention_mlp": parallel,
        "layer_type": "decoder" if not parallel and draw.random() < 0.4 else "encoder",
        "output_layernorm": not parallel and draw.random() < 0.25,
        "apply_residual_connection_post_layernorm": not parallel and draw.random() < 0.25,
    }


def check_layer(o, device, dtype, recipe, rotary, hooked, *tolerances):
    layer = te.TransformerLayer(
        HIDDEN, 48, HEADS, kv_channels=SIZE, params_dtype=dtype, device=device, **o
    )
    randomize(layer).eval()
    if hooked:
        for child in layer.modules():
            child.register_forward_hook(lambda *_: None)
    layout = o["attn_input_format"]
    lengths, memory_lengths = ([7, 3], [2, 5]) if layout == "thd" else ([6, 6], [4, 4])
    join = {"thd": torch.cat, "bshd": torch.stack, "sbhd": lambda t: torch.stack(t, 1)}[layout]
    x, memory = (
        join([torch.randn(n, HIDDEN) for n in ns]).to(device, dtype)
        for ns in (lengths, memory_lengths)
    )
    keywords, decoder = {}, o["layer_type"] == "decoder"
    if layout == "thd":
        keywords["self_attn_mask_type"] = "padding_causal"
        for name, ns in (("cu_seqlens_q", lengths), ("cu_seqlens_kv", memory_lengths)):
            ns = ns if decoder else lengths
            keywords[name] = torch.tensor([0, *itertools.accumulate(ns)], device=device).int()
    if rotary:
        table = te.RotaryPositionEmbedding(SIZE, rotary, interleaved=o["rotary_pos_interleaved"])(9)
        keywords["rotary_pos_emb"] = table.to(device)

    def run(x):
        with region(recipe):
            return layer(x, encoder_output=memory if decoder else None, **keywords)

    def sequences(t, ns):
        return t.split(ns) if layout == "thd" else t.unbind(layout.index("b"))

    def expect(p, x):
        angles = table.flatten(1).double().cpu() if rotary else None
        pairs = zip(
            sequences(x, lengths), sequences(memory.double().cpu(), memory_lengths), strict=True
        )
        return join([layer_oracle(p, s, m if decoder else None, angles, o) for s, m in pairs])

    assert_follows(layer, run, expect, x, *tolerances)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled
def test_layer_with_random_options(seed):
    rotary, hooked = [1.0, 0.5, 0][seed % 3], seed % 4 == 3
    check_layer(draw_options(seed), "cpu", torch.float64, "off", rotary, hooked, 1e-10)


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.sampled
def test_layer_through_the_kernels(kernel_device, seed):
    with te.attention_backend("reference"):
        check_layer(draw_options(seed), kernel_device, torch.float32, "off", 1.0, False, 2e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_llama_layer_in_each_recipe(device, recipe):
    o = dict.fromkeys(draw_options(0), False) | {
        "num_gqa_groups": 2,
        "attn_input_format": "bshd",
        "normalization": "RMSNorm",
        "activation": "swiglu",
        "qk_norm_type": None,
        "layer_type": "encoder",
    }
    # Four FP8 GEMMs in a row, each within the 6% and 9% of one.
    limits = (0.02, 0.02) if recipe == "off" else (0.06 * 2, 0.09 * 2)
    check_layer(o, device, torch.bfloat16, recipe, 1.0, False, *limits)


def test_default_keys():
    qkv = "layer_norm_weight layer_norm_bias query_weight key_weight value_weight query_bias"
    mlp = "layer_norm_weight layer_norm_bias fc1_weight fc1_bias fc2_weight fc2_bias _extra_state"
    assert list(te.TransformerLayer(16, 32, 2).state_dict()) == [
        *(f"self_attention.layernorm_qkv.{name}" for name in qkv.split()),
        *(
            f"self_attention.layernorm_qkv.{name}"
            for name in ("key_bias", "value_bias", "_extra_state")
        ),
        "self_attention.core_attention._extra_state",
        *(f"self_attention.proj.{name}" for name in ("weight", "bias", "_extra_state")),
        *(f"layernorm_mlp.{name}" for name in mlp.split()),
    ]


def test_attention_returns_bias_then_norm_output():
    flags = {"input_layernorm": True, "return_bias": True, "return_layernorm_output": True}
    module = randomize(te.MultiheadAttention(HIDDEN, 2, device="cpu", **flags)).eval()
    o = dict.fromkeys(draw_options(0)) | {"num_gqa_groups": 2}
    x = torch.randn(5, 1, HIDDEN)
    y, bias, normed = module(x)
    expected = attention(oracle.parameters_of(module), "", x[:, 0].double(), None, None, o)
    assert error((y + bias)[:, 0], expected[0]) < 1e-5
    assert error(normed[:, 0], expected[1]) < 1e-5


def test_hooks_see_a_child_without_the_residual():
    layer, x, seen = randomize(small_layer()), torch.randn(5, 2, 32), []
    layer.self_attention.register_forward_hook(lambda module, inputs, output: seen.append(output))
    layer(x)
    torch.testing.assert_close(seen[0], layer.self_attention(x))


def test_dropout_keeps_the_stated_share_and_backward_uses_its_mask(device):
    x = (torch.rand(300, 250, device=device) + 1).requires_grad_()
    bias = torch.rand(250, device=device, requires_grad=True)
    residual = torch.randn_like(x, requires_grad=True)
    y = bias_dropout_add(x, bias, residual, 0.25)
    mask = ((y - residual).abs() > 0.5).double() / 0.75
    assert error(y, residual + mask * (x + bias)) < 1e-6
    assert (mask.mean(0) - 1).abs().max() < 0.17  # five standard deviations, as are the next two
    assert (mask.mean(1) - 1).abs().max() < 0.19
    assert (mask.mean() - 1).abs() < 0.011
    assert not torch.equal(y, bias_dropout_add(x, bias, residual, 0.25))
    grad = torch.randn_like(y)
    y.backward(grad)
    assert error(x.grad, grad * mask) < 1e-6
    assert error(bias.grad, (grad * mask).sum(0)) < 1e-6
    assert torch.equal(residual.grad, grad)


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_drop_path_decides_for_each_sequence(layout):
    options = {"drop_path_rate": 0.5, "parallel_attention_mlp": True, "attn_input_format": layout}
    layer, x, keywords = randomize(small_layer(**options)), torch.randn(40, 3, 32), {}
    if layout == "thd":
        keywords["cu_seqlens_q"] = torch.arange(0, 121, 3).int()

    def change():
        if layout == "sbhd":
            return layer(x.transpose(0, 1)).transpose(0, 1) - x
        return layer(x.flatten(0, 1) if keywords else x, **keywords).view(x.shape) - x

    dropped = change()
    layer.eval()
    kept = dropped.flatten(1).any(1)
    assert 5 < kept.sum() < 35
    torch.testing.assert_close(dropped, 2 * change() * kept[:, None, None], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_float32_residual_stream_stays_float32(device, seed):
    switches = ["output_layernorm", "apply_residual_connection_post_layernorm", "bias"]
    o = draw_options(seed) | {name: seed == n for n, name in enumerate(switches)}
    o |= {"attn_input_format": "sbhd", "device": device}
    narrow = randomize(te.TransformerLayer(HIDDEN, 48, HEADS, params_dtype=torch.bfloat16, **o))
    exact = copy.deepcopy(narrow.eval()).double()
    x, memory = torch.randn(2, 5, 2, HIDDEN, device=device)
    wide = x.double().requires_grad_()
    actual = narrow(x.requires_grad_(), encoder_output=memory)
    expected = exact(wide, encoder_output=memory.double())
    assert actual.dtype is torch.float32 and error(actual, expected) < 0.02
    torch.autograd.backward([actual, expected], [memory, memory.double()])
    assert error(x.grad, wide.grad) < 0.03


def test_attention_with_a_norm_takes_a_float32_stream(device):
    options = {"input_layernorm": True, "params_dtype": torch.bfloat16, "device": device}
    module = randomize(te.MultiheadAttention(HIDDEN, 2, **options)).eval()
    x = torch.randn(5, 2, HIDDEN, device=device)
    assert error(module(x), module.double()(x.double())) < 0.02


def test_rope_refuses_positions_beyond_its_table(kernel_device):
    table = te.RotaryPositionEmbedding(8)(4).to(kernel_device)
    x = torch.ones(8, 1, 8, device=kernel_device)
    cu = torch.tensor([0, 4, 8], dtype=torch.int32, device=kernel_device)
    assert apply_rotary_pos_emb(x, table, "thd", cu_seqlens=cu).isfinite().all()
    with pytest.raises(ValueError, match="4 positions; it needs 5"):
        apply_rotary_pos_emb(x[:2, None], table, start_positions=cu[1:2] - 1)
    cu[1] = 3
    with pytest.raises(ValueError, match="4 positions; it needs 5"):
        apply_rotary_pos_emb(x, table, "thd", cu_seqlens=cu)


def test_rope_table():
    rope = te.RotaryPositionEmbedding(16, 0.5, 2, 4, rotary_base=100.0).to(torch.bfloat16)
    frequencies = 100.0 ** (-torch.arange(4.0) / 4)
    for length, divisor in ((6, 2), (20, 5)):
        angles = (torch.arange(length) + 3)[:, None] / divisor * frequencies
        torch.testing.assert_close(rope(length, 3).cpu(), angles.repeat(1, 2)[:, None, None])
    assert list(rope.state_dict()) == ["inv_freq"]


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("cp_size", "cp_rank"), [(1, 0), (2, 0), (3, 2)])
def test_rope_positions(device, layout, cp_size, cp_rank):
    table, starts = te.RotaryPositionEmbedding(8)(40).to(device), [3, 0]
    lengths = [4, 8] if layout == "thd" else [6, 6]
    parts = [torch.randn(n, 3, 12) for n in lengths]
    join = {"thd": torch.cat, "bshd": torch.stack, "sbhd": lambda t: torch.stack(t, 1)}[layout]
    offsets = torch.tensor([0, 4, 12], dtype=torch.int32, device=device) * cp_size
    start_positions = torch.tensor(starts, dtype=torch.int32, device=device)
    actual = apply_rotary_pos_emb(
        join(parts).to(device),
        table,
        layout,
        start_positions,
        False,
        True,
        offsets,
        cp_size,
        cp_rank,
    )
    expected = []
    for part, start in zip(parts, starts, strict=True):
        chunks = torch.arange(len(part) * cp_size).chunk(2 * cp_size)
        positions = torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]]) + start
        expected.append(oracle.rope(part.double(), table.flatten(1).double().cpu()[positions]))
    assert error(actual, join(expected)) < 1e-6


def test_fused_qkv_rope_with_unused_outputs_and_learned_angles(device):
    qkv = torch.randn(5, 2, 3, 32).to(device).requires_grad_()
    table = te.RotaryPositionEmbedding(8)(5).to(device)
    q, k, v = apply_fused_qkv_rotary_pos_emb(qkv, table, 2 * table, [16, 8, 8])
    learned = (2 * table).requires_grad_()
    keys = apply_rotary_pos_emb(qkv[..., 16:24], learned)
    torch.testing.assert_close(q, apply_rotary_pos_emb(qkv[..., :16].reshape(5, 2, 6, 8), table))
    torch.testing.assert_close((k, v), (keys, qkv[..., 24:]))
    grads = torch.autograd.grad(keys.sin().sum(), (qkv, learned))
    torch.testing.assert_close(torch.autograd.grad(k.sin().sum(), qkv)[0], grads[0])
    assert grads[1].abs().sum() > 0
