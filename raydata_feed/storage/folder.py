"""`Folder`, which writes files in such a way that each appears whole or not at all."""

import contextlib
import errno
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from raydata_feed.errors import StorageError
from raydata_feed.storage.file import File, is_remote
from raydata_feed.storage.filesystems import info_of, infos_in
from raydata_feed.storage.listing import naming_failures, resolve
from raydata_feed.storage.retries import retrying

T = TypeVar("T")

_OBJECT_STORES = ("s3", "gcs", "abfs")
_SHOWN_WHEN_CLOSED = ("s3", "gcs")
"""Here an upload appears only at its end. On Azure, it starts by putting an empty blob in place."""
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


def final_name(name: str) -> str:
    """Return the name that a temporary file was meant to get. Any other name stays as it is."""
    return found[1] if (found := _TEMPORARY.fullmatch(name)) else name


@dataclass(frozen=True)
class Folder:
    """A folder on some file system. Its methods retry, and their errors name the path."""

    filesystem: Any
    path: str

    @classmethod
    def of(cls, given: Any, filesystem: Any) -> "Folder":
        return cls(*resolve(given, filesystem))

    @classmethod
    def around(cls, given: Any, filesystem: Any) -> tuple["Folder", str]:
        """Return the folder that holds a file, and the file's name."""
        filesystem, path = resolve(given, filesystem)
        return cls(filesystem, posixpath.dirname(path)), posixpath.basename(path)

    def __truediv__(self, name: str) -> str:
        return posixpath.join(self.path, name)

    @property
    def is_remote(self) -> bool:
        return is_remote(self.filesystem)

    def make(self) -> None:
        with naming_failures(self.path, "made"):
            if info_of(self.filesystem, self.path).is_file:
                raise StorageError(f"{self.path} is a file, where a folder is needed")
            if self.filesystem.type_name not in _OBJECT_STORES:
                missing = _missing_folders(_on_disk(self.filesystem, self.path))
                retrying(lambda: self.filesystem.create_dir(self.path))
                for path in missing:
                    _flush(os.path.dirname(path))

    def files(self, recursive: bool = False) -> dict[str, File]:
        """Return its files, keyed by their paths below the folder."""
        with naming_failures(self.path, "listed"):
            infos = [i for i in infos_in(self.filesystem, self.path, recursive) if i.is_file]
            names = [info.path[len(self.path) :].lstrip("/") for info in infos]
        files = (File.of(self.filesystem, info) for info in infos)
        return {name: replace(file, name=name) for name, file in zip(names, files, strict=True)}

    def find(self, name: str) -> File | None:
        with naming_failures(self / name, "looked up"):
            info = info_of(self.filesystem, self / name)
        return replace(File.of(self.filesystem, info), name=name) if info.is_file else None

    def file(self, name: str, size: int) -> File:
        return File(self.filesystem, self / name, size, name)

    def delete(self, name: str) -> None:
        with naming_failures(self / name, "deleted"), contextlib.suppress(FileNotFoundError):
            retrying(lambda: self.filesystem.delete_file(self / name))

    def rename(self, name: str, new_name: str) -> None:
        with naming_failures(self / name, "renamed"):
            if not retrying(lambda: self._move(name, new_name)):
                self.delete(name)

    def put(self, name: str, data: bytes | Callable[[Any], None], durable: bool = True) -> None:
        """Write or replace a file atomically. If `durable`, it is on the disk on return."""
        self._write(lambda: self._renamed_at_end(name, durable), name, data)

    def write(self, name: str, content: bytes | Callable[[Any], T], durable: bool = True) -> T:
        """Write a file under a new name. A function fills the stream, and is called again to retry.

        On an object store, an exception leaves the bytes so far under the name: pyarrow cannot
        abandon an upload, and renaming would copy the file.
        """
        if self.filesystem.type_name in _OBJECT_STORES:
            return self._write(lambda: self._open(name), name, content)
        return self._write(lambda: self._renamed_at_end(name, durable), name, content)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Any]:
        """Yield a stream to a file, which is on the disk once the `with` block succeeds."""
        # S3 cannot rename a file of over 5 GB, so it gets a temporary file only if
        # there is an older file to protect.
        is_direct = self.filesystem.type_name in _SHOWN_WHEN_CLOSED and not self.find(name)
        with contextlib.ExitStack() as stack:
            with naming_failures(self / name, "written"):
                opener: Any = self._deleted_on_failure if is_direct else self._renamed_at_end
                stream = stack.enter_context(opener(name))
            yield stream
            with naming_failures(self / name, "written"):
                stack.close()

    def sync(self, names: Iterable[str]) -> None:
        """Flush these files and their folders' entries, so that they outlast a loss of power."""
        paths = [self / name for name in names]
        for path in dict.fromkeys([*paths, *map(posixpath.dirname, paths), self.path]):
            with naming_failures(path, "written"):
                _flush(_on_disk(self.filesystem, path))

    def _write(
        self, opened: Callable[[], Any], name: str, content: bytes | Callable[[Any], T]
    ) -> T:
        def attempt() -> T:
            with opened() as stream:
                result: T = content(stream) if callable(content) else stream.write(content)
            return result

        with naming_failures(self / name, "written"):
            return retrying(attempt, is_long=True)

    def _move(self, name: str, new_name: str) -> bool:
        """Give a file another name, and tell whether the old one is gone.

        Azure's plain blobs cannot be renamed, so the server makes a copy, which replaces any blob
        of that name in one step.
        """
        try:
            self.filesystem.move(self / name, self / new_name)
        except pa.ArrowNotImplementedError:
            retrying(lambda: self.filesystem.copy_file(self / name, self / new_name))
            return False
        return True

    def _open(self, name: str) -> Any:
        return self.filesystem.open_output_stream(self / name, compression=None)

    @contextlib.contextmanager
    def _deleted_on_failure(
        self, name: str, final: str | None = None, durable: bool = False
    ) -> Iterator[Any]:
        try:
            with self._open(name) as stream:
                yield stream
            if durable:
                _flush(_on_disk(self.filesystem, self / name))
            if final and not self._move(name, final):
                with contextlib.suppress(StorageError):  # The file is in place, whole.
                    self.delete(name)
        except BaseException:
            with contextlib.suppress(OSError):
                self.filesystem.delete_file(self / name)
            raise
        if durable:
            self.sync([])

    def _renamed_at_end(self, name: str, durable: bool = True) -> Any:
        return self._deleted_on_failure(f".{name}.{secrets.token_hex(4)}.tmp", name, durable)


def _on_disk(filesystem: Any, path: str) -> str | None:
    """Return the operating system's path for a path, or None if the file system is not local."""
    if filesystem.type_name == "subtree":
        return _on_disk(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    return None if is_remote(filesystem) or os.name != "posix" else path or "/"


def _missing_folders(path: str | None) -> list[str]:
    if not path or os.path.exists(path):
        return []
    return [path.rstrip("/"), *_missing_folders(os.path.dirname(path.rstrip("/")))]


def _flush(path: str | None) -> None:
    if path is None:
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some mounts cannot flush, and a folder may be open for writing but not for reading.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS, errno.EACCES):
            raise
