"""Looking documents up in the indexes of Megatron-LM, which are read by range like the tokens."""

from collections.abc import Sequence

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.formats.tokens import Index
from raydata_feed.storage.file import File
from raydata_feed.storage.ranges import RangeReader

_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")


class Documents:
    """The indexes of some `.bin` files, which have `data_sizes` bytes."""

    def __init__(
        self, files: Sequence[File], indexes: Sequence[Index], data_sizes: Sequence[int]
    ) -> None:
        self._files, self._reader = files, RangeReader(files, keeps_remote=True)
        self._widths = np.array([index.dtype.itemsize for index in indexes])
        self._headers = np.array([index.header_bytes for index in indexes])
        self._sequences = np.array([index.sequences for index in indexes])
        self._bounds = np.array([index.bounds for index in indexes])
        self._data_sizes = np.array(data_sizes)

    def locate(self, numbers: Array, documents: Array) -> tuple[Array, Array]:
        """Return the offset in bytes and the number of ids of a document in each of these files.

        An index has each sequence's place twice, by offset and by length, so damage shows.
        """
        first, stop = self._sequences_of(numbers, documents)
        counts = stop - first
        ends = offsets_of(counts)
        owners = numbers.repeat(counts)
        sequences = np.repeat(first - ends[:-1], counts) + np.arange(ends[-1])
        lengths = self._read(numbers, self._headers[numbers] + 4 * first, counts, _INT32)
        total, size = self._sequences[owners], self._data_sizes[owners]
        offsets_at = self._headers[owners] + 4 * total
        starts, stops = self._pairs(owners, offsets_at, sequences, total, size)
        is_sound = (starts >= 0) & (lengths >= 0) & (stops <= size)
        is_sound &= stops - starts == lengths * self._widths[owners]
        self._require(is_sound, owners, offsets_at + 8 * sequences, "offset and length disagree")
        return np.append(starts, 0)[ends[:-1]], np.diff(offsets_of(lengths)[ends])

    def _sequences_of(self, numbers: Array, documents: Array) -> tuple[Array, Array]:
        first, stop = documents.copy(), documents + 1
        rows = np.flatnonzero(self._bounds[numbers])
        numbers, documents = numbers[rows], documents[rows]
        total = self._sequences[numbers]
        bounds_at = self._headers[numbers] + 12 * total
        low, high = self._pairs(numbers, bounds_at, documents, self._bounds[numbers], total)
        is_sound = (low >= 0) & (low <= high) & (high <= total)
        self._require(is_sound, numbers, bounds_at + 8 * documents, "bounds are out of order")
        first[rows], stop[rows] = low, high
        return first, stop

    def _pairs(
        self, numbers: Array, tables_at: Array, entries: Array, sizes: Array, after_last: Array
    ) -> tuple[Array, Array]:
        """Return an entry of each of some tables of int64, and the entry after it."""
        has_next = entries + 1 < sizes
        values = self._read(numbers, tables_at + 8 * entries, 1 + has_next, _INT64)
        at = offsets_of(1 + has_next)[:-1]
        return values[at], np.where(has_next, values[at + has_next], after_last)

    def _read(self, numbers: Array, offsets: Array, counts: Array, stored: np.dtype) -> Array:
        return self._reader.read(numbers, offsets, counts, stored, np.dtype(np.int64))

    def _require(self, is_sound: Array, numbers: Array, offsets: Array, fault: str) -> None:
        if not is_sound.all():
            at = int(is_sound.argmin())
            path = self._files[numbers[at]].path
            raise DataError(f"{path} is damaged near byte {offsets[at]}: a document's {fault}")
