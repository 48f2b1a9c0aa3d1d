"""The cast of a projection's gradient goes back through RoPE and the QK norm on its way."""

from contextlib import nullcontext

import pytest
import torch

import lamina.pytorch as te
from lamina.common.formats import PER_TENSOR, ROW_BLOCKS, QuantFormat, Usage
from lamina.common.prologue import Norm
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.attention import projected
from lamina.pytorch.fused import heads, pack
from lamina.pytorch.linear import backward
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from tests.support.measure import error

pytestmark = pytest.mark.filterwarnings("ignore:FP8 is emulated")


def exact_heads(x, groups, angles, gammas):
    """q, k and v of ``[b, s, 8, size]``, which has two key heads."""
    parts = x.unflatten(2, (groups, -1)).split([n // groups for n in (4, 2, 2)], 3)
    *turned, v = [t.flatten(2, 3) for t in parts]
    if gammas:
        inverses = [(t.square().mean(3, True) + 1e-3).rsqrt() for t in turned]
        turned = [t * r * (1 + g) for t, r, g in zip(turned, inverses, gammas, strict=True)]
    swapped = [torch.cat([-t.chunk(2, 3)[1], t.chunk(2, 3)[0]], 3) for t in turned]
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    return *[t * cos + s * sin for t, s in zip(turned, swapped, strict=True)], v


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("size", "groups", "normed", "dq", "block"),
    [
        (128, 2, True, "float32", PER_TENSOR),
        (128, 1, False, "gains", ROW_BLOCKS),
        (256, 1, True, "plain", None),
    ],
)
def test_against_float64(kernel_device, size, groups, normed, dq, block):
    torch.manual_seed(0)
    x, *gammas = [
        torch.randn(shape, device=kernel_device).bfloat16()
        for shape in [(2, 35, 8, size), *[(size,)] * 2 * normed]
    ]
    angles = torch.randn(35, size, device=kernel_device) * 1000
    grads = [torch.randn(2, 35, n, size, device=kernel_device).bfloat16() for n in (4, 2, 2)]
    leaves = [t.double().requires_grad_() for t in (x, *gammas)]
    exact = exact_heads(leaves[0], groups, angles.double(), leaves[1:])
    expected, *gamma_grads = torch.autograd.grad(exact, leaves, [t.double() for t in grads])

    gains, by_head = None, grads[0].transpose(1, 2).contiguous().transpose(1, 2)
    if dq == "float32":
        grads[0] = torch.empty_like(by_head, dtype=torch.float32)
        order = torch.arange(size).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        grads[0].copy_(by_head[..., order] * 4)
    elif dq == "gains":
        gains = torch.tensor([[[1.0, 2]], [[4, 0.5]]], device=kernel_device).expand(2, 35, 2)
        grads[0] = by_head.half().div_(gains.repeat_interleave(2, 2)[..., None])
    norm = Norm(False, 1e-3, 1.0)
    split = heads.Split(size, 4, RopeProblem(groups, 2 // groups, False, False), norm, norm, True)
    parts = heads.parts_of(split, (angles, None, None, *(gammas or [None] * 2), x), grads, gains)
    packing, fmt = pack.Packing(groups, 0.25, norm), block and QuantFormat("float8_e4m3fn", block)
    usage = Usage("bfloat16", fmt, bool(fmt), bool(fmt), "float32")
    found, expected = (
        pack.pack(parts.q, parts[1:], packing, quantizer_for(usage)),
        expected.view(70, -1),
    )
    assert error(found.plain, expected) < 2e-3 and error(found.sums, expected.sum(0)) < 5e-4
    if fmt:
        rowwise, columnwise = dequantize(found.rowwise), dequantize(found.columnwise).T
        assert error(rowwise[:70], expected) < 0.03 and error(columnwise[:70], expected) < 0.03
    unpacked = pack.Unpacked((2, 35), parts, packing)
    unpacked.taken = True
    for side, known in enumerate(gamma_grads):
        assert error(unpacked.gamma_grad(side, known), known) < 5e-4


def attention_step(device, layout, normed, recipe=None, backend=None, **options):
    """A function from the names of leaves to their gradients."""
    torch.manual_seed(0)
    options |= {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True} if normed else {}
    mask = "padding_causal" if layout == "thd" else "causal"
    layer = te.MultiheadAttention(
        64,
        4,
        128,
        0,
        attn_mask_type=mask,
        num_gqa_groups=2,
        qkv_format=layout,
        device=device,
        **options,
    ).bfloat16()
    shape = (48, 64) if layout == "thd" else (6, 8, 64)
    x, grad = torch.randn(2, *shape, device=device, dtype=torch.bfloat16) * 4
    leaves = {"x": x.requires_grad_(), **dict(layer.named_parameters())}
    call = {"rotary_pos_emb": te.RotaryPositionEmbedding(128)(48).to(device)}
    if layout == "thd":
        offsets = torch.tensor([0, 5, 48], device=device, dtype=torch.int32)
        call |= {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}

    def step(*names):
        forced = te.attention_backend(backend) if backend else nullcontext()
        with te.autocast(recipe is not None, recipe=recipe), forced:
            y = layer(x, **call)
        return torch.autograd.grad(y, [leaves[name] for name in names or leaves], grad)

    return step


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("layout", "normed", "recipe", "options"),
    [
        ("bshd", True, None, {"fuse_qkv_params": True}),
        ("thd", True, None, {"input_layernorm": True}),
        ("sbhd", False, Float8CurrentScaling(fp8_dpa=True), {"fuse_qkv_params": True}),
        ("sbhd", True, DelayedScaling(), {"fuse_qkv_params": True}),
        ("thd", True, Float8CurrentScaling(fp8_mha=True, fp8_dpa=True), {}),
    ],
)
def test_a_layer_packs_once_and_as_before(device, monkeypatch, layout, normed, recipe, options):
    backend = "fp8" if recipe and recipe.fp8_dpa else None
    if backend and device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    expected, calls = attention_step(device, layout, normed, recipe, backend, **options)(), []
    monkeypatch.setattr(projected, "WIDE", 0)
    monkeypatch.setattr(
        backward, "pack", lambda *given, run=pack.pack: calls.append(1) or run(*given)
    )
    monkeypatch.setattr(pack, "pack", None)
    step = attention_step(device, layout, normed, recipe, backend, **options)
    first = step()
    assert calls == [1] and all(type(grad) is torch.Tensor for grad in first)
    # Two roundings fewer move some values to the next FP8 number.
    assert max(map(error, first, expected)) < (0.04 if recipe else 8e-3)
    for _ in range(20 * (device.type == "cuda" and not isinstance(recipe, DelayedScaling))):
        assert max(map(error, step(), first)) < 4e-3  # from launch lists, and then from graphs


def test_a_gamma_gets_its_gradient_without_the_projection(monkeypatch):
    (expected,) = attention_step("cpu", "bshd", True)("k_norm.weight")
    monkeypatch.setattr(projected, "WIDE", 0)
    assert error(*attention_step("cpu", "bshd", True)("k_norm.weight"), expected) < 8e-3
