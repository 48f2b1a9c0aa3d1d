"""What attention reads from the environment, and what it tells a trainer."""

import pytest
import torch

import lamina.pytorch as te


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_switch_that_is_set_after_import_counts(monkeypatch, compiled):
    attention, q = te.DotProductAttention(1, 8), torch.randn(4, 1, 1, 8, device="cpu")
    attention(q, q, q)
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    call = torch.compile(attention, backend="eager", fullgraph=True) if compiled else attention
    with pytest.raises(ValueError, match="NVTE_UNFUSED_ATTN=0"):
        call(q, q, q)


@pytest.mark.parametrize("ranks", [1, 2])
def test_learnable_sinks_are_marked_as_shards(ranks):
    with torch.device("meta"):
        attention = te.DotProductAttention(4, 8, tp_size=ranks, softmax_type="learnable")
    attention.reset_parameters()
    assert getattr(attention.softmax_offset, "tensor_model_parallel", False) == (ranks > 1)
