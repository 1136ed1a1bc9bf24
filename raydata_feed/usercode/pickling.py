"""Pickling of users' functions, values and exceptions, between a program and its own readers."""

import importlib
import inspect
import io
import pickle
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from raydata_feed.errors import PicklingError, ReaderError
from raydata_feed.usercode.memmaps import Memmaps

_LARGE_BUFFER = 2**16
_CODE = (FunctionType, type, ModuleType)
_GLOBAL_GENERATORS = {
    "random": "random.__self__",
    "numpy.random": "rand.__self__",
    "torch": "default_generator",
}
_GENERATOR_CLASSES = ("Random", "RandomState", "Generator")
_noted: ContextVar[list[Any] | None] = ContextVar("noted", default=None)

functions_sent_by_value: weakref.WeakSet[FunctionType] = weakref.WeakSet()
"""This process has received these functions by value. Each has copies of its globals."""


@contextmanager
def noting_code() -> Iterator[list[Any]]:
    """Yield a list that gathers the functions, classes and modules that are pickled meanwhile."""
    code: list[Any] = []
    token = _noted.set(code)
    try:
        yield code
    finally:
        _noted.reset(token)


def is_for_own_actors() -> bool:
    """Return whether what is being pickled goes to the program's actors, and so is not stored."""
    return _noted.get() is not None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that also handles tensors and the global generators, and notes code."""

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and type(obj) is getattr(torch, "Tensor", None):
            # Torch's own pickle of a view holds the whole storage, and is slow.
            try:
                return _tensor, (obj.numpy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        if type(obj).__name__ in _GENERATOR_CLASSES:
            # `from random import random` gives a method of the global generator. A copy of that
            # generator would never be seeded.
            for library in filter(sys.modules.__contains__, _GLOBAL_GENERATORS):
                if obj is _global_generator(library):
                    return _global_generator, (library,)
        reduced = super().reducer_override(obj)
        if (noted := _noted.get()) is None:
            return reduced
        if issubclass(type(obj), _CODE):
            noted.append(obj)
            if type(obj) is FunctionType and reduced is not NotImplemented:
                return partial(_function, reduced[0]), *reduced[1:]
        elif callable(obj):  # A wrapper such as an `lru_cache` is pickled by its name alone.
            wrapped = inspect.getattr_static(obj, "__wrapped__", None)
            noted += [wrapped] if type(wrapped) is FunctionType else []
        return reduced


class SharingPickler(Pickler):
    """A pickler for what a program sends to its actors, which map a memmap's file themselves."""

    def __init__(self, *arguments: Any, shares_writes: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._memmaps = Memmaps(shares_writes)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (np.ndarray, np.memmap):
            return self._memmaps.reduce(obj)
        return super().reducer_override(obj)


def _global_generator(library: str) -> Any:
    return attrgetter(_GLOBAL_GENERATORS[library])(importlib.import_module(library))


def _function(make: Any, *arguments: Any) -> Any:
    functions_sent_by_value.add(function := make(*arguments))
    return function


def _tensor(array: Any) -> Any:
    import torch

    if array.flags.writeable:
        return torch.from_numpy(array)
    # Torch warns of a read-only array, such as a data set's tensor that the readers share.
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def dumps(value: Any, what: str, pickler: type[Pickler] = Pickler) -> bytes:
    """Pickle `value`, or raise an error that calls it `what`."""
    file = io.BytesIO()
    _dump(pickler(file, protocol=5), value, what)
    return file.getvalue()


def dumps_apart(
    value: Any, what: str, pickler: type[Pickler] = SharingPickler
) -> tuple[bytes, list[Any]]:
    """Return a pickle and its large buffers, which the object store can share without a copy."""
    file, buffers = io.BytesIO(), []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BUFFER:
            return True
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    _dump(pickler(file, protocol=5, buffer_callback=in_band), value, what)
    return file.getvalue(), buffers


@dataclass(frozen=True)
class PickledValue:
    """A value on its way to a consumer. Its large buffers are not copied into the pickle."""

    data: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: Any, what: str, may_change: bool = True) -> "PickledValue":
        """Pickle the value. If it `may_change` before it is sent, its buffers are copied now."""
        data, buffers = dumps_apart(value, what, Pickler)
        return cls(data, [buffer.copy() for buffer in buffers] if may_change else buffers)

    def __len__(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))

    def load(self) -> Any:
        """Return a copy of the value, which may be written to and keeps no block alive."""
        return pickle.loads(self.data, buffers=[buffer.copy() for buffer in self.buffers])


def dumps_each(values: Iterable[Any], what: str) -> tuple[bytes, list[int]]:
    """Pickle each value on its own, and return the joined pickles and their offsets."""
    file = io.BytesIO()
    pickler = Pickler(file, protocol=5)
    offsets = [0]
    for value in values:
        _dump(pickler, value, what)
        pickler.clear_memo()
        offsets.append(file.tell())
    return file.getvalue(), offsets


def _dump(pickler: Pickler, value: Any, what: str) -> None:
    try:
        pickler.dump(value)
    except PicklingError:
        raise
    except Exception as error:
        raise PicklingError(
            f"{what} cannot be pickled ({error}), so it cannot pass between tasks or processes; "
            "keep locks, open files and connections in the __init__ of a class, and pass the class"
        ) from error


@dataclass(frozen=True)
class CarriedError:
    """An exception in a form that can be sent from an actor to its caller.

    Plain pickling calls the class with the exception's args, which fails for most classes with an
    `__init__` of their own, and one unpicklable attribute would lose the whole exception.
    """

    classes: tuple[bytes | None, ...]
    args: tuple[tuple[bytes | None, str], ...]
    attributes: dict[str, bytes | None]
    trace: str
    line: str

    @classmethod
    def of(cls, error: BaseException, actor: str = "reader") -> "CarriedError":
        """Capture an exception. If `actor` is empty, its traceback is left out."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        reduced: Any = _built_in(type(error)).__reduce__(error)
        attributes = {**(reduced[2] if len(reduced) > 2 else {}), **vars(error)}
        return cls(
            tuple(map(_try_dumps, kinds)),
            tuple((_try_dumps(arg), repr(arg)[:1000]) for arg in reduced[1]),
            {name: _try_dumps(value) for name, value in attributes.items()},
            actor and f"In the {actor}:\n{trace}",
            repr(error)[:600],
        )

    def rebuild(self) -> BaseException:
        """Return the exception, as the nearest of its classes that this process can load."""
        kind = next(filter(None, (_try_loads(data, None) for data in self.classes)))
        args = [_try_loads(data, shown) for data, shown in self.args]
        error: BaseException
        try:
            base = _built_in(kind)
            error = base.__new__(kind, *args)
            base.__init__(error, *args)
        except Exception:
            error = ReaderError(f"an actor raised {kind.__name__}{tuple(args)!r}")
        vars(error).update({name: _try_loads(data, None) for name, data in self.attributes.items()})
        if self.trace:
            error.add_note(self.trace)
        return error


def _built_in(kind: type[BaseException]) -> type[BaseException]:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _try_dumps(value: Any) -> bytes | None:
    try:
        return dumps(value, "a part of an exception")
    except PicklingError:
        return None


def _try_loads(data: bytes | None, otherwise: Any) -> Any:
    try:
        return otherwise if data is None else pickle.loads(data)
    except Exception:
        return otherwise
