"""Whether a module runs the same code as a class of transformers that is known."""

import dis
import inspect
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, TypeVar

from torch import nn

Form = TypeVar("Form")
_TRUSTED = ("transformers.", "torch.", "kernels.", "lamina.")


def recognize(module: nn.Module, table: Mapping[str, Form]) -> Form | None:
    """The entry of ``table`` for the class whose code ``module`` has."""
    cls = type(module)
    if cls.__module__.startswith("torch.nn."):
        return None
    code = _describe(cls.forward, cls, [])
    own_first = sorted(table, key=lambda name: not name.endswith("." + cls.__name__))
    for name in own_first:  # each one costs an import
        family, class_name = name.split(".")
        home = import_module(f"transformers.models.{family}.modeling_{family}")
        known, seen = getattr(home, class_name), list[FunctionType]()
        if _describe(known.forward, known, seen) == code:
            patched = any(not _home(function).startswith(_TRUSTED) for function in seen)
            return None if patched else table[name]
    return None


def _home(function: Any) -> str:
    """Unlike ``__module__``, this is not copied by ``functools.wraps``."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _describe(function: Any, cls: type, seen: list[FunctionType]) -> Any:
    """A function's instructions, and those of the functions and methods that it names."""
    while hasattr(function, "__wrapped__") and _home(function).startswith(_TRUSTED):
        function = function.__wrapped__
    if not isinstance(function, FunctionType) or function in seen:
        return type(function).__name__
    seen.append(function)
    instructions, globals_, attributes = _read(function.__code__)
    found = [instructions, function.__defaults__]
    for name in globals_:
        value = function.__globals__.get(name)
        if isinstance(value, nn.Module):  # the package ``kernels`` makes RoPE's function a module
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
        if inspect.isroutine(value) and not _is_shared(value):
            found.append(_describe(value, cls, seen))
        elif name != "logger":
            found.append(value)
    for name in attributes:
        value = inspect.getattr_static(cls, name, None)
        if isinstance(value, FunctionType) and not hasattr(nn.Module, name):
            found.append(_describe(value, cls, seen))
    return found


def _is_shared(function: Any) -> bool:
    """Whether it is part of a library's machinery, which all models import."""
    home = _home(inspect.unwrap(function))
    return home.startswith(_TRUSTED) and not home.startswith("transformers.models.")


@cache
def _read(code: CodeType) -> tuple[list[Any], list[str], list[str]]:
    """The instructions without their places in a file, and the globals and attributes read."""
    instructions: list[Any] = []
    globals_: list[str] = []
    attributes: list[str] = []
    for step in dis.get_instructions(code):
        value = step.argval
        if isinstance(value, CodeType):
            value, *inner = _read(value)
            globals_, attributes = globals_ + inner[0], attributes + inner[1]
        elif step.opname == "LOAD_GLOBAL":
            globals_.append(value)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(value)
        elif step.opname == "KW_NAMES":
            value = code.co_consts[step.arg or 0]
        instructions.append((step.opname, value))
    return instructions, globals_, attributes
