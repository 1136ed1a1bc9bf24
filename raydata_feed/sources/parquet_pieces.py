"""Reading a piece of a large Parquet row group, without decoding the rows before it.

A leaf is a column as Parquet stores it, such as one member of a struct. The pages of two leaves end
at different rows, so each leaf is decoded alone, and they are joined afterwards.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.columns.arrow_layouts import items_of, with_items, with_members
from raydata_feed.formats import thrift
from raydata_feed.formats.parquet_pages import OnlyInOrder, Pages, ReadAt, file_of, root_of
from raydata_feed.formats.thrift import I32, Struct

LARGEST_WHOLE_GROUP = 128 * 2**20
"""A row group that decodes to more bytes is read in pieces. Saved state depends on these sizes."""
PIECE_BYTES = 8 * 2**20
_WIDEST_PIECE, _BYTES_FOR_A_LEAF = 3, 2**20
"""Each leaf decodes whole pages, so the pieces of a wide table are up to three times as large."""
_BUFFER_BYTES = 2**20
_COLUMN_CHUNKS_KEPT = 2**15
"""What is known of the pages of one column chunk takes about 2 KB, and 17 bytes for each page."""
_REPEATED = 2


def piece_rows(rows: int, nbytes: int, leaves: int, page_rows: int) -> int:
    """Return the rows in each piece of a row group. Its pages hold multiples of `page_rows`."""
    if nbytes <= LARGEST_WHOLE_GROUP:
        return rows
    size = min(max(PIECE_BYTES, leaves * _BYTES_FOR_A_LEAF), _WIDEST_PIECE * PIECE_BYTES)
    return max(rows * size // nbytes // page_rows, 1) * page_rows


class _Leaf(NamedTuple):
    column: int
    """This is the number of the file's column that it belongs to."""
    schema: list[Struct]
    """This is as much of that column's schema as gives the leaf its meaning."""
    number: int
    """This is its number among the leaves of `schema`, of which there are `leaves`."""
    leaves: int
    repetition: int


class PieceReader:
    """It reads pieces of one file's row groups, and remembers where their pages lie."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        length = int.from_bytes(read_at(4, size - 8), "little")
        footer = thrift.Reader(read_at(length, size - 8 - length)).struct()
        self._writer = {number: footer[number] for number in footer.keys() & {6}}
        self._leaves = list(_leaves_of(footer[2][1][1]))
        self._pages = [
            [
                Pages(chunk, group[3][1], leaf.repetition)
                for chunk, leaf in zip(group[1][1][1], self._leaves, strict=True)
            ]
            for group in footer[4][1][1]
        ]
        self.column_chunks = sum(map(len, self._pages))

    def read(
        self,
        handle: Any,
        metadata: Any,
        group: int,
        columns: list[str],
        rows: range,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        """Return those rows of the columns, as pyarrow would read them with these `options`."""
        import pyarrow.parquet as pq

        options = options | {"pre_buffer": False}
        whole = pq.ParquetFile(handle, metadata=metadata, buffer_size=_BUFFER_BYTES, **options)
        by_name = defaultdict(list)
        for number, path in enumerate(whole.reader.column_paths):
            for depth in range(len(path)):
                by_name[".".join(path[: depth + 1])].append(number)
        wanted = {number for name in columns for number in by_name[name]}
        schema, arrays = whole.schema_arrow, {}
        by_column = defaultdict(list)
        for number, leaf in enumerate(self._leaves):
            by_column[leaf.column].append(number)
        for column, numbers in by_column.items():
            if chosen := sorted(wanted.intersection(numbers)):
                field = schema.field(column)
                try:
                    parts = [
                        self._leaf(handle.read_at, group, n, rows, options) if n in wanted else None
                        for n in numbers
                    ]
                    arrays[field.name] = _joined(parts, field.type)
                except OnlyInOrder:
                    arrays[field.name] = _rows_of(whole, group, chosen, rows.start, len(rows))
        return arrays

    def _leaf(
        self, read_at: ReadAt, group: int, number: int, rows: range, options: dict[str, Any]
    ) -> Any:
        import pyarrow.parquet as pq

        leaf = self._leaves[number]
        excerpt = self._pages[group][number].excerpt(read_at, rows.start, rows.stop)
        schema, skipped = [root_of(1), *leaf.schema], rows.start - excerpt.first_row
        file = file_of(schema, [excerpt.chunk] * leaf.leaves, excerpt, self._writer)
        del excerpt
        return _rows_of(pq.ParquetFile(file, **options), 0, [leaf.number], skipped, len(rows))


class PieceReaders:
    """A process's `PieceReader` for each of the files that it has read pieces of most recently."""

    def __init__(self) -> None:
        self._readers: dict[int, PieceReader] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PieceReaders, ()

    def of(self, number: int, read_at: ReadAt, size: int) -> PieceReader:
        with self._lock:
            reader = self._readers.pop(number, None) or PieceReader(read_at, size)
            self._readers[number] = reader
            if len(self._readers) > 1 and self._column_chunks() > _COLUMN_CHUNKS_KEPT:
                del self._readers[next(iter(self._readers))]
        return reader

    def _column_chunks(self) -> int:
        return sum(reader.column_chunks for reader in self._readers.values())


