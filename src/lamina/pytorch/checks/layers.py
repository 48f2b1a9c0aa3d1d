"""Checks of the kernels behind norms, activations, FP8 casts, dropout and RoPE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lamina.common.dropout import Rate
from lamina.common.formats import (
    PER_TENSOR,
    ROW_BLOCKS,
    SQUARE_BLOCKS,
    QuantFormat,
    Usage,
)
from lamina.common.precision import precision_of
from lamina.common.prologue import Norm, activation_of
from lamina.common.recipe import DelayedScaling
from lamina.common.rope_problem import RopeProblem
from lamina.pytorch.checks.check import SIDES, Check, Pick, Results
from lamina.pytorch.fused import heads
from lamina.pytorch.fused.activation import activate, activate_backward
from lamina.pytorch.fused.dropout import dropout_add
from lamina.pytorch.fused.norm import normalize, normalize_backward
from lamina.pytorch.fused.pack import WHOLE_HEADS, Packing, Parts, pack
from lamina.pytorch.fused.rope import rope_pack, rope_split, turns_back
from lamina.pytorch.fused.slopes import activate_with_slopes, slopes_backward
from lamina.pytorch.quantization.cast import cast, cast_stacked
from lamina.pytorch.quantization.delayed.update import KernelUpdate, ReferenceUpdate, Slots
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import QuantizedStorage

Random = Callable[..., torch.Tensor]
Case = Callable[[Any, Random], Results]
_BLOCKS = {"1x128 blocks": ROW_BLOCKS, "128x128 blocks": SQUARE_BLOCKS}
_ROWS, _WIDTH = 200, 384


def _compare(case: Case, device: torch.device) -> tuple[Results, Results]:
    def run(pick: Pick) -> Results:
        generator = torch.Generator().manual_seed(0)
        return case(
            pick,
            lambda *shape: torch.randn(shape, generator=generator).to(device, torch.bfloat16),
        )

    return run(SIDES[0]), run(SIDES[1])


def _producer(kind: str, scaling: str, pick: Pick, random: Random) -> Results:
    """A producer's outputs: both orientations decoded, the column sums and amax."""
    backward = kind.endswith("backward")
    fmt = QuantFormat(
        "float8_e5m2" if backward else "float8_e4m3fn", _BLOCKS.get(scaling, PER_TENSOR)
    )
    sums = "float32" if backward else None
    both = not kind.endswith("rows")
    usage = Usage(None, fmt, True, both, sums) if scaling else Usage("bfloat16", sums=sums)
    x, quantizer = random(_ROWS, _WIDTH), quantizer_for(usage)
    if scaling in ("delayed", "no history"):
        state = x.new_zeros(2, 4, dtype=torch.float32)
        quantizer = quantizer_for(
            usage, state[0] + (37.5 if scaling == "delayed" else 1), state[1], slot=1
        )
    if scaling == "repeated":
        quantizer = quantizer.again(x.new_full((1,), 0.03, dtype=torch.float32))
    name = kind.split()[0]
    result: QuantizedStorage
    if name == "cast":
        result = pick(cast)(x.float(), x.dtype, quantizer)
    elif name == "stacked" and pick is SIDES[0]:
        result = cast_stacked(x.float().split([70, 1, 129]), x.dtype, quantizer)
    elif name == "stacked":
        result = cast.reference(x, x.dtype, quantizer)
    elif name in ("LayerNorm", "RMSNorm"):
        norm = Norm(name == "LayerNorm", 1e-5, 0.0)
        beta = random(_WIDTH) if norm.centered else None
        result, _ = pick(normalize)(x, random(_WIDTH), beta, norm, quantizer)
    else:
        activation = activation_of(name, None)
        source = random(_ROWS, _WIDTH * (1 + activation.gated))
        run = partial(pick(activate_backward), x) if backward else pick(activate)
        result = run(source, activation, quantizer)
    decoded = [operand and dequantize(operand) for operand in (result.rowwise, result.columnwise)]
    return [result.plain, *decoded, result.sums, quantizer.amax]


def _slopes(name: str, scaling: str, pick: Pick, random: Random) -> Results:
    activation, fmt = (
        activation_of(name, None),
        QuantFormat("float8_e4m3fn", _BLOCKS.get(scaling, PER_TENSOR)),
    )
    x = random(_ROWS, _WIDTH * (1 + activation.gated))
    quantizer = quantizer_for(Usage(None, fmt, True, True))
    output, slopes = pick(activate_with_slopes)(x, activation, quantizer)
    known = activate_with_slopes.reference(x, activation, quantizer)[1]
    grad = pick(slopes_backward)(random(_ROWS, _WIDTH), known, quantizer)
    forms = output.rowwise, output.columnwise, grad.rowwise, grad.columnwise
    return [slopes.decoded(), *map(dequantize, forms)]


def _norm_backward(centered: bool, pick: Pick, random: Random) -> Results:
    grad, x, addend = (random(_ROWS, _WIDTH) for _ in range(3))
    statistics = random(_ROWS).float() if centered else None, random(_ROWS).float()
    norm = Norm(centered, 1e-5, 1.0)
    return pick(normalize_backward)(grad, x, random(_WIDTH), statistics, norm, addend)


