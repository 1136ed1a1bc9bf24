"""What a Parquet file's footer tells: its fields, and the rows and size of each row group."""

import functools
import threading
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from raydata_feed.columns.arrow import field_type, leaves
from raydata_feed.columns.types import Binary, Text
from raydata_feed.errors import SchemaError
from raydata_feed.storage.file import File

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_SAMPLED_ROWS = 256
_FOOTERS_KEPT = 8


def _read_metadata(file: File) -> Any:
    import pyarrow.parquet as pq

    with file.open() as handle:
        return pq.ParquetFile(handle).metadata


class RecentFooters:
    """A large file's footer takes longer to parse than a row group, so threads share one read."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._read = functools.lru_cache(_FOOTERS_KEPT)(lambda n: _read_metadata(files[n]))
        self._turns: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentFooters, (self._files,)

    def metadata(self, number: int) -> Any:
        with self._turns.setdefault(number, threading.Lock()):
            return self._read(number)


class Footer:
    def __init__(self, file: File) -> None:
        self.file, self._metadata = file, _read_metadata(file)
        self.schema = self._metadata.schema.to_arrow_schema()
        stored = self._metadata.schema
        self._paths = [stored.column(number).path for number in range(len(stored))]
        self.fields: dict[str, Any] = {}
        """An empty array for each field, with structs taken apart."""
        self.stored_as: dict[str, str] = {}
        """For each field, the column to ask pyarrow for."""
        for column in self.schema:
            for name, array in leaves(column.name, pa.nulls(0, column.type)):
                if name in self.fields:
                    raise SchemaError(f"{file.path} has two columns named {name!r}")
                self.fields[name] = array
                self.stored_as[name] = name if name in self._paths else column.name

    def row_groups(self, columns: Collection[str]) -> list[tuple[int, int, int]]:
        """For each: its rows, and the bytes of these columns' numbers and of their strings.

        The last is a lower bound, since a footer counts a repeated string once.
        """
        numbers, strings = self._leaves(columns, False), self._leaves(columns, True)
        stored = self._metadata.schema
        widths = {
            n: _WIDTHS.get(stored.column(n).physical_type) or stored.column(n).length
            for n in numbers
        }
        return [
            (
                group.num_rows,
                sum(group.column(n).num_values * width for n, width in widths.items()),
                sum(
                    c.total_uncompressed_size + 8 * c.num_values for c in map(group.column, strings)
                ),
            )
            for group in map(self._metadata.row_group, range(self._metadata.num_row_groups))
        ]

    def string_bytes_per_row(self, group: int, columns: Collection[str]) -> int:
        """Measured on the first rows of a row group."""
        import pyarrow.parquet as pq

        paths = [self._paths[number] for number in self._leaves(columns, True)]
        with self.file.open() as handle:
            reader = pq.ParquetFile(handle, metadata=self._metadata, pre_buffer=False)
            rows = next(reader.iter_batches(_SAMPLED_ROWS, [group], paths, use_threads=False))
            arrays = [leaf for array in rows.columns for _, leaf in leaves("", array)]
            return sum(map(_string_bytes, arrays)) // int(rows.num_rows)

    def _leaves(self, columns: Collection[str], strings: bool) -> list[int]:
        prefixes, stored = tuple(f"{column}." for column in columns), self._metadata.schema
        return [
            number
            for number, path in enumerate(self._paths)
            if f"{path}.".startswith(prefixes)
            and (stored.column(number).physical_type == "BYTE_ARRAY") == strings
        ]


def _string_bytes(array: Any) -> int:
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return _string_bytes(array.dictionary_decode())
    if hasattr(array, "flatten"):
        return _string_bytes(array.flatten())
    if not isinstance(field_type(array.type), Text | Binary):
        return 0
    stored = getattr(array, "storage", array).cast(pa.large_binary())
    return int(8 * len(array) + (pc.sum(pc.binary_length(stored)).as_py() or 0))
