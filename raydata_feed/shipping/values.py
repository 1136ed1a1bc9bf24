"""The value of a module's global as the program has it, and how another process takes it over.

That process has imported the module itself, and so has a value already. It keeps it if the two are
equal. What cannot travel, such as a lock, stays as the import made it, and whatever holds such a
thing is taken over part by part.
"""

import argparse
import dataclasses
import enum
import importlib
import io
import math
import operator
import os
import pickle
import random
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from raydata_feed.shipping.own_code import functions_in, is_own, is_users, names_in
from raydata_feed.usercode.pickling import SharingPickler

_MOST_FOREIGN_BYTES = 32 * 2**20
"""A larger object of an installed class, such as a model, is left to the module's import."""
_LARGE_BUFFER, _MOST_PARTS, _DEEPEST = 2**16, 1000, 6
_DEVICE_NAME = re.compile(
    r"(?!.*per_)(.*_)?(devices?(_ids?|_type)?|gpu_ids?|(use|has|is)_(cuda|gpu)|n(um)?_gpus?"
    r"|(cuda|gpu)(_is)?_available)",
    re.IGNORECASE,
)
_NUMBER_NAME = re.compile(r"(.*_)?(fd|fileno|descriptor|pid)", re.IGNORECASE)
_DEVICE_VALUE = re.compile(r"(cpu|cuda|gpu|mps|xpu)(:\d+)?")
_READ = ("r", "rt", "rb")
_METHODS = (FunctionType, staticmethod, classmethod)
ABSENT: Any = object()


@dataclass(frozen=True, eq=False)
class Saved:
    """A value, pickled whole or part by part. With neither `data` nor `parts` it cannot be sent."""

    kind: str
    digest: bytes = b""
    data: bytes | None = None
    buffers: list[Any] = field(default_factory=list)
    parts: dict[Any, "Saved"] = field(default_factory=dict)
    is_too_large: bool = False

    @property
    def is_whole(self) -> bool:
        return self.data is not None


WITHHELD = Saved("withheld")
"""This stands for a value that each process must determine for itself, such as its device."""


class Saver:
    """It pickles values whole where it can, and otherwise part by part."""

    def __init__(self, most_bytes: float = math.inf, takes_foreign: bool = True) -> None:
        """Without `takes_foreign`, no object of an installed class travels, except NumPy's."""
        self._most_bytes, self._takes_foreign = most_bytes, takes_foreign
        self._done: dict[int, tuple[Any, Saved]] = {}

    def save(self, name: Any, value: Any, depth: int = 0) -> Saved:
        return WITHHELD if _is_of_this_process(name, value) else self._save(value, depth)

    def pickled(self, value: Any) -> Saved:
        sink = _Sink(self._most_bytes)
        try:
            _ValuePickler(sink, self._takes_foreign).dump(value)
        except Exception:
            return Saved(kind_of(value), is_too_large=sink.is_full)
        return Saved(kind_of(value), sink.hash.digest(), sink.getvalue(), sink.buffers)

    def _save(self, value: Any, depth: int) -> Saved:
        if id(value) in self._done:
            return self._done[id(value)][1]
        self._done[id(value)] = value, Saved(kind_of(value))
        # A long collection is taken apart only if it cannot travel whole, since that is slow.
        is_long = issubclass(type(value), dict | list | tuple) and len(value) > _MOST_PARTS
        parts = _parts_of(value) if depth < _DEEPEST and not is_long else {}
        has_own_parts = any(_is_of_this_process(*part) for part in parts.items())
        saved = (
            Saved(kind_of(value)) if has_own_parts and not _is_code(value) else self.pickled(value)
        )
        if is_long and not saved.is_whole and not saved.is_too_large and depth < _DEEPEST:
            parts = _parts_of(value)
        if parts and (_is_code(value) or not saved.is_whole):
            each = {key: self.save(key, part, depth + 1) for key, part in parts.items()}
            kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
            methods = (found for kind in kinds for found in functions_in(dict(vars(kind))))
            saved = dataclasses.replace(saved, parts=each | withheld_flags(each, methods))
        self._done[id(value)] = value, saved
        return saved


