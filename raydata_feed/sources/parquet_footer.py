"""What a Parquet file's footer tells: its fields, and the rows and size of each row group."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from raydata_feed.columns.arrow import leaves
from raydata_feed.errors import SchemaError
from raydata_feed.storage import File

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def read_metadata(file: File) -> Any:
    import pyarrow.parquet as pq

    with file.open() as handle:
        return pq.ParquetFile(handle).metadata


class Footer:
    def __init__(self, file: File) -> None:
        self.file, self._metadata = file, read_metadata(file)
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

    def row_groups(self, columns: Collection[str]) -> list[tuple[int, int]]:
        """The rows of each, and about how many bytes these stored columns take when decoded."""
        prefixes = tuple(f"{column}." for column in columns)
        numbers = [n for n, path in enumerate(self._paths) if f"{path}.".startswith(prefixes)]
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        return [
            (group.num_rows, sum(_decoded_bytes(group.column(number)) for number in numbers))
            for group in groups
        ]


def _decoded_bytes(column: Any) -> int:
    """A footer's own sizes are of encoded pages, which a dictionary makes many times smaller."""
    if width := _WIDTHS.get(column.physical_type):
        return int(column.num_values * width)
    statistics, typical = column.statistics, 0
    if statistics is not None and statistics.has_min_max:
        typical = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    return int(max(column.total_uncompressed_size, column.num_values * (8 + typical)))
