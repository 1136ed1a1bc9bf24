"""`MappedFile`, by which another process maps the bytes that a `np.memmap` shows."""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, Self

import numpy as np
import xxhash

from raydata_feed.errors import DataError, FeedError, PathNotFoundError, StorageError
from raydata_feed.storage import mounts
from raydata_feed.storage.sampling import spread

Mode = Literal["r", "c", "r+"]

_SAMPLES, _SAMPLE_BYTES = 16, 4096
_ADVICE = (
    "Readers open a np.memmap by its path. Use storage that all nodes share, or send its values by "
    "passing np.array() of it"
)


@dataclass(frozen=True)
class MappedFile:
    """Some bytes of a file, and what tells that file from another. Unpickling this maps them."""

    path: str
    offset: int
    nbytes: int
    mode: Mode
    node: tuple[str, ...]
    pid: int
    device: int
    inode: int
    modified: int | None
    """If this is set, the file that another node sees must have that time of modification."""
    sample: int

    @classmethod
    def of(cls, whole: Any, path: str, mode: Mode) -> Self:
        """Describe the memmap that has opened the file which is now at `path`."""
        is_shared = mounts.is_shared(mounts.mount_kind(os.stat(path).st_dev))
        if (may_write := whole.mode in ("r+", "w+")) and is_shared:
            whole.flush()  # The processes of this node see the writes anyway, but others do not.
        status = os.stat(path)
        # Only of a file that the program cannot have written may a node have its own copy.
        modified = status.st_mtime_ns if is_shared or may_write else None
        home = mounts.this_node(), os.getpid(), status.st_dev, status.st_ino
        return cls(path, whole.offset, whole.nbytes, mode, *home, modified, _sample(whole))

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, tuple(vars(self).values())

    def map(self) -> Any:
        """Return a memmap of the bytes, or raise if this process cannot find them."""
        try:
            with self._open() as file:
                return self._map(file)
        except FeedError:
            raise
        except FileNotFoundError:
            raise PathNotFoundError(
                f"{self.path} is gone, or this node cannot see it. {_ADVICE}"
            ) from None
        except OSError as error:
            raise StorageError(f"{self.path} cannot be mapped: {error}. {_ADVICE}") from error

    def _open(self) -> BinaryIO:
        if self.node == mounts.this_node() and not self._is_at(self.path):
            # A memmap keeps its file open, so one that was moved or deleted can still be reached.
            for link in filter(self._is_at, glob.glob(f"/proc/{self.pid}/fd/*")):
                with suppress(OSError):
                    return open(link, "r+b" if self.mode == "r+" else "rb")
        return open(self.path, "r+b" if self.mode == "r+" else "rb")

    def _is_at(self, path: str | int) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == (self.device, self.inode)

    def _map(self, file: BinaryIO) -> Any:
        status = os.fstat(file.fileno())
        if status.st_size < (end := self.offset + self.nbytes):
            raise cut_error(self.path, status.st_size, end)
        try:
            whole = np.memmap(file, np.uint8, self.mode, self.offset, (self.nbytes,))
        except OSError:  # Linux refuses copy-on-write for a file that is larger than the memory.
            whole = np.memmap(file, np.uint8, "r", self.offset, (self.nbytes,))
        if self.node == mounts.this_node() and mounts.keeps_inodes(mounts.mount_kind(self.device)):
            is_same = self._is_at(file.fileno())
        else:
            is_same = self.modified in (None, status.st_mtime_ns) and _sample(whole) == self.sample
        if not is_same:
            raise DataError(
                f"{self.path} has been replaced, or this node has another file there than the one "
                f"that the program has mapped. {_ADVICE}"
            )
        return whole


def cut_error(path: object, size: int, end: int) -> DataError:
    return DataError(
        f"{path} has only {size:,} bytes, but a np.memmap of it ends at byte {end:,}; open it "
        "again once it is complete, and build the feed again"
    )


def _map(*fields: Any) -> Any:
    return MappedFile(*fields).map()


def _sample(whole: Any) -> int:
    data = np.asarray(whole).reshape(-1, order="A").view(np.uint8)
    starts = spread(max(len(data) - _SAMPLE_BYTES + 1, 1), _SAMPLES)
    return xxhash.xxh3_64_intdigest(b"".join(data[at : at + _SAMPLE_BYTES].data for at in starts))