class Restorer:
    """It merges saved values into those that this process's own imports have made."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}
        """It holds what each saved object has become, so that all its names get the same one."""

    def restored(self, own: Any, saved: Saved) -> Any:
        """Return the value to use in place of `own`, which may be `ABSENT`."""
        if id(saved) in self._done:
            return self._done[id(saved)]
        is_alike = own is not ABSENT and kind_of(own) == saved.kind
        if saved.data is not None:
            size = len(saved.data) + sum(buffer.nbytes for buffer in saved.buffers)
            if not (
                is_alike and (_is_code(own) or Saver(size).pickled(own).digest == saved.digest)
            ):
                own, is_alike = pickle.loads(saved.data, buffers=saved.buffers), True
            self._done[id(saved)] = own
        if is_alike and saved.parts and isinstance(own, tuple):
            items = list(own)
            self._restore_parts(items, saved.parts)
            if any(map(operator.is_not, items, own)):
                own = self._done[id(saved)] = tuple.__new__(type(own), items)
        elif is_alike and saved.parts:
            self._restore_parts(own, saved.parts)
        return own

    def _restore_parts(self, own: Any, parts: dict[Any, Saved]) -> None:
        had = _parts_of(own)
        if isinstance(own, list) and len(own) != len(parts):
            return
        for key, part in parts.items():
            before = had.get(key, ABSENT)
            if (after := self.restored(before, part)) is not before:
                _set_part(own, key, after)
        for key in had.keys() - parts.keys() if isinstance(own, dict) else ():
            del own[key]


def kind_of(value: Any) -> str:
    """Return what tells whether another process's value can stand for this one."""
    if type(value) is FunctionType:
        code, module = value.__code__, value.__globals__.get("__name__")
        return f"{module}.{code.co_qualname}:{code.co_firstlineno}"
    if issubclass(type(value), type):
        return f"class {value.__module__}.{value.__qualname__}"
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if type(value) is np.memmap:
        return f"{kind} of {os.path.basename(value.filename or '')}"
    if type(value) in (io.TextIOWrapper, io.BufferedReader) and getattr(value, "mode", "") in _READ:
        return f"{kind} of {os.path.basename(str(value.name))}"
    return kind


def _is_code(value: Any) -> bool:
    """Return whether it is a function or a class that each process makes by its own import."""
    if type(value) is FunctionType:
        return is_own(value.__globals__.get("__name__"))
    return issubclass(type(value), type) and is_own(value.__module__)


def _parts_of(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return {key: item for key, item in items if type(key) in (str, int)}
    if kind is FunctionType and _is_code(value):
        parts = {("default", n): item for n, item in enumerate(value.__defaults__ or ())}
        parts |= {("keyword", n): item for n, item in (value.__kwdefaults__ or {}).items()}
        for number, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):  # The variable is not set yet.
                parts["cell", number] = cell.cell_contents
        return parts | public(vars(value))
    if _is_code(value):
        members = {} if issubclass(value, enum.Enum) else public(vars(value))
        return {
            name: item
            for name, item in members.items()
            if type(item) in _METHODS or not hasattr(type(item), "__get__")
        }
    is_record = kind in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind)
    if (is_record or is_users(kind)) and not issubclass(kind, type | enum.Enum):
        members = {}
        for name in _slots_of(kind):
            with suppress(AttributeError):  # The slot is not set.
                members[name] = object.__getattribute__(value, name)
        with suppress(AttributeError):
            members |= object.__getattribute__(value, "__dict__")
        return public(members)
    return {}


def _slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def _set_part(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict | list):
        owner[key] = value
    elif isinstance(owner, type):
        setattr(owner, key, value)
    elif key in _slots_of(type(owner)):
        object.__setattr__(owner, key, value)
    elif isinstance(key, str):
        vars(owner)[key] = value
    elif key[0] == "default":
        owner.__defaults__ = (
            *owner.__defaults__[: key[1]],
            value,
            *owner.__defaults__[key[1] + 1 :],
        )
    elif key[0] == "keyword":
        owner.__kwdefaults__[key[1]] = value
    else:
        owner.__closure__[key[1]].cell_contents = value


def public(members: Mapping[str, Any]) -> dict[Any, Any]:
    """Return the members without Python's own, whose names begin with two underscores."""
    return {
        name: value
        for name, value in dict(members).items()
        if isinstance(name, str) and name.isidentifier() and not name.startswith("__")
    }


