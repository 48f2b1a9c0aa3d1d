"""With equal seeds, ranks draw the same dropout mask only for the same values."""

import pytest
import torch

import lamina.pytorch as te


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("sequence", [False, True])
def test_hidden_dropout(two, sequence, fused):
    options = {"tp_group": two.group, "set_parallel_mode": True, "sequence_parallel": sequence}
    layer = te.TransformerLayer(16, 16, 2, hidden_dropout=0.5, device="cpu", **options)
    for child in () if fused else layer.children():
        child.register_forward_hook(lambda *_: None)
    x = torch.randn(32, 2, 16)
    y = layer(x)
    dropped = two.summed((y == x).int())  # by both blocks: a quarter of each rank's
    assert float((dropped == 2).float().mean()) == pytest.approx(
        1 / 16 if sequence else 1 / 4, abs=0.05
    )
    assert sequence or torch.equal(two.summed(y), 2 * y)
    after = torch.rand(4)
    assert torch.equal(two.summed(after), 2 * after)


def test_attention_dropout(two):
    attention = te.DotProductAttention(4, 8, attention_dropout=0.5, tp_group=two.group)
    out = attention(*torch.randn(3, 16, 1, 2, 8))
    assert not torch.allclose(two.summed(out), 2 * out)
