"""The decoding of a Parquet row group into exactly the values that were written."""

from collections.abc import Collection
from typing import Any, NamedTuple

from raydata_feed.columns.arrow import with_nat
from raydata_feed.columns.types import Schema
from raydata_feed.errors import DataError
from raydata_feed.sources.parquet_footer import Footer, RecentFooters, decoding
from raydata_feed.sources.parquet_int96 import Int96Column
from raydata_feed.storage.file import File, each_of

_INT96_GROUPS, _INT96_ROWS = 256, 2**23
"""At most about this much of the data decides the unit of an INT96 column."""


class RowGroup(NamedTuple):
    file: int
    number: int
    rows: int


class Decoder:
    """It reads row groups, and restores the times that Parquet or pyarrow would change."""

    def __init__(self, files: list[File], declared: Schema) -> None:
        self._files, self._declared, self._footers = files, declared, RecentFooters(files)
        self._int96: dict[int, frozenset[str]] = {}
        self._int96_writers: dict[int, str] = {}
        self._marked: dict[int, dict[str, Any]] = {}
        self._far: set[str] = set()

    def note(self, number: int, footer: Footer) -> None:
        """Keep what a file's footer says of its times."""
        if footer.int96:
            self._int96[number] = frozenset(footer.int96)
            self._int96_writers[number] = footer.metadata.created_by
        if footer.marked:
            self._marked[number] = footer.marked

    def find_far_fields(self, groups: list[RowGroup], columns: list[str]) -> set[str]:
        """Return the INT96 fields with dates that nanoseconds cannot hold, judged by a sample."""

        def far_in(group: RowGroup) -> list[str]:
            timed = columns_beside(self._int96[group.file], columns)
            read = self._int96_columns(group, timed, self._stored(group, timed, "ns"))
            return [field for column in read.values() for field in column.far]

        files = {n for n, int96 in self._int96.items() if columns_beside(int96, columns)}
        groups = [group for group in groups if group.file in files]
        stride = max(len(groups) // _INT96_GROUPS, sum(g.rows for g in groups) // _INT96_ROWS) + 1
        self._far.update(*each_of(far_in, groups[::stride], self._files[0].is_remote))
        return self._far

    def arrays(self, group: RowGroup, columns: list[str]) -> dict[str, Any]:
        arrays, file = self._stored(group, columns, "ns"), self._files[group.file]
        if timed := columns_beside(self._int96.get(group.file, ()), columns):
            for name, column in self._int96_columns(group, timed, arrays).items():
                arrays[name] = column.exact(self._declared, self._far)
        for name, kind in self._marked.get(group.file, {}).items():
            if name in arrays and arrays[name].type != kind:
                with decoding(file):
                    arrays[name] = arrays[name].cast(kind)
        return arrays

    def restored(self, file: int, name: str, array: Any) -> Any:
        """Return a field's array, with NaT restored where `write_parquet` stored it as a null."""
        return with_nat(array) if name in self._marked.get(file, ()) else array

    def _int96_columns(
        self, group: RowGroup, columns: list[str], nanos: dict[str, Any]
    ) -> dict[str, Int96Column]:
        path, writer = self._files[group.file].path, self._int96_writers[group.file]
        return {
            name: Int96Column(name, nanos[name], micros, path, writer)
            for name, micros in self._stored(group, columns, "us").items()
        }

    def _stored(self, group: RowGroup, columns: list[str], int96_unit: str) -> dict[str, Any]:
        import pyarrow.parquet as pq

        file = self._files[group.file]
        with decoding(file), file.open() as handle:
            reader = pq.ParquetFile(
                handle,
                metadata=self._footers.metadata(group.file),
                pre_buffer=file.is_remote,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )
            table = reader.read_row_group(group.number, columns, use_threads=False)
        if columns and table.num_rows != group.rows:
            raise DataError(
                f"row group {group.number} of {file.path} has other rows than its footer says"
            )
        return dict(zip(table.schema.names, table.columns, strict=True))


def columns_beside(fields: Collection[str], columns: list[str]) -> list[str]:
    """Return those of the columns that pyarrow puts in one array with one of the fields."""
    tops = {field.partition(".")[0] for field in fields}
    return [column for column in columns if column.partition(".")[0] in tops]
