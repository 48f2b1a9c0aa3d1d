"""Weights stored in FP8, under collectives and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import lamina.pytorch as te

pytestmark = pytest.mark.versions


def quantized(value, device):
    with te.quantized_model_init():
        weight = te.Linear(24, 8, device=device).weight
    return torch.nn.init.constant_(weight, value)


def test_collectives_reach_the_weight(two):
    weight = quantized(two.rank + 1, two.device)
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


@pytest.mark.parametrize("first", ["cpu", "meta"])
def test_fsdp_trains_and_reloads_them(two, first):
    with te.quantized_model_init():
        layer = te.Linear(24, 8, device=first)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (2,)))
    if first == "meta":
        with torch.no_grad():
            layer.to_empty(device="cpu").reset_parameters()
    before, optimizer = layer.weight.full_tensor(), torch.optim.SGD(layer.parameters(), 1e-5)
    layer.load_state_dict(layer.state_dict())
    layer(torch.ones(1, 24)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight.full_tensor(), before - 1e-5, rtol=0, atol=1e-8)
