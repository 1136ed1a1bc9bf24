"""MXNet's RecordIO: records in parts, the `.idx` file, and the header of an image record."""

import re
import struct
from typing import NamedTuple

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.formats.damage import Bytes, Damage

MAGIC = b"\x0a\x23\xd7\xce"
PART_HEADER_SIZE = 8
LARGEST_RECORD = 2**29
"""The format itself sets this limit."""

_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_PART = struct.Struct("<4sI")
_IMAGE = struct.Struct("<IfQQ")
_INDEX_LINE = re.compile(r"(.+)\t *([0-9]{1,18})\s*")


class Cut(Damage):
    """The bytes end inside a record, which needs at least `needed` of them."""

    def __init__(self, offset: int, needed: int) -> None:
        super().__init__("the record runs past the end; the file may be cut", offset)
        self.needed = needed


def next_record(data: memoryview, start: int) -> tuple[memoryview, int]:
    """Return the record at `start`, and the offset of the next one."""
    parts: list[memoryview] = []
    end = start
    while True:
        if end + PART_HEADER_SIZE > len(data):
            raise Cut(start, end + PART_HEADER_SIZE)
        magic, word = _PART.unpack_from(data, end)
        flag, size = divmod(word, LARGEST_RECORD)
        if magic != MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise Damage(f"no {'further part of a ' if parts else ''}record starts here", end)
        payload = end + PART_HEADER_SIZE
        end = payload + -(-size // 4) * 4
        if end - start > 2 * LARGEST_RECORD:
            raise Damage(f"the record is over the limit of {LARGEST_RECORD:,} bytes", start)
        if end > len(data):
            raise Cut(start, end)
        part = data[payload : payload + size]
        # With no checksum, these two are the only signs of a wrong length that leads to a record.
        if _holds_magic(part) or any(data[payload + size : end]):
            raise Damage("the record's length does not fit its bytes", start)
        parts.append(part)
        if flag in (_WHOLE, _LAST):
            return memoryview(MAGIC.join(parts)) if flag else part, end


def _holds_magic(data: memoryview) -> bool:
    """Return whether the magic stands at a multiple of 4, where a writer would have split."""
    return bool((_words(data) == _words(MAGIC)).any())


def first_start(data: Bytes) -> int | None:
    """Return where the first record starts in bytes read from any multiple of 4 in a file."""
    words = _words(data)
    starts = np.flatnonzero((words[:-1] == _words(MAGIC)) & (words[1:] >> 29 <= _FIRST))
    return int(starts[0]) * 4 if starts.size else None


def _words(data: Bytes) -> Array:
    return np.frombuffer(data, "<u4", len(data) // 4)


def parse_index(data: bytes, path: str) -> list[tuple[str, int]]:
    """Return the key and the offset on each line of an `.idx` file."""
    entries = []
    # Keys are only names, so one in another encoding is no reason to refuse the file.
    lines = (line.decode("utf-8-sig", "surrogateescape") for line in data.splitlines())
    for number, line in enumerate(lines, 1):
        if found := _INDEX_LINE.fullmatch(line):
            entries.append((found[1], int(found[2])))
        elif line.strip():
            raise DataError(
                f"line {number} of {path} is {line[:60]!r}, not a key, a tab and an offset in UTF-8"
            )
    return entries


class ImageRecord(NamedTuple):
    """An image record holds the header and the payload that MXNet's `pack` stores.

    Attributes:
        flag: This is 0 for a single label, and otherwise the number of labels.
        label: The labels as float32. If `flag` is 0, the array has no dimension.
        id: The image's id.
        id2: A second id, which is usually 0.
        data: The payload, which is usually an encoded image.
    """

    flag: int
    label: Array
    id: int
    id2: int
    data: bytes


def parse_image(record: Bytes) -> ImageRecord:
    if len(record) < _IMAGE.size:
        raise Damage(f"a record of {len(record)} bytes is too short to be an image record")
    flag, _, first_id, second_id = _IMAGE.unpack_from(record)
    if (end := _IMAGE.size + 4 * flag) > len(record):
        raise Damage(f"a record of {len(record):,} bytes is no image record with {flag:,} labels")
    label = np.frombuffer(record[_IMAGE.size : end] if flag else record[4:8], "<f4").copy()
    return ImageRecord(
        flag, label if flag else label.reshape(()), first_id, second_id, bytes(record[end:])
    )
