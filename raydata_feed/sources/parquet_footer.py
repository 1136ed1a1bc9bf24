"""What a Parquet file's footer tells: its fields, and the rows and size of each row group."""

import base64
import contextlib
import functools
import io
import math
import threading
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from raydata_feed.columns.arrow import all_leaves, field_type, leaves
from raydata_feed.columns.arrow_layouts import is_compound
from raydata_feed.columns.null_times import null_meaning
from raydata_feed.columns.types import Binary, CompoundType, Json, Text, innermost
from raydata_feed.errors import DataError, FeedError, SchemaError
from raydata_feed.formats.parquet_times import ARROW_SCHEMA
from raydata_feed.storage.file import File

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_SAMPLED_ROWS, _BUFFER_BYTES = 256, 2**20
_FOOTERS_KEPT = 8
_ARROW_PAGE_ROWS = 1024
"""Arrow's writer ends a page only after so many values, however large they are."""

Divide = Callable[[str, Any], Iterator[tuple[str, Any]]]
"""It takes a column's name and array, and yields the name and array of each of its fields."""


@contextlib.contextmanager
def decoding(file: File) -> Iterator[None]:
    """Turn a parser's failure into a `DataError` that names the file.

    A damaged footer can hold names that are not UTF-8, and offsets that point nowhere.
    """
    try:
        yield
    except FeedError:
        raise
    except (OSError, ValueError, LookupError, OverflowError, pa.ArrowException) as error:
        raise DataError(f"{file.path} is cut, damaged or in another format: {error}") from error


def _read_metadata(file: File) -> Any:
    import pyarrow.parquet as pq

    with decoding(file), file.open() as handle:
        return pq.ParquetFile(handle).metadata


class RecentFooters:
    """A cache of the footers that were read last, in which threads share each read.

    A large file's footer takes longer to parse than a row group.
    """

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._read = functools.lru_cache(_FOOTERS_KEPT)(lambda n: _read_metadata(files[n]))
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentFooters, (self._files,)

    def metadata(self, number: int) -> Any:
        with self._locks.setdefault(number, threading.Lock()):
            return self._read(number)


