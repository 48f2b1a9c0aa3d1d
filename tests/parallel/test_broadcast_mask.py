"""A mask that a collective has rewritten is read again."""

import pytest
import torch
import torch.distributed as dist

import lamina.pytorch as te
from lamina.pytorch.runtime import device, readback
from tests.support.measure import error


def test_every_layer_sees_the_new_mask(two):
    layers = [te.DotProductAttention(2, 8, qkv_format="bshd") for _ in range(2)]
    mask, x = torch.ones(1, 1, 6, 6, dtype=torch.bool).triu(1), torch.randn(1, 6, 2, 8)
    with pytest.MonkeyPatch.context() as patch:  # only a GPU's values are remembered
        patch.setattr(readback, "capabilities", lambda _: device.Capabilities((9, 0), 2, "", ""))
        for layer in layers:
            layer(x, x, x, mask)
        if two.rank == 0:
            mask[..., 2:, 1] = True
        dist.broadcast(mask, 0)
        outputs = [layer(x, x, x, mask) for layer in layers]
    heads = x.double().transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, ~mask)
    assert mask[0, 0, 2, 1]
    assert all(error(y, expected.transpose(1, 2).flatten(2)) < 1e-5 for y in outputs)
