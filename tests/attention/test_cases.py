"""Inputs that have broken other attention libraries, on every back end that takes them."""

import pytest
import torch

import lamina.pytorch as te
from lamina.common import recipe
from lamina.pytorch import DotProductAttention
from tests.attention import oracle
from tests.attention.scenario import poison_free_memory
from tests.support.measure import error


def packed(heads, size):
    return DotProductAttention(heads, size, qkv_format="thd", attn_mask_type="padding_causal")


def assert_causal(out, qkv, sequences):
    """Checks the output and the gradients, and returns them."""
    dout = torch.randn_like(out)
    results = out, *torch.autograd.grad(out, qkv, dout)
    for actual, exact in zip(results, oracle.causal_sequences(*qkv, dout, sequences), strict=True):
        assert error(actual, exact) < 0.01
    return results


def test_a_window_includes_both_ends(target):
    module = DotProductAttention(2, 64, qkv_format="bshd", window_size=(2, 0))
    k = target.randn(1, 16, 2, 64)
    v = torch.arange(16.0).to(k)[None, :, None, None].expand_as(k)
    out = target.attend(module, torch.zeros_like(k), k, v)
    expected = torch.tensor([0, 0.5, *range(1, 15)]).to(k)[None, :, None].expand_as(out)
    torch.testing.assert_close(out, expected)


def test_rows_past_the_last_sequence_are_zero(target):
    qkv = [target.randn(48, 4, 64) for _ in range(3)]
    poison_free_memory(target.device)
    out = target.attend(packed(4, 64), *qkv, **target.offsets([0, 11, 41]))
    for result in assert_causal(out, qkv, [slice(0, 11), slice(11, 41)]):
        assert not result[41:].any()


@pytest.mark.parametrize("form", ["bias", "arbitrary", "no_mask", "causal"])
def test_very_negative_scores_give_finite_gradients(target, form):
    q, k, v = (target.randn(1, 192, 2, 64).detach() * 0.1 for _ in range(3))
    q[..., 3], k[..., 3] = 8, -128
    allow = oracle.causal(192, target.device) | (form in ("bias", "no_mask"))
    mask_type = "no_mask" if form == "bias" else form
    module = DotProductAttention(2, 64, qkv_format="bshd", attn_mask_type=mask_type)
    arguments = {"attention_mask": ~allow}
    if form == "bias":
        arguments["core_attention_bias_type"] = "post_scale_bias"
        arguments["core_attention_bias"] = q.new_zeros(1, 2, 192, 192)
    out = target.attend(module, *(t.requires_grad_() for t in (q, k, v)), **arguments)
    dout = torch.randn_like(out)
    grads = torch.autograd.grad(out, (q, k, v), dout)
    exact = oracle.attend(q[0].double(), k[0].double(), v[0].double(), allow)[0].flatten(1)
    assert all(grad.isfinite().all() for grad in grads)
    assert error(out[0], exact) < 0.01
    assert error(grads[2], torch.autograd.grad(exact, v, dout[0].double())[0]) < 0.01


def test_packed_input_with_unequal_head_sizes(target):
    qkv = [target.randn(90, 4, size) for size in (192, 192, 128)]
    out = target.attend(packed(4, (192, 128)), *qkv, **target.offsets([0, 33, 90]))
    assert_causal(out, qkv, [slice(0, 33), slice(33, 90)])


def test_several_documents_in_one_row_point_to_thd(target):
    qkv = [target.randn(96, 1, 4, 64, dtype=torch.float16) for _ in range(3)]
    with te.attention_backend(target.backend), pytest.raises(ValueError, match="thd"):
        DotProductAttention(4, 64)(*qkv, **target.offsets([0, 20, 61, 96]))


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("odd_one", ["copy", "permuted", "unaligned", "expanded", "spaced"])
def test_unrelated_strides(target, size, odd_one):
    q, k, v = target.randn(24, 2, 4, 3, size).unbind(3)
    k = {
        "copy": k.roll(1, -1),
        "permuted": target.randn(2, 4, 24, size).permute(2, 0, 1, 3),
        "unaligned": target.randn(24, 2, 4, size + 1)[..., 1:],
        "expanded": target.randn(24, 1, 1, size).expand_as(q),
        "spaced": target.randn(24, 2, 4, 2 * size)[..., ::2],
    }[odd_one]
    qkv = q.roll(1, -1), k, v
    out = target.attend(DotProductAttention(4, size), *qkv)
    assert_causal(out, qkv, [(slice(None), 0), (slice(None), 1)])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_a_batch_above_65535(target, layout, size):
    if target.device.type == "cpu":
        pytest.skip("the limit is a GPU's")
    qkv = [target.randn(70000, 4, 2, size, dtype=torch.float16) for _ in range(3)]
    if layout == "thd":
        offsets = target.offsets(list(range(0, 280001, 4)))
        out = target.attend(packed(2, size), *(t.flatten(0, 1) for t in qkv), **offsets)
    else:
        out = target.attend(DotProductAttention(2, size, qkv_format="bshd"), *qkv)
    out, samples = out.view(70000, 4, -1), [0, 65535, 65536, 69999]
    dout = torch.randn_like(out)
    results = out, *torch.autograd.grad(out, qkv, dout)
    exact = oracle.causal_sequences(*(t[samples] for t in (*qkv, dout)), range(4))
    for actual, wanted in zip(results, exact, strict=True):
        assert error(actual[samples], wanted) < 0.002


@pytest.mark.parametrize("scaling", [recipe.Float8BlockScaling, recipe.DelayedScaling])
def test_gaps_between_sequences_under_fp8(target, scaling):
    qkv = [target.randn(64, 4, 64) for _ in range(3)]
    with te.autocast(recipe=scaling()):
        out = target.attend(packed(4, 64), *qkv, **target.offsets([0, 13, 40], [0, 16, 64]))
    for result in assert_causal(out, qkv, [slice(0, 13), slice(16, 43)]):
        assert not result[13:16].any() and not result[43:].any()