class Footer:
    """The parsed footer of one Parquet file."""

    def __init__(self, file: File, divide: Divide = leaves) -> None:
        self.file, self.metadata, self._divide = file, _read_metadata(file), divide
        with decoding(file):
            self.schema = self.metadata.schema.to_arrow_schema()
            stored = self.metadata.schema
            columns = list(map(stored.column, range(len(stored))))
            self._paths = [column.path for column in columns]
            self._leaves_by_name: dict[str, list[int]] = {}
            for number, path in enumerate(self._paths):
                for name in accumulate(path.split("."), "{}.{}".format):
                    self._leaves_by_name.setdefault(name, []).append(number)
            self._are_strings = [column.physical_type == "BYTE_ARRAY" for column in columns]
            has_int96 = any(column.physical_type == "INT96" for column in columns)
            self.marked = {} if has_int96 else self._marked_types()
            """For each time field of `write_parquet`, it has the type and what a null means."""
            self.stored_as: dict[str, str] = {}
            """It has, for each field, the column to ask pyarrow for."""
            self.fields = self._fields_of(self.schema)
            """It has an empty array for each field, with structs taken apart."""
            self.int96: dict[str, Any] = {}
            """It has an empty array, in microseconds, for each field of INT96 timestamps."""
            if has_int96:
                self.schema = self._closed_reader(coerce_int96_timestamp_unit="us").schema_arrow
                coarse = self._fields_of(self.schema)
                self.int96 = {n: a for n, a in coarse.items() if a.type != self.fields[n].type}

    def _marked_types(self) -> dict[str, tuple[Any, bytes]]:
        if not any(map(null_meaning, self.schema)):
            return {}
        written = pa.py_buffer(base64.b64decode(self.metadata.metadata[ARROW_SCHEMA]))
        return {f.name: (f.type, m) for f in pa.ipc.read_schema(written) if (m := null_meaning(f))}

    def _fields_of(self, schema: Any) -> dict[str, Any]:
        fields, paths = {}, set(self._paths)
        for column in schema:
            empty = pa.nulls(0, self.marked.get(column.name, [column.type])[0])
            for name, array in self._divide(column.name, empty):
                if name in fields:
                    raise SchemaError(f"{self.file.path} has two columns named {name!r}")
                fields[name] = array
                self.stored_as[name] = name if name in paths else column.name
        return fields

    def require_readable(self, columns: Collection[str]) -> None:
        """Raise if a column is encrypted or damaged. Call it before reading the column's metadata.

        For such a column, reading the metadata crashes the process, since pyarrow lets the C++
        exception escape. pyarrow's reader looks at the same metadata, and catches the exception.
        """
        if not self._fault(columns):
            return
        column, fault = next((c, fault) for c in columns if (fault := self._fault([c])))
        if "decrypt" in fault:
            raise DataError(
                f"column {column!r} of {self.file.path} is encrypted, and keys cannot be given; "
                "leave it out with columns=, or read a decrypted copy"
            )
        raise DataError(f"the footer of {self.file.path} is damaged in column {column!r}: {fault}")

    def _fault(self, columns: Collection[str]) -> str | None:
        """Return pyarrow's complaint about these columns' metadata, if it has one.

        Its reader checks the metadata as it plans its reads. The file is closed, so no data is
        read.
        """
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        numbers = [number for number, group in enumerate(groups) if group.num_rows]
        leaf_numbers = self._leaves(columns, False) + self._leaves(columns, True)
        try:
            reader = self._closed_reader(pre_buffer=True).reader
            reader.read_row_groups(numbers, sorted(leaf_numbers), use_threads=False)
        except (OSError, pa.ArrowException) as error:
            return None if "closed" in str(error) else str(error)
        return None

    def _closed_reader(self, **options: Any) -> Any:
        import pyarrow.parquet as pq

        with pa.PythonFile(_Sized(self.file.size), "r") as nothing:
            return pq.ParquetFile(nothing, metadata=self.metadata, **options)

    def row_groups(self, columns: Collection[str]) -> list[tuple[int, int, int]]:
        """Return each row group's row count, and these columns' bytes of numbers and of strings.

        The last is a lower bound, since a footer counts a repeated string once.
        """
        numbers, strings = self._leaves(columns, False), self._leaves(columns, True)
        stored = self.metadata.schema
        widths = {
            n: _WIDTHS.get(stored.column(n).physical_type) or stored.column(n).length
            for n in numbers
        }
        return [
            (0, 0, 0)
            if not group.num_rows
            else (
                group.num_rows,
                sum(group.column(n).num_values * width for n, width in widths.items()),
                sum(
                    c.total_uncompressed_size + 8 * c.num_values for c in map(group.column, strings)
                ),
            )
            for group in map(self.metadata.row_group, range(self.metadata.num_row_groups))
        ]

    def paging(self, columns: Collection[str]) -> tuple[int, int]:
        """Return how many leaves the columns have, and the fewest rows that a large page holds."""
        strings, stored = self._leaves(columns, True), self.metadata.schema
        is_arrows = (self.metadata.created_by or "").startswith("parquet-cpp")
        is_coarse = is_arrows and any(not stored.column(n).max_repetition_level for n in strings)
        return len(strings + self._leaves(columns, False)), _ARROW_PAGE_ROWS if is_coarse else 1

    def has_null_items(self, name: str) -> bool:
        """Tell whether the statistics of a field of fixed shape count more nulls than null rows."""
        if name in self.marked or len(numbers := self._leaves([name], False)) != 1:
            return False
        self.require_statistics([name])
        size = math.prod(getattr(field_type(self.fields[name].type), "shape", ()))
        for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
            chunk = group.column(numbers[0]) if group.num_rows else None
            if chunk and chunk.is_stats_set and chunk.statistics.has_null_count:
                # A null row is stored as one value, in place of `size`.
                null_rows = (size * group.num_rows - chunk.num_values) / max(size - 1, 1)
                if chunk.statistics.null_count > null_rows:
                    return True
        return False

    def require_statistics(self, columns: Collection[str]) -> None:
        """Raise if a column chunk claims another type, at whose statistics pyarrow would crash."""
        stored = self.metadata.schema
        for number in self._leaves(columns, False) + self._leaves(columns, True):
            for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
                kind = stored.column(number).physical_type
                if group.num_rows and group.column(number).physical_type != kind:
                    raise DataError(
                        f"the footer of {self.file.path} is damaged in column "
                        f"{self._paths[number]!r}: it gives two types"
                    )

    def ranges(self, path: str, groups: Collection[int]) -> dict[int, tuple[float, float]]:
        """Return the least and greatest value of a column of floats in each of these row groups."""
        number, ranges = self._paths.index(path), {}
        for group in groups:
            found = self.metadata.row_group(group).column(number).statistics
            is_known = found is not None and found.has_min_max
            ranges[group] = (found.min, found.max) if is_known else (-math.inf, math.inf)
        return ranges

    def stored_bytes(self) -> bytes:
        """Return the footer as a file of its own, which pyarrow opens like the whole file."""
        with self.file.open() as handle:
            size = int.from_bytes(handle.read_at(4, self.file.size - 8), "little") + 8
            return b"PAR1" + bytes(handle.read_at(size, self.file.size - size))

    def string_bytes_per_row(self, group: int, columns: Collection[str]) -> int:
        """Return the mean bytes of strings in a row, measured on the first rows of a row group."""
        import pyarrow.parquet as pq

        paths = [self._paths[number] for number in self._leaves(columns, True)]
        for column in self.fields.keys() & columns:
            kind = field_type(self.fields[column].type)
            if kind and isinstance(innermost(kind), CompoundType) and self._leaves([column], True):
                # pyarrow cannot read only some of the parts of an extension type.
                paths += [self._paths[number] for number in self._leaves([column], False)]
        with decoding(self.file), self.file.open() as handle:
            options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
            reader = pq.ParquetFile(handle, metadata=self.metadata, **options)
            batches = reader.iter_batches(_SAMPLED_ROWS, [group], paths, use_threads=False)
            if not (rows := next(batches, None)):
                raise DataError(f"row group {group} of {self.file.path} lacks its rows")
            arrays = [leaf for array in rows.columns for _, leaf in all_leaves("", array)]
            return sum(map(_string_bytes, arrays)) // int(rows.num_rows)

    def _leaves(self, columns: Collection[str], strings: bool) -> list[int]:
        numbers = {n for column in columns for n in self._leaves_by_name.get(column, ())}
        return sorted(number for number in numbers if self._are_strings[number] == strings)


class _Sized(io.RawIOBase):
    """A stand-in for a file, which can tell only its size."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._size


def _string_bytes(array: Any) -> int:
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return _string_bytes(array.dictionary_decode())
    if is_compound(array.type):
        return sum(map(_string_bytes, array.storage.flatten()))
    if hasattr(array, "flatten"):
        return _string_bytes(array.flatten())
    if not isinstance(field_type(array.type), Text | Binary | Json) or array.type == pa.null():
        return 0
    stored = getattr(array, "storage", array).cast(pa.large_binary())
    return int(8 * len(array) + (pc.sum(pc.binary_length(stored)).as_py() or 0))
