"""The gradients of q, k and v reach the projection's backward pass in three parts."""

import copy
import ctypes
import io

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling
from lamina.pytorch.attention import projected
from lamina.pytorch.linear import backward


def gradients(device, layout, normed, fp8, hook=None):
    torch.manual_seed(0)
    mask = "padding_causal" if layout == "thd" else "causal"
    options = {"num_gqa_groups": 2, "attention_dropout": 0, "attn_mask_type": mask}
    layer = te.MultiheadAttention(
        256, 4, qkv_format=layout, input_layernorm=normed, device=device, **options
    ).bfloat16()
    shape = (24, 256) if layout == "thd" else (4, 6, 256)
    x, grad = torch.randn(2, *shape, device=device, dtype=torch.bfloat16)
    call = {}
    if layout == "thd":
        offsets = torch.tensor([0, 5, 24], device=device, dtype=torch.int32)
        call = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    with te.autocast(fp8, recipe=DelayedScaling()):
        y = layer(x.requires_grad_(), **call)
    if hook:
        y.grad_fn.next_functions[0][0].register_hook(hook)
    return torch.autograd.grad(y, [x, *layer.parameters()], grad)


@pytest.mark.filterwarnings("ignore:FP8 is emulated")
@pytest.mark.parametrize(
    ("layout", "normed", "fp8"), [("bshd", True, True), ("thd", True, False), ("sbhd", False, True)]
)
def test_the_gradients_are_those_of_the_packed_route(device, monkeypatch, layout, normed, fp8):
    expected, calls, pack = gradients(device, layout, normed, fp8), [], backward.pack
    monkeypatch.setattr(projected, "WIDE", 0)
    monkeypatch.setattr(backward, "pack", lambda *given: calls.append(1) or pack(*given))
    for actual, known in zip(gradients(device, layout, normed, fp8), expected, strict=True):
        assert (actual - known).float().norm() <= 5e-3 * known.float().norm()
    assert calls == [1]


@pytest.mark.parametrize("change", [lambda g: g.mul_(2), lambda g: g[1:].zero_()])
def test_a_hook_may_change_the_gradient_in_place(monkeypatch, change):
    def hook(grads, _):
        change(grads[0])

    expected = gradients("cpu", "bshd", True, False, hook)
    assert not torch.equal(expected[0], gradients("cpu", "bshd", True, False)[0])
    monkeypatch.setattr(projected, "WIDE", 0)
    torch.testing.assert_close(gradients("cpu", "bshd", True, False, hook), expected)


def saved(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def at_its_address(grad):
    assert grad.data_ptr() == grad.untyped_storage().data_ptr() != 0
    memory = bytearray(ctypes.string_at(grad.data_ptr(), grad.nbytes))
    return torch.frombuffer(memory, dtype=grad.dtype)


def listed(grad):
    return torch.tensor(grad.tolist())


@pytest.mark.parametrize(
    "read", [torch.clone, copy.deepcopy, torch.from_dlpack, saved, at_its_address, listed]
)
def test_a_hook_between_the_operators_sees_values(monkeypatch, read):
    seen = []
    for width in (4096, 0):
        monkeypatch.setattr(projected, "WIDE", width)
        gradients("cpu", "bshd", True, False, lambda grads, _: seen.append(read(grads[0])))
    assert seen[0].any() and torch.equal(*seen)
