"""Keys without their common offset, for a backward in high precision after a forward in FP8.

A row of that backward's dS does not add up to 0, so dQ would gain the offset times the sum.
"""

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.kernels.spec import Buffer
from lamina.pytorch.attention.backends import fp8
from lamina.pytorch.attention.backends.fp8_batch import SAMPLED, centre_of
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.plain import by_heads, tokens_of
from lamina.pytorch.runtime.device import widen
from lamina.pytorch.runtime.launch import launch


def centred(
    problem: AttentionProblem, inputs: AttentionInputs, lse: Tensor, records: Tensor
) -> tuple[AttentionInputs, Tensor]:
    """The same call, with each sequence's centre taken from its keys and from its ``lse``."""
    if fp8.emulates(lse.device):
        return _emulated(problem, inputs, lse)
    from lamina.kernels.attention.fp8 import centring, specs

    (queries, keys), (q, k) = specs.tokens_of(problem, inputs.sizes(problem)), inputs[:2]
    spec = centring.centre_spec(keys, k.stride(), Buffer(tuple(k.shape), problem.dtype), 0.0)
    (k,) = launch(spec, k, None, records, inputs.cu_kv, inputs.starts_kv)
    spec = centring.centre_spec(
        queries, q.stride(), queries.lse._replace(zeroed=problem.padded), problem.scale
    )
    return inputs._replace(k=k), launch(spec, q, lse, records, inputs.cu_q, inputs.starts_q)[0]


def _emulated(
    problem: AttentionProblem, inputs: AttentionInputs, lse: Tensor
) -> tuple[AttentionInputs, Tensor]:
    shifted = inputs.k.clone(memory_format=torch.contiguous_format)
    q, k = by_heads(problem, inputs.q), by_heads(problem, shifted)
    centres = _centres(k, inputs.cu_kv, inputs.starts_kv)
    queries = tokens_of(q, inputs.cu_q, inputs.starts_q, None)
    keys = tokens_of(k, inputs.cu_kv, inputs.starts_kv, None)
    k.sub_(centres[keys.sequence].transpose(1, 2))
    own = widen(centres)[queries.sequence].transpose(1, 2)[:, :, None]
    taken = (q.unflatten(1, (problem.kv_heads, -1)) * own).sum(-1).flatten(1, 2) * problem.scale
    taken = taken.where(queries.real[:, None], 0).reshape(lse.shape)
    return inputs._replace(k=shifted), (lse - taken).contiguous()


def _centres(k: Tensor, cu: Tensor | None, starts: Tensor | None) -> Tensor:
    """``[sequences, h, d]`` for ``k [b, h, s, d]``, from evenly spaced real keys."""
    batch, _, rows, _ = k.shape
    entries, steps = (torch.arange(count, device=k.device) for count in (batch, SAMPLED))
    lengths = (torch.full_like(entries, rows) if cu is None else cu.diff())[:, None]
    places = steps * lengths // SAMPLED + (0 if starts is None else starts[:-1, None])
    sample = k[entries[:, None], :, places.clamp(0, rows - 1)].transpose(1, 2)
    return centre_of(widen(sample))[:, :, 0].where(lengths[:, None] > 0, 0).to(k.dtype)
