"""Programmatic dependent launch: on Hopper, a kernel is set up while the one before it still runs.

That hides most of the gap between the short kernels of a decoding step.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def can_overlap(capability: tuple[int, int]) -> bool:
    """The value of Triton's option ``launch_pdl``, and of a kernel's constant ``OVERLAP``."""
    return capability >= (9, 0) and not triton.knobs.runtime.interpret


def overlap_options(overlap: bool) -> dict[str, bool]:
    """Triton's options for a kernel whose ``OVERLAP`` is ``overlap``."""
    return {"launch_pdl": overlap, "enable_fp_fusion": True}


@triton.jit
def release_next_kernel(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, once every program has come here or ended."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel's results. At least one program must, and before any write."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Wait, then release: the next kernel may at once read whatever is older than this one."""
    await_previous_kernel(OVERLAP)
    release_next_kernel(OVERLAP)
