"""Collectives that write to a weight held in FP8."""

import pytest
import torch
import torch.distributed as dist

import lamina.pytorch as te


def held(value, device):
    with te.quantized_model_init():
        weight = te.Linear(24, 8, device=device).weight
    return torch.nn.init.constant_(weight, value)


def test_collectives_reach_the_weight(two):
    weight = held(two.rank + 1, two.device)
    expected = torch.full(weight.shape, 2.0, device=two.device)
    dist.broadcast(weight.data, 1)
    torch.testing.assert_close(weight.dequantize(), expected)
    dist.all_reduce(weight.data, async_op=True).wait()
    torch.testing.assert_close(weight.dequantize(), 2 * expected)
    copies = [torch.empty_like(expected) for _ in range(two.size)]
    dist.all_gather(copies, weight.data)
    torch.testing.assert_close(copies[1 - two.rank], 2 * expected)
    with pytest.raises(NotImplementedError, match="recv_ cannot write"):
        dist.recv(weight.data, 1 - two.rank)
