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
    """A pickled value. Unpickling the parcel gives that value, except in a gateway."""

    buffers: list[Any]
    """The pickle, and then its out-of-band buffers."""
    references: list[Any]
    """Those inside the value travel beside it, where Ray can count them."""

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
        return _arrive, (list(map(pickle.PickleBuffer, self.buffers)), self.references)


@dataclass(frozen=True)
class SerializedInFile:
    """A parcel whose buffers lie in a file. Each process that unpickles it maps that file."""

    path: str
    places: list[tuple[int, int]]
    """The offset and size of each buffer."""
    references: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive_filed, (self.path, self.places, self.references)


def write_buffers(parcel: Serialized, file: IO[bytes]) -> list[tuple[int, int]]:
    """Return the offset and size of each. They are aligned as those in Ray's store are."""
    places = []
    for buffer in parcel.buffers:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        places.append((file.tell(), file.write(buffer)))
    file.flush()
    return places


def map_buffers(file: IO[bytes], places: list[tuple[int, int]]) -> list[memoryview]:
    whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [whole[start : start + size] for start, size in places]


def enclose(reference: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` value of a reference within the parcel that is being made."""
    if (references := _enclosed.get(None)) is None:
        raise pickle.PicklingError("it holds a connection to this program's Ray cluster")
    references.append(reference)
    return _enclosed_at, (len(references) - 1,)


def _enclosed_at(index: int) -> Any:
    return _enclosed.get()[index]


def _arrive_filed(path: str, places: list[tuple[int, int]], references: list[Any]) -> Any:
    if is_gateway:
        return SerializedInFile(path, places, references)
    with open(path, "rb") as file:
        return _arrive(map_buffers(file, places), references)


def _arrive(buffers: list[Any], references: list[Any]) -> Any:
    if is_gateway:
        return Serialized(buffers, references)
    token = _enclosed.set(references)
    try:
        return pickle.loads(buffers[0], buffers=buffers[1:])
    finally:
        _enclosed.reset(token)
