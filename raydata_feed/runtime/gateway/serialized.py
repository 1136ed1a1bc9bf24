"""Values that pass through a gateway unopened, so that it neither copies nor imports them."""

import mmap
import pickle
from contextvars import ContextVar
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle

_ALIGNMENT = 64

is_gateway = False
_enclosed: ContextVar[list[Any]] = ContextVar("enclosed")


@dataclass(frozen=True)
class Serialized:
    """A pickled value. Unpickling this object gives that value, except in a gateway."""

    buffers: list[Any]
    """The first is the pickle, and the others are its out-of-band buffers."""
    references: list[Any]
    """The Ray references inside the value travel beside it, where Ray can count them."""

    @classmethod
    def of(cls, value: Any) -> "Serialized":
        buffers: list[pickle.PickleBuffer] = []
        references: list[Any] = []
        token = _enclosed.set(references)
        try:
            data = cloudpickle.dumps(value, 5, buffers.append)
        finally:
            _enclosed.reset(token)
        return cls([data, *(buffer.raw().toreadonly() for buffer in buffers)], references)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (list(map(pickle.PickleBuffer, self.buffers)), self.references)


@dataclass(frozen=True)
class PlainlyPickled:
    """Unpickling this gives its value, which holds no reference and no class of the user's.

    Python's own pickler is several times as fast as Ray's, which runs Python code for each object.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.value, 5),)


@dataclass(frozen=True)
class SerializedInFile:
    """A pickled value whose buffers lie in a file, which each process that unpickles it maps."""

    path: str
    extents: list[tuple[int, int]]
    """These give the offset and size of each buffer."""
    references: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_from_file, (self.path, self.extents, self.references)


def write_buffers(value: Serialized, file: IO[bytes]) -> list[tuple[int, int]]:
    """Write the buffers, aligned as in Ray's store, and return the offset and size of each."""
    extents = []
    for buffer in value.buffers:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        extents.append((file.tell(), file.write(buffer)))
    file.flush()
    return extents


def map_buffers(file: IO[bytes], extents: list[tuple[int, int]]) -> list[memoryview]:
    whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [whole[start : start + size] for start, size in extents]


def enclose(reference: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` value of a reference within the value that is being pickled."""
    if (references := _enclosed.get(None)) is None:
        raise pickle.PicklingError("it holds a connection to this program's Ray cluster")
    references.append(reference)
    return _enclosed_at, (len(references) - 1,)


def _enclosed_at(index: int) -> Any:
    return _enclosed.get()[index]


def _load_from_file(path: str, extents: list[tuple[int, int]], references: list[Any]) -> Any:
    if is_gateway:
        return SerializedInFile(path, extents, references)
    with open(path, "rb") as file:
        return _load(map_buffers(file, extents), references)


def _load(buffers: list[Any], references: list[Any]) -> Any:
    if is_gateway:
        return Serialized(buffers, references)
    token = _enclosed.set(references)
    try:
        return pickle.loads(buffers[0], buffers=buffers[1:])
    finally:
        _enclosed.reset(token)
