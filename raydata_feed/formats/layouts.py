"""The ways in which records hold rows: as our columns, or as foreign tensors, bytes or images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns import types
from raydata_feed.columns.column import Column, Columns, Compound, Nested, Nullable, offsets_of
from raydata_feed.columns.types import Binary, Dense, FieldType, Schema, SparseType, Text
from raydata_feed.formats.columns import decode_columns
from raydata_feed.formats.damage import Damage
from raydata_feed.formats.mxnet import parse_image
from raydata_feed.formats.tensors import Tensor, parse_record

COLUMNS, TENSORS, BYTES, IMAGES = KINDS = ("columns", "tensors", "bytes", "images")
IMAGE_FIELDS = ("label", "data")
MOST_EMPTY_ROWS = 2**20
"""Rows may be empty, but a record that claims more than this many needs a byte for each."""


class UnevenRows(Damage):
    """The tensors of a record differ in their number of rows.

    In a foreign file that may not be damage, since a tensor need not have an entry for each row.
    """


@dataclass(frozen=True, eq=False)
class RecordLayout:
    kind: str
    schema: Schema
    """The fields are in the order of a record's parts."""

    def parts(self, records: list[memoryview], wanted: Schema) -> Iterator[Columns]:
        """Yield the records' rows as columns, shaped for the `wanted` types but not yet cast."""
        if self.kind in (COLUMNS, TENSORS):
            for record in records:
                yield _checked_rows(self._tensor_columns(record, wanted), len(record))
        elif records:
            made = [_strings(records)] if self.kind == BYTES else _image_columns(records)
            by_name = dict(zip(self.schema, made, strict=True))
            yield {name: _reshaped(by_name[name], kind) for name, kind in wanted.items()}

    def _tensor_columns(self, record: memoryview, wanted: Schema) -> Columns:
        if self.kind == COLUMNS:
            return decode_columns(record, self.schema, wanted)
        tensors = parse_record(record)
        if len(tensors) != len(self.schema):
            raise Damage(f"a record has {len(tensors)} tensors for the names {list(self.schema)}")
        by_name = dict(zip(self.schema, tensors, strict=True))
        return {n: _reshaped(_tensor_column(by_name[n]), kind) for n, kind in wanted.items()}


def tensors_in(record: memoryview) -> list[Tensor]:
    """Return the record's tensors, or [] if it is not a tensor record.

    A tensor record has no signature, but other bytes almost never parse as one.
    """
    try:
        return parse_record(record)
    except Damage:
        return []


def first_columns(kind: str, records: list[memoryview]) -> list[Column]:
    """Return a column for each part of a foreign record, in its type when none is declared."""
    if kind == TENSORS:
        return list(map(_tensor_column, parse_record(records[0])))
    if kind == BYTES:
        return [_strings(records[:1])]
    labels, data = _image_columns(records)
    shapes = {parse_image(record).label.shape for record in records}
    if len(shapes) == 1:
        return [_reshaped(labels, Dense(np.dtype(np.float32), shapes.pop())), data]
    return [labels, data]


def _checked_rows(columns: Columns, size: int) -> Columns:
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise UnevenRows(f"the tensors of a record differ in their number of rows, {counts}")
    if (rows := max(counts.values(), default=0)) > max(size, MOST_EMPTY_ROWS):
        raise Damage(f"a record of {size:,} bytes claims {rows:,} rows")
    return columns


def _tensor_column(tensor: Tensor) -> Column:
    column: Column = np.atleast_1d(tensor.array)
    for level in reversed(tensor.lod):
        column = Nested("sequence", level, column)
    return column


def _strings(values: Sequence[Any]) -> Nested:
    offsets = offsets_of(list(map(len, values)))
    return Nested("binary", offsets, np.frombuffer(b"".join(values), np.uint8))


def _image_columns(records: list[memoryview]) -> list[Column]:
    images = list(map(parse_image, records))
    labels = [image.label.reshape(-1) for image in images]
    return [
        Nested("sequence", offsets_of(list(map(len, labels))), np.concatenate(labels)),
        _strings([image.data for image in images]),
    ]


def _reshaped(column: Column, kind: FieldType) -> Column:
    """Return the column in the shape of `kind` where possible, so that a cast can do the rest.

    Paddle stores a label with the shape (rows, 1), and a string as a sequence of uint8.
    """
    if isinstance(column, Compound | Nullable):
        return column
    if not isinstance(column, Nested):
        if isinstance(kind, Dense) and math.prod(column.shape[1:]) == math.prod(kind.shape):
            return column.reshape(len(column), *kind.shape)
        return column
    items = column.items
    if column.kind != "sequence":
        return column
    if isinstance(kind, types.Sequence):
        return Nested("sequence", column.offsets, _reshaped(items, kind.item))
    if not isinstance(items, np.ndarray):
        return column
    if isinstance(kind, SparseType):
        return column if kind.value else _reshaped(column, kind.parts["indices"])
    width = math.prod(items.shape[1:])
    if isinstance(kind, Text | Binary):
        is_bytes = items.dtype == np.uint8 and width == 1
        return Nested("binary", column.offsets, items.reshape(-1)) if is_bytes else column
    if isinstance(kind, Dense) and (np.diff(column.offsets) * width == math.prod(kind.shape)).all():
        return items.reshape(len(column), *kind.shape)
    return column
