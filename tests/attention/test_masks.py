"""No mask, length or window that a caller passes is ignored, whatever the mask type."""

import random

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.attention import masks
from lamina.pytorch.attention.arguments import Arguments
from lamina.pytorch.checks.check import SIDES
from lamina.pytorch.fused.compaction import move_tokens, read_padding
from tests.attention import oracle
from tests.support.measure import error

LATER = torch.ones(6, 6, dtype=torch.bool).triu(1)[None, None]


def cu(*values):
    return torch.tensor(values, dtype=torch.int32)


def check_against_the_oracle(seed, device):
    draw = random.Random(seed)
    kind = ["no_mask", "causal", "causal_bottom_right", "arbitrary"][seed % 4]
    shape = draw.choice([(2, 1, 1, 6), (1, 1, 5, 6), (2, 2, 5, 6), (5, 6)])
    mask, window = torch.rand(shape) < 0.3, draw.choice([None, (-1, 0), (2, 9)])
    lengths, keywords = [(5, 6), (5, 6)], {"attention_mask": mask.to(device)}
    if seed % 3 == 0:
        lengths = [(3, 4), (5, 2)]
        keywords |= {
            "cu_seqlens_q": cu(0, 3, 8).to(device),
            "cu_seqlens_kv": cu(0, 4, 6).to(device),
        }
    given = [torch.randn(2, rows, 2, 8) for rows in (5, 6, 6)]
    ours, exact = (
        [t.to(to, copy=True).requires_grad_() for t in given] for to in (device, torch.float64)
    )
    module = te.DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type=kind)
    actual, expected = module(*ours, window_size=window, **keywords), torch.zeros(2, 5, 16).double()
    for n, (rows, keys) in enumerate(lengths):
        distance = oracle.distances(rows, keys, kind != "causal", "cpu")
        allow = ~mask.expand(2, 2, 5, 6)[n, :, :rows, :keys]
        if "causal" in kind or window == (-1, 0):
            allow = allow & (distance <= 0)
        if window == (2, 9):
            allow = allow & (distance >= -2)
        q, k, v = (t[n, :count] for t, count in zip(exact, (rows, keys, keys), strict=True))
        expected[n, :rows] = oracle.attend(q, k, v, allow)[0].flatten(1)
    grad = torch.randn(2, 5, 16)
    torch.autograd.backward([actual, expected], [grad.to(device), grad.double()])
    assert error(actual, expected) < 1e-5
    assert all(error(a.grad, e.grad) < 1e-5 for a, e in zip(ours, exact, strict=True))


@pytest.mark.parametrize("seed", range(24))
def test_everything_given_applies_together(device, seed):
    check_against_the_oracle(seed, device)


def test_the_kernels_take_a_mask_beside_lengths(kernel_device):
    with te.attention_backend("triton"):
        check_against_the_oracle(6, kernel_device)


def test_a_causal_mask_is_read_once_for_each_version(kernel_device, monkeypatch):
    reads, read = [], masks._hides_more
    monkeypatch.setattr(masks, "_hides_more", lambda *given: reads.append(1) or read(*given))
    x, mask = (
        torch.randn(6, 2, 2, 64, device=kernel_device).half(),
        LATER.to(kernel_device, copy=True),
    )
    module = te.DotProductAttention(2, 64)
    given = Arguments(attention_mask=mask)
    assert [module._plan(given, x, x, x).problem.mask for _ in range(2)] == [False, False]
    mask[..., 3, 0] = True
    assert module._plan(given, x, x, x).problem.mask and len(reads) == 2


@pytest.mark.slow
def test_a_compiled_call_follows_its_mask():
    torch.compiler.reset()
    module, x = te.DotProductAttention(2, 8), torch.randn(6, 2, 2, 8)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for mask in (LATER, LATER | LATER.mT):
        torch.testing.assert_close(compiled(x, x, x, mask), module(x, x, x, mask))
    torch.testing.assert_close(module(x, x, x, mask), x.flatten(2))


