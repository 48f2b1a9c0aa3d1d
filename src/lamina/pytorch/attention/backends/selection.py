"""Ask the back ends about a call."""

from functools import lru_cache, partial

import torch

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.planning import attention_choice
from lamina.pytorch.attention import backends
from lamina.pytorch.attention.backends.protocol import Backend
from lamina.pytorch.runtime.device import Capabilities, capabilities
from lamina.pytorch.runtime.dry_run import DRY_RUN, by_length

_LONG = 1 << 16
"""If FP8 attention is not the faster one at this length, it never is."""


def select(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> Backend:
    """The fastest back end that takes the call. Equal arguments give the same one."""
    facts = capabilities(device)
    backend = _select(problem, sizes, device, facts)
    if problem.fp8 and DRY_RUN.device:
        ends = [_select(problem, Sizes(1, rows, rows), device, facts) for rows in (1, _LONG)]
        return by_length("attention", backend, *ends)
    return backend


def explain(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> str:
    """Which back end :func:`select` gives, and why it gives no other."""
    ask = partial(objections, problem, sizes, device)
    return attention_choice.explain(problem, _ranked(problem, sizes, capabilities(device)), ask)


def objections(
    problem: AttentionProblem, sizes: Sizes, device: torch.device, name: str
) -> list[str]:
    """Why the back end called ``name`` does not take the call."""
    if reason := backends.unavailable(name, device):
        return [reason]
    backend = backends.load(name)
    problem = as_seen_by(backend, problem)
    if lacking := [feature for feature in problem.features() if feature not in backend.FEATURES]:
        return [f"it does not support {', '.join(lacking)}"]
    return backend.declines(problem, sizes, device)


def as_seen_by(backend: Backend, problem: AttentionProblem) -> AttentionProblem:
    """The problem, less its sinks if the caller is to apply them."""
    if problem.sinks and "sinks" not in backend.FEATURES:
        return problem._replace(sinks=False)
    return problem


def _ranked(problem: AttentionProblem, sizes: Sizes, facts: Capabilities) -> tuple[str, ...]:
    names = attention_choice.ranked(problem, sizes, facts.capability[0])
    return ("fp8", *names) if problem.fp8 or problem.forced == "fp8" else names


@lru_cache(maxsize=1024)
def _select(
    problem: AttentionProblem, sizes: Sizes, device: torch.device, facts: Capabilities
) -> Backend:
    ask = partial(objections, problem, sizes, device)
    names = _ranked(problem, sizes, facts)
    return backends.load(attention_choice.choose(problem, sizes, names, ask, bool(DRY_RUN.device)))
