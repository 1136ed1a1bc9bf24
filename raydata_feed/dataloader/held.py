"""The random generators that a data set holds itself, as those of Albumentations and MONAI do."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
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
_MOST_OBJECTS = 100_000


def held_generators(**roots: Any) -> dict[int, OwnGenerator]:
    """Return the generators that the roots can reach, each under a key for the way to it.

    That way is the same in each copy of them, also if `worker_init_fn` replaces a generator.
    """
    found, seen = {}, {}
    queue = deque(roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if issubclass(type(value), _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value  # Otherwise another object could get its id.
        if generator := OwnGenerator.of(value):
            found[key_of_name(path)] = generator
        else:
            queue += ((f"{path}.{name}", inner) for name, inner in _inside(value))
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
    if not issubclass(kind, list | tuple | dict):
        return attributes
    items = dict.values(value) if issubclass(kind, dict) else value
    is_rows = len(items) > _LONG and not _first_draws(next(iter(items)))
    return attributes if is_rows else [*attributes, *enumerate(items)]


def _first_draws(item: Any) -> bool:
    """Tell whether an item is or holds a generator, a few objects deep."""
    near = [item]
    for value in islice(near, _LONG):
        if OwnGenerator.of(value):
            return True
        if type(value) in (list, tuple, dict):
            near += islice(value.values() if type(value) is dict else value, _LONG)
        elif not issubclass(type(value), (*_PLAIN, type, ModuleType)):
            near += attributes_of(value).values()
    return False


def _read_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's defaults, its closure and the globals that it names."""
    yield from [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    names = list(_names_in(function.__code__))
    for name in filter(function.__globals__.__contains__, names):
        yield name, (value := function.__globals__[name])
        if inspect.ismodule(value) and is_users(value):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)
