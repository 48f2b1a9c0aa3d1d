"""Attention problems that a cuDNN release accepts, but gets wrong or runs in quadratic memory."""

from collections.abc import Callable
from typing import NamedTuple

from lamina.common.attention_problem import AttentionProblem, Sizes


class Fault(NamedTuple):
    """A fault of the releases from ``first`` up to ``fixed``, numbered as 91002 for 9.10.2."""

    reason: str
    strikes: Callable[[AttentionProblem, Sizes, int], bool]
    """Takes the problem, its sizes and the GPU's major compute capability."""
    first: int = 0
    fixed: int = 10**7


def runs_packed(problem: AttentionProblem, sizes: Sizes) -> bool:
    """Whether cuDNN is given the problem as a packed batch, as all but whole tiles are."""
    return problem.padded or bool(sizes.q_rows % 128 or sizes.kv_rows % 128)


def packs_well(major: int) -> bool:
    """Whether a packed backward's workspace follows the token count on GPUs of this generation."""
    return major in (9, 10)


FAULTS = (
    Fault(
        "releases before 9.10.2 lack several masks and windows",
        lambda problem, sizes, major: True,
        fixed=91002,
    ),
    Fault(
        "its backward on Hopper is wrong for some heads wider than 128",
        lambda problem, sizes, major: (
            major == 9 and problem.needs_grad and max(problem.qk_size, problem.v_size) > 128
        ),
        first=91100,
        fixed=91300,
    ),
    Fault(
        "its packed backward on Hopper is wrong for keys wider than 192 with values of 65 to 128",
        lambda problem, sizes, major: (
            major == 9
            and problem.needs_grad
            and runs_packed(problem, sizes)
            and problem.qk_size > 192
            and 64 < problem.v_size <= 128
        ),
        fixed=92501,
    ),
    Fault(
        "on Blackwell it is wrong for values wider than 128 with keys that are not",
        lambda problem, sizes, major: major == 10 and problem.qk_size <= 128 < problem.v_size,
        first=92301,
        fixed=92900,
    ),
    Fault(
        "on this GPU its workspace for padded or packed input grows with batch times tokens",
        lambda problem, sizes, major: problem.padded and not packs_well(major),
    ),
    # Where packing works, such lengths run as a packed batch, which has neither fault.
    Fault(
        "it can give NaN gradients, or be wrong for one query, at lengths not multiples of 128",
        lambda problem, sizes, major: (
            runs_packed(problem, sizes) and not problem.padded and not packs_well(major)
        ),
    ),
)


def known_faults(version: int, major: int, problem: AttentionProblem, sizes: Sizes) -> list[str]:
    """Why this cuDNN release must not be given the problem."""
    release = f"cuDNN {version // 10000}.{version // 100 % 100}.{version % 100}"
    return [
        f"{release}: {fault.reason}"
        for fault in FAULTS
        if fault.first <= version < fault.fixed and fault.strikes(problem, sizes, major)
    ]
