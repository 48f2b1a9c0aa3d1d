"""From a projection's output to q, k and v in one operator: split, QK norm and RoPE."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.prologue import NO_NORM, Norm
from lamina.common.rope_problem import RopeProblem
from lamina.kernels.spec import Buffer, ceil_div
from lamina.pytorch.fused.norm import apply_norm, normalize, normalize_backward
from lamina.pytorch.fused.pack import SHARE_ROWS, WHOLE_HEADS, Parts
from lamina.pytorch.fused.qk_norm import LARGEST_HEAD, Given, Kept, norm_rope_pack, norm_rope_split
from lamina.pytorch.fused.rope import (
    Tables,
    as_three,
    head_views,
    rope_pack,
    rope_split,
    turns_back,
)
from lamina.pytorch.quantization.cast import cast_vector
from lamina.pytorch.quantization.quantizer import plain
from lamina.pytorch.runtime.device import runs_kernels
from lamina.pytorch.runtime.launch import new_buffer
from lamina.pytorch.runtime.operator import Operator, Tensors, is_traced

_GIVEN = len(Given._fields)
MOST_SAVED = _GIVEN + len(Kept._fields)


class Split(NamedTuple):
    """How the heads lie in a projection's output, and how they are normalised."""

    size: int
    heads: int
    """The query heads, of all groups together."""
    rope: RopeProblem
    q_norm: Norm = NO_NORM
    k_norm: Norm = NO_NORM
    norm_first: bool = False
    """Whether the norms come before RoPE."""


class Weights(NamedTuple):
    """The parameters of the two norms, or their gradients."""

    q_gamma: Any = None
    q_beta: Any = None
    k_gamma: Any = None
    k_beta: Any = None


NO_TABLES, NO_WEIGHTS = (None, None, None), Weights()


def split_heads(
    projected: Tensor, split: Split, tables: Tables = NO_TABLES, weights: Tensors = NO_WEIGHTS
) -> Tensors:
    """q, k and v as ``[..., heads, size]``, from ``[s, b, width]``, ``[b, s, width]`` or
    ``[t, width]``. Those that ``projected`` lacks are ``None``. Nothing is checked here.

    ``weights`` is the queries' gamma and beta and then the keys', each ``[size]`` or ``None``; a
    side without a gamma has no norm. For ``[b, s, (h + 2 * g) * d]`` with all queries first, an
    RMSNorm before RoPE, and a position for each of the ``b * s`` tokens (or ``None``, from 0)::

        norm = Norm(centered=False, eps=1e-6, gamma_offset=0.0)
        rope = RopeProblem(groups=1, kv_heads=g, sequence_first=False, interleaved=False)
        split = Split(d, h, rope, norm, norm, norm_first=True)
        q, k, v = split_heads(x, split, (angles, None, positions), (q_gamma, None, k_gamma, None))

    ``[t, width]`` needs ``sequence_first``. With ``RopeProblem.offsets``, pass ``cu_seqlens`` in
    place of the positions. With neither angles nor a norm, the results may share ``projected``'s
    memory.
    """
    given = _given(*tables, *weights)
    if given.q_table is None:
        if given.bare and (is_traced(projected) or not split.rope.kv_heads):
            return as_three(head_views(_by_head(projected, split), split.rope))
    elif learns(tables):
        # Autograd finds the gradient of learned angles.
        return _steps(rope_split.reference, apply_norm, projected, split, given, Weights(*weights))
    return _OPERATOR(split, projected, *tables, *weights)


def learns(tensors: Tensors) -> bool:
    """Whether any of ``tensors`` will want a gradient."""
    return torch.is_grad_enabled() and True in [t is not None and t.requires_grad for t in tensors]


