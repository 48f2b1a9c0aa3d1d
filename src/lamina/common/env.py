"""The one file that reads the environment. Callers on a hot path keep the answers."""

import os


def flag(name: str, default: bool) -> bool:
    """Read a switch spelt as an integer, as Transformer Engine's are."""
    return bool(integer(name, int(default)))


def zeroed(names: tuple[str, ...]) -> str:
    """Those of these switches that are 0, in few calls: ``os.environ.get`` raises for each miss."""
    found, variables = "", getattr(os.environ, "_data", None) if os.name == "posix" else None
    for name in names:
        if (variables is None or name.encode() in variables) and not flag(name, True):
            found += f"{name} "
    return found.rstrip()


def integer(name: str, default: int) -> int:
    """Read a whole number; an empty variable counts as unset."""
    value = text(name)
    if value is None:
        return default
    try:
        return int(value)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; it must be a whole number such as 0 or 1") from None


def text(name: str) -> str | None:
    """Read a string; an empty variable counts as unset."""
    return os.environ.get(name) or None


def for_child(changes: dict[str, str]) -> dict[str, str]:
    """This process's environment with ``changes``, to start another process with."""
    return os.environ | changes
