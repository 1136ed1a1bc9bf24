"""`File`, which is a listed file that can be read with retries and with checks for changes."""

import contextlib
import io
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from raydata_feed.errors import DataError, FeedError, PathNotFoundError, StorageError
from raydata_feed.primitives.timing import STORAGE, Spent, meter
from raydata_feed.storage.cache import PAGE_BYTES, ChunkCache
from raydata_feed.storage.credentials import safe_cause, without_credentials
from raydata_feed.storage.filesystems import (
    Version,
    address_of,
    has_headers,
    open_remote,
    version_of,
)
from raydata_feed.storage.retries import may_pass, retrying

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16
_STREAMED_AT_ONCE = 2**20


def is_remote(filesystem: Any) -> bool:
    return bool(filesystem.type_name != "local")


def each_of(request: Callable[[Any], T], items: Sequence[Any], remote: bool) -> Iterator[T]:
    """Yield `request(item)` for each item in order, several at once if storage is remote."""
    if not remote or len(items) < 2:
        yield from map(request, items)
        return

    def measured(item: Any) -> tuple[T, Spent]:
        with meter().measuring(stage) as spent:
            return request(item), spent

    def earliest() -> T:
        with meter().split(stage) as sample:
            result, spent = started.popleft().result()
            sample.add(spent)
        return result

    stage = meter().stage
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        started: deque[Future[tuple[T, Spent]]] = deque()
        for item in items:
            started.append(threads.submit(measured, item))
            if len(started) == _REQUESTS_AT_ONCE:
                yield earliest()
        while started:
            yield earliest()


class _Originals(Protocol):
    def check(self, file: "File", handle: Any) -> None: ...


@dataclass(slots=True)
class File:
    """A file on some file system, with the size and time that its listing gave."""

    filesystem: Any
    path: str
    size: int
    name: str
    """This is the path below the folder that was asked for, so it stays the same if data moves."""
    modified: int | None = None
    originals: _Originals | None = field(default=None, compare=False, repr=False)
    """If it is set, as by `changes.watch`, what was read is checked against it before its use."""
    number: int = field(default=0, compare=False, repr=False)
    """This is its index among the files that `originals` has recorded."""
    cache: ChunkCache | None = field(default=None, compare=False, repr=False)
    """If it is set, and the file is remote, all reads go through it."""

    @classmethod
    def of(cls, filesystem: Any, info: Any) -> "File":
        return cls(filesystem, info.path, info.size, info.base_name, info.mtime_ns)

    @property
    def is_remote(self) -> bool:
        return is_remote(self.filesystem)

    @property
    def is_cached(self) -> bool:
        return self.cache is not None and self.is_remote

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield a seekable handle. Any failure inside becomes an error that names the file.

        Bytes that are read at an offset have been checked for changes once the `with` block has
        ended. Bytes that are read as a stream are checked before they are returned.
        """
        with self._naming_failures(), meter().timed(STORAGE):
            remote = _CachedReads if self.cache else _RemoteReads
            reads = (remote if self.is_remote else _Reads)(self)
        with contextlib.ExitStack() as stack:
            stack.callback(reads.release)
            try:
                yield _Handle(reads, "r")
            except Exception as error:
                # A parser fails in many ways on a file that was replaced, and only this check names
                # the cause.
                if not may_pass(error.__cause__):
                    reads.doubt(error)
                    with contextlib.suppress(StorageError):
                        reads.confirm()
                is_ours = isinstance(error, FeedError)
                if is_ours or not isinstance(error, OSError | pa.ArrowException):
                    raise
                if getattr(error, "errno", None):
                    raise StorageError(f"{self.path} cannot be read: {error}") from error
                raise DataError(
                    f"{self.path} is cut, damaged or in another format: {error}"
                ) from error
            reads.confirm()

    @contextlib.contextmanager
    def opened_plainly(self) -> Iterator[Any]:
        """Yield a handle with `read_at`, whose reads are not retried or checked for changes."""
        with self._naming_failures(), retrying(self._open) as handle:
            yield handle

    def read(self) -> bytes:
        if self.is_cached:
            with self.open() as handle:
                return bytes(handle.read_at(self.size, 0))
        with meter().timed(STORAGE), self.opened_plainly() as handle:
            data: bytes = retrying(partial(handle.read_at, self.size, 0)) if self.size else b""
            self._check(handle)
        return data

    def read_ahead(self, offset: int, size: int) -> None:
        """Have a local disk fetch these bytes in the background. Failures are left to the read."""
        if self.is_remote or not hasattr(os, "posix_fadvise"):
            return
        with meter().timed(STORAGE), contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def _open(self) -> Any:
        handle = (
            open_remote(self.filesystem, self.path) if self.is_remote else _LocalHandle(self.path)
        )
        if handle.size() != self.size:
            raise DataError(
                f"{self.path} has {handle.size()} bytes but had {self.size} when the feed was "
                "built; build the feed again once the file is complete"
            )
        return handle

    def _check(self, handle: Any) -> None:
        if self.originals:
            self.originals.check(self, handle)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except FeedError:
            raise
        except FileNotFoundError as error:
            raise PathNotFoundError.of(self.path) from safe_cause(error)
        except (OSError, pa.ArrowException) as error:
            message = f"{self.path} cannot be read: {without_credentials(str(error))}"
            raise StorageError(message) from safe_cause(error)


def written(file: File) -> DataError:
    return DataError(
        f"{file.path} has changed since the feed was built: it was replaced, rewritten or touched. "
        "Build the feed again; if the bytes are the same, a loader's saved state resumes on it"
    )


class _LocalHandle(io.FileIO):
    """A local file with its descriptor, which the checks need and Arrow's own handle hides."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._lock = threading.Lock()

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def read_at(self, size: int, offset: int) -> bytes:
        parts = []
        with self._lock:
            self.seek(offset)
            while size and (part := self.read(size)):
                parts.append(part)
                size -= len(part)
        return b"".join(parts)


