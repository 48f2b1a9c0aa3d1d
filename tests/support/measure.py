"""How far a result is from its oracle."""

import torch


def error(actual, expected):
    """The relative error by Frobenius norm; NaN, which passes no bound, if either holds one."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def qdq(x, dtype=torch.float8_e4m3fn, scale=None):
    """Round through FP8 with one scale, by default the one that fills the format's range."""
    top, x = torch.finfo(dtype).max, x.detach().float()
    if scale is None:
        amax = x.abs().max()
        scale = (x.new_tensor(top) / amax).clamp(max=torch.finfo().max) if amax > 0 else 1.0
    return (x * scale).clamp(-top, top).to(dtype).double() / scale
