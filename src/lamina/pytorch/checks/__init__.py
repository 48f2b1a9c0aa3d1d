"""Small comparisons of every kernel with its reference, for ``lamina doctor --check``.

Each module of this package but ``check`` has a ``CHECKS`` sequence.
"""

import importlib
import pkgutil

from lamina.pytorch.checks.check import Check


def all_checks() -> list[Check]:
    """Every check. This imports Triton."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "check"]
    return [c for name in names for c in importlib.import_module(f"{__name__}.{name}").CHECKS]
