"""`Entries`, a local folder of checksummed files that processes share, within a limit on its size.

An entry gets its name and its full size under a lock, and its bytes afterwards. Until they are all
there its checksum fails, as that of a damaged one does, and whoever meets it writes it again. So
there are no temporary files, and a kill leaves nothing to clear up.

A ledger has the entries' total size. It is raised before they are made and lowered after they are
deleted, so a kill can only leave it too high, until the folder is next counted.

Room is made only by deleting entries that nothing has used since the feed was built. Otherwise each
epoch over a data set larger than the limit would delete what the next one reads first.
"""

import contextlib
import logging
import os
import re
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from raydata_feed.storage.disk import locked, spare_bytes, taken_by, touch

_NAME = re.compile(r"[0-9a-f]{32}\.(\d+|versions)")
_LEDGER = "ledger"
_TOTALS = struct.Struct("<qq")
"""The ledger has the bytes taken, and a time before which no entry was last used."""
_CHECK_BYTES = 8
_PAUSE_SECONDS = 30.0
_DAY = 24 * 3600 * 10**9

_log = logging.getLogger("raydata_feed")
_paused_until: dict[str, float] = {}
"""After a failure, this process adds nothing to the folder for a while."""


@dataclass(frozen=True)
class Entries:
    """The entries of one folder. No method raises if the disk fails."""

    folder: str
    limit: int
    since: int
    """Entries that were last used before this time may be deleted."""

    def make(self) -> None:
        # The entries may be of data that other users cannot read.
        os.makedirs(self.folder, 0o700, exist_ok=True)

    def get(self, name: str, size: int) -> memoryview | None:
        """Return an entry's bytes, unless it is missing, unfinished or damaged."""
        try:
            descriptor = os.open(f"{self.folder}/{name}", os.O_RDONLY)
            try:
                stored = os.read(descriptor, _CHECK_BYTES + size)
                touch(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return _opened(name, stored, size)

    def reserve(self, sizes: Mapping[str, int]) -> set[str]:
        """Make entries of these names and sizes, and return those that there was room for."""
        if time.monotonic() < _paused_until.get(self.folder, 0):
            return set()
        try:
            self.make()
            with locked(f"{self.folder}/{_LEDGER}") as ledger:
                return self._reserve(ledger, sizes)
        except OSError as error:
            self._pause(error)
            return set()

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Fill an entry that was reserved."""
        self._write(name, _checksum(name, data) + data)

    def spoil(self, name: str) -> None:
        self._write(name, bytes(_CHECK_BYTES))

    def _write(self, name: str, stored: bytes) -> None:
        try:
            with open(f"{self.folder}/{name}", "r+b") as file:
                file.write(stored)
                file.flush()
                touch(file.fileno())
        except FileNotFoundError:
            pass  # It was deleted meanwhile.
        except OSError as error:
            self._pause(error)

    def _reserve(self, ledger: int, sizes: Mapping[str, int]) -> set[str]:
        totals = _opened(_LEDGER, os.pread(ledger, _CHECK_BYTES + _TOTALS.size, 0), _TOTALS.size)
        taken, oldest = _TOTALS.unpack(totals) if totals else self._make_room(self.limit)
        spare = spare_bytes(self.folder)
        limit = min(self.limit, taken + spare)
        needed = sum(self._missing(sizes).values())
        if taken + needed > limit and oldest < self.since:
            # Counting takes long in a large folder, so it frees a tenth more than is needed now.
            taken, oldest = self._make_room(limit - limit // 10 - needed)
        missing, granted = self._missing(sizes), set()
        for name in sizes:
            if name not in missing or taken + missing[name] <= limit:
                taken += missing.get(name, 0)
                granted.add(name)
        new = granted & missing.keys()
        totals = memoryview(_TOTALS.pack(taken, min(oldest, time.time_ns())))
        os.pwrite(ledger, _checksum(_LEDGER, totals) + totals, 0)
        for name in new:
            with open(f"{self.folder}/{name}", "wb") as file:
                file.truncate(_CHECK_BYTES + sizes[name])
                touch(file.fileno())
        return granted

    def _missing(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return what each entry would take, of those that are not there with their size."""
        missing = {}
        for name, size in sizes.items():
            with contextlib.suppress(FileNotFoundError):
                if os.stat(f"{self.folder}/{name}").st_size == _CHECK_BYTES + size:
                    continue
            missing[name] = taken_by(_CHECK_BYTES + size)
        return missing

    def _make_room(self, most: int) -> tuple[int, int]:
        """Delete idle entries until at most so many bytes are taken. Return the ledger's totals."""
        found = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        found.append((status.st_mtime_ns, entry.name, taken_by(status.st_size)))
        taken = taken_by(_TOTALS.size) + sum(size for *_, size in found)
        # Of one day's entries the latest go first, since a job that runs again reads them last.
        idle = [entry for entry in found if entry[0] < self.since]
        idle.sort(key=lambda entry: ((self.since - entry[0]) // _DAY, entry[0]))
        while idle and taken > most:
            _, name, size = idle.pop()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/{name}")
            taken -= size
        return taken, min((used for used, *_ in idle), default=self.since)

    def _pause(self, error: OSError) -> None:
        if self.folder not in _paused_until:
            _log.warning(
                "The cache in %s cannot be written, so reads bypass it: %s", self.folder, error
            )
        _paused_until[self.folder] = time.monotonic() + _PAUSE_SECONDS


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(name.encode()))


def _opened(name: str, stored: bytes, size: int) -> memoryview | None:
    data = memoryview(stored)[_CHECK_BYTES:]
    return data if len(data) == size and _checksum(name, data) == stored[:_CHECK_BYTES] else None