def _is_of_this_process(name: Any, value: Any) -> bool:
    """Return whether it names a device, an open file or the process itself."""
    if kind_of(value) == "torch.device":
        return True
    if type(value) not in (str, int, bool) or not isinstance(name, str):
        return False
    if type(value) is int and _NUMBER_NAME.fullmatch(name):
        return True
    is_like_one = type(value) is not str or _DEVICE_VALUE.fullmatch(value)
    return bool(is_like_one and _DEVICE_NAME.fullmatch(name))


def withheld_flags(saved: dict[Any, Saved], functions: Iterable[FunctionType]) -> dict[Any, Saved]:
    """Find the values that record that something was loaded, as in `if not _is_loaded: ...`.

    Where that thing cannot travel, they must not either, or the other process would never load it.
    """
    stuck = {name for name, each in saved.items() if not (each.is_whole or each is WITHHELD)}
    flags: set[str] = set()
    for function in functions if stuck else ():
        if (
            function.__name__ != "__init__"
            and (names := names_in(function.__code__)).stored & stuck
        ):
            flags |= (names.stored & names.loaded) | names.set_to_true
    return dict.fromkeys((flags & saved.keys()) - stuck, WITHHELD)


class _Sink(io.BytesIO):
    """Takes a pickle and its large buffers, and gives up when they grow too large."""

    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self.most_bytes, self.hash, self._size = most_bytes, xxhash.xxh3_128(), 0
        self.buffers: list[Any] = []

    @property
    def is_full(self) -> bool:
        return self._size > self.most_bytes

    def write(self, data: Any) -> int:
        self._count(data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data))
        return super().write(data)

    def stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LARGE_BUFFER:
            return True
        self._count(raw)
        self.buffers.append(np.frombuffer(raw, np.uint8))
        return False

    def _count(self, data: memoryview) -> None:
        self._size += data.nbytes
        if self.is_full:
            raise pickle.PicklingError("it is too large")
        self.hash.update(data)


class _ValuePickler(SharingPickler):
    def __init__(self, sink: _Sink, takes_foreign: bool) -> None:
        # A module's memmap writes to its file, as it would if the actor's own import had made it.
        super().__init__(sink, protocol=5, buffer_callback=sink.stays_in_band, shares_writes=True)
        self._sink, self._takes_foreign = sink, takes_foreign

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        package = str(kind.__module__).partition(".")[0]
        is_tensor = package == "torch" and isinstance(obj, sys.modules["torch"].Tensor)
        if (
            kind is object  # A sentinel, whose copy would be another.
            or issubclass(kind, io.IOBase)
            # Copies of a generator would give each reader the same draws.
            or issubclass(kind, random.Random | np.random.Generator | np.random.RandomState)
            or kind_of(obj) in ("torch.device", "torch._C.Generator")
            or (is_tensor and obj.device.type != "cpu")
        ):
            raise pickle.PicklingError("it belongs to this process")
        is_plain = package in sys.stdlib_module_names or package == "numpy" or is_tensor
        if not (is_plain or issubclass(kind, type) or is_users(kind)):
            if not self._takes_foreign:
                raise pickle.PicklingError("it is of an installed class")
            self._sink.most_bytes = min(self._sink.most_bytes, _MOST_FOREIGN_BYTES)
        reduced = super().reducer_override(obj)
        is_copied = issubclass(kind, np.ndarray) and reduced is NotImplemented
        if is_copied and obj.nbytes > self._sink.most_bytes:
            raise pickle.PicklingError("it is too large")
        if kind is FunctionType and reduced is not NotImplemented and _is_code(obj):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            module, defaults = obj.__globals__["__name__"], (obj.__defaults__, obj.__kwdefaults__)
            return _function, (module, obj.__code__, *defaults, cells), vars(obj)
        return reduced


def _function(module: str, code: Any, defaults: Any, keywords: Any, cells: list[Any]) -> Any:
    """Make a lambda or an inner function that uses its module's globals, and no copy of them."""
    closure = tuple(map(CellType, cells))
    function = FunctionType(code, vars(importlib.import_module(module)), None, defaults, closure)
    function.__kwdefaults__ = keywords
    return function
