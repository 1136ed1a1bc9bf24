"""Columns of `from_arrays` that lie in a `np.memmap`, and that converting would copy whole."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import DENSE_KINDS, Array
from raydata_feed.columns.column import Column, Nested, byte_bounds, offsets_of
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.types import FieldType, Schema, Sequence
from raydata_feed.sources.outlines import plain_item
from raydata_feed.usercode.memmaps import LEAST_MAPPED_BYTES, Memmaps

MappedColumn = Array | Nested
"""It is an array as the user gave it, or a sequence whose items are one."""


def mapped_columns(table: Any, types: Schema) -> dict[str, MappedColumn]:
    """Return those columns that are strided, unaligned or of another type than their field."""
    found: dict[str, MappedColumn] = {}
    memmaps = Memmaps()
    for name, values in table.items() if isinstance(table, Mapping) else ():
        kind = types.get(name)
        is_ragged = isinstance(values, Ragged) and len(values.offsets) == 1
        if (array := _large_array(values.values if is_ragged else values)) is None:
            continue
        column: MappedColumn = array
        if is_ragged:
            if kind is not None and not (isinstance(kind, Sequence) and plain_item(kind)):
                continue
            column = Nested("sequence", np.asarray(values.offsets[0], np.int64), array)
        is_ready = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        if not (is_ready and kind in (None, type_of(column))) and memmaps.behind(array) is not None:
            found[name] = column
    return found


def _large_array(values: Any) -> Array | None:
    if hasattr(values, "data_ptr"):
        try:
            values = values.numpy()
        except (TypeError, RuntimeError):
            return None
    if type(values) not in (np.ndarray, np.memmap) or values.dtype.kind not in DENSE_KINDS:
        return None
    return np.asarray(values) if values.nbytes >= LEAST_MAPPED_BYTES else None


def take_mapped(column: MappedColumn, rows: Array) -> Column:
    """Return a copy of the rows. Unlike `ndarray.take`, an index never copies the whole array."""
    if not isinstance(column, Nested):
        return np.ascontiguousarray(column[rows], column.dtype.newbyteorder("="))
    items: Any = column.items
    starts, stops = column.offsets[rows], column.offsets[rows + 1]
    parts = [items[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    joined = np.concatenate([items[:0], *parts], dtype=items.dtype.newbyteorder("="))
    return Nested("sequence", offsets_of(stops - starts), np.ascontiguousarray(joined))


def converted_bytes(column: MappedColumn, kind: FieldType, first_row: Column) -> int:
    """Return the size that the whole column would have as `kind`, which `first_row` has."""
    if isinstance(column, Nested):
        item, items = plain_item(kind), np.asarray(column.items)
        assert item is not None
        return column.offsets.nbytes + math.prod(items.shape) * item.itemsize
    return first_row.nbytes + int(byte_bounds(first_row, np.array([1]))[0]) * (len(column) - 1)
