"""The random generators that a data set holds itself, as those of Albumentations and MONAI do."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from raydata_feed.dataloader.draws import OwnGenerator
from raydata_feed.plan.keys import key_of_name
from raydata_feed.usercode.objects import attributes_of, is_users

_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_LONG = 256
"""A longer list or dict is taken for rows, unless its first item holds a generator."""
_MOST_OBJECTS = 50_000


def held_generators(**roots: Any) -> dict[int, OwnGenerator]:
    """Return the generators that the roots can reach, each under a key for the way to it.

    That way is the same in each copy of them, also if `worker_init_fn` replaces a generator.
    """
    found: dict[int, OwnGenerator] = {}
    seen: dict[int, Any] = {}
    queue = deque(roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Otherwise another object could get its id.
        if generator := OwnGenerator.of(value):
            found[key_of_name(path)] = generator
            continue
        with suppress(Exception):  # A proxy or a lazy object may raise for any attribute.
            queue += [
                (f"{path}.{name}", inner)
                for name, inner in _inside(value)
                if not issubclass(type(inner), _PLAIN)
            ]
    return found


def _inside(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, FunctionType):
        return _read_by(value) if is_users(value) else ()
    if issubclass(kind, MethodType | BuiltinMethodType):
        return [("self", value.__self__), ("function", getattr(value, "__func__", None))]
    if issubclass(kind, partial):
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if issubclass(kind, staticmethod | classmethod):
        return [("function", value.__func__)]
    if issubclass(kind, type):
        return [
            (name, held)
            for base in value.__mro__
            for is_own in [is_users(base)]
            for name, held in vars(base).items()
            if is_own or OwnGenerator.of(held)
        ]
    if issubclass(kind, ModuleType):
        return ()
    attributes = [*attributes_of(value).items(), ("class", kind)]
    first = list(islice(_items_of(value), _LONG + 1))
    is_rows = len(first) > _LONG and not _holds_generator(first[0])
    return attributes if is_rows else [*attributes, *enumerate(_items_of(value))]


def _items_of(value: Any) -> Iterable[Any]:
    """Return what a container holds. No method of a subclass runs, since it may load rows."""
    for base, items in ((list, list.__iter__), (tuple, tuple.__iter__), (dict, dict.values)):
        if issubclass(type(value), base):
            return items(value)
    return ()


def _holds_generator(item: Any) -> bool:
    """Tell whether an item is or holds a generator, a few objects deep."""
    near = [item]
    for value in islice(near, _LONG):
        if OwnGenerator.of(value):
            return True
        if not issubclass(type(value), (*_PLAIN, type, ModuleType)):
            near += [*islice(_items_of(value), _LONG), *attributes_of(value).values()]
    return False


def _read_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's defaults, its closure and the globals that it names."""
    yield from [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable may have no value yet.
            yield name, cell.cell_contents
    names = list(_names_in(function.__code__))
    for name in filter(function.__globals__.__contains__, names):
        yield name, (value := function.__globals__[name])
        if issubclass(type(value), ModuleType) and is_users(value):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)
