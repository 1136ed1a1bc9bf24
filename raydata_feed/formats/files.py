"""RecordIO files of any dialect: where their chunks lie, and the records of each.

MXNet has no chunks, so here a chunk of it is the records that start in a range of bytes.
"""

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from raydata_feed.errors import DataError
from raydata_feed.formats import fluid, mxnet
from raydata_feed.formats.damage import Damage, located
from raydata_feed.storage.file import File
from raydata_feed.storage.folder import Folder

PADDLE, MXNET = DIALECTS = ("paddle", "mxnet")
"""Each of Paddle's chunks tells for itself whether it is Fluid or Go."""
RANGE_BYTES = 2**20
UNKNOWN = -1

_PEEK = 2**16


class Extent(NamedTuple):
    """An extent says where a chunk lies in its file, and what is known of it before it is read."""

    offset: int
    size: int
    crc: int = UNKNOWN
    records: int = UNKNOWN


def dialect_of(file: File, handle: Any) -> str:
    # An empty file could be of either dialect. Taken as MXNet's, it is checked against any index.
    magic = handle.read_at(4, 0) if file.size else mxnet.MAGIC
    if magic not in (fluid.MAGIC, mxnet.MAGIC):
        raise DataError(
            f"{file.path} is no RecordIO file, or is damaged at offset 0: it starts with {magic!r}"
        )
    return PADDLE if magic == fluid.MAGIC else MXNET


def paddle_extents(file: File, handle: Any) -> Iterator[Extent]:
    """Yield each chunk's extent by walking from header to header.

    A search for the magic number would go wrong, since a record may contain it.
    """
    offset = 0
    while offset < file.size:
        with located(file.path, offset):
            header = fluid.parse_header(
                handle.read_at(fluid.HEADER_SIZE, offset), file.size - offset
            )
        yield Extent(offset, header.size, header.crc, header.records)
        offset += header.size


def mxnet_ranges(file: File) -> list[Extent]:
    starts = range(0, file.size, RANGE_BYTES)
    return [Extent(start, min(RANGE_BYTES, file.size - start)) for start in starts]


def mxnet_extents(file: File) -> list[Extent]:
    """Return the file's extents, with their counts of records if an `.idx` lies beside it."""
    folder, name = posixpath.split(file.path)
    index = Folder(file.filesystem, folder).find(posixpath.splitext(name)[0] + ".idx")
    if index is None:
        return mxnet_ranges(file)
    offsets = np.unique([offset for _, offset in mxnet.parse_index(index.read(), index.path)])
    is_whole = offsets[0] == 0 and offsets[-1] < file.size if offsets.size else not file.size
    if not is_whole or (offsets % 4).any():
        raise DataError(
            f"{index.path} does not fit the {file.size:,} bytes of {file.path}; one of them is cut "
            "or damaged, or the index is of another file and must be moved away"
        )
    firsts = np.flatnonzero(np.diff(offsets // RANGE_BYTES, prepend=-1))
    starts = offsets[firsts]
    sizes, counts = np.diff(starts, append=file.size), np.diff(firsts, append=len(offsets))
    return [
        Extent(int(start), int(size), UNKNOWN, int(count))
        for start, size, count in zip(starts, sizes, counts, strict=True)
    ]


def read_chunk(
    file: File, handle: Any, dialect: str, extent: Extent
) -> tuple[list[memoryview], Extent]:
    """Return the chunk's records, and its extent with every unknown filled in."""
    if dialect == PADDLE:
        data = memoryview(handle.read_at(extent.size, extent.offset))
        with located(file.path, extent.offset):
            records = paddle_records(data, extent)
        return records, extent._replace(records=len(records))
    is_range = extent.crc == extent.records == UNKNOWN
    records, found = _mxnet_records(file, handle, extent, is_range and extent.offset > 0)
    if is_range and records and (end := found.offset + found.size) < file.size:
        # The next range searches for its first record, and would pass over a damaged one.
        with located(file.path, end):
            if mxnet.first_start(handle.read_at(mxnet.PART_HEADER_SIZE, end)) != 0:
                raise Damage("no record starts here")
    with located(file.path, extent.offset):
        if extent.crc not in (UNKNOWN, found.crc):
            raise Damage("the checksum of the records from here on is not that of the manifest")
        if extent.records != UNKNOWN and found._replace(crc=UNKNOWN) != extent:
            raise Damage(
                f"{found.records:,} records lie in the next {found.size:,} bytes, where the .idx "
                f"file has {extent.records:,}; if that is incomplete, move it away"
            )
    return records, found


def paddle_records(data: memoryview, extent: Extent) -> list[memoryview]:
    header = fluid.parse_header(data, len(data))
    if (header.size, header.crc) != (extent.size, extent.crc):
        raise Damage("the chunk is not the one that was indexed; the file may have been swapped")
    return fluid.decode_chunk(header, data)


def mxnet_record(file: File, handle: Any, offset: int) -> memoryview:
    if not 0 <= offset < file.size:
        raise DataError(f"{file.path} has {file.size:,} bytes, so no record at offset {offset}")
    return _mxnet_records(file, handle, Extent(offset, 1), search=False)[0][0]


def _mxnet_records(
    file: File, handle: Any, extent: Extent, search: bool
) -> tuple[list[memoryview], Extent]:
    """Return the records that start in the extent. With `search`, it may begin in a record."""
    room = file.size - extent.offset
    data = memoryview(handle.read_at(min(extent.size + _PEEK, room), extent.offset))
    first = mxnet.first_start(data[: extent.size + 4]) if search else 0
    records: list[memoryview] = []
    if first is None:
        return records, Extent(extent.offset, 0, 0, 0)
    end = first
    with located(file.path, extent.offset):
        while end < extent.size:
            try:
                record, end = mxnet.next_record(data, end)
                records.append(record)
            except mxnet.Cut as cut:
                if cut.needed > room or len(data) >= room:
                    raise
                more = min(max(cut.needed + _PEEK, 2 * len(data)), room) - len(data)
                rest = handle.read_at(more, extent.offset + len(data))
                if len(rest) < more:
                    raise
                data = memoryview(b"".join([data, rest]))
    crc = zlib_ng.crc32(data[first:end])
    return records, Extent(extent.offset + first, end - first, crc, len(records))


def each_record(file: File) -> Iterator[memoryview]:
    with file.open() as handle:
        dialect = dialect_of(file, handle)
        for extent in paddle_extents(file, handle) if dialect == PADDLE else mxnet_ranges(file):
            yield from read_chunk(file, handle, dialect, extent)[0]
