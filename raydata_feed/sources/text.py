"""The sources of files with a record on each line. A `TextFormat` says what a record is.

Plain UTF-8 files are cut into chunks by byte range. Others can only be read from their start, so
each is a shard of a stream.
"""

import codecs
import contextlib
import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, fit_columns
from raydata_feed.columns.types import Array, Dense, Schema, Sequence
from raydata_feed.errors import DataError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.primitives.arguments import text_encoding
from raydata_feed.sources.former import Earlier, earlier_numbers, former_declarations
from raydata_feed.sources.protocol import Chunked, Chunks, Source, Streamed, first_of
from raydata_feed.sources.skips import BlockWithSkips, skipped_in
from raydata_feed.storage.file import File

CHUNK_BYTES = 2**20
LONGEST_RECORD = 2**26
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
NOT_UTF8 = 'is not UTF-8; pass the encoding of the file, such as encoding="cp1252"'

Piece = tuple[File, bytes, bytes, int]
"""It has a chunk's file, that file's header, the chunk's records and their offset."""


class BadLine(Exception):
    """A fault in a piece, at a `line` that counts from 0. The source adds the piece's offset."""

    def __init__(self, line: int, problem: str, kind: type[Exception] = DataError) -> None:
        super().__init__(line, problem)
        self.line, self.problem, self.kind = line, problem, kind


class TextFormat(Protocol):
    """The parser of one text format.

    A piece is the bytes of some whole records. The header is what precedes a file's first record.
    """

    name: str
    inferred_numbers: set[str]
    """After `learn`, it has the declared fields that would be numbers without that too."""

    @property
    def multiline(self) -> bool:
        """Whether a record may hold a line break, so that only a scan finds where one starts."""

    def header_size(self, start: bytes, file: File) -> int:
        """Return the size of the header, given the first bytes of a file."""

    def whole_records(self, data: bytes) -> int:
        """Return how many bytes of `data`, which starts with a record, are whole records."""

    def is_empty(self, piece: bytes) -> bool:
        """Tell whether a piece is known to hold no record without parsing it."""

    def learn(self, header: bytes, piece: bytes, file: File) -> Schema:
        """Settle the columns and their types from the first piece with records, and return them."""

    def parse(self, header: bytes, piece: bytes, file: File) -> dict[str, Any]:
        """Return an Arrow array for each field of the piece, or raise `BadLine`."""

    def line_of(self, piece: bytes, row: int) -> int:
        """Return the index of the line of the piece on which that row starts."""

    def identity(self) -> object:
        """Return plain data with the settings that decide the rows."""

    def former_formats(self) -> list["TextFormat"]:
        """Return copies with the settings under which state version 1 had these rows."""

    def widened(self, names: tuple[str, ...]) -> "TextFormat | None":
        """Return a format for those of these sequences that `columns=` has left out, if any."""


def text_source(files: list[File], form: TextFormat, declared: Declared, encoding: str) -> Source:
    """Return a source of the files, which is chunked if all are plain UTF-8, and else streamed."""
    encoding = codec_name(encoding)
    return (Ranges if are_plain(files, encoding) else Streams)(files, form, declared, encoding)


def codec_name(encoding: str) -> str:
    return text_encoding(encoding).replace("utf-8-sig", "utf-8")


def are_plain(files: list[File], codec: str) -> bool:
    """Tell whether the files can be read from any offset."""
    return codec == "utf-8" and not any(map(compression_of, files))


def compression_of(file: File) -> str | None:
    return next(
        (codec for end, codec in COMPRESSIONS.items() if file.path.lower().endswith(end)), None
    )


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def decoded_bytes(piece: bytes, schema: Schema) -> int:
    """Estimate a piece's decoded size: 8 bytes a value, plus the text unless all are numbers."""
    kinds = schema.values()
    values = (count_lines(piece) + 1) * len(schema)
    if any(isinstance(kind, Sequence) or getattr(kind, "shape", ()) for kind in kinds):
        values += piece.count(b",")
    return 8 * values + len(piece) * (not all(isinstance(kind, Dense) for kind in kinds))


