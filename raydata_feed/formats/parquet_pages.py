"""The pages of one column chunk of a Parquet file: where they lie, and which rows they hold.

pyarrow reads a column chunk only from its start. So the pages that hold some rows are put into a
small Parquet file of their own, which pyarrow then decodes. The numbers of the fields are those of
Apache Parquet's `parquet.thrift`.
"""

import threading
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.formats import thrift
from raydata_feed.formats.thrift import BINARY, I32, I64, LIST, STRUCT, Struct

ReadAt = Callable[[int, int], bytes]
"""It takes a size and an offset, and returns those bytes of the file."""

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_HEADER_BYTES, _LARGEST_HEADER = 1024, 2**24
_INT32 = 1


class OnlyInOrder(Exception):
    """The pages are stored in a way that does not let a reader start in their middle."""


class _Header(NamedTuple):
    fields: Struct
    size: int

    @property
    def kind(self) -> int:
        return int(self.fields[1][1])

    @property
    def page_size(self) -> int:
        if (stored := self.fields[3][1]) < 0:
            raise ValueError("a page has a negative size")
        return int(self.size + stored)

    @property
    def data(self) -> Struct:
        """The part that only data pages have. It is empty for others."""
        number = {_DATA_PAGE: 5, _DATA_PAGE_V2: 8}.get(self.kind)
        return self.fields[number][1] if number else {}

    @property
    def needs_dictionary(self) -> bool:
        encoding = self.data[2 if self.kind == _DATA_PAGE else 4][1]
        return encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY)


class Excerpt(NamedTuple):
    """Some pages, with the metadata of a column chunk that has only them."""

    pages: list[Any]
    chunk: Struct
    first_row: int
    rows: int


class Pages:
    """The pages of a column chunk. Without an offset index, it finds them as they are needed."""

    def __init__(self, chunk: Struct, rows: int, repetition: int) -> None:
        """`repetition` is the number of lists that the column's values lie in."""
        if 3 not in chunk or not rows:  # It is encrypted or empty, and so is never read.
            return
        meta = chunk[3][1]
        self._meta = {number: meta[number] for number in (1, 2, 3, 4)}
        self._codec, self._rows, self._width = meta[4][1], rows, repetition.bit_length()
        self._index = (chunk[5][1], chunk[4][1]) if 4 in chunk and 5 in chunk else None
        self._start = min((meta[n][1] for n in (9, 11) if n in meta and meta[n][1] > 0), default=0)
        self._values_left = meta[5][1]
        self._offsets, self._first_rows = array("q", [self._start]), array("q", [0])
        """These have each known data page's offset and the rows begun before it, then the ends."""
        self._continues = bytearray()
        """This says of each known page whether it starts within a row of the one before."""
        self._lock = threading.Lock()

    def excerpt(self, read_at: ReadAt, start: int, stop: int) -> Excerpt:
        """Return the pages that hold these rows. Its rows outside them may be incomplete."""
        with self._lock:
            self._find_pages(read_at, stop)
            first = bisect_right(self._first_rows, start) - 1
            end = bisect_left(self._first_rows, stop)
            while self._continues[end : end + 1] == b"\1" and self._first_rows[end] == stop:
                end += 1
        data = memoryview(read_at(self._offsets[end] - self._offsets[first], self._offsets[first]))
        headers, at = [], 0
        while at < len(data):
            headers.append(_header_at(data, at))
            at += headers[-1].page_size
        pages: list[Any] = [data]
        if is_within_row := self._continues[first]:
            size = headers[0].page_size
            pages = [self._starting_a_row(headers[0], data[headers[0].size : size]), data[size:]]
        headers = [header for header in headers if header.data]
        if any(header.needs_dictionary for header in headers):
            pages.insert(0, read_at(self._offsets[0] - self._start, self._start))
        values = sum(header.data[1][1] for header in headers)
        first_row = self._first_rows[first] - is_within_row
        if not self._width and values != self._first_rows[end] - first_row:
            raise ValueError("the pages of a column have other rows than its index says")
        chunk = _chunk(self._meta, values, sum(map(len, pages)))
        return Excerpt(pages, chunk, first_row, self._first_rows[end] - first_row)

    def _find_pages(self, read_at: ReadAt, stop: int) -> None:
        """Know the pages up to the one in which row `stop` starts, or all of them."""
        if self._index and not self._continues:
            places = thrift.Reader(read_at(*self._index)).struct()[1][1][1]
            end = places[-1][1][1] + places[-1][2][1]
            self._offsets = array("q", [*(place[1][1] for place in places), end])
            self._first_rows = array("q", [*(place[3][1] for place in places), self._rows])
            self._continues, self._values_left = bytearray(len(places)), 0
        while self._values_left > 0 and self._first_rows[-1] <= stop:
            header = _read_header(read_at, offset := self._offsets[-1])
            if not header.data:
                self._offsets[-1] += header.page_size
                continue
            values, continues = header.data[1][1], False
            rows = header.data[3][1] if header.kind == _DATA_PAGE_V2 else values
            if self._width:
                rows, continues = self._count_rows(read_at, header, offset + header.size)
            self._offsets.append(offset + header.page_size)
            self._first_rows.append(self._first_rows[-1] + rows)
            self._continues.append(continues)
            self._values_left -= values
        is_known = self._values_left <= 0
        if self._first_rows[0] or (is_known and self._first_rows[-1] != self._rows):
            raise ValueError("the pages of a column have other rows than its footer says")

    def _count_rows(self, read_at: ReadAt, header: _Header, offset: int) -> tuple[int, bool]:
        """Return how many rows start in a page of lists, and whether it starts within a row."""
        if not (values := header.data[1][1]):
            return 0, True
        if header.kind == _DATA_PAGE_V2:
            runs = read_at(header.data[6][1], offset)
        else:
            body = self._body(header, read_at(header.page_size - header.size, offset))
            runs = bytes(body[4 : 4 + int.from_bytes(body[:4], "little")])
        rows, continues = _row_starts(runs, self._width, values)
        if continues and header.kind == _DATA_PAGE_V2:
            raise OnlyInOrder
        return rows, continues

    def _body(self, header: _Header, stored: Any) -> memoryview:
        """Return the decompressed body of a data page of version 1."""
        if header.data[4][1] != _RLE or (self._codec and self._codec not in _CODECS):
            raise OnlyInOrder
        if 4 in header.fields and zlib.crc32(stored) != header.fields[4][1] % 2**32:
            raise ValueError("a page fails its CRC checksum")
        if self._codec:
            stored = pa.decompress(stored, header.fields[2][1], _CODECS[self._codec])
        return memoryview(stored).cast("B")

    def _starting_a_row(self, header: _Header, stored: Any) -> bytes:
        """Return the page with its first value marked as the start of a row, as pyarrow demands."""
        body = self._body(header, stored)
        reader, end = thrift.Reader(body, 4), 4 + int.from_bytes(body[:4], "little")
        count, is_packed = divmod(reader.varint(), 2)
        runs = bytearray(body[4:end])
        if is_packed:
            runs[reader.at - 4] &= -1 << self._width
        else:
            rest = thrift.varint(count - 1 << 1) + bytes([body[reader.at]]) if count > 1 else b""
            runs[: reader.at - 3] = b"\2\0" + rest
        changed = stored = b"".join([len(runs).to_bytes(4, "little"), runs, body[end:]])
        if name := _CODECS.get(self._codec):
            level = 1 if pa.Codec.supports_compression_level(name) else None
            stored = pa.Codec(name, level).compress(changed, asbytes=True)
        return _page(_DATA_PAGE, 5, header.data, stored, len(changed))


