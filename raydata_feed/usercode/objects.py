"""Whether an object is a user's or a library's, and the values that stand for a library's."""

import argparse
import dataclasses
import functools
import inspect
import os
import site
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from raydata_feed.usercode.exclusions import Purpose

TORCH_MODULE = "torch.nn.modules.module.Module"
_PACKAGE = __name__.partition(".")[0]
_INSTALLED = (
    "<frozen",
    *(str(Path(file).parents[up]) + os.sep for file, up in ((os.__file__, 0), (__file__, 1))),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
"""The file names of the standard library, this package and other installed ones begin so."""
_MOST_HELD, _MOST_TENSORS = 32, 4096


def is_users(code: Any) -> bool:
    """Tell whether a function, class or module is the user's own.

    A library's code is not looked into, since it changes with the library's version.
    """
    if inspect.isfunction(code):
        return not code.__code__.co_filename.startswith(_INSTALLED)
    module = sys.modules.get(code.__module__) if isinstance(code, type) else code
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if file is None and isinstance(code, type):  # It is built in, or from a notebook or `exec`.
        functions = filter(inspect.isfunction, vars(code).values())
        return code.__module__ == "__main__" or any(map(is_users, functions))
    return isinstance(file, str) and not file.startswith(_INSTALLED)


def is_instance(value: Any, class_name: str) -> bool:
    """Tell whether a value is of the class with this full name, without importing the class."""
    return class_name in _class_names(type(value))  # type: ignore[arg-type]


def name_of(code: Any) -> str:
    """Return the name of a function or class, or "" for this package's, which may be private."""
    if str(getattr(code, "__module__", "")).partition(".")[0] == _PACKAGE:
        return ""
    return str(getattr(code, "__qualname__", None) or getattr(code, "__name__", ""))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and its slots."""
    held = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                held[name] = slot.__get__(value)
    return held


def members_of(value: Any, purpose: Purpose) -> Any:
    """Return the values that stand for an object whose code is not followed, or None.

    Most objects of libraries, such as locks, loggers and connections, have none.
    """
    kind = type(value)
    if isinstance(value, type):
        return None
    if is_instance(value, TORCH_MODULE):
        tensors = (islice(each, _MOST_TENSORS) for each in (value.parameters(), value.buffers()))
        weights = list(map(list, tensors)) if purpose is Purpose.MODEL else None
        return [name_of(kind), _settings_of(value), weights]
    if purpose is Purpose.MODEL and (hasattr(kind, "fit") or hasattr(kind, "predict")):
        state = value.__getstate__()
        if isinstance(state, dict):
            state = {name: own for name, own in state.items() if "version" not in name}
        return [name_of(kind), state]
    if is_instance(value, "torch_geometric.data.data.BaseData"):
        return value.to_dict()
    if is_instance(value, "transformers.configuration_utils.PretrainedConfig"):
        return value.to_diff_dict()
    if isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        return {name: own for name, own in attributes_of(value).items() if name[:1] != "_"}
    if hasattr(kind, "node_feat"):  # It is a graph.
        return [value.num_nodes, value.edges, value.node_feat]
    if purpose is Purpose.ROWS:
        return None
    if callable(value):
        return [name_of(kind), _settings_of(value)]
    if hasattr(kind, "__getitem__") and (rows := _length(value)) is not None:
        return list(_held_rows(value, rows)) or None
    return None


@functools.lru_cache(256)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(f"{each.__module__}.{each.__name__}" for each in kind.__mro__)


def _settings_of(value: Any) -> dict[str, Any]:
    """Return the arguments of its constructor that an object keeps as attributes."""
    held, constructor = attributes_of(value), type(value).__init__
    names = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else {}
    return {name: held.get(name, held.get(f"_{name}")) for name in names if name != "self"}


def _held_rows(data_set: Any, rows: int) -> Iterator[Any]:
    """Yield what a library's data set holds for each row, its transforms and inner data sets."""
    for name, held in sorted(attributes_of(data_set).items()):
        group = list(islice(held.values(), _MOST_HELD)) if isinstance(held, Mapping) else [held]
        if isinstance(held, list | tuple) and len(held) != rows:
            group = list(held[:_MOST_HELD])
        for each in group if "cache" not in name.lower() else ():
            is_data_set = hasattr(each, "__getitem__") and hasattr(each, "__dict__")
            is_transform = callable(each) and name.endswith("transform")
            if (
                _length(each) == rows
                or is_transform
                or (is_data_set and not hasattr(each, "shape"))
            ):
                yield each


def _length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str | bytes | type) else len(value)
    except Exception:  # Some objects have a `__len__` that only raises.
        return None
