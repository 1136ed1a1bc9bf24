"""The source of `from_huggingface` for a `Dataset`, which has random access to each row."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, fit_columns, schema_of_columns, wanted_fields
from raydata_feed.columns.types import Array, Binary, Dense, FieldType, Schema, Sequence, Text
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.sources.arrow_fields import (
    ArrowFields,
    are_stored_plainly,
    items_of,
    read_any_path,
)
from raydata_feed.sources.hf_table import DatasetTable, shown_columns
from raydata_feed.sources.outlines import blank_rows
from raydata_feed.sources.protocol import Indexed
from raydata_feed.sources.value_sample import sampled_indices
from raydata_feed.storage import guarded_copy

_SAMPLED_ROWS, _SAMPLED_BYTES = 1024, 4 * 2**20


class StoredDataset(Indexed):
    """A source that gathers rows from the Arrow data of a `Dataset`, where that lies."""

    schema: Schema

    def __init__(self, dataset: Any, columns: tuple[str, ...] | None, declared: Declared) -> None:
        features, holder = dataset.features.to_dict(), "the data set"
        stored = pa.schema(map(dataset.data.schema.field, shown_columns(dataset)))
        self._fields = ArrowFields(features, declared, columns, read_any_path)
        fields = self._fields.empty(stored, holder)
        declared.require_in(fields, holder)
        if not (names := wanted_fields(columns, fields, holder)):
            raise SchemaError("the data set has no column")
        self.schema = schema_of_columns({n: fields[n][1] for n in names}, declared, holder)
        self._stored_as = {name: fields[name][0] for name in names}
        self._table = DatasetTable(dataset, dict.fromkeys(self._stored_as.values()))
        self._holds_files = self._fields.holds_files(stored, self._table.names)
        self.num_rows = self.id_range = self._table.num_rows
        self.files, self.label_names = self._table.files, self._fields.label_names(names)
        self._identity = self.num_rows, repr(self.schema), repr(declared)
        self._sample = self._sampled()
        self.has_outline = self._can_outline()
        is_safe = guarded_copy.IS_AVAILABLE or not self.files
        self.only_copies = is_safe and not self._holds_files and are_stored_plainly(self.schema)

    def __str__(self) -> str:
        return "from_huggingface"

    @cached_property
    def nbytes(self) -> int:
        sizes: list[int] = []
        for row in sampled_indices(self.num_rows, 32):
            with suppress(DataError, SchemaError):  # The feed may leave this row out.
                sizes.append(self.take(np.array([row])).nbytes)
            if sum(sizes) > _SAMPLED_BYTES:
                break
        return sum(sizes) * self.num_rows // max(len(sizes), 1)

    def identity(self) -> object:
        return self._identity

    def content(self) -> object:
        return self._identity, self._table.checksums()

    def sampled_content(self) -> object:
        return self._sample

    def held_data(self) -> list[Any]:
        # Nothing here tells whether the files that its rows name have changed.
        return [None] if self._holds_files else []

    def project(self, names: tuple[str, ...]) -> Self:
        narrow = super().project(names)
        vars(narrow).pop("nbytes", None)
        narrow._table = self._table.only(dict.fromkeys(self._stored_as[name] for name in names))
        narrow.has_outline = narrow._can_outline()
        return narrow

    def outline(self, ids: Array) -> Columns:
        numbers = tuple(name for name, kind in self.schema.items() if _is_number(kind))
        columns = dict(self.project(numbers).take(ids).columns) if numbers else {}
        others = self._table.only(name for name in self.schema if name not in numbers)
        for name, lengths in others.lengths(ids).items():
            columns[name] = blank_rows(self.schema[name], lengths)
        return columns

    def take(self, ids: Array) -> Block:
        return self._block(self._table.take(ids), ids)

    def take_pieces(self, ids: Array, starts: Array, lengths: Array) -> Block | None:
        if not self.has_outline:
            return None
        names = [name for name, kind in self.schema.items() if isinstance(kind, Sequence)]
        lists = self._table.only(names)
        others = self._table.only(name for name in self._table.names if name not in names)
        if len(names) > 1 and np.ptp(list(lists.lengths(ids).values()), axis=0).any():
            return None
        return self._block(others.take(ids) | lists.pieces(ids, starts, lengths), ids)

    def _block(self, arrays: dict[str, Any], ids: Array) -> Block:
        def name_row(row: int) -> str:
            return self.name_row(ids[row])

        fields = self._fields.of(arrays, self.schema, name_row)
        return Block(fit_columns(fields, self.schema, self._fields.declared, name_row), ids)

    def _can_outline(self) -> bool:
        """Tell whether each field is a number, or has the sizes that its stored offsets give."""
        return all(
            _is_number(kind)
            or (_is_flat(kind) and self._stored_as[name] == name and self._table.has_lengths(name))
            for name, kind in self.schema.items()
        )

    def _sampled(self) -> str:
        """Return a digest of some rows' stored values. Saved state holds it, so it must not change.

        It does not depend on how the rows are divided among files, or on whether indices pick them.
        """
        digest, rows = hashlib.sha256(), sampled_indices(self.num_rows, _SAMPLED_ROWS)
        # The rows are taken in ever finer steps, so that a few large ones are spread out too.
        levels = np.arange(len(rows)) & -np.arange(len(rows))
        rows, spent, done = rows[np.argsort(-levels, kind="stable")], 0, 0
        while done < len(rows) and spent < _SAMPLED_BYTES:
            for array in self._table.take(rows[done : 2 * done + 1]).values():
                for data in _values_of(array):
                    digest.update(data)
                    spent += len(data)
            done = 2 * done + 1
        return digest.hexdigest()


def _is_number(kind: FieldType) -> bool:
    return isinstance(kind, Dense) and not kind.shape


def _is_flat(kind: FieldType) -> bool:
    return _is_number(kind.item) if isinstance(kind, Sequence) else isinstance(kind, Text | Binary)


def _values_of(array: Any) -> Iterator[Any]:
    """Yield bytes that are equal for equal arrays, whatever lies under their nulls."""
    array = getattr(array, "storage", array)
    yield array.is_valid().to_numpy(zero_copy_only=False).tobytes()
    kind = array.type
    if pa.types.is_struct(kind):
        for member in array.flatten():
            yield from _values_of(member)
    elif pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        offsets, items = items_of(array)
        yield offsets.tobytes()
        yield from _values_of(items)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield array.drop_null().to_numpy().tobytes()
    elif kind in (pa.large_string(), pa.large_binary()):
        yield from (
            value + b"\0" for value in array.drop_null().cast(pa.large_binary()).to_pylist()
        )
    elif pa.types.is_temporal(kind):
        yield from _values_of(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    else:
        yield ascii(array.to_pylist()).encode()
