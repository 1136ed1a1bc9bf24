"""The decoding of a Parquet row group into exactly the values that were written."""

from collections.abc import Collection
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.columns.arrow import from_arrow
from raydata_feed.columns.column import Columns
from raydata_feed.columns.null_times import BOTH, NAT, with_nat, with_nat_at
from raydata_feed.columns.types import Schema
from raydata_feed.errors import DataError
from raydata_feed.formats.parquet_times import stored_nat_bits
from raydata_feed.sources.parquet_footer import Footer, RecentFooters, decoding
from raydata_feed.sources.parquet_int96 import Int96Column
from raydata_feed.sources.parquet_pieces import PieceReaders
from raydata_feed.storage.file import File, each_of

_INT96_GROUPS, _INT96_ROWS = 256, 2**23
"""At most about this much of the data decides the unit of an INT96 column."""


class Piece(NamedTuple):
    """Rows `start` to `stop` of a row group that has `rows` rows. Most often that is all."""

    file: int
    group: int
    rows: int
    start: int
    stop: int


class Decoder:
    """It reads row groups, and restores the times that Parquet or pyarrow would change."""

    def __init__(self, files: list[File], declared: Schema) -> None:
        self._files, self._declared, self._footers = files, declared, RecentFooters(files)
        self._piece_readers = PieceReaders()
        self._int96: dict[int, frozenset[str]] = {}
        self._int96_writers: dict[int, str] = {}
        self._marked: dict[int, dict[str, tuple[Any, bytes]]] = {}
        self._far: set[str] = set()

    def note(self, number: int, footer: Footer) -> None:
        """Keep what a file's footer says of its times."""
        if footer.int96:
            self._int96[number] = frozenset(footer.int96)
            self._int96_writers[number] = footer.metadata.created_by
        if footer.marked:
            self._marked[number] = footer.marked

    def find_far_fields(self, groups: list[list[Piece]], columns: list[str]) -> set[str]:
        """Return the INT96 fields with dates that nanoseconds cannot hold, judged by a sample."""

        def far_in(piece: Piece) -> list[str]:
            timed = columns_beside(self._int96[piece.file], columns)
            read = self._int96_columns(piece, timed, self._stored(piece, timed, "ns"))
            return [field for column in read.values() for field in column.far]

        files = {n for n, int96 in self._int96.items() if columns_beside(int96, columns)}
        groups = [pieces for pieces in groups if pieces[0].file in files]
        rows = sum(pieces[0].rows for pieces in groups)
        stride = max(len(groups) // _INT96_GROUPS, rows // _INT96_ROWS) + 1
        sampled = [piece for pieces in groups[::stride] for piece in pieces]
        self._far.update(*each_of(far_in, sampled, self._files[0].is_remote))
        return self._far

    def arrays(self, piece: Piece, columns: list[str]) -> dict[str, Any]:
        arrays, file = self._stored(piece, columns, "ns"), self._files[piece.file]
        if timed := columns_beside(self._int96.get(piece.file, ()), columns):
            for name, column in self._int96_columns(piece, timed, arrays).items():
                arrays[name] = column.exact(self._declared, self._far)
        for name, (kind, _) in self._marked.get(piece.file, {}).items():
            if name in arrays and arrays[name].type != kind:
                with decoding(file):
                    arrays[name] = arrays[name].cast(kind)
        return arrays

    def restored(self, piece: Piece, arrays: dict[str, Any]) -> Columns:
        """Return the columns in which `write_parquet` has stored NaT as a null, with NaT again."""
        columns: Columns = {}
        for name, (_, meaning) in self._marked.get(piece.file, {}).items():
            if name in arrays and meaning == NAT:
                column = with_nat(arrays[name])
                if not isinstance(column, pa.Array | pa.ChunkedArray):
                    columns[name] = column
            elif name in arrays and meaning == BOTH:
                bits = stored_nat_bits(self._footers.metadata(piece.file), name, piece.group)
                columns[name] = with_nat_at(from_arrow(arrays[name]), bits)
        return columns

    def _int96_columns(
        self, piece: Piece, columns: list[str], nanos: dict[str, Any]
    ) -> dict[str, Int96Column]:
        path, writer = self._files[piece.file].path, self._int96_writers[piece.file]
        return {
            name: Int96Column(name, nanos[name], micros, path, writer)
            for name, micros in self._stored(piece, columns, "us").items()
        }

    def _stored(self, piece: Piece, columns: list[str], int96_unit: str) -> dict[str, Any]:
        import pyarrow.parquet as pq

        file, rows = self._files[piece.file], range(piece.start, piece.stop)
        options = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": int96_unit}
        with decoding(file), file.open() as handle:
            metadata = self._footers.metadata(piece.file)
            if len(rows) < piece.rows:
                try:
                    pieces = self._piece_readers.of(piece.file, handle.read_at, file.size)
                    return pieces.read(handle, metadata, piece.group, columns, rows, options)
                except (TypeError, AttributeError) as error:
                    raise ValueError(
                        f"its metadata has a value of another type: {error}"
                    ) from error
            reader = pq.ParquetFile(handle, metadata=metadata, pre_buffer=file.is_remote, **options)
            table = reader.read_row_group(piece.group, columns, use_threads=False)
        if columns and table.num_rows != piece.rows:
            raise DataError(
                f"row group {piece.group} of {file.path} has other rows than its footer says"
            )
        return dict(zip(table.schema.names, table.columns, strict=True))


def columns_beside(fields: Collection[str], columns: list[str]) -> list[str]:
    """Return those of the columns that pyarrow puts in one array with one of the fields."""
    tops = {field.partition(".")[0] for field in fields}
    return [column for column in columns if column.partition(".")[0] in tops]
