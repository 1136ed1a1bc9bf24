"""The source of `read_parquet`. A chunk is a row group, or a piece of a large one."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declarations
from raydata_feed.columns.arrow import field_type, from_arrow, to_arrow
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of, take
from raydata_feed.columns.fit import Declared, fit_columns
from raydata_feed.columns.types import Array, Dense, FieldType, Schema, Text, dense
from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.sources.former import earlier_numbers, former_declarations
from raydata_feed.sources.hive import keys_of_digits, partition_columns
from raydata_feed.sources.parquet_decoding import Decoder, Piece, columns_beside
from raydata_feed.sources.parquet_fields import StoredFields
from raydata_feed.sources.parquet_filter import RowFilter
from raydata_feed.sources.parquet_footer import Footer, decoding
from raydata_feed.sources.parquet_pieces import piece_rows
from raydata_feed.sources.parquet_pruning import Pruning
from raydata_feed.sources.protocol import Chunked, Chunks, Source, first_of
from raydata_feed.storage.file import File, each_of

_IDS = "\0ids"
_INT64 = dense("int64")
_SAMPLED_GROUPS = 8
_LARGEST_SAMPLED, _MANY_ROWS = 32 * 2**20, 2**16


class _Group(NamedTuple):
    file: int
    number: int
    rows: int
    number_bytes: int
    string_bytes: int
    leaves: int
    page_rows: int
    is_kept: bool

    def pieces(self) -> list[Piece]:
        """Return pieces in which to read it before the sizes of its strings are known."""
        nbytes = self.number_bytes + self.string_bytes
        each = piece_rows(self.rows, nbytes, self.leaves, self.page_rows)
        return [
            Piece(self.file, self.number, self.rows, start, min(start + each, self.rows))
            for start in range(0, self.rows, each)
        ]


class Parquet(Chunked):
    """A source of Parquet files. It reads all their footers when it is made."""

    schema: Schema

    def __init__(
        self,
        files: list[File],
        columns: tuple[str, ...] | None,
        filters: Any,
        declared: Declared,
        splits_groups: bool = True,
    ) -> None:
        self.files, self._declared = files, declared
        self._decoder = Decoder(files, declared.types)
        self._fields = StoredFields(columns, declared)
        first = self._footer(0)
        self._folders = partition_columns(files, declared.types)
        self._partitions = {k: v for k, v in self._folders.items() if k not in first.fields}
        self._filter = self._row_filter(filters, first)
        filter_identity = self._filter and self._filter.identity
        matching = self._matching_files()
        groups, doubtful = self._read_footers(matching)
        if agreeing := self._fields.agreeing():
            self._fields = agreeing
            groups, doubtful = self._read_footers(matching)
        self.schema = self._fields.schema(self._partitions, files[0].path)
        sizes = [(file.name, file.size) for file in files]
        self._identity: tuple[object, ...] = sizes, [*self.schema], filter_identity, repr(declared)
        self._keep_matching(groups, doubtful)
        for name in self._far_fields(groups):
            self.schema[name] = field_type(self._int96[name]) or self.schema[name]
        self._measure(groups)
        self._cut_chunks(splits_groups)

    def __str__(self) -> str:
        return f"read_parquet({first_of(self.files)})"

    def identity(self) -> object:
        return (*self._identity, "in pieces") if self._has_pieces else self._identity

    def with_former_chunks(self) -> Source:
        if not self._has_pieces:
            return self
        whole = copy.copy(self)
        whole._cut_chunks(splits_groups=False)
        return whole

    def former_sources(self) -> Iterator[Source]:
        types, digits = self._declared.types, keys_of_digits(self.files)
        earlier: dict[str, list[FieldType | None]] = {}
        for name, kind in types.items():
            if name in self._partitions:
                earlier[name] = [None] if name in digits and kind == _INT64 else []
            elif name in self._int96 and isinstance(kind, Dense) and kind.dtype.kind == "M":
                earlier[name] = [None]
            else:
                earlier[name] = earlier_numbers(kind, is_inferred_alike=False)
                if self._fields.may_be_upgrade(name):
                    earlier[name].insert(0, None)
        for declared in former_declarations(self._declared, earlier):
            former = copy.copy(self)
            former._identity = (*self._identity[:3], repr(declared), *self._identity[4:])
            yield former

    def upgrade_step(self) -> str | None:
        guessed = [key for key in self._partitions if key not in self._declared.types]
        texts = {key for key in guessed if self.schema.get(key) == Text()}
        changes, types = [], []
        if codes := sorted(texts and texts & keys_of_digits(self.files)):
            changes.append(
                f"it read the partition {' and '.join(map(repr, codes))} of {self} as numbers, but "
                "a leading zero now makes text"
            )
            types.append(f"schema={dict.fromkeys(codes, 'int64')}")
        if flat := self._fields.new_json_fields():
            changes.append(
                f"it read {' and '.join(map(repr, flat))} of {self} as flat fields or text, but "
                "lists of objects and JSON columns are now JSON fields"
            )
            types = [declarations(dict.fromkeys(codes, _INT64) | flat)]
        if self._has_pieces:
            changes.append(f"it read the large row groups of {self} whole, and not in pieces")
            types.append("split_row_groups=False")
        if not changes:
            return None
        return f"{', and '.join(changes)}; to resume, add {', '.join(types)} to that call"

    def widened(self, names: tuple[str, ...]) -> "Parquet":
        firsts = self._fields.first_holders
        holders = {name: firsts[name] for name in names if name in firsts}
        if holders.keys() <= self.schema.keys():
            return self
        first = min(holders.values())
        held = tuple(name for name, number in holders.items() if number == first)
        return Parquet([self.files[first]], held, None, Declared())

    def name_row(self, row_id: int) -> str:
        number = int(np.searchsorted(self._file_offsets, row_id, "right")) - 1
        name = f"row {row_id - self._file_offsets[number]} of {self.files[number].path}"
        return f"{name} (row id {row_id})" if number else name

    def read(self, chunk: int) -> Block:
        piece, first_id = Piece(*self._pieces[chunk].tolist()), self.chunks.first_ids[chunk]
        ids: Any = np.arange(first_id, self.chunks.stop_ids[chunk])
        stored_as = self._fields.stored_as[piece.file]
        columns = [stored_as[name] for name in self.schema if name in stored_as]
        arrays = self._arrays(piece, columns, self.schema)
        # A filter must see a stored NaT as the null that other tools see.
        restored = self._decoder.restored(piece, arrays)
        if self._filter:
            table = self._filter.rows({**arrays, _IDS: to_arrow(ids)}, self.files[piece.file].path)
            arrays = dict(zip(table.schema.names, table.columns, strict=True))
            ids = from_arrow(arrays.pop(_IDS))
            restored = {name: take(column, ids - first_id) for name, column in restored.items()}
        found = dict(leaf for n, array in arrays.items() for leaf in self._fields.leaves(n, array))
        blanks = self._fields.blank_parents.items()
        found = {name: found[blank] for name, blank in blanks if blank in found} | found | restored
        fields = {
            name: found[name] if name in found else pa.nulls(len(ids)) for name in self.schema
        }
        fitted = fit_columns(fields, self.schema, self._declared, lambda i: self.name_row(ids[i]))
        return Block(fitted, ids)

    @property
    def _tested(self) -> list[str]:
        return self._filter.columns if self._filter else []

    def _arrays(self, piece: Piece, columns: list[str], keys: Collection[str]) -> dict[str, Any]:
        """Return these stored columns, those of the filter, and the `keys` that folders give."""
        unstored = self._unstored.get(piece.file, {})
        tested = [name for name in self._tested if name not in self._partitions]
        wanted = dict.fromkeys([*columns, *(name for name in tested if name not in unstored)])
        arrays, rows = self._decoder.arrays(piece, list(wanted)), piece.stop - piece.start
        for name, kind in unstored.items():
            arrays[name] = pa.nulls(rows, kind)
        for key, values in self._folders.items():
            is_stored = key in wanted or not (key in keys or key in self._tested)
            if not is_stored:
                arrays[key] = pa.repeat(values[piece.file], rows)
        return arrays

    def _footer(self, number: int) -> Footer:
        return Footer(self.files[number], self._fields.leaves)

    def _footers(self) -> Iterator[Footer]:
        return each_of(self._footer, range(len(self.files)), self.files[0].is_remote)

    def _row_filter(self, filters: Any, first: Footer) -> RowFilter | None:
        if filters is None or (isinstance(filters, list | tuple) and not filters):
            return None
        keys = {key: values.type for key, values in self._partitions.items()}
        types = {column.name: column.type for column in first.schema}
        with suppress(ArgumentError, SchemaError):
            found = RowFilter(filters, types | keys)
            if pa.null() not in found.types.values():
                return found
        for footer in self._footers():  # Only a later file may have the column, or its type.
            types |= {
                c.name: c.type for c in footer.schema if types.get(c.name, pa.null()) == pa.null()
            }
        return RowFilter(filters, types | keys)

    def _read_footers(self, matching: set[int]) -> tuple[list[_Group], list[int]]:
        """Collect the fields. Return the row groups, and the indices of the doubtful ones."""
        groups: list[_Group] = []
        self._int96: dict[str, Any] = {}
        self._unstored: dict[int, dict[str, Any]] = {}
        """By file, this has the types of the filter's columns that the file lacks."""
        file_rows, doubtful = [], []
        for number, footer in enumerate(self._footers()):
            stored_as = self._without_partitions(number, footer)
            columns = set(stored_as.values())
            with decoding(footer.file):
                footer.require_readable(sorted({*columns, *self._tested}))
                self._fields.add(footer, stored_as)
                self._decoder.note(number, footer)
                sizes, paging = footer.row_groups(columns), footer.paging(columns)
            self._int96 |= {name: array.type for name, array in footer.int96.items()}
            filled = {n for n, size in enumerate(sizes) if size[0] and number in matching}
            kept, unsure = self._pruned(number, footer, filled)
            doubtful += [len(groups) + n for n in sorted(unsure)]
            groups += [_Group(number, n, *size, *paging, n in kept) for n, size in enumerate(sizes)]
            file_rows.append(sum(size[0] for size in sizes))
        self._file_offsets = offsets_of(file_rows)
        return groups, doubtful

    def _without_partitions(self, number: int, footer: Footer) -> dict[str, str]:
        """Return the file's wanted fields, except those for which its folders give the values."""
        stored_as = self._fields.wanted_in(footer)
        for key in self._partitions.keys() & stored_as.keys():
            if not self._partitions[key][number].is_valid:
                raise SchemaError(
                    f"field {key!r} is a column of {footer.file.path}, but a folder's name for "
                    f"{self.files[0].path}; read the two kinds of files apart, or leave it out "
                    "with columns="
                )
            del stored_as[key]
        return stored_as

    def _measure(self, groups: list[_Group]) -> None:
        """Note the rows and the decoded size of each row group that is kept."""
        all_groups = np.array(groups, np.int64).reshape(-1, len(_Group._fields))
        _, _, rows, number_bytes, string_bytes, _, _, is_kept = all_groups.T
        offsets, kept = offsets_of(rows), np.flatnonzero(is_kept)
        sized = [groups[number] for number in kept if groups[number].string_bytes]
        small = [group for group in sized if group.string_bytes < _LARGEST_SAMPLED]
        per_row = self._string_bytes_per_row(small[:: len(small) // _SAMPLED_GROUPS + 1])
        fixed = number_bytes + rows * 8 * len(self._partitions.keys() & self.schema.keys())
        nbytes = fixed + np.maximum(string_bytes, rows * per_row)
        # Repeated strings may make a group of many rows far larger than its footer shows.
        long = [g for g in sized if g.string_bytes >= _LARGEST_SAMPLED and g.rows >= _MANY_ROWS]
        per_row = self._string_bytes_per_row(long[:1])
        most = np.maximum(nbytes, fixed + rows * per_row * (rows >= _MANY_ROWS))
        self._kept: tuple[Array, ...] = all_groups[kept], offsets[kept], nbytes[kept], most[kept]
        self.id_range = int(offsets[-1])
        self.num_rows = None if self._filter else int(rows[kept].sum())

    def _cut_chunks(self, splits_groups: bool) -> None:
        groups, first_ids, nbytes, most = self._kept
        files, numbers, rows, _, _, leaves, page_rows, _ = groups.T
        each = rows
        if splits_groups:
            sizes = (column.tolist() for column in (rows, most, leaves, page_rows))
            each = np.array(list(map(piece_rows, *sizes)), np.int64)
        counts = -(-rows // each)
        of = np.repeat(np.arange(len(rows)), counts)
        starts = (np.arange(len(of)) - offsets_of(counts)[of]) * each[of]
        stops = np.minimum(starts + each[of], rows[of])
        self._pieces = np.stack([files[of], numbers[of], rows[of], starts, stops], axis=1)
        self._has_pieces = len(of) > len(rows)
        shares = np.where(counts[of] > 1, most[of] // rows[of] * (stops - starts), nbytes[of])
        self.chunks = Chunks(first_ids[of] + starts, first_ids[of] + stops, shares)

    def _far_fields(self, groups: list[_Group]) -> set[str]:
        """Return the undeclared INT96 fields whose dates lie outside the range of nanoseconds."""
        if not self._int96:
            return set()
        stored = {n: c for stored_as in self._fields.stored_as for n, c in stored_as.items()}
        undeclared = {n: c for n, c in stored.items() if n not in self._declared.types}
        columns = list(dict.fromkeys([*undeclared.values(), *self._tested]))
        far = self._decoder.find_far_fields([g.pieces() for g in groups if g.is_kept], columns)
        if columns_beside(far, self._tested):
            # A release that let these dates overflow kept other rows, so this makes its state be
            # refused.
            self._identity += ("far dates",)
        return far & undeclared.keys()

    def _keep_matching(self, groups: list[_Group], doubtful: list[int]) -> None:
        """Keep those of the doubtful row groups that have a matching row."""

        def has_match(at: int) -> bool:
            assert self._filter is not None
            matches = partial(self._filter.rows, path=self.files[groups[at].file].path)
            return any(len(matches(self._arrays(piece, [], ()))) for piece in groups[at].pieces())

        has_matches = each_of(has_match, doubtful, self.files[0].is_remote)
        if found := list(compress(doubtful, has_matches)):
            # This makes state that was saved without these rows be refused.
            self._identity += (found,)
        for at in found:
            groups[at] = groups[at]._replace(is_kept=True)

    def _string_bytes_per_row(self, sampled: list[_Group]) -> int:
        """Estimate the bytes of strings in a row, from the first rows of these row groups."""
        footers = {n: self._footer(n) for n in {group.file for group in sampled}}
        columns = {n: set(self._fields.stored_as[n].values()) for n in footers}
        sizes = [footers[g.file].string_bytes_per_row(g.number, columns[g.file]) for g in sampled]
        return sum(sizes) // max(len(sizes), 1)

    def _matching_files(self) -> set[int]:
        """Return the numbers of the files to read.

        A filter on partitions alone is applied here and then dropped, so that the rows can be
        counted.
        """
        numbers = np.arange(len(self.files))
        if self._filter is None or not self._partitions.keys() >= set(self._filter.columns):
            return set(numbers.tolist())
        table = self._filter.rows({**self._partitions, _IDS: numbers}, "the partitions")
        self._filter = None
        return set(table[_IDS].to_pylist())

    def _pruned(self, number: int, footer: Footer, groups: set[int]) -> tuple[set[int], set[int]]:
        """Return the row groups of a file that its statistics keep, and those left in doubt."""
        if self._filter is None or not groups:
            return groups, set()
        known = {key: values[number] for key, values in self._partitions.items()}
        typed = {column.name for column in footer.schema if column.type != pa.null()}
        for name, kind in self._filter.types.items():
            if name not in typed and name not in known:
                self._unstored.setdefault(number, {})[name] = kind
        if number in self._unstored:  # pyarrow's pruning needs each column, with its type.
            return groups, set()
        pruning = Pruning(footer, known, groups)
        with decoding(footer.file):
            footer.require_statistics(self._tested)
            try:
                kept = groups & pruning.kept(self._filter.expression)
                return kept, pruning.doubtful(self._filter.expression, self._tested, groups - kept)
            except pa.ArrowException as error:
                raise SchemaError(f"filters= does not fit {footer.file.path}: {error}") from error