def _rows_of(file: Any, group: int, leaves: list[int], skipped: int, rows: int) -> Any:
    """Return a copy of some rows of one column, holding few of the rows before them at a time."""
    parts, missing = [], rows
    for batch in file.reader.iter_batches(rows, [group], leaves, use_threads=False):
        if skipped < len(batch):
            parts.append(batch[0].slice(skipped, missing))
            if not (missing := missing - len(parts[-1])):
                return parts[0] if len(parts) == 1 and not skipped else pa.concat_arrays(parts)
        skipped = max(skipped - len(batch), 0)
    raise ValueError("a column has fewer rows than its footer says")


def _leaves_of(elements: list[Struct]) -> Iterator[_Leaf]:
    """Yield the leaves of a footer's schema, which lists each group before its children."""

    def subtree(at: int, repetition: int) -> tuple[int, list[int]]:
        """Return where it ends, and how many lists each of its leaves lies in."""
        repetition += elements[at][3][1] == _REPEATED
        end, found = at + 1, []
        for _ in range(_children(elements[at])):
            end, more = subtree(end, repetition)
            found += more
        return end, found if _children(elements[at]) else [repetition]

    def walk(column: int, at: int, above: list[Struct]) -> Iterator[_Leaf]:
        element = elements[at]
        is_struct = element[3][1] != _REPEATED and not element.keys() & {6, 10}
        if is_struct and _children(element):  # One member means the same without the others.
            at += 1
            for _ in range(_children(element)):
                yield from walk(column, at, [*above, element | {5: (I32, 1)}])
                at = subtree(at, 0)[0]
            return
        end, repetitions = subtree(at, 0)
        for index, repetition in enumerate(repetitions):
            yield _Leaf(column, [*above, *elements[at:end]], index, len(repetitions), repetition)

    at = 1
    for column in range(_children(elements[0])):
        yield from walk(column, at, [])
        at = subtree(at, 0)[0]


def _children(element: Struct) -> int:
    return int(element[5][1]) if 5 in element else 0


def _joined(parts: list[Any], kind: Any) -> Any:
    """Return one array of type `kind`, from an array for each of its leaves or None if unread."""
    first = next(part for part in parts if part is not None)
    if isinstance(kind, pa.BaseExtensionType) and first.type != kind:
        stored = _joined([getattr(part, "storage", part) for part in parts], kind.storage_type)
        if any(part is None for part in parts):
            return stored
        return pa.ExtensionArray.from_storage(kind, stored.cast(kind.storage_type))
    if first.type == kind or pa.types.is_dictionary(kind):
        return first
    if not pa.types.is_nested(kind):
        return getattr(first, "storage", first).cast(kind)
    if pa.types.is_struct(kind):
        members, rest = {}, iter(parts)
        for member in kind:
            own = [next(rest) for _ in range(_count_leaves(member.type))]
            if any(part is not None for part in own):
                own = [None if part is None else part.field(0) for part in own]
                members[member.name] = _joined(own, member.type)
        return with_members(first, list(members.values()), list(members))
    items = [None if part is None else items_of(part) for part in parts]
    lists = with_items(first, _joined(items, kind.field(0).type))
    if pa.types.is_fixed_size_list(kind):
        return lists.cast(pa.list_(lists.type.value_type, kind.list_size))
    if pa.types.is_map(kind) and lists.type.value_type.num_fields == 2:
        return pa.MapArray.from_arrays(lists.offsets, *lists.values.flatten(), mask=lists.is_null())
    return lists


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(n).type) for n in range(kind.num_fields)) or 1
