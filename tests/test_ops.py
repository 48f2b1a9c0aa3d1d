"""``ops.Sequential`` and its operations, on one rank."""

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch import ops
from tests.support import oracle


def mlp(device, norm, activation):
    wide = 80 if "GLU" in activation else 40
    with torch.device(device):
        chain = ops.Sequential(norm(24), ops.BasicLinear(24, wide), ops.Bias(wide))
        chain.append(getattr(ops, activation)(cache_quantized_input=True))
        chain.extend([ops.BasicLinear(40, 24), ops.AllReduce(), ops.ReduceScatter(None)])
    return oracle.randomize(chain)


@pytest.mark.parametrize("activation", ["GELU", "GEGLU", "ReLU", "ReGLU", "SiLU", "SwiGLU"])
@pytest.mark.parametrize("norm", [ops.LayerNorm, ops.RMSNorm])
def test_an_mlp_follows_the_oracle(device, norm, activation):
    chain = mlp(device, norm, activation)
    assert all(isinstance(op, ops.FusibleOperation) for op in chain)

    def expected(p, x):
        hidden = oracle.linear(p, "1.", oracle.norm(x, p["0.weight"], p.get("0.bias")))
        return oracle.linear(p, "4.", oracle.activate(hidden + p["2.bias"], activation.lower()))

    oracle.assert_follows(chain, chain, expected, torch.randn(5, 3, 24, device=device), 1e-5)


@pytest.mark.slow
def test_fp8_and_compiled(device):
    chain, x = mlp(device, ops.RMSNorm, "SwiGLU"), torch.randn(9, 24, device=device)
    with te.autocast(recipe=oracle.RECIPES["current"]()):
        y, compiled = chain(x), torch.compile(chain, backend="aot_eager", fullgraph=True)(x)
    assert chain[1].fp8 and torch.equal(y, compiled) and not torch.equal(y, chain(x))


def test_a_gate_needs_two_halves():
    with pytest.raises(ValueError, match="is 5; it must be positive and even"):
        ops.SwiGLU()(torch.randn(2, 5))


def test_an_activation_through_its_kernels(kernel_device):
    op, x = ops.SwiGLU(), torch.randn(20, 6, device=kernel_device).t()
    oracle.assert_follows(op, op, lambda _, x: oracle.activate(x, "swiglu"), x, 1e-5)
