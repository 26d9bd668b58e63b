"""Whether a function can run in a fork: does it use anything that its calls could change?

A fork works on a copy of the process. What a call adds to a list or a cache there is lost, and a
client, a lock or a GPU does not work there. This reads the function's bytecode and follows the
names in it. Whatever it does not know to be constant counts as state.
"""

import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

CONSTANTS = (type(None), Number, str, bytes, range, re.Pattern, PurePath, Enum, np.ufunc)
# Their functions and classes are taken to keep nothing between calls that changes a result.
PLAIN_PACKAGES = {
    *sys.stdlib_module_names,
    *("numpy", "sympy", "math_verify", "latex2sympy2_extended", "regex", "requests", "trierl"),
} - {"asyncio", "random"}
WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
HIDDEN_WRITES = ("globals", "setattr", "vars")
MOST_VALUES = 2000  # to follow, before giving up

# A name, its value, and the attributes that the code which uses it may look up.
Use = tuple[str, Any, frozenset[str]]
UNKNOWN = object()


def state_used_by(function: Callable[..., Any]) -> str | None:
    """The name of something that ties the function to this process, or None."""
    waiting: list[Use] = [(getattr(function, "__name__", "self"), function, frozenset())]
    seen: dict[tuple[int, frozenset[str]], Any] = {}  # with the values, so that no id is reused
    while waiting:
        name, value, attributes = waiting.pop()
        if isinstance(value, CONSTANTS) or (id(value), attributes) in seen:
            continue
        seen[id(value), attributes] = value
        if len(seen) > MOST_VALUES or (uses := _uses(name, value, attributes)) is None:
            return name
        waiting += uses
    return None


def _is_plain(module: str | None) -> bool:
    return (module or "").partition(".")[0] in PLAIN_PACKAGES


def _uses(name: str, value: Any, attributes: frozenset[str]) -> list[Use] | None:
    """What `value` leads to. None if it is state itself."""
    if isinstance(value, tuple | frozenset):
        return [(name, item, attributes) for item in value]
    if isinstance(value, partial):
        return [(name, (value.func, *value.args, *value.keywords.values()), attributes)]
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__, attributes)]
    if isinstance(value, FunctionType):
        return None if inspect.iscoroutinefunction(value) else list(_function_uses(value))
    if isinstance(value, ModuleType):
        is_lazy = type(value) is not ModuleType or "__getattr__" in vars(value)
        if is_lazy and not _is_plain(value.__name__):
            return None
        found = sorted(attributes & vars(value).keys())
        return [(f"{value.__name__}.{x}", vars(value)[x], attributes) for x in found]
    if isinstance(value, type):
        return [] if _is_plain(value.__module__) else list(_class_uses(value))
    if isinstance(value, BuiltinFunctionType):
        if not isinstance(value.__self__, ModuleType | None):  # a method, such as random.random
            return [(name, value.__self__, attributes)]
        return [] if _is_plain(value.__module__) else None
    is_numpy_function = type(value) is type(np.mean)
    return [] if is_numpy_function else None


def _class_uses(kind: type) -> Iterator[Use]:
    yield kind.__name__, kind.__bases__, frozenset()
    for name, member in vars(kind).items():
        if not name.startswith("__") or isinstance(member, FunctionType):
            yield f"{kind.__name__}.{name}", member, frozenset()


def _function_uses(function: FunctionType) -> Iterator[Use]:
    code = function.__code__
    # Not __module__, which a decorator copies from the function that it wraps.
    is_plain = _is_plain(function.__globals__.get("__name__"))
    attributes = frozenset(name for part in _nested(code) for name in part.co_names)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, attributes
        except ValueError:  # not yet assigned
            yield name, UNKNOWN, attributes
    if is_plain:
        return
    yield function.__name__, tuple(vars(function).values()), attributes
    yield function.__name__, function.__defaults__, attributes
    yield function.__name__, tuple((function.__kwdefaults__ or {}).values()), attributes
    for step in (step for part in _nested(code) for step in dis.get_instructions(part)):
        name = step.argval
        if step.opname in WRITES or (step.opname == "STORE_DEREF" and name in code.co_freevars):
            yield name, UNKNOWN, attributes
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            built_in = UNKNOWN if name in HIDDEN_WRITES else None
            yield name, function.__globals__.get(name, built_in), attributes
        elif step.opname == "IMPORT_NAME":  # a fork would import a new module for every batch
            unloaded = None if name in sys.stdlib_module_names else UNKNOWN
            yield name, sys.modules.get(name, unloaded), attributes


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
