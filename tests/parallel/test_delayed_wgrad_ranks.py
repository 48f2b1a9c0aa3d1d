"""Delayed weight gradients under DistributedDataParallel."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import lamina.pytorch as te
from tests.support.measure import error


def test_ddp_averages_them(two):
    model = te.Linear(8, 8, delay_wgrad_compute=True, device="cpu")
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        model.zero_grad()
        x, grad = torch.randn(2, 2, 4, 8)
        wrapped(x[two.rank]).backward(grad[two.rank])
        model.backward_dw()
        assert error(model.weight.grad, (grad.double().mT @ x.double()).mean(0)) < 1e-6
        assert error(model.bias.grad, grad.double().sum(1).mean(0)) < 1e-6


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_may_not_take_the_weights_for_unused(two, option):
    model = te.Linear(8, 8, delay_wgrad_compute=True, device="cpu")
    with pytest.raises(NotImplementedError, match=option):
        DistributedDataParallel(model, **{option: True})(torch.randn(4, 8))