def file_of(schema: list[Struct], chunks: list[Struct], excerpt: Excerpt, writer: Struct) -> Any:
    """Return a Parquet file with one row group, as an Arrow buffer.

    `writer` has the footer's field that names the writer, by which pyarrow knows old faults.
    """
    rows = I64, excerpt.rows
    group = {1: (LIST, (STRUCT, chunks)), 2: (I64, 0), 3: rows}
    footer = thrift.encode(
        {1: (I32, 1), 2: (LIST, (STRUCT, schema)), 3: rows, 4: (LIST, (STRUCT, [group])), **writer}
    )
    end = len(footer).to_bytes(4, "little")
    return pa.py_buffer(b"".join([b"PAR1", *excerpt.pages, footer, end, b"PAR1"]))


def root_of(children: int) -> Struct:
    return {4: (BINARY, b"schema"), 5: (I32, children)}


def _chunk(meta: Struct, values: int, size: int) -> Struct:
    sizes = {5: (I64, values), 6: (I64, size), 7: (I64, size), 9: (I64, 4)}
    return {2: (I64, 4), 3: (STRUCT, meta | sizes)}


def _page(kind: int, number: int, own: Struct, stored: bytes, size: int) -> bytes:
    header = {1: (I32, kind), 2: (I32, size), 3: (I32, len(stored)), number: (STRUCT, own)}
    return thrift.encode(header) + stored


def _header_at(data: Any, at: int) -> _Header:
    reader = thrift.Reader(data, at)
    return _Header(reader.struct(), reader.at - at)


def _read_header(read_at: ReadAt, offset: int) -> _Header:
    size = _HEADER_BYTES
    while True:
        try:
            return _header_at(read_at(size, offset), 0)
        except IndexError:  # Its statistics may hold long strings.
            if (size := size * 16) > _LARGEST_HEADER:
                raise ValueError("the header of a page has no end") from None


def _row_starts(runs: bytes, width: int, count: int) -> tuple[int, bool]:
    """Return how many of these repetition levels are 0, and whether the first is not.

    Levels are encoded as the indices of a dictionary are, so pyarrow can decode them as such.
    """
    import pyarrow.parquet as pq

    size = 1 << width
    dictionary = {1: (I32, size), 2: (I32, _PLAIN)}
    data = {1: (I32, count), 2: (I32, _RLE_DICTIONARY), 3: (I32, _RLE), 4: (I32, _RLE)}
    words = np.arange(size, dtype="<i4").tobytes()
    pages = [
        _page(_DICTIONARY_PAGE, 7, dictionary, words, len(words)),
        _page(_DATA_PAGE, 5, data, bytes([width]) + runs, len(runs) + 1),
    ]
    meta = {1: (I32, _INT32), 2: (LIST, (I32, [])), 3: (LIST, (BINARY, [b"x"])), 4: (I32, 0)}
    excerpt = Excerpt(pages, _chunk(meta, count, sum(map(len, pages))), 0, count)
    schema = [root_of(1), {1: (I32, _INT32), 3: (I32, 0), 4: (BINARY, b"x")}]
    reader = pq.ParquetFile(file_of(schema, [excerpt.chunk], excerpt, {}), pre_buffer=False)
    batches = (batch[0].to_numpy() for batch in reader.iter_batches(2**17, use_threads=False))
    counts = [(len(part) - np.count_nonzero(part), bool(part[0])) for part in batches]
    return int(sum(zeros for zeros, _ in counts)), counts[0][1]