class TextSource(Source):
    """What the two ways to read text files share."""

    schema: Schema

    def __init__(
        self, files: list[File], form: TextFormat, declared: Declared, encoding: str
    ) -> None:
        self.files, self._form, self._types, self._encoding = files, form, declared, encoding
        self._learn()

    def __str__(self) -> str:
        return f"{self._form.name}({first_of(self.files)})"

    def identity(self) -> object:
        sizes = [(file.name, file.size) for file in self.files]
        return sizes, self._form.identity(), self._encoding, repr(self._types)

    def former_sources(self) -> Iterator[Source]:
        earlier = self._earlier_types()
        for declared in chain([self._types], former_declarations(self._types, earlier)):
            for form in [self._form, *self._form.former_formats()]:
                if declared is not self._types or form is not self._form:
                    former = copy.copy(self)
                    former._form, former._types = form, declared
                    yield former

    def _earlier_types(self) -> Earlier:
        return {
            name: earlier_numbers(kind, name in self._form.inferred_numbers)
            for name, kind in self._types.types.items()
        }

    def widened(self, names: tuple[str, ...]) -> Source:
        form = self._form.widened(names)
        return text_source([*self.files], form, Declared(), self._encoding) if form else self

    def _learn(self) -> None:
        firsts = []
        for file in self.files:
            header, piece = next(self._pieces(file))
            firsts.append((header, piece, file))
            if piece.strip():
                break
        header, piece, file = max(firsts, key=lambda first: (bool(first[1].strip()), len(first[0])))
        with naming_lines(file, lambda: count_lines(header)):
            _require_utf8(piece)
            self.schema = self._form.learn(header, piece, file)
        self._growth = decoded_bytes(piece, self.schema) / max(len(piece), 1)

    def _pieces(self, file: File) -> Iterator[tuple[bytes, bytes]]:
        """Yield the file's header with each of its pieces, as UTF-8. There is at least one."""
        with file.open() as handle:
            stream = pa.input_stream(handle, compression=compression_of(file))
            stream = pa.transcoding_input_stream(stream, self._encoding, "utf-8")
            try:
                data = stream.read(CHUNK_BYTES)
                header, data = self._split_header(data, file)
                while more := stream.read(max(CHUNK_BYTES, len(data))):
                    if size := self._whole_records(header, data):
                        yield header, data[:size]
                    data = _within_limit(data[size:], file) + more
            except UnicodeError as error:
                raise DataError(
                    f"{file.path} is not {self._encoding} ({error}); pass encoding="
                ) from None
            yield header, data

    def _whole_records(self, header: bytes, data: bytes) -> int:
        return self._form.whole_records(data)

    def _line_of(self, header: bytes, piece: bytes, row: int) -> int:
        return self._form.line_of(piece, row)

    def _split_header(self, start: bytes, file: File) -> tuple[bytes, bytes]:
        with naming_lines(file, lambda: 0):
            if b"\0" in start[:4]:
                raise BadLine(0, 'has zero bytes; if the file is text, pass encoding="utf-16"')
            mark = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
            size = mark + self._form.header_size(start[mark:], file)
            _require_utf8(start[:size])
        return start[:size], start[size:]

    def _columns(self, header: bytes, piece: bytes, file: File, lines_before: Any) -> Columns:
        def name_row(row: int) -> str:
            return f"line {lines_before() + self._line_of(header, piece, row) + 1} of {file.path}"

        if self._form.is_empty(piece):
            fields: dict[str, Any] = {name: [] for name in self.schema}
        else:
            with naming_lines(file, lines_before):
                _require_utf8(piece)
                fields = self._form.parse(header, piece, file)
        return fit_columns({n: fields[n] for n in self.schema}, self.schema, self._types, name_row)


