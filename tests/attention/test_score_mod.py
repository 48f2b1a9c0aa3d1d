"""``score_mod`` against a float64 softmax over each sequence."""

from itertools import accumulate

import pytest
import torch

import lamina.pytorch as te
from tests.support.measure import error


def expected(q, k, v, gains, window, scale=0.25):
    """One sequence, as ``[s, h, d]``."""
    k, v = (t.repeat_interleave(2, 1) for t in (k, v))
    behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    scores = scores.tanh() * gains[:, None, None] - 0.01 * behind
    scores = scores.masked_fill((behind < 0) | (behind > window), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1)


@pytest.mark.parametrize("layout", ["sbhd", "thd", "padding mask"])
def test_output_and_gradients(device, layout):
    size, window = (150, 140) if device.type == "cuda" else (9, 5)
    lengths = [size, size] if layout == "sbhd" else [size - 4, size]
    wide = [torch.randn(sum(lengths), heads, 16).double().requires_grad_() for heads in (4, 2, 2)]
    wide.append((torch.rand(2, 4).double() + 1).requires_grad_())
    *qkv, gains = leaves = [t.detach().to(device, torch.float32).requires_grad_() for t in wide]
    sequences = zip(*(t.split(lengths) for t in wide[:3]), wide[3], strict=True)
    wanted = torch.cat([expected(*sequence, window) for sequence in sequences])

    def score_mod(score, b, h, i, j):
        return score.tanh() * gains[b, h] - 0.01 * (i - j)

    core = te.DotProductAttention(4, 16, 2, window_size=(window, 0))
    if layout == "thd":
        cu = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        found = core(*qkv, None, "thd", cu, cu, score_mod=score_mod)
    else:
        missing, keywords = 2 * size - sum(lengths), {}
        qkv = [torch.cat([t.new_full((missing, *t.shape[1:]), torch.nan), t]) for t in qkv]
        if missing:
            mask = qkv[0][:, 0, 0].isnan().view(2, 1, 1, size)
            keywords = {"attention_mask": mask, "attn_mask_type": "padding_causal"}
        qkv = [t.unflatten(0, (2, size)).transpose(0, 1) for t in qkv]
        found = core(*qkv, score_mod=score_mod, **keywords).transpose(0, 1).flatten(0, 1)
        assert not found[:missing].any()
        found = found[missing:]
    grad = torch.randn_like(wanted)
    ours = found, *torch.autograd.grad(found, leaves, grad.to(found))
    theirs = wanted, *torch.autograd.grad(wanted, wide, grad)
    assert max(map(error, ours, theirs)) < 1e-5


@pytest.mark.gpu
def test_another_length_window_and_scale():
    """The compiler turns what changes into symbols."""
    torch.compiler.reset()
    gains = torch.ones(4, dtype=torch.float64)
    for length, window, scale in [(150, 140, 0.25), (200, 30, 0.5), (260, 7, 0.5)]:
        wide = [torch.randn(length, heads, 16).double().requires_grad_() for heads in (4, 2, 2)]
        qkv = [t.detach().float().cuda().requires_grad_() for t in wide]
        core = te.DotProductAttention(4, 16, 2, window_size=(window, 0), softmax_scale=scale)
        found = core(
            *(t[:, None] for t in qkv), score_mod=lambda s, b, h, i, j: s.tanh() - 0.01 * (i - j)
        )[:, 0]
        wanted = expected(*wide, gains, window, scale)
        grad = torch.randn_like(wanted)
        ours = found, *torch.autograd.grad(found, qkv, grad.to(found))
        assert max(map(error, ours, (wanted, *torch.autograd.grad(wanted, wide, grad)))) < 1e-5


@pytest.mark.parametrize("mask_type", ["causal", "causal_bottom_right", "arbitrary"])
def test_a_function_need_not_be_defined_for_hidden_pairs(mask_type):
    """It is NaN ahead of the diagonal, and its table ends with the window."""
    wide = [torch.randn(*shape).double().requires_grad_() for shape in ((3, 8, 1, 1, 8), (4,))]
    qkv, table = leaves = [t.detach().float().requires_grad_() for t in wide]
    behind = torch.arange(8)[:, None] - torch.arange(8)
    hidden, near = (behind < 0) | (behind > 3), behind.clamp(0, 3)
    q, k, v = wide[0].flatten(2)
    scores = q @ k.T / 8**0.5 * wide[1][near] / (1.0 + near).double().sqrt()
    wanted = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def score_mod(score, b, h, i, j):
        return score * table[i - j] / (1.0 + i - j).sqrt()

    options = {"attention_mask": hidden} if mask_type == "arbitrary" else {"window_size": (3, 0)}
    core = te.DotProductAttention(1, 8, attn_mask_type=mask_type)
    found, grad = core(*qkv, score_mod=score_mod, **options)[:, 0], torch.randn_like(wanted)
    ours = found, *torch.autograd.grad(found, leaves, grad.float())
    assert max(map(error, ours, (wanted, *torch.autograd.grad(wanted, wide, grad)))) < 1e-5


@pytest.mark.slow
def test_compiled(device):
    core, q = te.DotProductAttention(2, 16), torch.randn(9, 2, 2, 16, device=device)

    def run(q):
        return core(q, q, q, score_mod=lambda score, b, h, i, j: score + 0 * i)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), core(q, q, q))


def test_what_it_does_not_take_is_named():
    qkv = [torch.randn(3, 1, 2, 16)] * 3
    with pytest.raises(TypeError, match="cuDNN graph"):
        te.DotProductAttention(2, 16)(*qkv, score_mod=lambda graph, score, tensors: score)
    with pytest.raises(NotImplementedError, match="score_mod does not go with dropout"):
        te.DotProductAttention(2, 16, attention_dropout=0.1)(*qkv, score_mod=lambda s, *_: s)


def test_torch_autocast_does_not_round_the_scores():
    qkv, core = (4 * torch.randn(3, 8, 2, 2, 16)).bfloat16(), te.DotProductAttention(2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        found = core(*qkv, score_mod=lambda score, *_: score)
    wide = qkv.double().permute(0, 2, 3, 1, 4)
    wanted = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True)
    assert error(found, wanted.permute(2, 0, 1, 3).flatten(2)) < 2**-9
