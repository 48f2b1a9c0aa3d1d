"""Choose an attention back end, and say why."""

import logging
from collections.abc import Callable, Iterable
from functools import cache

from lamina.common import env
from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.planning.cudnn_faults import runs_packed

Objections = Callable[[str], list[str]]
"""Maps a back end's name to its reasons for declining the call at hand."""

_SWITCHES = {
    "hopper": "NVTE_FLASH_ATTN",
    "triton": "NVTE_FLASH_ATTN",
    "fp8": "NVTE_FUSED_ATTN",
    "cudnn": "NVTE_FUSED_ATTN",
    "reference": "NVTE_UNFUSED_ATTN",
}
_VARIABLES = tuple(dict.fromkeys(_SWITCHES.values()))
_LOGGER = logging.getLogger("DotProductAttention")
_SILENT = logging.Logger("silent", logging.CRITICAL)


def switched_off() -> str:
    """The switches that are 0 now. Clients set them at any time after import."""
    return env.zeroed(_VARIABLES)


def must_repeat() -> bool:
    """Whether the environment asks for a backward that gives the same bits on every run."""
    return not env.flag("NVTE_ALLOW_NONDETERMINISTIC_ALGO", True)


def ranked(problem: AttentionProblem, sizes: Sizes, major: int) -> tuple[str, ...]:
    """The back ends, fastest first, for a GPU of this major compute capability.

    The thresholds were measured on an H100. cuDNN's packed plans pay for a bucket's empty sequences
    and for offsets built by many small launches, which only long sequences of wide heads repay.
    """
    if _stands_in(problem):
        return ("cudnn", "hopper", "triton", "reference")
    keys = sizes.kv_rows // max(sizes.batch, 1) if problem.kv_format == "thd" else sizes.kv_rows
    if runs_packed(problem, sizes):
        cudnn_leads = keys > 2048 and problem.qk_size > 128
    else:
        cudnn_leads = keys >= 1024
    # Lamina's general kernel has no schedule for the tensor cores that came after Hopper's.
    middle = ("cudnn", "triton") if cudnn_leads or major == 10 else ("triton", "cudnn")
    return ("hopper", *middle, "reference")


def choose(
    problem: AttentionProblem,
    sizes: Sizes,
    names: Iterable[str],
    ask: Objections,
    quiet: bool = False,
) -> str:
    """The first of ``names`` that takes the problem. Later ones are not asked."""
    logger = _SILENT if quiet else _logger()
    logger.debug("Running with %s, %s", problem, sizes)
    refusals = []
    for name in [problem.forced] if problem.forced else names:
        reasons = _ruled_out(problem, name) or ask(name)
        if not reasons:
            logger.info("Running with the %s back end", name)
            return name
        refusals.append(_refusal(name, reasons))
        logger.debug("%s", refusals[-1])
    lead = (
        f"attention_backend({problem.forced!r}) cannot run this call"
        if problem.forced
        else "No attention back end can run this call"
    )
    advice = "Run with NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 to log every call's configuration."
    raise ValueError("\n".join([f"{lead}:", *refusals, advice]))


def explain(problem: AttentionProblem, names: Iterable[str], ask: Objections) -> str:
    """The back end that would run on the first line, then a line for each other one."""
    reasons = {name: _ruled_out(problem, name) or ask(name) for name in names}
    chosen = next((name for name, against in reasons.items() if not against), None)
    others = [
        _refusal(name, against) if against else f"{name} could run, but {chosen} is preferred"
        for name, against in reasons.items()
        if name != chosen
    ]
    return "\n".join([f"{chosen or 'no back end'} would run", *others])


def _stands_in(problem: AttentionProblem) -> bool:
    """Whether only fused attention is on. Lamina's kernels then take what cuDNN declines."""
    return set(problem.switched_off.split()) == {"NVTE_FLASH_ATTN", "NVTE_UNFUSED_ATTN"}


def _ruled_out(problem: AttentionProblem, name: str) -> list[str]:
    if problem.forced:
        return [] if name == problem.forced else [f"{problem.forced} is forced"]
    if _SWITCHES[name] == "NVTE_FLASH_ATTN" and _stands_in(problem):
        return []
    return [f"{_SWITCHES[name]}=0"] if _SWITCHES[name] in problem.switched_off.split() else []


def _refusal(name: str, reasons: list[str]) -> str:
    return f"{name} declines: {'; '.join(reasons)}"


@cache
def _logger() -> logging.Logger:
    level = env.integer("NVTE_DEBUG", 0) * env.integer("NVTE_DEBUG_LEVEL", 0)
    if level > 0:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(levelname)-8s | %(name)s]: %(message)s"))
        _LOGGER.addHandler(handler)
        _LOGGER.setLevel(logging.INFO if level == 1 else logging.DEBUG)
    return _LOGGER
