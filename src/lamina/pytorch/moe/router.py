"""The router of a mixture of experts: scores, the top-k choice, and the load-balancing loss."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamina import kernels
from lamina.common.errors import check_choice, check_count
from lamina.common.router_problem import RouterProblem, check_choice_of, plan_router
from lamina.pytorch.runtime.device import DTYPE_NAMES
from lamina.pytorch.runtime.dispatch import kernel_for
from lamina.pytorch.runtime.inputs import check_tensor
from lamina.pytorch.runtime.launch import launch
from lamina.pytorch.runtime.operator import Operator, Tensors

__all__ = [
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]
_NARROW = torch.float32, torch.bfloat16, torch.float16


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str = "bytemap",
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose ``topk`` experts by ``logits [..., experts]``: their probabilities, and the mask.

    Other experts' probabilities are zero. ``"softmax"`` is over all experts with
    ``use_pre_softmax``, and otherwise over the chosen ones. ``"sigmoid"`` and ``"sqrtsoftplus"``
    choose by score plus ``expert_bias``; for ``topk > 1`` the chosen scores then add up to 1.
    ``scaling_factor`` multiplies last. With ``group_topk``, only so many of ``num_groups`` equal
    runs of experts compete: those whose best ``topk // group_topk`` scores have the largest sums.

    ``"bitmap_u8"`` packs the mask, eight experts to a byte from the lowest bit. A buffer
    ``topk_indices [..., topk]`` gets the experts, the best first, and replaces the mask.
    """
    _check_logits(logits)
    check_choice("routing_map_format", routing_map_format, ("bytemap", "bitmap_u8"))
    experts, plan = logits.shape[-1], plan_router if torch.compiler.is_compiling() else _cached_plan
    options = topk, use_pre_softmax, num_groups, group_topk, scaling_factor, score_function
    problem = plan(experts, *options, topk_indices is not None)
    if expert_bias is not None:
        if score_function == "softmax":
            raise ValueError('expert_bias needs the score_function "sigmoid" or "sqrtsoftplus"')
        check_tensor("expert_bias", expert_bias, (experts,), logits.device)
        expert_bias = expert_bias.detach() if expert_bias.requires_grad else expert_bias
    if topk_indices is not None:
        _check_indices(topk_indices, logits, topk)
    probs, mask, listed = _ROUTER(problem, logits, expert_bias)
    if topk_indices is not None:
        return probs, topk_indices.copy_(listed.view(topk_indices.shape))
    if routing_map_format == "bytemap":
        return probs, mask
    bits = F.pad(mask, (0, -experts % 8)).unflatten(-1, (-1, 8)).to(torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return probs, (bits << places).sum(-1, dtype=torch.uint8)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str
) -> tuple[Tensor, Tensor]:
    """The mask of the ``topk`` best experts, and all experts' float32 scores, which add up to 1."""
    _check_logits(logits)
    plan = _plan_scores if torch.compiler.is_compiling() else _cached_scores
    scores, mask, _ = _ROUTER(plan(logits.shape[-1], topk, score_function), logits, None)
    return mask, scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    """The float32 loss ``coeff * num_experts / (topk * total_num_tokens**2)`` times the sum of
    ``probs [tokens, experts] * tokens_per_expert``. The order of the sum is always fixed."""
    if not _suit(probs, tokens_per_expert):
        check_tensor("probs", probs, (None, None))
        check_tensor("tokens_per_expert", tokens_per_expert, probs.shape[1:], probs.device, None)
    check_count("num_experts", num_experts)
    check_count("topk", topk)
    if not isinstance(total_num_tokens, Tensor):
        check_count("total_num_tokens", total_num_tokens)
    factor = coeff * num_experts / topk / total_num_tokens / total_num_tokens
    if tokens_per_expert.is_floating_point() or torch.get_default_dtype() is not torch.float32:
        tokens_per_expert = tokens_per_expert.float()  # else the product converts, without a launch
    return (probs * (tokens_per_expert * factor)).sum(dtype=torch.float32)


def _suit(probs: Any, counts: Any) -> bool:
    """A quick yes for the usual arguments, since the host limits the router."""
    if not (isinstance(probs, Tensor) and isinstance(counts, Tensor) and probs.dtype in _NARROW):
        return False
    return probs.ndim == 2 and counts.shape == (probs.shape[1],) and counts.device == probs.device


def _check_logits(logits: Tensor) -> None:
    if isinstance(logits, Tensor) and logits.dtype in _NARROW and logits.dim():
        return
    check_tensor("logits", logits, (None,) * max(1, getattr(logits, "ndim", 1)))
    if logits.dtype is torch.float64:
        raise ValueError("logits has dtype torch.float64, and the router computes in float32")


