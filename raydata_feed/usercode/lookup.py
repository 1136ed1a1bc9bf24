"""Finding an object's attributes and items without running any of a user's code."""

import functools
import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

from raydata_feed.usercode.objects import TORCH_MODULE, attributes_of, is_instance, is_users

WHOLE = object()
"""As a key, it stands for all of its holder. As a result, it says that a path ends here."""


@dataclass(frozen=True)
class Unmade:
    """The `self` of a class that has not been called yet."""

    kind: type


def class_of(owner: Any) -> type:
    if isinstance(owner, Unmade):
        return owner.kind
    return owner if isinstance(owner, type) else type(owner)


def constants_of(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a user's class that are neither methods nor Python's own."""
    for name, value in vars(kind).items() if is_users(kind) else ():
        if not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
            yield name, value


def item_of(holder: Any, key: Any) -> Any:
    """Return a mapping's item, or None if there is none."""
    if not isinstance(holder, Mapping) or not isinstance(key, str | int):
        return WHOLE
    if is_users(type(holder).__getitem__):
        return WHOLE
    return holder.get(key)


def attribute_of(holder: Any, name: str) -> Any:
    """Return an attribute, or None if there is none. A user's property is returned as a method."""
    if isinstance(holder, ModuleType):
        is_open = is_users(holder) or (holder is os and name in ("environ", "getenv"))
        return vars(holder).get(name) if is_open else WHOLE
    is_class = isinstance(holder, type)
    kind = class_of(holder)
    shared = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), WHOLE)
    if isinstance(shared, property | functools.cached_property):
        getter = shared.fget if isinstance(shared, property) else shared.func
        return MethodType(getter, holder) if getter and is_users(getter) else WHOLE
    if name == "training" and is_instance(holder, TORCH_MODULE):
        return None
    if is_class and not is_users(holder):
        return WHOLE
    held = {} if is_class or isinstance(holder, Unmade) else attributes_of(holder)
    if name in held:
        return held[name]
    if isinstance(holder, tuple) and name in getattr(kind, "_fields", ()):
        return getattr(holder, name)
    if shared is WHOLE:
        if isinstance(holder, Mapping) and name in holder:
            return item_of(holder, name)
        return WHOLE if hasattr(kind, "__getattr__") or not held else None
    if not hasattr(type(shared), "__get__"):
        return shared
    function: Any = getattr(shared, "__func__", shared)
    if not is_users(inspect.unwrap(function)):
        return WHOLE
    if isinstance(shared, classmethod):
        return MethodType(function, kind)
    return (
        function if is_class or isinstance(shared, staticmethod) else MethodType(function, holder)
    )
