"""The grouped kernels against one dense cast and GEMM an expert, and cross entropy's passes."""

from functools import partial

import torch

from lamina.common.formats import ROW_BLOCKS, SQUARE_BLOCKS, QuantFormat
from lamina.common.precision import Gemms, Precision
from lamina.common.prologue import activation_of
from lamina.common.router_problem import RouterProblem
from lamina.pytorch.checks.check import SIDES, Check, Pick, Results
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.loss.softmax import Gradient, Softmax, scaled, softmax_rows
from lamina.pytorch.loss.vocabulary import Loss, Vocabulary, row_terms
from lamina.pytorch.moe import maps, router, routing
from lamina.pytorch.moe.comparison import compare
from lamina.pytorch.moe.gate import Gate, weighted_gate
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers

_E4M3, _E5M2 = QuantFormat("float8_e4m3fn"), QuantFormat("float8_e5m2")
_ROWS, _SQUARES = (QuantFormat(_E4M3.dtype, block, True) for block in (ROW_BLOCKS, SQUARE_BLOCKS))
_PER_TENSOR = Precision(_E4M3, _E4M3, _E5M2, Gemms(fprop=True))
_BLOCKS = Precision(_ROWS, _SQUARES, _ROWS)


def _grouped(precision: Precision, device: torch.device) -> tuple[Results, Results]:
    return compare(GemmQuantizers(precision, torch.bfloat16), device)


def _routing(device: torch.device) -> tuple[Results, Results]:
    """The maps of a mask and of chunks, and the rows that go to the experts and come back."""
    x, weights = torch.randn(37, 1056, device=device).bfloat16(), torch.rand(37, 6, device=device)
    sizes, order = (torch.tensor(t, device=device) for t in ((5, 0, 131), (2, 0, 1)))
    places = maps.places_of_mask.reference(weights > 0.4, 120)
    origins = maps.origins_of.reference(places, 120)

    def run(pick: Pick) -> Results:
        rows = pick(routing.gather)(x, origins, 6, weights, x.dtype)
        return [
            pick(maps.places_of_mask)(weights > 0.4, 120),
            pick(maps.origins_of)(places, 120),
            *pick(maps.chunk_maps)(sizes, order, 136, 8, 144),
            rows,
            pick(routing.sum_copies)(rows, places, weights, x.dtype),
            pick(routing.dot_copies)(rows, places, x, weights.dtype),
        ]

    return run(SIDES[0]), run(SIDES[1])


def _gate(name: str, interleave: int, device: torch.device) -> tuple[Results, Results]:
    """The output, and the gradients of both inputs."""
    gate, weights = (
        Gate(activation_of(name, {"limit": 1.0} if name == "clamped_swiglu" else None), interleave),
        torch.rand(7, device=device),
    )
    x, grad = (torch.randn(7, width, device=device).bfloat16() for width in (1056, 528))

    def run(pick: Pick) -> Results:
        gated = pick(weighted_gate)(x, weights, None, gate)[0]
        return [gated, *pick(weighted_gate)(x, weights, grad, gate)]

    return run(SIDES[0]), run(SIDES[1])


def _router(problem: RouterProblem, device: torch.device) -> tuple[Results, Results]:
    """The probabilities, the choice, and the gradient."""
    (logits, grad), bias = torch.randn(2, 9, 24, device=device), torch.randn(24, device=device)

    def run(pick: Pick) -> Results:
        results = pick(router.route)(logits, bias, None, None, problem)
        return [*results, pick(router.route)(logits, None, results[1], grad, problem)[0]]

    return run(SIDES[0]), run(SIDES[1])


def _softmax(softmax: Softmax, dtype: torch.dtype, device: torch.device) -> tuple[Results, Results]:
    """The statistics, the gradient in one call and in two, the rows' terms and a scaled matrix."""
    logits, width = (3 * torch.randn(3, 70016, device=device)).bfloat16(), 70001
    column, factor = torch.tensor([width - 1, -5, 0], device=device), logits[:, 0].float() * 512
    floor = factor.new_full((), 1e-6) if softmax.smoothing else None

    def run(pick: Pick) -> Results:
        rows, first = pick(softmax_rows), logits.clone()
        fused, second = first.to(dtype), torch.empty_like(logits, dtype=dtype)
        parts = rows(first, width, column, softmax, Gradient(fused, factor, floor))
        top, total, _, _ = rows(logits, width, column, softmax)
        rows(logits, width, column, softmax, Gradient(second, factor, floor, top, total.log()))
        own = Vocabulary(Loss(*softmax, -5), Group("", 1, 0), width, 0, width)
        terms = [t for grad in (None, factor) for t in pick(row_terms)(parts, column, own, grad)]
        product = pick(scaled)(logits.float(), factor[0], torch.bfloat16)
        return [*parts, fused, second, *terms, product]

    return run(SIDES[0]), run(SIDES[1])


CHECKS = [
    Check("experts in bf16", partial(_grouped, Precision()), 2e-3, (9, 0), (9, 0)),
    Check("experts in FP8", partial(_grouped, _PER_TENSOR), 2e-3, (9, 0), (9, 0)),
    Check("experts in blocks of FP8", partial(_grouped, _BLOCKS), 2e-3, (9, 0), (9, 0)),
    Check("experts' routing", _routing, 2e-3),
    Check("experts' gate", partial(_gate, "swiglu", 16), 2e-3),
    Check("experts' clamped gate", partial(_gate, "clamped_swiglu", 1), 2e-3),
    Check("router", partial(_router, RouterProblem("sigmoid", 4, "chosen", groups=3)), 1e-5),
    Check("cross entropy", partial(_softmax, Softmax(), torch.bfloat16), 2e-3),
    Check("capped cross entropy", partial(_softmax, Softmax(0.1, 0.5, 5.0), torch.bfloat16), 2e-3),
    Check("cross entropy in FP8", partial(_softmax, Softmax(), torch.float8_e5m2), 1e-2, (8, 9)),
]
