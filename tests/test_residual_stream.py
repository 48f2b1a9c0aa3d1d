"""A float32 residual stream around bfloat16 blocks that are called, and not fused."""

import pytest
import torch

from lamina.pytorch.fused.dropout import bias_dropout_add
from tests.support.measure import error


@pytest.mark.parametrize("probability", [0.0, 0.5])
def test_bias_dropout_add_keeps_a_wide_residual(device, probability):
    x = torch.randn(6, 4, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    bias = torch.full((32,), 8.0, dtype=torch.bfloat16, device=device, requires_grad=True)
    residual = torch.randn(6, 4, 32, device=device, requires_grad=True)
    grad = torch.randn_like(residual)
    y = bias_dropout_add(x, bias, residual, probability)
    y.backward(grad)
    kept = (y != residual).double() / (1 - probability)
    assert y.dtype is torch.float32
    assert error(y, residual + kept * (x.double() + bias)) < 1e-6
    assert torch.equal(residual.grad, grad)
    assert error(x.grad, kept * grad) < 2**-8
    assert error(bias.grad, (kept * grad).sum((0, 1))) < 2**-8
