"""The source of `read_parquet`, which has a chunk for each row group."""

import copy
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import field_type, from_arrow, leaves, to_arrow
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.fit import Declared, fit_columns, schema_of_columns, wanted_fields
from raydata_feed.columns.infer import infer
from raydata_feed.columns.types import Dense, FieldType, Schema, Text, dense
from raydata_feed.errors import SchemaError
from raydata_feed.sources.former import earlier_numbers, former_declarations
from raydata_feed.sources.hive import keys_of_digits, partition_columns
from raydata_feed.sources.parquet_decoding import Decoder, RowGroup, columns_beside
from raydata_feed.sources.parquet_filter import RowFilter
from raydata_feed.sources.parquet_footer import Footer, decoding
from raydata_feed.sources.parquet_pruning import Pruning
from raydata_feed.sources.protocol import Chunked, Chunks, Source, first_of
from raydata_feed.storage.file import File, each_of

_IDS = "\0ids"
_INT64 = dense("int64")
_SAMPLED_GROUPS = 8
_LARGEST_SAMPLED = 32 * 2**20


class _Group(NamedTuple):
    file: int
    number: int
    rows: int
    number_bytes: int
    string_bytes: int
    is_kept: bool

    @property
    def stored(self) -> RowGroup:
        return RowGroup(self.file, self.number, self.rows)


