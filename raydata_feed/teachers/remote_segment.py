"""`RemoteSegment`, a cache segment that is read by range, since its node has no room for a copy."""

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.formats.segments import FOOTER_BYTES, Segment, values_bytes
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.retries import retrying

_SKIPPED_BYTES = 2**16
"""Values that lie at most this far apart are fetched with one request."""
_FETCHED_AT_ONCE = 4 * 2**20


class RemoteSegment(Segment):
    """It holds the segment's entries in memory, and fetches values as they are asked for."""

    def __init__(self, file: File, salt: int) -> None:
        with file.open() as handle:
            footer = handle.read_at(FOOTER_BYTES, max(file.size - FOOTER_BYTES, 0))
            start = values_bytes(memoryview(footer), file.size)
            super().__init__(memoryview(handle.read_at(file.size - start, start)), salt)
        self._file, self.size, self._values_bytes = file, file.size, start

    def _values_at(self, starts: Array, stops: Array) -> list[bytes]:
        bounds = list(zip(starts.tolist(), stops.tolist(), strict=True))
        groups: list[list[int]] = []
        first = last = 0
        for row in np.argsort(starts).tolist():
            start, stop = bounds[row]
            if not groups or start > last + _SKIPPED_BYTES or stop > first + _FETCHED_AT_ONCE:
                groups.append([])
                first = start
            groups[-1].append(row)
            last = stop
        values = [b""] * len(bounds)
        if not groups:
            return values
        with self._file.opened_plainly() as handle:

            def fetch(rows: list[int]) -> None:
                offset = bounds[rows[0]][0]
                size = max(bounds[row][1] for row in rows) - offset
                data = retrying(lambda: handle.read_at(size, offset)) if size else b""
                for row in rows:
                    values[row] = data[bounds[row][0] - offset : bounds[row][1] - offset]

            list(each_of(fetch, groups, remote=True))
        return values
