"""Checks of the kernels behind norms, activations, FP8 casts, dropout and RoPE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lamina.common.dropout import Rate
from lamina.common.formats import Encoding, Sink
from lamina.common.precision import precision_of
from lamina.common.prologue import Norm, activation_of
from lamina.common.recipe import DelayedScaling
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.checks.check import Check, Results
from lamina.pytorch.primitives import fused, twins
from lamina.pytorch.primitives.produced import Produced, Target

Random = Callable[..., torch.Tensor]
Case = Callable[[Any, Random], Results]
_ROWS, _WIDTH = 200, 384


def _compare(case: Case, device: torch.device) -> tuple[Results, Results]:
    def run(engine: Any) -> Results:
        generator = torch.Generator().manual_seed(0)
        return case(
            engine,
            lambda *shape: torch.randn(shape, generator=generator).to(device, torch.bfloat16),
        )

    return run(fused), run(twins)


def _producer(kind: str, scaling: str, engine: Any, random: Random) -> Results:
    """A producer's outputs: both orientations decoded, the column sums and amax."""
    backward = kind.endswith("backward")
    encoding = Encoding("float8_e5m2" if backward else "float8_e4m3fn", scaling)
    sums = "float32" if backward else None
    sink = Sink(None, encoding, True, True, sums) if scaling else Sink("bfloat16", sums=sums)
    x, target = random(_ROWS, _WIDTH), Target(sink)
    if scaling == "delayed":
        state = x.new_zeros(2, 4, dtype=torch.float32)
        target = Target(sink, state[0] + 37.5, state[1], slot=1)
    name = kind.split()[0]
    result: Produced
    if name == "cast":
        result = engine.cast(x.float(), x.dtype, target)
    elif name in ("LayerNorm", "RMSNorm"):
        norm = Norm(name == "LayerNorm", 1e-5, 0.0)
        shift = random(_WIDTH) if norm.centered else None
        result, _ = engine.normalize(x, random(_WIDTH), shift, norm, target)
    else:
        activation = activation_of(name, None)
        source = random(_ROWS, _WIDTH * (1 + activation.gated))
        run = partial(engine.activate_backward, x) if backward else engine.activate
        result = run(source, activation, target)
    decoded = [operand and operand.values() for operand in (result.rowwise, result.columnwise)]
    return [result.plain, *decoded, result.sums, target.amax]


def _norm_backward(centered: bool, engine: Any, random: Random) -> Results:
    grad, x, addend = (random(_ROWS, _WIDTH) for _ in range(3))
    statistics = random(_ROWS).float() if centered else None, random(_ROWS).float()
    norm = Norm(centered, 1e-5, 1.0)
    return engine.normalize_backward(grad, x, random(_WIDTH), statistics, norm, addend)


def _dropout(engine: Any, random: Random) -> Results:
    x, bias, residual = random(_ROWS, _WIDTH), random(_WIDTH), random(_ROWS, _WIDTH)
    seed = torch.full((1,), 2**40 + 7, device=x.device)
    return engine.dropout_add(x, bias, residual, seed, Rate.of(0.25), Target(Sink("bfloat16")))[:1]


def _rope(interleaved: bool, rotates: bool, engine: Any, random: Random) -> Results:
    problem = RopeProblem(2, 1, True, interleaved)
    tables = (random(9, 48).float() * 1000 if rotates else None, None, None)
    parts = engine.rope_split(random(9, 3, 10, 64), tables, problem)
    return [*parts, engine.rope_pack([random(*part.shape) for part in parts], tables, problem)]


def _scales(engine: Any, random: Random) -> Results:
    history, scales = random(16, 5).float().abs(), random(5).float().abs()
    history[0, 1], history[0, 2] = 0, torch.inf
    rule = precision_of(DelayedScaling(margin=1, amax_history_len=16), True).rule
    slots = [(scales[:3], history[:, :3], False), (scales[3:], history[:, 3:], True)]
    engine.ScaleUpdate(slots, rule, None)(forward=True, backward=True)
    return scales, history


def _check(name: str, tolerance: float, case: Callable[..., Results], *arguments: Any) -> Check:
    return Check(name, partial(_compare, partial(case, *arguments)), tolerance)


_PRODUCERS = ("cast", "LayerNorm", "RMSNorm", "swiglu", "swiglu backward", "gelu", "gelu backward")
# A float32 result one bit off can land on the next FP8 value; a wrong byte moves it much further.
CHECKS = [
    *(
        _check(f"{kind}, {scaling or 'bf16'}", 5e-3, _producer, kind, scaling)
        for kind in _PRODUCERS
        for scaling in ("", "delayed", "current", "rows", *["tiles"] * (kind == "cast"))
    ),
    _check("LayerNorm backward", 2e-3, _norm_backward, True),
    _check("RMSNorm backward", 2e-3, _norm_backward, False),
    _check("bias, dropout and residual", 1e-3, _dropout),
    _check("RoPE", 1e-3, _rope, False, True),
    _check("RoPE, interleaved", 1e-3, _rope, True, True),
    _check("QKV split", 0.0, _rope, False, False),
    _check("delayed scales", 0.0, _scales),
]
