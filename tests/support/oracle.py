"""Float64 layers written from their definitions, with autograd for the gradients."""

import math

import torch
import torch.nn.functional as F

from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.support.measure import error

RECIPES = {
    "off": lambda: None,
    "delayed": DelayedScaling,
    "current": Float8CurrentScaling,
    "block": Float8BlockScaling,
}
FP8 = [name for name in RECIPES if name != "off"]
CURVES = {
    "gelu": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x.clamp(min=0),
    "srelu": lambda x: x.clamp(min=0) ** 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
GATES = {
    "geglu": CURVES["gelu"],
    "qgeglu": CURVES["qgelu"],
    "reglu": CURVES["relu"],
    "sreglu": CURVES["srelu"],
    "swiglu": CURVES["silu"],
    "glu": torch.sigmoid,
}


def randomize(module):
    """Give every parameter a value that a mistake would show up against."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.dim() == 2 else 0.3
            centre = 1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0
            parameter.copy_(torch.randn(parameter.shape) * spread + centre)
    return module


def doubled(tensor):
    return tensor.detach().double().cpu().requires_grad_()


def parameters_of(module):
    return {name: doubled(parameter) for name, parameter in module.named_parameters()}


def norm(x, weight, bias=None, eps=1e-5, zero_centered=False):
    """LayerNorm if there is a bias, else RMSNorm."""
    if bias is not None:
        x = x - x.mean(-1, keepdim=True)
    y = x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered)
    return y if bias is None else y + bias


def input_norm(p, prefix, x, **options):
    return norm(x, p[prefix + "layer_norm_weight"], p.get(prefix + "layer_norm_bias"), **options)


def linear(p, prefix, x):
    return F.linear(x, p[prefix + "weight"], p.get(prefix + "bias"))


def activate(x, name, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    if name in CURVES:
        return CURVES[name](x)
    a, u = x.chunk(2, -1)
    if name in GATES:
        return GATES[name](a) * u
    a = a.clamp(max=limit)
    return a * torch.sigmoid(alpha * a) * (u.clamp(-limit, limit) + glu_linear_offset)


def mlp(p, prefix, normed, activation, **params):
    return linear(
        p, prefix + "fc2_", activate(linear(p, prefix + "fc1_", normed), activation, **params)
    )


def rope(x, angles, interleaved=False):
    """``x`` is [positions, heads, size] and ``angles`` [positions, rotary], as complex numbers."""
    rotary = angles.shape[-1]
    first = torch.arange(0, rotary, 2) if interleaved else torch.arange(rotary // 2)
    second = first + (1 if interleaved else rotary // 2)
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles[:, None, first]).exp()
    return x.index_copy(-1, first, turned.real).index_copy(-1, second, turned.imag)


def attend(q, k, v, causal):
    """One sequence, as [positions, heads, size]."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0]).triu(1).bool(), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1)


def assert_follows(module, run, expect, x, tolerance, grad_tolerance=None):
    """``run(x)`` and all gradients match ``expect(parameters, x)`` in float64."""
    x = x.detach().requires_grad_()
    p, x64 = parameters_of(module), doubled(x)
    actual, expected = run(x), expect(p, x64)
    assert error(actual, expected) < tolerance
    grad = torch.randn(actual.shape).to(actual)
    got = torch.autograd.grad(actual, [x, *module.parameters()], grad)
    wanted = torch.autograd.grad(expected, [x64, *p.values()], grad.double().cpu())
    for name, a, b in zip(["input", *p], got, wanted, strict=True):
        # A bias on the keys shifts every score of a row alike, so its gradient is pure rounding.
        if b.norm() > 1e-12:
            assert error(a, b) < (grad_tolerance or tolerance), name
