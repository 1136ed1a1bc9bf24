"""The sources of JSON files: text sources that sample their data for types, and may skip lines.

The sample follows from the sizes of the files alone, so the fields are the same in every run.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, offsets_of
from raydata_feed.columns.fit import Declared, fit_columns
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.sources import json_documents as documents
from raydata_feed.sources import text
from raydata_feed.sources.former import Earlier
from raydata_feed.sources.json_format import JsonFormat
from raydata_feed.sources.jsonl import in_groups
from raydata_feed.sources.protocol import Source
from raydata_feed.sources.skips import ColumnsWithSkips, skipped_in
from raydata_feed.sources.text import BadLine, Piece, Ranges, Streams, TextSource, naming_lines
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.sampling import spread

SAMPLED_CHUNKS = 20
"""Types come from this many chunks' bytes: half from the start, and half spread over the rest."""
_FILES_A_CHUNK = 50
"""This many files count as a whole chunk, however small they are."""
_COMPRESSION = 4
"""The sample takes a compressed file to hold this many times its size."""
_LINES_COUNTED_TO = 2**24
"""A skipped line's number is looked up only this far into a file, since that reads up to it."""


def json_source(files: list[File], form: JsonFormat, declared: Declared, encoding: str) -> Source:
    """Return a source of the files, which is chunked if all are plain UTF-8, and else streamed."""
    encoding = text.codec_name(encoding)
    cls = _JsonRanges if text.are_plain(files, encoding) else _JsonStreams
    return cls(files, form, declared, encoding)


