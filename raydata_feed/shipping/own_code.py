"""The program's own modules, and what their functions do with globals."""

import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_STORES = {"STORE_GLOBAL": 1, "STORE_ATTR": 2}
"""For each of these instructions, the stored value is loaded this many instructions earlier."""
_STANDARD = (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), _PACKAGE)


def own_modules() -> dict[str, ModuleType]:
    """Return the imported modules that are not installed, wherever on `sys.path` they lie."""
    return {name: module for name, module in sys.modules.copy().items() if is_own(name)}


def is_own(name: object) -> bool:
    """Return whether that names one of the program's own modules. The script is not one."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    # Some entries only claim to be modules, such as the libraries of cffi.
    if not issubclass(type(module), ModuleType) or module is sys.modules.get("__main__"):
        return False
    # A module that loads lazily would be loaded by `vars`.
    members = object.__getattribute__(module, "__dict__")
    file = members.get("__file__")
    return isinstance(file, str) and members.get("__name__") == name and _is_own_file(file)


def is_users(kind: Any) -> bool:
    """Return whether the script or one of its own modules has defined the class or function."""
    name = kind.__globals__.get("__name__") if type(kind) is FunctionType else kind.__module__
    return name == "__main__" or is_own(name)


@cache
def _is_own_file(file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    is_standard = file.startswith(tuple(folder + os.sep for folder in _STANDARD))
    return file.endswith(".py") and not is_installed and not is_standard


@dataclass(frozen=True)
class Names:
    """The names that a function uses, including the functions inside it."""

    of_globals: frozenset[str]
    mentioned: frozenset[str]
    """These include attributes, modules, and strings that could be such names."""
    loaded: frozenset[str]
    stored: frozenset[str]
    """The function assigns to these globals and attributes."""
    set_to_true: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    codes = list(_codes(code))
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    texts = {text for each in codes for text in each.co_consts if isinstance(text, str)}

    def named_by(*operations: str) -> frozenset[str]:
        return frozenset(
            instruction.argval for instruction in instructions if instruction.opname in operations
        )

    return Names(
        named_by("LOAD_GLOBAL", "LOAD_NAME"),
        frozenset(texts.union(*(each.co_names for each in codes))),
        named_by("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"),
        named_by(*_STORES),
        frozenset(
            instruction.argval
            for at, instruction in enumerate(instructions)
            if instruction.opname in _STORES
            and instructions[at - _STORES[instruction.opname]].argval is True
        ),
    )


def functions_in(members: dict[str, Any]) -> Iterator[FunctionType]:
    """Yield the user's functions among the members of a module or class, and of classes there."""
    for member in list(members.values()):
        is_class = issubclass(type(member), type) and is_users(member)
        for each in list(vars(member).values()) if is_class else [member]:
            if (function := function_of(each)) and is_users(function):
                yield function


def function_of(member: Any) -> FunctionType | None:
    """Return the function itself, or the one behind a property or a decorator of that sort."""
    if type(member).__module__ in ("builtins", "functools") and type(member) is not ModuleType:
        for name in ("__func__", "fget", "func", "__wrapped__"):
            if type(member) is not FunctionType:
                member = getattr(member, name, member)
    return member if type(member) is FunctionType else None


def body_of(fn: Any) -> list[Any]:
    """Return plain data that tells what a callable's own code does, wherever it was written.

    It is equal in all processes, and tells apart functions of one name, such as lambdas.
    """
    while isinstance(fn, partial):
        fn = fn.func
    kind = fn if isinstance(fn, type) else type(fn)
    function = function_of(fn) or function_of(inspect.getattr_static(kind, "__call__", None))
    return [
        (code.co_code, code.co_names, list(map(_constant, code.co_consts)))
        for code in (_codes(function.__code__) if function else ())
    ]


def _constant(value: Any) -> object:
    if isinstance(value, frozenset):  # Its order differs between processes.
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else repr(value)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