def _by_head(projected: Tensor, split: Split) -> Tensor:
    return projected.unflatten(-1, (projected.shape[-1] // split.size, split.size))


def _given(q_table: Any, k_table: Any, positions: Any, *weights: Any) -> Given:
    own = Weights(*weights)
    return Given(q_table, k_table, positions, own.q_gamma, own.k_gamma)


def _sides(split: Split, given: Given) -> tuple[Tables, list[Any]]:
    """The tables for the split; and for q and for k, those that are left for after the norm."""
    q_table, k_table, positions, q_gamma, k_gamma = given
    if q_table is None or not split.norm_first or (q_gamma is None and k_gamma is None):
        return (q_table, k_table, positions), [None, None]
    return NO_TABLES, [
        (t, None, positions) for t in (q_table, q_table if k_table is None else k_table)
    ]


def _steps(
    rotate: Any, norm: Any, projected: Tensor, split: Split, given: Given, weights: Weights
) -> Tensors:
    packed, (early, late) = _by_head(projected, split), _sides(split, given)
    ragged = packed.dim() == 3
    parts = as_three(rotate(packed.unsqueeze(1) if ragged else packed, early, split.rope))
    queries = weights.q_gamma, weights.q_beta, split.q_norm
    keys = weights.k_gamma, weights.k_beta, split.k_norm
    for side, (gamma, beta, kind) in enumerate((queries, keys)):
        if parts[side] is not None and gamma is not None:
            parts[side] = norm(parts[side], gamma, beta, kind)
        if parts[side] is not None and late[side]:
            (parts[side],) = rotate(parts[side], late[side], _alone(split))
    return [t if t is None else t.flatten(0, 1) for t in parts] if ragged else parts


def _alone(split: Split) -> RopeProblem:
    return split.rope._replace(groups=1, kv_heads=0)


def gives_views(split: Split, inputs: Tensors) -> bool:
    """Whether q, k and v are only views of the first of the operator's ``inputs``."""
    ungrouped = split.rope.groups == 1 or split.heads <= split.rope.groups
    return ungrouped and _given(*inputs[1:]).bare


def _rotates_halves(split: Split, given: Given) -> bool:
    """Whether one table rotates whole heads of q and k, half against half."""
    if given.q_table is None or given.k_table is not None or split.rope.interleaved:
        return False
    return given.q_table.shape[-1] == split.size and bool(split.heads and split.rope.kv_heads)


def _norms_alike(split: Split, given: Given) -> bool:
    """Whether q and k have the same kind of RMSNorm, before RoPE."""
    alike = split.norm_first and split.q_norm == split.k_norm and not split.q_norm.centered
    return alike and given.q_gamma is not None and given.k_gamma is not None


def _takes_one_kernel(split: Split, like: Tensor, given: Given) -> bool:
    if not (_norms_alike(split, given) and _rotates_halves(split, given)) or is_traced(like):
        return False
    return split.size <= LARGEST_HEAD and like.numel() > 0 and runs_kernels(like)


def has_parts(split: Split, inputs: Tensors) -> bool:
    """Whether ``Parts`` can stand for the gradient of the first of the operator's ``inputs``."""
    given = _given(*inputs[1:])
    has_no_norm = given.q_gamma is None and given.k_gamma is None
    usual = _rotates_halves(split, given) and (has_no_norm or _norms_alike(split, given))
    return inputs[0].numel() > 0 and (given.bare or (usual and split.size in WHOLE_HEADS))


def parts_of(split: Split, saved: Tensors, grads: Tensors, gains: Tensor | None) -> Parts:
    """``saved`` is what forward keeps without a gradient and then, with norms, the projection."""
    q, k, v = [t.unsqueeze(1) if t.dim() == 3 else t for t in grads]
    given, parts = Given(*saved[:_GIVEN]), Parts(q, k.contiguous(), v.contiguous(), gains)
    if given.q_table is not None:
        parts = parts._replace(turns=turns_back(k, given.q_table, given.positions, split.rope))
    if given.q_gamma is None:
        return parts
    (rows, width), wide = parts.shape, "float64" if k.dtype is torch.float64 else "float32"
    shares = new_buffer(Buffer((ceil_div(rows, SHARE_ROWS), width), wide, zeroed=True), k.device)
    q_gamma, k_gamma = [cast_vector([t], k.dtype).contiguous() for t in given[3:]]
    source = saved[_GIVEN].contiguous()
    return parts._replace(source=source, q_gamma=q_gamma, k_gamma=k_gamma, shares=shares)


def values_of(saved: Tensors, split: Split) -> Tensor:
    """v, as a view of the projection among what :func:`parts_of` takes."""
    grouped = _by_head(saved[_GIVEN], split).unflatten(-2, (split.rope.groups, -1))
    return grouped[..., -split.rope.kv_heads :, :].flatten(-3, -2)


def forward(
    split: Split, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    """The operator's forward body, on ``projected``, the tables and the weights."""
    projected, q_table, k_table, positions, *weights = inputs
    given, kept = _given(q_table, k_table, positions, *weights), list[Any]()
    if gives_views(split, inputs):
        return as_three(head_views(_by_head(projected, split), split.rope)), given
    if _takes_one_kernel(split, projected, given):
        packed, ragged = _by_head(projected, split), projected.dim() == 2
        packed = packed.unsqueeze(1) if ragged else packed
        parts, rest = norm_rope_split(packed, split.rope, split.q_norm, given, True in needs)
        return [t.flatten(0, 1) for t in parts] if ragged else parts, (*given, *rest)

    def norm(x: Tensor, gamma: Tensor, beta: Tensor | None, kind: Norm) -> Tensor:
        rows, vectors = x.view(-1, split.size), [cast_vector([t], x.dtype) for t in (gamma, beta)]
        output, statistics = normalize(rows, vectors[0], vectors[1], kind, plain(x.dtype))
        kept.extend((rows, *statistics) if True in needs else ())
        return output.plain.view(x.shape)

    return _steps(rope_split, norm, projected, split, given, Weights(*weights)), (*given, *kept)


def backward(
    split: Split, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    """The operator's backward body."""
    some, kv_heads = (
        next(t for t in grads if t is not None),
        split.rope.groups * split.rope.kv_heads,
    )
    tokens, given, kept, parts = some.shape[:-2], Given(*saved[:_GIVEN]), saved[_GIVEN:], {}
    for side, (count, grad) in enumerate(
        zip((split.heads, kv_heads, kv_heads), grads, strict=True)
    ):
        if count:
            grad = some.new_zeros((*tokens, count, split.size)) if grad is None else grad
            parts[side] = grad.unsqueeze(1) if len(tokens) == 1 else grad
    if _takes_one_kernel(split, some, given):
        packed, q_gamma, k_gamma = norm_rope_pack(
            [*parts.values()], split.rope, split.q_norm, given, Kept(*kept)
        )
        weight_grads = Weights(q_gamma=q_gamma, k_gamma=k_gamma)
    else:
        packed, weight_grads = _steps_backward(split, parts, given, kept)
    return packed.view(*tokens, packed.shape[2] * split.size), *NO_TABLES, *weight_grads


def _steps_backward(
    split: Split, parts: dict[int, Tensor], given: Given, kept: Tensors
) -> tuple[Tensor, Weights]:
    """The packed gradient and the weights', from those of q (0), k (1) and v (2) that exist."""
    (early, late), weight_grads = _sides(split, given), list[Any]()
    norms = (given.q_gamma, split.q_norm), (given.k_gamma, split.k_norm)
    for side, (gamma, kind) in enumerate(norms):
        gamma_grad = beta_grad = None
        if side in parts and late[side]:
            parts[side] = rope_pack(parts[side], (), late[side], _alone(split))
        if side in parts and gamma is not None:
            rows, mean, rstd, *kept = kept
            operands = rows, cast_vector([gamma], rows.dtype), (mean, rstd), kind
            incoming = parts[side].reshape(rows.shape)
            by_row, gamma_grad, beta_grad = normalize_backward(incoming, *operands)
            parts[side] = by_row.view(parts[side].shape)
        weight_grads += gamma_grad, beta_grad
    first, *rest = parts.values()
    return rope_pack(first, rest, early, split.rope), Weights(*weight_grads)


_OPERATOR = Operator("split_heads", Split, forward, backward, outputs=3)