class _Json(TextSource):
    _form: JsonFormat

    def widened(self, names: tuple[str, ...]) -> Source:
        form = self._form.widened(names)
        return json_source([*self.files], form, Declared(), self._encoding) if form else self

    def upgrade_step(self) -> str | None:
        step = self._form.upgrade_step(self.schema, self.is_sequential)
        return step and f"{self} had other fields then; to resume, pass {step}"

    def _earlier_types(self) -> Earlier:
        """A field that the upgrade declares as what it was inferred as may have been undeclared."""
        earlier = dict(super()._earlier_types())
        for name, kind in self._types.types.items():
            if self._form.undeclared.get(name) == kind and None not in earlier[name]:
                earlier[name] = [None, *earlier[name]]
        return earlier

    def _learn(self) -> None:
        for file in self.files:
            header, piece = next(self._pieces(file))
            if piece.strip(b" \t\r\n\v\f]"):
                break
        with naming_lines(file, lambda: text.count_lines(header)):
            self.schema = self._form.learn(header, piece, file, self._sample(piece))
        # Saved positions follow from this estimate, so it takes the first piece's own types.
        first = self._form.first_schema
        sized = {name: first.get(name, kind) for name, kind in self.schema.items()}
        lines = self._form.as_lines(header, piece)
        self._growth = text.decoded_bytes(lines, sized) / len(piece) if sized and piece else 1

    def _sample(self, first: bytes) -> Iterator[tuple[bytes, bytes]]:
        return ((header, piece) for header, piece in self._sampled_pieces() if piece != first)

    def _sampled_pieces(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the headers and pieces of the sample. Damage is left for reading to raise."""
        raise NotImplementedError

    def _whole_records(self, header: bytes, data: bytes) -> int:
        if documents.is_document(header):
            return documents.whole_records(header, data)
        return super()._whole_records(header, data)

    def _line_of(self, header: bytes, piece: bytes, row: int) -> int:
        return self._form.line_of(piece, row, header)

    def _columns(self, header: bytes, piece: bytes, file: File, lines_before: Any) -> Columns:
        def name_row(row: int) -> str:
            return f"line {lines_before() + self._line_of(header, piece, row) + 1} of {file.path}"

        skipped: list[BadLine] | None = [] if self._form.skips else None
        with naming_lines(file, lines_before):
            fields = self._form.parse(header, piece, file, skipped)
        wanted = {name: fields[name] for name in self.schema}
        columns = ColumnsWithSkips(fit_columns(wanted, self.schema, self._types, name_row))
        if skipped:
            is_near = self.is_sequential or file.size <= _LINES_COUNTED_TO
            line = f"line {lines_before() + skipped[0].line + 1}" if is_near else "a line"
            columns.skipped = [f"{line} of {file.path} {skipped[0].problem}"] * len(skipped)
        return columns


class _JsonRanges(_Json, Ranges):
    """Plain files. One that is an array is scanned once, to find where its records start."""

    def _starts(self, file: File) -> list[int]:
        if self._form.reads_documents and file.size > text.CHUNK_BYTES:
            with file.open() as handle:
                header, _ = self._split_header(handle.read_at(text.CHUNK_BYTES, 0), file)
            if documents.is_document(header):
                self._scanned.add(file.path)
                return self._scanned_starts(file)
        return super()._starts(file)

    def _learn(self) -> None:
        self._scanned: set[str] = set()
        super()._learn()

    def _record_start(self, handle: Any, number: int, offset: int, most: int) -> int:
        if self.files[number].path in self._scanned:
            return offset
        return super()._record_start(handle, number, offset, most)

    def _piece(self, chunk: int) -> Piece:
        file, header, piece, start = super()._piece(chunk)
        if header and start + len(piece) == file.size:
            with naming_lines(file, lambda: text.lines_up_to(file, start)):
                documents.require_end(header, piece)
        return file, header, piece, start

    def read_each(self, chunks: Sequence[int]) -> Iterator[Block]:
        """Small files and chunks of many fields are parsed together, which is far quicker."""
        pieces = zip(chunks, each_of(self._piece, chunks, self.files[0].is_remote), strict=True)
        for group in in_groups(pieces, lambda each: len(each[1][2]), len(self.schema)):
            blocks = self._parsed_together(group) if len(group) > 1 else None
            yield from blocks or (self._block(chunk, piece) for chunk, piece in group)

    def _parsed_together(self, group: list[tuple[int, Piece]]) -> list[Block] | None:
        """Return each chunk's block, or None unless each line that is not blank is one row."""
        try:
            texts = [self._form.as_lines(header, piece) for _, (_, header, piece, _) in group]
            columns = self._columns(b"", b"\n".join(texts), group[0][1][0], int)
        except (BadLine, DataError, SchemaError):  # Parsed alone, the chunk will name its line.
            return None
        counts = [len(list(filter(bytes.strip, lines.splitlines()))) for lines in texts]
        if skipped_in(columns) or len(next(iter(columns.values()), ())) != sum(counts):
            return None
        bounds = offsets_of(counts)
        first_ids = self.chunks.first_ids[[chunk for chunk, _ in group]]
        whole = Block(columns, np.repeat(first_ids - bounds[:-1], counts) + np.arange(bounds[-1]))
        return [whole.cut(start, stop) for start, stop in pairwise(bounds.tolist())]

    def _sampled_pieces(self) -> Iterator[tuple[bytes, bytes]]:
        def piece_of(chunk: int) -> tuple[bytes, bytes]:
            with suppress(DataError):
                return self._piece(chunk)[1:3]
            return b"", b""

        chunks = _chosen(np.diff(self._ranges)[:, 1] / text.CHUNK_BYTES)
        return each_of(piece_of, chunks, self.files[0].is_remote)


class _JsonStreams(_Json, Streams):
    """Compressed or transcoded files, of which only the starts can be sampled."""

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        file, lines, header, piece = self.files[shard], 0, b"", b""
        for header, following in self._pieces(file):
            lines, piece = lines + text.count_lines(piece), following
            yield self._columns(header, piece, file, (text.count_lines(header) + lines).__int__)
        with naming_lines(file, lambda: text.count_lines(header) + lines):
            documents.require_end(header, piece)

    def _sampled_pieces(self) -> Iterator[tuple[bytes, bytes]]:
        def start_of(number: int) -> list[tuple[bytes, bytes]]:
            pieces, left = [], shares[number]
            with suppress(DataError):
                for header, piece in self._pieces(self.files[number]):
                    pieces.append((header, piece))
                    if (left := left - len(piece) / text.CHUNK_BYTES) <= 0:
                        break
            return pieces

        sizes = np.array([file.size for file in self.files]) * _COMPRESSION / text.CHUNK_BYTES
        shares = np.full(len(sizes), float(SAMPLED_CHUNKS))
        if sizes.sum() > SAMPLED_CHUNKS:
            sizes = np.append(min(sizes[0], SAMPLED_CHUNKS / 2), np.minimum(sizes[1:], 1))
            shares = sizes * max(SAMPLED_CHUNKS / sizes.sum(), 1)
        room = 2 * SAMPLED_CHUNKS * text.CHUNK_BYTES  # Files may be compressed far better.
        for pieces in each_of(start_of, _chosen(sizes), self.files[0].is_remote):
            yield from pieces
            if (room := room - sum(len(piece) for _, piece in pieces)) < 0:
                return


def _chosen(sizes: Array) -> list[int]:
    """Return which parts of the data to sample, given their sizes in chunks."""
    costs = np.maximum(sizes, 1 / _FILES_A_CHUNK)
    head = min(int(np.cumsum(costs).searchsorted(SAMPLED_CHUNKS / 2)) + 1, len(costs))
    left, rest = SAMPLED_CHUNKS - costs[:head].sum(), costs[head:]
    count = max(int(left / rest.mean() + 1e-6), 2) if len(rest) else 0
    return [*range(head), *(head + number for number in spread(len(rest), count))]
