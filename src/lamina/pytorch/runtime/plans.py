"""Caches of plans, whose keys describe tensors and hold none."""

from collections.abc import Iterable
from typing import Any, TypeVar

_Plan = TypeVar("_Plan")
_MOST_PLANS = 4096


def layouts_of(parameters: Iterable[Any]) -> list[Any]:
    """All that a plan may depend on, of each parameter that is present."""
    return [p if p is None else (p.shape, p.dtype, p.device, type(p)) for p in parameters]


def remember(plans: dict[Any, _Plan], key: tuple[Any, ...], plan: _Plan) -> _Plan:
    """Keep ``plan`` under ``key``, and return it. A full cache starts anew."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