def _dropout(pick: Pick, random: Random) -> Results:
    x, bias, residual = random(_ROWS, _WIDTH), random(_WIDTH), random(_ROWS, _WIDTH)
    seed = torch.full((1,), 2**40 + 7, device=x.device)
    return pick(dropout_add)(
        x, bias, residual, seed, Rate.of(0.25), quantizer_for(Usage("bfloat16"))
    )[:1]


def _rope(interleaved: bool, rotates: bool, pick: Pick, random: Random) -> Results:
    problem = RopeProblem(2, 1, True, interleaved)
    tables = (random(9, 48).float() * 1000 if rotates else None, None, None)
    parts = pick(rope_split)(random(9, 3, 10, 64), tables, problem)
    dq, *rest = (random(*part.shape) for part in parts)
    return [*parts, pick(rope_pack)(dq, rest, tables, problem)]


def _pack(size: int, pick: Pick, random: Random) -> Results:
    q, k, v = (random(2, _ROWS // 2, heads, size) for heads in (6, 2, 2))
    parts, rope = Parts(q, k, v), RopeProblem(2, 1, False, False)
    if size in WHOLE_HEADS:
        turns = pick(turns_back)(k, random(_ROWS, size).float() * 1000, None, rope)
        shares = k.new_zeros(4, 10 * size, dtype=torch.float32)
        norms = random(_ROWS, 10 * size), random(size), random(size), shares
        parts = Parts(q.float(), k, v, None, turns, *norms)
    usage = Usage(None, QuantFormat("float8_e5m2"), True, True, "float32")
    packing = Packing(2, 0.3, Norm(False, 1e-5, 1.0))
    result = pick(pack)(parts.q, parts[1:], packing, quantizer_for(usage))
    gammas = None if parts.shares is None else parts.shares.sum(0)
    return [dequantize(result.rowwise), dequantize(result.columnwise), result.sums, gammas]


def _qk_norm(pick: Pick, random: Random) -> Results:
    norm = Norm(False, 1e-5, 1.0)
    split = heads.Split(96, 10, RopeProblem(1, 2, False, False), norm, norm, True)
    inputs = random(3, 9, 14 * 96), random(9, 96).float(), None, None, *[random(96), None] * 2
    grads = [random(3, 9, count, 96) for count in (10, 2, 2)]
    if pick is SIDES[1]:  # float64 runs no kernels
        inputs, grads = tree_map_only(torch.Tensor, torch.Tensor.double, (inputs, grads))
    parts, saved = heads.forward(split, inputs, (True,), None)
    return [*parts, *heads.backward(split, saved, grads, (True,), None)]


def _scales(pick: Pick, random: Random) -> Results:
    history, scales = random(16, 5).float().abs(), random(5).float().abs()
    history[0, 1], history[0, 2] = 0, torch.inf
    rule = precision_of(DelayedScaling(margin=1, amax_history_len=16), True).rule
    assert rule is not None
    slots = [Slots(scales[:3], history[:, :3], False), Slots(scales[3:], history[:, 3:], True)]
    (KernelUpdate if pick is SIDES[0] else ReferenceUpdate)(slots, rule, None)(
        forward=True, backward=True
    )
    return scales, history


def _check(name: str, tolerance: float, case: Callable[..., Results], *arguments: Any) -> Check:
    return Check(name, partial(_compare, partial(case, *arguments)), tolerance)


_PRODUCERS = ("cast", "LayerNorm", "RMSNorm", "swiglu", "swiglu backward", "gelu", "gelu backward")
# A float32 result one bit off can land on the next FP8 value; a wrong byte moves it much further.
CHECKS = [
    *(
        _check(f"{kind}, {scaling or 'bf16'}", 5e-3, _producer, kind, scaling)
        for kind in _PRODUCERS
        for scaling in (
            "",
            "delayed",
            "current",
            "no history",
            "1x128 blocks",
            *["128x128 blocks"] * (kind == "cast"),
        )
    ),
    *(
        _check(f"{name}'s slopes, {scaling}", 5e-3, _slopes, name, scaling)._replace(oldest=(8, 9))
        for name, scaling in (("swiglu", "current"), ("gelu", "1x128 blocks"))
    ),
    _check("LayerNorm of rows, delayed", 5e-3, _producer, "LayerNorm of rows", "delayed"),
    _check("RMSNorm of rows, no history", 5e-3, _producer, "RMSNorm of rows", "no history"),
    _check("stacked cast, bf16", 0.0, _producer, "stacked", ""),
    _check("stacked cast, current", 0.0, _producer, "stacked", "current"),
    _check("stacked cast, repeated", 0.0, _producer, "stacked", "repeated"),
    _check("stacked cast, 128x128 blocks", 0.0, _producer, "stacked", "128x128 blocks"),
    _check("LayerNorm backward", 2e-3, _norm_backward, True),
    _check("RMSNorm backward", 2e-3, _norm_backward, False),
    _check("bias, dropout and residual", 1e-3, _dropout),
    _check("RoPE", 1e-3, _rope, False, True),
    _check("RoPE, interleaved", 1e-3, _rope, True, True),
    _check("QK norm and RoPE", 6e-3, _qk_norm),
    _check("QKV gradients' cast", 1e-6, _pack, 72),
    _check("QKV gradients' cast, through RoPE and QK norm", 5e-3, _pack, 128),
    _check("QKV split", 0.0, _rope, False, False),
    _check("delayed scales", 0.0, _scales),
]
