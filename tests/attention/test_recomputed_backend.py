"""A recompute runs on the back end of its first pass."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from lamina.pytorch.runtime.autocast_state import THREAD


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_may_follow_the_block(reentrant):
    module, seen = te.DotProductAttention(2, 8), []
    module.register_forward_pre_hook(lambda *_: seen.append(THREAD.state.backend))
    x = torch.randn(4, 1, 2, 8, requires_grad=True)
    with te.attention_backend("reference"):
        out = checkpoint(module, x, x, x, use_reentrant=reentrant)
    out.sum().backward()
    assert seen == ["reference"] * 2 and THREAD.state.backend == ""
