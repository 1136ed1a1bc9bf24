"""Memory mapping of local files that never change, so that all processes of a node share them."""

import errno
import os

import pyarrow as pa

from raydata_feed.errors import PathNotFoundError, StorageError
from raydata_feed.storage.file import File


class Mapper:
    """It maps local files. `Copies` does the same for remote ones."""

    def map(self, file: File) -> memoryview:
        try:
            # Unlike Python's own, this mapping holds no file descriptor.
            with pa.memory_map(file.path) as mapped:
                return memoryview(mapped.read_buffer()).cast("B")
        except OSError as error:
            is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
            raise (PathNotFoundError if is_gone else StorageError)(
                f"{file.path} cannot be read: {error}"
            ) from error

    def is_still(self, file: File, size: int) -> bool:
        """Tell whether a mapping of that size is still safe to read.

        It is not if the file was truncated, or if another NFS client has deleted it, which only
        opening the file reveals.
        """
        try:
            os.close(os.open(file.path, os.O_RDONLY))
        except OSError:
            return False
        return file.size == size
