"""`ChunkCache`, which keeps the bytes of remote files on a node's disk.

A file is kept in pages, under its address and its version, so the pages of a file that was replaced
are never found again. The first process of a node to open a file for a feed asks storage for the
version, and records it in the cache. So later epochs make no request, whichever reader gets the
file, and another feed makes one for each file.
"""

import errno
import os
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import xxhash

from raydata_feed.errors import ArgumentError, ArgumentTypeError, StorageError
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.storage.disk import DEFAULT_CACHE_BYTES
from raydata_feed.storage.entries import Entries
from raydata_feed.storage.filesystems import Version

PAGE_BYTES = 2**18

_FOLDER = "raydata_feed-chunks-1"
_SIGHTING = struct.Struct("<8s16s16s")
"""It has a feed's token, the digest of the version that the feed found, and its pages' key."""
_RECORD_BYTES = 100 * _SIGHTING.size
_SECOND = 10**9


@dataclass(frozen=True)
class ChunkCache:
    """One feed's use of a cache folder. It is sent to the readers with the feed's files."""

    entries: Entries
    token: bytes

    @classmethod
    def of(cls, cache_dir: Any, cache_bytes: Any) -> "ChunkCache | None":
        """Check the arguments of a `read_*` function, and return its cache if it has one."""
        if cache_dir is None:
            if cache_bytes is not None:
                raise ArgumentError("cache_bytes= limits the size of cache_dir=; pass that too")
            return None
        if not isinstance(cache_dir, str | os.PathLike):
            raise ArgumentTypeError(f"cache_dir must be a str or a Path, not {cache_dir!r}")
        if not (path := os.fspath(cache_dir)) or "://" in path:
            raise ArgumentError("cache_dir must be the path of a folder on each node's own disk")
        limit = DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        limit = whole_number("cache_bytes", limit, 2 * PAGE_BYTES)
        folder = os.path.join(os.path.abspath(os.path.expanduser(path)), _FOLDER)
        return cls(Entries(folder, limit, time.time_ns()), secrets.token_bytes(8))

    def require_usable(self) -> None:
        try:
            self.entries.make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(f"cache_dir= cannot be used as a folder: {error}") from error

    def pages_of(self, address: str, size: int, version: Callable[[], Version]) -> "Pages":
        """Return a file's pages. `version` is called only if the feed has not met the file."""
        name = f"{_digest(address).hex()}.versions"
        for token, seen, key in _SIGHTING.iter_unpack(self._record(name)):
            if token == self.token:
                return Pages(self.entries, key.hex(), size, seen)
        seen = _digest(found := version())
        key = _digest((address, size, seen, b"" if _tells_changes(found) else self.token))
        if self.entries.reserve({name: _RECORD_BYTES}):
            record = _SIGHTING.pack(self.token, seen, key) + self._record(name)
            self.entries.put(name, record[:_RECORD_BYTES])
        return Pages(self.entries, key.hex(), size, seen)

    def _record(self, name: str) -> bytes | memoryview:
        return self.entries.get(name, _RECORD_BYTES) or bytes(_RECORD_BYTES)


class Pages:
    """The pages of one version of a file."""

    def __init__(self, entries: Entries, key: str, size: int, version: bytes) -> None:
        self._entries, self._key, self._size, self._version = entries, key, size, version
        self._used: set[int] = set()

    def are_of(self, version: Version) -> bool:
        return _digest(version) == self._version

    def read(
        self,
        size: int,
        offset: int,
        fetch: Callable[[int, int], bytes],
        fetch_to_keep: Callable[[int, int], tuple[bytes, bool]],
    ) -> bytes:
        """Return a range of the file, with one request for each gap in the cache.

        `fetch_to_keep` also tells whether the bytes are of this version.
        """
        stop = offset + size
        numbers = range(offset // PAGE_BYTES, (stop - 1) // PAGE_BYTES + 1)
        self._used.update(numbers)
        found = {n: self._entries.get(self._name(n), self._length(n)) for n in numbers}
        missing = {self._name(n): self._length(n) for n in numbers if found[n] is None}
        granted = self._entries.reserve(missing) if missing else set()
        parts: list[bytes | memoryview] = []
        for run in _runs(found):
            start, end = run[0] * PAGE_BYTES, run[-1] * PAGE_BYTES + self._length(run[-1])
            first, last = max(start, offset), min(end, stop)
            kept = [n for n in run if self._name(n) in granted]
            if (page := found[run[0]]) is not None:
                parts.append(page[first - start : last - start])
            elif not kept:
                parts.append(fetch(last - first, first))
            else:
                data, is_current = fetch_to_keep(end - start, start)
                view = memoryview(data)
                for n in kept if is_current and len(data) == end - start else ():
                    self._entries.put(self._name(n), view[n * PAGE_BYTES - start :][:PAGE_BYTES])
                parts.append(view[first - start : last - start])
        return b"".join(parts)

    def doubt(self) -> None:
        """Have the pages that were read be fetched anew, since they may have arrived damaged."""
        for number in self._used:
            self._entries.spoil(self._name(number))

    def _name(self, number: int) -> str:
        return f"{self._key}.{number}"

    def _length(self, number: int) -> int:
        return min(PAGE_BYTES, self._size - number * PAGE_BYTES)


def _runs(found: dict[int, memoryview | None]) -> Iterator[list[int]]:
    """Yield each page that was found by itself, and neighbours that were not together."""
    for _, run in groupby(found, lambda number: None if found[number] is None else number):
        yield list(run)


def _tells_changes(version: Version) -> bool:
    """Tell whether new content must have another version. If not, no other feed gets the pages."""
    is_past = 0 < version.modified < time.time_ns() - 900 * _SECOND
    return bool(version.etag or version.modified % _SECOND or is_past)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(ascii(value).encode())
