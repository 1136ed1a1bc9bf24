"""`File`: a listed file, and reading it."""

import contextlib
import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from raydata_feed.errors import DataError, FeedError, PathNotFoundError, StorageError
from raydata_feed.storage.retries import retrying
from raydata_feed.timing import STORAGE, Spent, meter

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16


def is_remote(filesystem: Any) -> bool:
    return bool(filesystem.type_name != "local")


def each_of(request: Callable[[Any], T], items: Sequence[Any], remote: bool) -> Iterator[T]:
    """`map`, with some requests under way side by side where storage is remote."""
    if not remote or len(items) < 2:
        yield from map(request, items)
        return

    def measured(item: Any) -> tuple[T, Spent]:
        with meter().measuring(stage) as spent:
            return request(item), spent

    def earliest() -> T:
        with meter().split(stage) as sample:
            answer, spent = started.popleft().result()
            sample.add(spent)
        return answer

    stage = meter().stage
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        started: deque[Future[tuple[T, Spent]]] = deque()
        for item in items:
            started.append(threads.submit(measured, item))
            if len(started) == _REQUESTS_AT_ONCE:
                yield earliest()
        while started:
            yield earliest()


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int
    name: str
    """The path below the folder that was asked for, which stays the same when data is moved."""
    modified: int | None = None

    @classmethod
    def of(cls, filesystem: Any, info: Any) -> "File":
        return cls(filesystem, info.path, info.size, info.base_name, info.mtime_ns)

    @property
    def is_remote(self) -> bool:
        return is_remote(self.filesystem)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """A seekable handle. Any failure inside becomes an error that names the file."""
        with self._naming_failures(), meter().timed(STORAGE):
            handle = retrying(self._open)
        with handle:
            try:
                yield _Handle(_Reads(self, handle), "r")
            except FeedError:
                raise
            except (OSError, pa.ArrowException) as error:
                if getattr(error, "errno", None):
                    raise StorageError(f"{self.path} cannot be read: {error}") from error
                raise DataError(
                    f"{self.path} is cut, damaged or in another format: {error}"
                ) from error

    def read(self) -> bytes:
        with self.open() as handle:
            return bytes(handle.read_at(self.size, 0))

    def foretell(self, offset: int, size: int) -> None:
        """Have a local disk fetch these bytes in the background. The read reports any failure."""
        if self.is_remote or not hasattr(os, "posix_fadvise"):
            return
        with meter().timed(STORAGE), contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def _open(self) -> Any:
        handle = self.filesystem.open_input_file(self.path)
        if handle.size() != self.size:
            raise DataError(
                f"{self.path} has {handle.size()} bytes but had {self.size} when the feed was "
                "built; build the feed again once the file is complete"
            )
        return handle

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise PathNotFoundError.of(self.path) from error
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"{self.path} cannot be read: {error}") from error


class _Reads(io.RawIOBase):
    """Each read is a ranged request of its own, so one that fails can be sent again."""

    def __init__(self, file: File, handle: Any) -> None:
        self._file, self._handle, self._offset, self._meter = file, handle, 0, meter()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._file.size if size < 0 else size, self._offset)
        self._offset += len(data)
        return data

    def read_at(self, size: int, offset: int) -> bytes:
        size = min(size, self._file.size - offset)
        with self._file._naming_failures(), self._meter.timed(STORAGE):
            read = partial(self._handle.read_at, size, offset)
            return retrying(read, self._meter) if size > 0 else b""


class _Handle(pa.PythonFile):  # type: ignore[misc]
    """Arrow's own `read_at` would copy what it gets from Python."""

    def __init__(self, reads: _Reads, mode: str) -> None:
        self.read_at = reads.read_at