def _check_indices(buffer: Tensor, logits: Tensor, topk: int) -> None:
    flat = getattr(buffer, "ndim", 0) == 2
    tokens = (logits.numel() // logits.shape[-1],) if flat else logits.shape[:-1]
    check_tensor("topk_indices", buffer, (*tokens, topk), logits.device, integers=True)
    if torch.iinfo(buffer.dtype).max < logits.shape[-1] - 1:
        raise TypeError(f"topk_indices is {buffer.dtype}, too small for {logits.shape[-1]} experts")


def _plan_scores(experts: int, topk: int, function: str) -> RouterProblem:
    check_choice_of(experts, topk, function)
    return RouterProblem(function, topk, "all", dense=True)


_cached_plan = lru_cache(maxsize=256, typed=True)(plan_router)
_cached_scores = lru_cache(maxsize=256, typed=True)(_plan_scores)


def _scores(x: Tensor, among: Tensor, function: str) -> tuple[Tensor, Tensor]:
    """Scores before they are divided by their sum, and their slopes."""
    if function == "softmax":
        score = (x - x.where(among, -torch.inf).amax(-1, keepdim=True)).exp()
        return score, score
    if function == "sigmoid":
        return x.sigmoid(), x.sigmoid() * (-x).sigmoid()
    score = F.softplus(x).sqrt()
    return score, (x.sigmoid() / (2 * score)).where(score != 0, 0)


def _best(merit: Tensor, count: int) -> Tensor:
    return merit.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _choose(x: Tensor, bias: Tensor | None, problem: RouterProblem) -> Tensor:
    merit, by_score = x, problem.function != "softmax" or problem.among == "all"
    if by_score and (bias is not None or problem.groups > 1):
        merit = _scores(x, torch.ones_like(x, dtype=torch.bool), problem.function)[0]
    merit = merit if bias is None else merit + bias.float()
    groups = merit.unflatten(-1, (problem.groups, x.shape[-1] // problem.groups))
    sums = groups.topk(problem.topk // problem.group_topk).values.sum(-1)
    firsts = _best(sums, problem.group_topk).sort().values[..., None] * groups.shape[-1]
    rivals = (firsts + torch.arange(groups.shape[-1], device=x.device)).flatten(-2)
    return rivals.gather(-1, _best(merit.gather(-1, rivals), problem.topk))


def _route(logits: Tensor, bias: Any, mask: Any, grad: Any, problem: RouterProblem) -> Tensors:
    """The probabilities, the mask and the list; or with the mask and ``grad``, the gradient."""
    x, listed = logits.float().contiguous(), None
    if mask is None:
        listed = _choose(x, bias, problem)
        mask = torch.zeros_like(x, dtype=torch.bool).scatter(-1, listed, True)
        listed = listed.int().contiguous() if problem.lists else None
    among = torch.ones_like(mask) if problem.among == "all" else mask
    kept, (score, slope) = among if problem.dense else mask, _scores(x, among, problem.function)
    inverse: Any = 1.0
    if problem.among != "none":
        inverse = 1 / (score.where(among, 0).sum(-1, keepdim=True) + 1e-20)
    if grad is None:
        probs = (score * inverse * problem.scale).where(kept, 0)
        return probs if problem.dense else probs.to(logits.dtype), mask, listed
    grad = (grad.float() * problem.scale).where(kept, 0)
    if problem.among != "none":
        grad = grad - (grad * score).where(kept, 0).sum(-1, keepdim=True) * inverse
    return (grad * inverse * slope).where(among, 0).to(logits.dtype).contiguous(), None, None


@kernel_for(_route)
def route(logits: Tensor, bias: Any, mask: Any, grad: Any, problem: RouterProblem) -> Tensors:
    *tokens, experts = logits.shape
    sizes = logits.numel() // experts, experts, DTYPE_NAMES[logits.dtype]
    spec = kernels.experts.router.router_spec(*sizes, problem, grad is not None)
    results = launch(
        spec, *[t if t is None else t.contiguous() for t in (logits, bias, mask, grad)]
    )
    if len(tokens) == 1:
        return results
    return [t if t is None else t.view(*tokens, t.shape[1]).detach() for t in results]


def _forward(
    problem: RouterProblem, inputs: Tensors, needs: Sequence[bool], local: None
) -> tuple[Tensors, Tensors]:
    results = route(inputs[0], inputs[1], None, None, problem)
    return results, (inputs[0], results[1])


def _backward(
    problem: RouterProblem, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: None
) -> Tensors:
    return route(saved[0], None, saved[1], grads[0], problem)[:2]


class _Router(Operator):
    """Each pass is one launch, which costs the host less than a replay, and returns no views."""

    forward, backward = staticmethod(_forward), staticmethod(_backward)  # type: ignore[assignment]


_ROUTER = _Router("moe_router", RouterProblem, _forward, _backward, outputs=3)