class Ranges(TextSource, Chunked):
    """Plain files, in which a chunk holds the lines that start in a range of bytes."""

    def __init__(
        self, files: list[File], form: TextFormat, declared: Declared, encoding: str
    ) -> None:
        self._headers: dict[int, bytes] = {}
        super().__init__(files, form, declared, encoding)
        first_ids = np.arange(len(self._ranges)) << INDEX_BITS
        nbytes = (np.diff(self._ranges)[:, 1] * self._growth).astype(np.int64)
        self.chunks = Chunks(first_ids, first_ids + 2**INDEX_BITS, nbytes)

    @cached_property
    def _ranges(self) -> Array:
        """For each chunk, it has the file's number and the offsets of its start and its end."""
        ranges = [
            (number, start, stop)
            for number, file in enumerate(self.files)
            for starts in [self._starts(file)]
            for start, stop in zip(starts, [*starts[1:], file.size], strict=False)
        ]
        return np.array(ranges, np.int64).reshape(-1, 3)

    def _starts(self, file: File) -> list[int]:
        if not self._form.multiline or file.size <= CHUNK_BYTES:
            return list(range(0, file.size, CHUNK_BYTES))
        return self._scanned_starts(file)

    def _scanned_starts(self, file: File) -> list[int]:
        sizes = [(len(header), len(piece)) for header, piece in self._pieces(file)]
        return [0, *(sizes[0][0] + end for end in accumulate(size for _, size in sizes[:-1]))]

    def name_row(self, row_id: int) -> str:
        chunk, row = divmod(row_id, 2**INDEX_BITS)
        file, header, piece, start = self._piece(chunk)
        line = lines_up_to(file, start) + self._line_of(header, piece, row) + 1
        return f"row {row_id} (line {line} of {file.path})"

    def read(self, chunk: int) -> Block:
        return self._block(chunk, self._piece(chunk))

    def _block(self, chunk: int, fetched: Piece) -> Block:
        file, header, piece, start = fetched
        columns = self._columns(header, piece, file, lambda: lines_up_to(file, start))
        rows = len(next(iter(columns.values()), ()))
        ids = self.chunks.first_ids[chunk] + np.arange(rows)
        return BlockWithSkips(columns, ids, skipped_in(columns))

    def _piece(self, chunk: int) -> Piece:
        number, start, stop = self._ranges[chunk].tolist()
        file = self.files[number]
        with file.open() as handle:
            if not start:
                data = handle.read_at(self._record_start(handle, number, stop, file.size), 0)
                header, piece = self._split_header(data, file)
                return file, header, piece, len(header)
            if number not in self._headers:
                self._headers[number] = self._split_header(handle.read_at(CHUNK_BYTES, 0), file)[0]
            # Many chunks may lie within one long line, and none of them must read to its end.
            start = self._record_start(handle, number, start, stop)
            end = self._record_start(handle, number, stop, file.size) if start < stop else start
            piece = handle.read_at(end - start, start)
        return file, self._headers[number], piece, start

    def _record_start(self, handle: Any, number: int, offset: int, most: int) -> int:
        """Return where that file's first record from `offset` on starts, as `_line_start` does."""
        return _line_start(handle, offset, most, self.files[number])


class Streams(TextSource, Streamed):
    """Compressed or transcoded files, each of which is a shard."""

    batched = True

    def __init__(
        self, files: list[File], form: TextFormat, declared: Declared, encoding: str
    ) -> None:
        super().__init__(files, form, declared, encoding)
        self.num_shards = len(files)

    def name_row(self, row_id: int) -> str:
        shard, row = divmod(row_id, 2**INDEX_BITS)
        return f"row {row} of {self.files[shard].path}"

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        file, lines = self.files[shard], 0
        for header, piece in self._pieces(file):
            yield self._columns(header, piece, file, (count_lines(header) + lines).__int__)
            lines += count_lines(piece)


def _line_start(handle: Any, offset: int, most: int, file: File) -> int:
    """Return the first offset from `offset` on at which a line starts.

    If none starts before `most`, it may return that instead.
    """
    size = 4096
    while offset < most:
        data = handle.read_at(min(size, file.size - offset + 1), offset - 1)
        # A carriage return ends a line only where no line feed is near.
        found = data.find(b"\n")
        if (found := found if found >= 0 else data.find(b"\r", 0, -1)) >= 0:
            return offset + int(found)
        if offset - 1 + len(data) >= min(most + 1, file.size):
            break
        _within_limit(data, file)
        size = min(8 * size, LONGEST_RECORD + 2)
    return most


def lines_up_to(file: File, offset: int) -> int:
    with file.open() as handle:
        starts = range(0, offset, CHUNK_BYTES)
        return sum(count_lines(handle.read_at(min(CHUNK_BYTES, offset - at), at)) for at in starts)


def _within_limit(record: bytes, file: File) -> bytes:
    if len(record) > LONGEST_RECORD:
        raise DataError(
            f"{file.path} has a record of over {LONGEST_RECORD >> 20} MiB; it may have a quote "
            "that never closes, or be in another format"
        )
    return record


def _require_utf8(data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        raise BadLine(count_lines(data[: error.start]), NOT_UTF8) from None


@contextlib.contextmanager
def naming_lines(file: File, lines_before: Any) -> Iterator[None]:
    try:
        yield
    except BadLine as bad:
        raise bad.kind(
            f"line {lines_before() + bad.line + 1} of {file.path} {bad.problem}"
        ) from None
