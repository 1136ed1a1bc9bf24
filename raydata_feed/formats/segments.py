"""A segment of a knowledge cache holds values under 128-bit keys, and is searched in place.

The values come first, then an entry for each in the order of the keys, then the footer.
"""

import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.formats.damage import Damage
from raydata_feed.formats.rows import as_list, stretches

ENTRY = np.dtype([(name, "<u8") for name in ("high", "low", "start", "size", "check")])
_FOOTER = struct.Struct("<QQ8s")
"""The footer has the number of entries, their checksum, and the magic number."""
FOOTER_BYTES = _FOOTER.size
_MAGIC = b"RFKNOW01"
_MERGED_AT_ONCE = 2 * 2**20


class Piece(NamedTuple):
    entries: Array
    values: list[bytes]


def keys_of(rows: Sequence[bytes]) -> Array:
    """Return each row's key as its high and its low half, in an array of shape (rows, 2)."""
    digests = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, rows)), ">u8")
    return digests.astype(np.uint64).reshape(-1, 2)


def piece_of(keys: Array, values: list[bytes], salt: int) -> Piece:
    entries = np.zeros(len(keys), ENTRY)
    entries["high"], entries["low"] = keys.T
    entries["size"] = np.fromiter(map(len, values), np.uint64, len(values))
    entries["check"] = _checks(entries, values, salt)
    return _in_order(Piece(entries, values))


def _checks(entries: Array, values: list[bytes], salt: int) -> Array:
    """Return checksums that bind each value to its key, and by `salt` to its schema."""
    seeds = (entries["high"] ^ entries["low"] ^ np.uint64(salt)).tolist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values, seeds), np.uint64, len(values))


def _in_order(piece: Piece) -> Piece:
    """Return the entries sorted by key, with one for each key.

    Of two values for one key, the one with the lower checksum counts, here and in a search.
    """
    entries = piece.entries
    order = np.lexsort((entries["check"], entries["low"], entries["high"]))
    high, low = entries["high"][order], entries["low"][order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    return _pick(piece, order[is_first])


def _pick(piece: Piece, rows: Array) -> Piece:
    return Piece(piece.entries[rows], list(map(piece.values.__getitem__, rows.tolist())))


def write_segment(stream: Any, pieces: Iterable[Piece]) -> None:
    """Write a segment, holding one piece in memory at a time. Keys must rise between pieces."""
    count, size, checksum = 0, 0, xxhash.xxh3_64()
    with tempfile.SpooledTemporaryFile(_MERGED_AT_ONCE) as index:
        for entries, values in pieces:
            starts = size + offsets_of(entries["size"].astype(np.int64))
            entries["start"], size, count = starts[:-1], int(starts[-1]), count + len(entries)
            stream.write(b"".join(values))
            index.write(data := entries.tobytes())
            checksum.update(data)
        stream.write(bytes(-size % 8))
        index.seek(0)
        shutil.copyfileobj(index, stream, _MERGED_AT_ONCE)
    stream.write(_FOOTER.pack(count, checksum.intdigest(), _MAGIC))


def values_bytes(tail: memoryview, size: int) -> int:
    """Return where the entries start in a segment of that size, which ends in these bytes."""
    is_long_enough = len(tail) >= FOOTER_BYTES
    count, _, magic = _FOOTER.unpack(tail[-FOOTER_BYTES:]) if is_long_enough else (0, 0, b"")
    start: int = size - FOOTER_BYTES - count * ENTRY.itemsize
    if magic != _MAGIC or start < 0 or start % 8:
        raise Damage("it is cut, or its footer is damaged")
    return start


class Segment:
    """A segment file. Each value is checked as it is read, so damage loses only that value."""

    def __init__(self, data: memoryview, salt: int) -> None:
        self.size, self._salt = len(data), salt
        start, end = values_bytes(data, len(data)), len(data) - FOOTER_BYTES
        self._values_bytes, checksum = start, _FOOTER.unpack(data[end:])[1]
        self._values = np.frombuffer(data[:start], np.uint8)
        self._entries = np.frombuffer(data[start:end], ENTRY)
        self.is_damaged = xxhash.xxh3_64_intdigest(data[start:end]) != checksum

    def search(self, high: Array, low: Array) -> tuple[Array, Array]:
        """Return which of these keys are present, and their entries. Sorted keys are fastest."""
        highs, last = self._entries["high"], len(self._entries) - 1
        asked, at = np.arange(len(high)), np.searchsorted(highs, high)
        found, entries = [asked[:0]], [self._entries[:0]]
        while last >= 0 and len(asked):  # It repeats only for keys that share a high half.
            is_near = (at <= last) & (highs[np.minimum(at, last)] == high[asked])
            asked, at = asked[is_near], at[is_near]
            near = self._entries.take(at)
            is_equal = near["low"] == low[asked]
            found.append(asked[is_equal])
            entries.append(near[is_equal])
            asked, at = asked[~is_equal], at[~is_equal] + 1
        return np.concatenate(found), np.concatenate(entries)

    def read(self, entries: Array) -> tuple[list[bytes], Array]:
        """Return the values of these entries, and which of them are undamaged."""
        starts, sizes, end = entries["start"], entries["size"], np.uint64(self._values_bytes)
        is_inside = (starts <= end) & (sizes <= end - starts)
        starts, stops = starts * is_inside, (starts + sizes) * is_inside
        values = self._values_at(starts, stops)
        is_sound = is_inside & (_checks(entries, values, self._salt) == entries["check"])
        self.is_damaged |= not is_sound.all()
        return values, is_sound

    def _values_at(self, starts: Array, stops: Array) -> list[bytes]:
        return as_list(stretches(self._values, starts, stops))

    def between(self, first: int, last: int) -> Piece:
        """Return the undamaged entries whose key's high half lies from `first` to `last`."""
        highs, bounds = self._entries["high"], np.array([first, last], np.uint64)
        near = self._entries[highs.searchsorted(bounds[0]) : highs.searchsorted(bounds[1], "right")]
        values, is_sound = self.read(near)
        is_sound &= (near["high"] >= bounds[0]) & (near["high"] <= bounds[1])
        return _pick(Piece(near, values), np.flatnonzero(is_sound))


def merged(segments: Sequence[Segment]) -> Iterator[Piece]:
    """Yield the entries of all the segments in pieces, one for each range of keys.

    Keys are hashes, so equal ranges of them hold about equally many bytes.
    """
    count = sum(segment.size for segment in segments) // _MERGED_AT_ONCE + 1
    for number in range(count):
        first, last = (number << 64) // count, ((number + 1) << 64) // count - 1
        pieces = [segment.between(first, last) for segment in segments]
        values = [value for piece in pieces for value in piece.values]
        yield _in_order(Piece(np.concatenate([piece.entries for piece in pieces]), values))
