"""Caches of plans, whose keys describe tensors and hold none."""

from typing import Any, TypeVar

_Plan = TypeVar("_Plan")
_MOST_PLANS = 4096


def remember(plans: dict[Any, _Plan], key: tuple[Any, ...], plan: _Plan) -> _Plan:
    """Keep ``plan`` under ``key``, and return it. A full cache starts anew."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
