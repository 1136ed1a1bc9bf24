"""The plain values that a function carries, which tell two functions of one name apart."""

import dis
import enum
import functools
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np

_DEEPEST, _MOST_ITEMS, _FEWEST_ITEMS = 4, 4096, 8
_SAMPLED_ITEMS, _SAMPLED_NUMBERS = 64, 256
_CREDENTIAL = re.compile(
    r"token|(.*_)?((hf|hub|api|auth|access|session|bearer|private)_?(token|key)(_id)?"
    r"|secret(_.*)?|passw(or)?d|credentials?|auth(orization)?)",
    re.IGNORECASE,
)
_DEVICE = re.compile(
    r"rank|(.*_)?(device(s|_map|_ids?)?|gpu(s|_ids?)?|(local|global|node)_rank)", re.IGNORECASE
)
_DEVICE_OR_TOKEN_VALUE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?|hf_[A-Za-z0-9]{30,}")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?.*")
_TORCH_DTYPE = "torch", "dtype"
_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR"}
_CHANGING_METHODS = {"add", "append", "clear", "discard", "extend", "fill", "insert", "pop"}
_CHANGING_METHODS |= {"popitem", "remove", "setdefault", "sort", "update"}


def bound_values(fn: Any) -> dict[str, Any]:
    """Return what `fn` has bound, by name, as JSON data that is equal in every process.

    Those are the arguments of a `functools.partial`, defaults, the variables of a closure, and the
    constructor's arguments that a callable object keeps as attributes. Only plain values count:
    numbers, text, paths, dtypes, NumPy arrays, functions and containers of these. Credentials,
    devices and what the function itself changes, such as a counter or a memo, are left out.
    """
    return _bound(fn, _DEEPEST)


def plain_values(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return those of the named values that `bound_values` would keep, in the same form."""
    return _plain_items(values, _DEEPEST)


def _bound(fn: Any, depth: int) -> dict[str, Any]:
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        arguments, keywords, fn = (*fn.args, *arguments), fn.keywords | keywords, fn.func
    is_object = not (inspect.isroutine(fn) or isinstance(fn, type))
    owner = fn if is_object else fn.__self__ if inspect.ismethod(fn) else None
    function = getattr(fn, "__func__", type(fn).__call__ if is_object else fn)
    values = {name: getattr(owner, "__dict__", {}).get(name) for name in _parameters(type(owner))}
    values = {name: value for name, value in values.items() if value is not None}
    changed: set[str] = set()
    if inspect.isfunction(function):
        changed = {str(name).lstrip(".") for name in changed_names(function.__code__)}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable is not set yet.
                values[name] = cell.cell_contents
    parameters = _parameters(fn)
    if inspect.isfunction(function):
        values |= {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += map(str, range(len(names), len(arguments)))
    values |= dict(zip(names, arguments, strict=False)) | keywords
    kept = {name: value for name, value in values.items() if name not in changed}
    return _plain_items(kept, depth)


def _parameters(fn: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return {}


def changed_names(code: CodeType) -> Iterator[str]:
    """Yield the variables that the code assigns to or changes in place, and attributes as ".x"."""
    instructions = list(dis.get_instructions(code))

    def start(instruction: dis.Instruction) -> object:
        at = instruction.positions
        return at and (at.lineno, at.col_offset)

    # In `seen[key] = 1` and `seen.add(key)`, the change starts where the load of `seen` does.
    changes = {
        start(each)
        for each in instructions
        if each.opname in _STORES
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _CHANGING_METHODS)
    }
    for each in instructions:
        is_changed = each.opname.startswith("LOAD_") and start(each) in changes
        if is_changed or each.opname in ("STORE_DEREF", "STORE_ATTR", "STORE_GLOBAL"):
            name = each.argval[0] if isinstance(each.argval, tuple) else each.argval
            yield f".{name}" if each.opname.endswith(("_ATTR", "_METHOD")) else name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from changed_names(constant)


def _plain_items(values: Mapping[Any, Any], depth: int, most: int = _MOST_ITEMS) -> dict[str, Any]:
    items = {
        str(name): _plain(value, depth, most)
        for name, value in values.items()
        if isinstance(name, str | int)
        and not (_CREDENTIAL.fullmatch(str(name)) or _DEVICE.fullmatch(str(name)))
    }
    return {name: items[name] for name in sorted(items) if items[name] is not ...}


def _plain(value: Any, depth: int, most: int) -> Any:
    """Return the value as JSON data, or `...` if it is not plain.

    A container of more than `most` items gives its length, and a list also a sample of them.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if (
        isinstance(value, np.dtype)
        or (type(value).__module__, type(value).__name__) == _TORCH_DTYPE
    ):
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if _DEVICE_OR_TOKEN_VALUE.fullmatch(value):
            return ...
        return _URL_SECRETS.sub("", value) if "://" in value else str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes | range):
        return repr(value[:_MOST_ITEMS])
    if type(value) is np.ndarray and not value.dtype.hasobject:
        sample = value.flat[:: value.size // _SAMPLED_NUMBERS + 1]
        return [value.dtype.str, list(value.shape), sample.tobytes().hex()]
    if not depth:
        return ...
    if isinstance(value, functools.partial) or inspect.isfunction(value):
        name = getattr(getattr(value, "func", value), "__name__", "")
        return [name, _bound(value, depth - 1)]
    if not isinstance(value, list | tuple | set | frozenset | dict):
        return ...
    if len(value) > most and isinstance(value, list | tuple):
        return [
            len(value),
            _plain(value[:: len(value) // min(most, _SAMPLED_ITEMS) + 1], depth, most),
        ]
    if len(value) > most:
        return len(value)
    each_most = max(most // max(len(value), 1), _FEWEST_ITEMS)
    if isinstance(value, dict):
        return _plain_items(value, depth - 1, each_most)
    items = [item for each in value if (item := _plain(each, depth - 1, each_most)) is not ...]
    return sorted(items, key=ascii) if isinstance(value, Set) else items
