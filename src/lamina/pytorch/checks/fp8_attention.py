"""The FP8 attention kernels against the reference back end, which does not round."""

from functools import partial

import torch

from lamina.common.attention_problem import AttentionProblem
from lamina.kernels.attention.fp8.specs import tokens_of
from lamina.kernels.attention.fp8.units import survey_spec
from lamina.planning.fp8_attention import TOLERANCE
from lamina.pytorch.attention.backends import fp8, reference
from lamina.pytorch.attention.backends.comparison import compare, sample
from lamina.pytorch.attention.centring import centred
from lamina.pytorch.checks.check import Check, Results
from lamina.pytorch.runtime.launch import launch

_DENSE = AttentionProblem(
    "bfloat16", 4, 2, 128, 128, 128**-0.5, "bshd", "bshd", 100, 0, needs_grad=True
)
_PACKED = _DENSE._replace(q_format="thd", kv_format="thd", padded=True)
_HOPPER = (9, 0), (9, 0)


def _sums(device: torch.device) -> tuple[Results, Results]:
    inputs = sample(_DENSE, device)
    out, lse, *_ = reference.forward(_DENSE, inputs)
    given = _DENSE, inputs, out, lse, out.flip(0)
    values, gains = fp8.backward(*given, sums=True).dq
    return [values * gains.repeat_interleave(2, 2)[..., None]], [reference.backward(*given).dq]


def _centred_keys(device: torch.device) -> tuple[Results, Results]:
    """One channel of the keys has an offset."""
    q, k, *_ = inputs = sample(_DENSE, device)
    k[..., 7] += 9
    expected = k.clone()
    expected[..., 7] -= k[..., 7].float().mean(1, True)
    spec = survey_spec(*tokens_of(_DENSE, inputs.sizes(_DENSE)), q.stride(), k.stride())
    records, _ = launch(spec, q, k, *[None] * 4)
    found, lse = centred(_DENSE, inputs, reference.forward(_DENSE, inputs).lse, records)
    return [found.k, lse], [expected, reference.forward(_DENSE, found).lse]


CHECKS = [
    Check("FP8 attention", partial(compare, "fp8", _PACKED), TOLERANCE, *_HOPPER),
    Check("FP8 attention, dQ for a fused cast", _sums, TOLERANCE, *_HOPPER),
    Check("FP8 attention, centred keys", _centred_keys, 0.01, *_HOPPER),
]