def test_packed_input_takes_only_a_mask_that_repeats_its_lengths():
    module, x = te.DotProductAttention(2, 8, qkv_format="thd"), torch.randn(6, 2, 8)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), cu(0, 2, 6))
    documents, padding = LATER.clone(), (torch.arange(4) >= cu(2, 4)[:, None])[:, None, None]
    documents[..., 2:, :2] = True
    for mask in (LATER, LATER[..., :4, :4], documents, padding):
        assert torch.equal(module(x, x, x, mask, **lengths), module(x, x, x, **lengths))
    for mask in (LATER.mT, padding.flip(3)):
        with pytest.raises(ValueError, match="attention_mask hides more"):
            module(x, x, x, mask, **lengths)


def test_a_padding_mask_beside_lengths_must_agree_with_them():
    module, x = te.DotProductAttention(2, 8, attn_mask_type="padding"), torch.randn(4, 2, 2, 8)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), cu(0, 2, 6))
    padding = (torch.arange(4) >= cu(2, 4)[:, None])[:, None, None]
    for mask in (padding, (padding, padding)):
        torch.testing.assert_close(module(x, x, x, mask, **lengths), module(x, x, x, mask))
    with pytest.raises(ValueError, match="attention_mask hides more"):
        module(x, x, x, padding.flip(3), **lengths)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("enc_dec_attn_mask", {"enc_dec_attn_mask": LATER}),
        ("cu_seqlens_kv", {"cu_seqlens_q": cu(0, 2, 6), "cu_seqlens_kv": cu(0, 3, 6)}),
        ("cu_seqlens_q_padded", {"cu_seqlens_q_padded": cu(0, 2, 6)}),
    ],
)
def test_a_layer_refuses_what_it_cannot_apply(name, keywords):
    with pytest.raises(ValueError, match=name):
        te.TransformerLayer(16, 16, 2, device="cpu")(torch.ones(6, 2, 16), **keywords)


@pytest.mark.parametrize("paired", [False, True])
def test_a_decoder_hides_masked_memory_under_its_default_type(paired):
    layer = te.TransformerLayer(16, 16, 2, layer_type="decoder", device="cpu").eval()
    x, memory = torch.randn(2, 6, 2, 16)
    hidden = (torch.arange(6) < 2).expand(2, 1, 1, 6)
    mask = (torch.zeros_like(hidden), hidden) if paired else hidden
    actual = layer(x, encoder_output=memory, enc_dec_attn_mask=mask)
    torch.testing.assert_close(actual, layer(x, encoder_output=memory[2:]))


def test_the_largest_logit_does_not_overflow(device):
    q = torch.full((4, 1, 1, 16), 200.0, dtype=torch.half, device=device)
    top = te.DotProductAttention(1, 16, return_max_logit=True)(q, q, q)[1]
    assert top.item() == pytest.approx(160000, rel=1e-5)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (11, 3), (2, 1100)])
def test_the_kernel_that_reads_padding(kernel_device, batch, length):
    mask = (torch.rand(batch, 1, 1, 2 * length, device=kernel_device) < 0.4)[..., ::2]
    torch.testing.assert_close(*[list(pick(read_padding)(mask)) for pick in SIDES])


@pytest.mark.parametrize("sequence_first", [False, True])
def test_the_kernel_that_moves_tokens(kernel_device, sequence_first):
    places = read_padding(torch.rand(2, 1, 1, 3, device=kernel_device) < 0.5)[1]
    x = torch.randn(*((3, 2) if sequence_first else (2, 3)), 5, 300, device=kernel_device)
    tensors = x[:, :, 1:], x[:, :, :1, :7], x.flatten(2)
    moved = move_tokens(places, tensors, sequence_first, False)
    torch.testing.assert_close(moved, move_tokens.reference(places, tensors, sequence_first, False))
    assert all(map(torch.equal, move_tokens(places, moved, sequence_first, True), tensors))