class Parquet(Chunked):
    """A source of Parquet files. It reads all their footers when it is made."""

    schema: Schema

    def __init__(
        self, files: list[File], columns: tuple[str, ...] | None, filters: Any, declared: Declared
    ) -> None:
        self.files, self._declared = files, declared
        self._filter: RowFilter | None = None
        self._decoder = Decoder(files, declared.types)
        first = Footer(files[0])
        partitions = partition_columns(files, declared.types)
        self._partitions = {key: v for key, v in partitions.items() if key not in first.fields}
        fields = {**first.fields, **self._partitions}
        names = wanted_fields(columns, fields, files[0].path)
        self._first_holders: dict[str, int] = {}
        """For each stored field, this is the number of the first file that has it."""
        declared.require_in(fields, files[0].path)
        self._stored_as = {name: first.stored_as[name] for name in names if name in first.fields}
        if filters is not None and not (isinstance(filters, list | tuple) and not filters):
            types = {column.name: column.type for column in first.schema}
            self._filter = RowFilter(
                filters, types | {k: v.type for k, v in self._partitions.items()}
            )
        self._identity: tuple[object, ...] = (
            [(file.name, file.size) for file in files],
            names,
            self._filter and self._filter.identity,
            repr(declared),
        )
        self._plan(first, names, every_field=columns is None)

    def __str__(self) -> str:
        return f"read_parquet({first_of(self.files)})"

    def identity(self) -> object:
        return self._identity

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
        for declared in former_declarations(self._declared, earlier):
            former = copy.copy(self)
            former._identity = (*self._identity[:3], repr(declared), *self._identity[4:])
            yield former

    def upgrade_step(self) -> str | None:
        guessed = [key for key in self._partitions if key not in self._declared.types]
        texts = {key for key in guessed if self.schema.get(key) == Text()}
        if not (codes := sorted(texts and texts & keys_of_digits(self.files))):
            return None
        schema = dict.fromkeys(codes, "int64")
        return (
            f"it read the partition {' and '.join(map(repr, codes))} of {self} as numbers, but "
            f"a leading zero now makes text; to resume, add schema={schema} to that call"
        )

    def widened(self, names: tuple[str, ...]) -> "Parquet":
        holders = {name: self._first_holders[name] for name in names if name in self._first_holders}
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
        number, group = self._groups[chunk].tolist()
        ids: Any = np.arange(self.chunks.first_ids[chunk], self.chunks.stop_ids[chunk])
        stored = [self._stored_as.get(name, name) for name in self.schema]
        arrays = self._arrays(RowGroup(number, group, len(ids)), [*stored, *self._tested])
        if self._filter:
            table = self._filter.rows({**arrays, _IDS: to_arrow(ids)}, self.files[number].path)
            arrays = dict(zip(table.schema.names, table.columns, strict=True))
            ids = from_arrow(arrays.pop(_IDS))
        fields = dict(leaf for name, array in arrays.items() for leaf in leaves(name, array))
        fields = {name: self._decoder.restored(number, name, fields[name]) for name in self.schema}
        columns = fit_columns(fields, self.schema, self._declared, lambda i: self.name_row(ids[i]))
        return Block(columns, ids)

    @property
    def _tested(self) -> list[str]:
        return self._filter.columns if self._filter else []

    def _arrays(self, group: RowGroup, stored: list[str]) -> dict[str, Any]:
        """Return these columns of a row group, including those that are its file's partitions."""
        wanted = [name for name in dict.fromkeys(stored) if name not in self._partitions]
        arrays = self._decoder.arrays(group, wanted)
        for key in self._partitions.keys() & stored:
            arrays[key] = pa.repeat(self._partitions[key][group.file], group.rows)
        return arrays

    def _plan(self, first: Footer, names: list[str], every_field: bool) -> None:
        """Read the footers, to settle the schema and the row groups that the filter keeps."""
        partitions = {name: self._partitions[name] for name in names if name in self._partitions}
        types = schema_of_columns(partitions, self._declared, "the partitions")
        origins: dict[str, str] = {}
        groups: list[_Group] = []
        micros: dict[str, Any] = {}
        file_rows, doubtful = [], []
        matching, columns = self._matching_files(), set(self._stored_as.values())
        for number, footer in enumerate(each_of(Footer, self.files, self.files[0].is_remote)):
            with decoding(footer.file):
                self._check_fields(footer, first, every_field)
                self._check_types(footer, types, origins)
                self._decoder.note(number, footer)
                footer.require_readable(sorted({*columns, *self._tested}))
                sizes = footer.row_groups(columns)
            micros |= footer.int96
            self._first_holders = dict.fromkeys(footer.fields, number) | self._first_holders
            filled = {n for n, size in enumerate(sizes) if size[0] and number in matching}
            kept, unsure = self._pruned(number, footer, filled)
            doubtful += [len(groups) + n for n in sorted(unsure)]
            groups += [_Group(number, n, *size, n in kept) for n, size in enumerate(sizes)]
            file_rows.append(sum(size[0] for size in sizes))
        self._int96 = set(micros)
        self._keep_matching(groups, doubtful)
        for name in self._far_fields(groups):
            types[name] = field_type(micros[name].type) or types[name]
        fills = self._declared.fills
        self.schema = {name: types.get(name) or infer([], fills.get(name)) for name in names}
        all_groups = np.array(groups, np.int64).reshape(-1, len(_Group._fields))
        files, numbers, rows, number_bytes, string_bytes, is_kept = all_groups.T
        offsets, chunks = offsets_of(rows), np.flatnonzero(is_kept)
        per_row = self._string_bytes_per_row([groups[chunk] for chunk in chunks])
        nbytes = (
            number_bytes + np.maximum(string_bytes, rows * per_row) + rows * 8 * len(partitions)
        )
        self._groups = np.stack([files, numbers], axis=1)[chunks]
        self._file_offsets, self.id_range = offsets_of(file_rows), int(offsets[-1])
        self.chunks = Chunks(offsets[chunks], offsets[chunks + 1], nbytes[chunks])
        self.num_rows = None if self._filter else int(rows[chunks].sum())

    def _far_fields(self, groups: list[_Group]) -> set[str]:
        """Return the undeclared INT96 fields whose dates lie outside the range of nanoseconds."""
        undeclared = {n: c for n, c in self._stored_as.items() if n not in self._declared.types}
        columns = list(dict.fromkeys([*undeclared.values(), *self._tested]))
        far = self._decoder.find_far_fields([g.stored for g in groups if g.is_kept], columns)
        if columns_beside(far, self._tested):
            # A release that let these dates overflow kept other rows, so this makes its state be
            # refused.
            self._identity += ("far dates",)
        return far & undeclared.keys()

    def _keep_matching(self, groups: list[_Group], doubtful: list[int]) -> None:
        """Keep those of the doubtful row groups that have a matching row."""

        def has_match(at: int) -> bool:
            assert self._filter is not None
            arrays = self._arrays(groups[at].stored, self._tested)
            return bool(self._filter.rows(arrays, self.files[groups[at].file].path).num_rows)

        has_matches = each_of(has_match, doubtful, self.files[0].is_remote)
        if found := list(compress(doubtful, has_matches)):
            # This makes state that was saved without these rows be refused.
            self._identity += (found,)
        for at in found:
            groups[at] = groups[at]._replace(is_kept=True)

    def _string_bytes_per_row(self, groups: list[_Group]) -> int:
        """Estimate the bytes of strings in a row, from a few row groups that are cheap to open."""
        small = [group for group in groups if 0 < group.string_bytes < _LARGEST_SAMPLED]
        sampled = small[:: len(small) // _SAMPLED_GROUPS + 1]
        footers = {n: Footer(self.files[n]) for n in {group.file for group in sampled}}
        columns = set(self._stored_as.values())
        sizes = [footers[g.file].string_bytes_per_row(g.number, columns) for g in sampled]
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
        pruning = Pruning(
            footer, {key: values[number] for key, values in self._partitions.items()}, groups
        )
        with decoding(footer.file):
            footer.require_statistics(self._tested)
            try:
                kept = groups & pruning.kept(self._filter.expression)
                return kept, pruning.doubtful(self._filter.expression, self._tested, groups - kept)
            except pa.ArrowException as error:
                raise SchemaError(f"filters= does not fit {footer.file.path}: {error}") from error

    def _check_fields(self, footer: Footer, first: Footer, every_field: bool) -> None:
        others = wanted_fields(None, footer.fields, footer.file.path) if every_field else []
        for name in [*self._stored_as, *others]:
            if (name in footer.fields) != (name in first.fields):
                has, lacks = (footer, first) if name in footer.fields else (first, footer)
                raise SchemaError(
                    f"field {name!r} is in {has.file.path} but not in {lacks.file.path}; read the "
                    "fields that all files have with columns="
                )

    def _check_types(self, footer: Footer, types: Schema, origins: dict[str, str]) -> None:
        """Add the file's types to those seen so far. A column with only nulls has no type."""
        arrays = {
            name: footer.fields[name]
            for name in self._stored_as
            if name in self._declared.types or not _is_untyped(footer.fields[name].type)
        }
        path = footer.file.path
        for name, kind in schema_of_columns(arrays, self._declared, path).items():
            origins.setdefault(name, path)
            if types.setdefault(name, kind) != kind:
                raise SchemaError(
                    f"field {name!r} is {types[name]!r} in {origins[name]} but {kind!r} in {path}; "
                    f"declare a type that holds both, as in {declaration(name, kind)}, or leave it "
                    "out with columns="
                )


def _is_untyped(kind: Any) -> bool:
    return _is_untyped(kind.value_type) if hasattr(kind, "value_type") else kind == pa.null()
