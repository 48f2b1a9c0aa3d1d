"""Try Gluon kernels before their first use on a release of Triton that they were not tested on.

They rest on details of Gluon's compiler, which is experimental.
"""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from lamina.common.hardware import TRIED_TRITONS

Trial = Callable[[Any, bool], Any]
"""The results of a small call that is like a case: on the kernels, or on the references."""


def is_tried() -> bool:
    """Whether the kernels have passed their tests on this release of Triton."""
    import triton

    return triton.__version__ in TRIED_TRITONS


def passes(name: str, trial: Trial, case: Hashable) -> bool:
    """Whether the kernels called ``name`` may run."""
    return is_tried() or agrees(name, trial, case)


@cache
def agrees(name: str, trial: Trial, case: Hashable) -> bool:
    """Whether the kernels agree with their references. If they do not, this warns, once."""

    def compare() -> None:
        found, wanted = (jax.jit(partial(trial, case, side))() for side in (True, False))
        check_near(found, wanted, 0.01)

    return succeeds(name, compare)


def succeeds(name: str, check: Callable[[], None]) -> bool:
    """Whether ``check`` returns. If it raises, this warns."""
    try:
        with ThreadPoolExecutor(1) as untraced:  # a new thread is outside the caller's jit
            untraced.submit(check).result()
    except Exception as error:  # a compiler can fail in any way
        warnings.warn(f"The {name} failed its self-check, and steps aside: {error}", stacklevel=1)
        return False
    return True


def check_near(found: Any, wanted: Any, tolerance: float) -> None:
    """Raise unless each array's relative error is within ``tolerance``."""
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        ours, theirs = (np.asarray(x).astype(np.float64) for x in pair)
        if not np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs):
            raise ArithmeticError("its results differ from the reference's")


def like_width(width: int, enough: int) -> int:
    """A width for a trial. Triton compiles for multiples of 16, such as ``enough``, separately."""
    return min(width, enough + width % 16)


def noise(dtype: Any, *shapes: tuple[int, ...]) -> list[Any]:
    """Inputs for a trial, which the compiler does not treat as constants."""
    random = np.random.default_rng(0)
    arrays = [jax.numpy.asarray(random.standard_normal(shape), dtype) for shape in shapes]
    return list(jax.lax.optimization_barrier(arrays))
