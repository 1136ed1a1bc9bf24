"""The search of a user's code and values for any use of a ready `load`. It runs none of them."""

import dis
import gc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from raydata_feed.shipping.own_code import names_in

READY_MODULE = "raydata_feed.huggingface"
_PACKAGE, _, _READY_NAME = READY_MODULE.partition(".")
_MOST_ITEMS = 256
"""A container with more items than this holds data, and only its first ones are searched."""


def uses_ready_load(root: Any) -> bool:
    """Tell whether a ready `load`, or its model, can be reached from this function or value."""
    pending, seen = [root], {}
    names: set[str] = set()
    modules: list[ModuleType] = []
    imported: set[str] = set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)], kind = value, type(value)
            if _home_of(value).startswith(READY_MODULE):
                return True
            if kind is CodeType:
                imports = _imports_of(value)
                if _READY_NAME in value.co_names or any(READY_MODULE in n for n in imports):
                    return True
                names.update(value.co_names)
                pending += [each for each in value.co_consts if isinstance(each, CodeType)]
                pending += map(_imported, imports - imported)
                imported |= imports
            elif issubclass(kind, ModuleType):
                modules += [value] * _may_use_us(_members(value))
            else:
                pending += _held_by(value)
        if not pending:
            # Of a module, only the attributes that some code names are searched.
            found = (each[n] for each in map(_members, modules) for n in names & each.keys())
            pending = [each for each in found if id(each) not in seen]
    return False


def _home_of(value: Any) -> str:
    """Return the name of the module that defines a function or class, or any other value's type."""
    if issubclass(type(value), ModuleType):
        return str(_members(value).get("__name__"))
    defined = value if issubclass(type(value), FunctionType | type) else type(value)
    return str(getattr(defined, "__module__", ""))


def _held_by(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        yield from (value.__defaults__, value.__kwdefaults__, vars(value))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not set yet.
                yield cell.cell_contents
        if _may_use_us(scope := value.__globals__) or _PACKAGE in str(value.__code__.co_names):
            yield value.__code__
            yield from (scope.get(name) for name in names_in(value.__code__).of_globals)
    elif kind in (list, tuple, dict):
        yield from islice(value.values() if kind is dict else value, _MOST_ITEMS)
    elif issubclass(kind, type):
        module = sys.modules.get(_home_of(value))
        if not issubclass(type(module), ModuleType) or _may_use_us(_members(module)):
            yield from (*vars(value).values(), *value.__bases__)
    elif kind not in (FrameType, GeneratorType):
        yield from gc.get_referents(value)[:_MOST_ITEMS]


def _members(module: Any) -> dict[str, Any]:
    """Return a module's globals. `vars` would load a module that loads lazily."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _may_use_us(scope: dict[str, Any]) -> bool:
    """Tell whether a module's globals are the user's, or those of a library that imports us."""
    package = str(scope.get("__name__")).partition(".")[0]
    if package == _PACKAGE or package in sys.stdlib_module_names:
        return False
    return not _is_installed(scope.get("__file__")) or any(
        _home_of(value).partition(".")[0] == _PACKAGE for value in list(scope.values())
    )


def _is_installed(file: Any) -> bool:
    return "site-packages" in str(file) or "dist-packages" in str(file)


def _imports_of(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}


def _imported(name: str) -> ModuleType | CodeType | None:
    """Return the module, or the code of one of the user's own that is not imported yet."""
    if name in sys.modules or (package := name.partition(".")[0]) in sys.stdlib_module_names:
        return sys.modules.get(name)
    with suppress(ImportError, ValueError, AttributeError, SyntaxError, OSError):
        spec: Any = importlib.util.find_spec(package)
        if _is_installed(spec.origin):
            return None
        for part in name.split(".")[1:]:
            places = spec.submodule_search_locations
            spec = importlib.machinery.PathFinder.find_spec(f"{spec.name}.{part}", places)
        return spec.loader.get_code(spec.name)  # type: ignore[no-any-return]
    return None