class _Reads(io.RawIOBase):
    """A file object whose every read is a ranged request of its own, so that it can be retried.

    A local file is checked for changes after each read, which takes a microsecond.
    """

    def __init__(self, file: File) -> None:
        self._file, self._offset, self._meter = file, 0, meter()
        self._handle = self._open()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def tell(self) -> int:
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._next(self._file.size if size < 0 else size)
        self._offset += len(data)
        return data

    def read_at(self, size: int, offset: int) -> bytes:
        size = min(size, self._file.size - offset)
        with self._file._naming_failures(), self._meter.timed(STORAGE):
            return self._fetch(size, offset) if size > 0 else b""

    def confirm(self) -> None:
        """Raise unless all that was read so far is of the original file."""

    def doubt(self, error: Exception) -> None:
        """Note an error that was raised while the file was open."""

    def release(self) -> None:
        """End the reading. `close` does not, since Arrow calls it when it drops a stream."""
        self._handle.close()

    def _open(self) -> Any:
        return retrying(self._file._open)

    def _next(self, size: int) -> bytes:
        return self.read_at(size, self._offset)

    def _fetch(self, size: int, offset: int) -> bytes:
        data: bytes = retrying(partial(self._handle.read_at, size, offset), self._meter)
        self._file._check(self._handle)
        return data


class _RemoteReads(_Reads):
    """The reads of a remote object, which is opened again after them to check for changes.

    An object may be replaced between any two requests. On S3 and Azure, the new handle then serves
    the next reader of the file, which makes up for the extra request.
    """

    def __init__(self, file: File) -> None:
        self._is_checked, self._is_stream = True, True
        self._ahead = io.BytesIO()
        super().__init__(file)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._is_stream = False
        return super().seek(offset, whence)

    def confirm(self) -> None:
        if self._file.originals and not self._is_checked:
            with self._file._naming_failures(), self._meter.timed(STORAGE):
                self._handle.close()
                self._handle = retrying(self._file._open, self._meter)
                self._file._check(self._handle)
            self._is_checked = True

    def release(self) -> None:
        if self._file.originals and self._is_checked:
            self._spare(self._handle)
        else:
            super().release()

    def _spare(self, handle: Any) -> None:
        if has_headers(self._file.filesystem):
            with _spares_lock:
                _spares.append((self._file, handle))
        else:
            handle.close()

    def _open(self) -> Any:
        with _spares_lock:
            for index, (file, handle) in enumerate(_spares):
                if file is self._file:
                    del _spares[index]
                    return handle
        return super()._open()

    def _next(self, size: int) -> bytes:
        if not self._is_stream or not self._file.originals:
            return super()._next(size)
        data = self._ahead.read(size)
        if missing := size - len(data):
            # A decompressor asks for little at a time, and each request here needs a second one for
            # the check. So this reads ahead.
            more = self.read_at(max(missing, _STREAMED_AT_ONCE), self._offset + len(data))
            self.confirm()
            self._ahead = io.BytesIO(more)
            data += self._ahead.read(missing)
        return data

    def _fetch(self, size: int, offset: int) -> bytes:
        self._is_checked = False
        data: bytes = retrying(partial(self._handle.read_at, size, offset), self._meter)
        return data


class _CachedReads(_RemoteReads):
    """The reads of a remote object through a cache. It is opened only for what the cache lacks."""

    def __init__(self, file: File) -> None:
        assert file.cache is not None
        super().__init__(file)
        address = address_of(file.filesystem, file.path)
        self._pages = file.cache.pages_of(address, file.size, self._checked_version)

    def doubt(self, error: Exception) -> None:
        is_unparsed = isinstance(error, DataError | pa.ArrowException | OSError)
        if is_unparsed and not isinstance(error, StorageError):
            self._pages.doubt()

    def release(self) -> None:
        if self._handle is not None:
            super().release()

    def _open(self) -> Any:
        return None

    def _fetch(self, size: int, offset: int) -> bytes:
        return self._pages.read(size, offset, self._fetch_uncached, self._fetch_to_keep)

    def _fetch_uncached(self, size: int, offset: int) -> bytes:
        if self._handle is None:
            self._handle = super()._open()
        return super()._fetch(size, offset)

    def _fetch_to_keep(self, size: int, offset: int) -> tuple[bytes, bool]:
        with super()._open() as handle:
            data = retrying(partial(handle.read_at, size, offset), self._meter)
        is_current = self._pages.are_of(self._checked_version())
        # A file of one page cannot come out as a blend of two versions.
        if not is_current and self._file.originals and self._file.size > PAGE_BYTES:
            raise written(self._file)
        return data, is_current

    def _checked_version(self) -> Version:
        handle = retrying(self._file._open, self._meter)
        self._file._check(handle)
        version = version_of(self._file.filesystem, self._file.path, handle)
        self._spare(handle)
        return version


_spares: deque[tuple[File, Any]] = deque(maxlen=256)
"""These handles are kept for reuse. They hold no connection, only the fetched headers."""
_spares_lock = threading.Lock()


class _Handle(pa.PythonFile):  # type: ignore[misc]
    """An Arrow file that passes `read_at` straight on, since Arrow's own would copy the bytes."""

    def __init__(self, reads: _Reads, mode: str) -> None:
        self.read_at = reads.read_at
