"""Memory mapping of files that never change, so that all processes of a node share them."""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from raydata_feed.errors import PathNotFoundError, StorageError
from raydata_feed.storage.file import File
from raydata_feed.storage.folder import Folder, final_name

_COPIED_AT_ONCE = 8 * 2**20


class Mapper:
    """It maps the files of one folder. Those of a remote folder are copied to this node first."""

    def __init__(self, folder: Folder) -> None:
        self._copies: Folder | None = None
        self._doubted: set[str] = set()
        if folder.is_remote:
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            digest = hashlib.sha256(f"{folder.filesystem.type_name} {folder.path}".encode())
            self._copies = Folder.of(Path(home, "raydata_feed", digest.hexdigest()[:24]), None)

    def map(self, file: File) -> memoryview:
        path = file.path if self._copies is None else _copy(file, self._copies)
        try:
            # Unlike Python's own, this mapping holds no file descriptor.
            with pa.memory_map(path) as mapped:
                return memoryview(mapped.read_buffer()).cast("B")
        except OSError as error:
            is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
            raise (PathNotFoundError if is_gone else StorageError)(
                f"{path} cannot be read: {error}"
            ) from error

    def is_still(self, file: File, size: int) -> bool:
        """Tell whether a mapping of that size is still safe to read.

        It is not if the file was truncated, or if another NFS client has deleted it, which only
        opening the file reveals.
        """
        if self._copies is None:
            try:
                os.close(os.open(file.path, os.O_RDONLY))
            except OSError:
                return False
        return file.size == size

    def blames_copy(self, name: str) -> bool:
        """Delete this node's copy of a damaged file, and tell whether mapping it again may help.

        Each file gets one such chance, since the damage may be in the original.
        """
        if self._copies is None or name in self._doubted:
            return False
        self._doubted.add(name)
        self._copies.delete(name)
        return True

    def keep_only(self, names: Collection[str]) -> None:
        """Delete this node's copies of all files but these."""
        for name in self._copies.files() if self._copies else ():
            if self._copies and name == final_name(name) and name not in names:
                with suppress(StorageError):
                    self._copies.delete(name)


def _copy(file: File, copies: Folder) -> str:
    found = copies.find(file.name)
    if found is None or found.size != file.size:
        copies.make()
        with copies.create(file.name) as stream, file.open() as source:
            shutil.copyfileobj(source, stream, _COPIED_AT_ONCE)
    return copies / file.name
