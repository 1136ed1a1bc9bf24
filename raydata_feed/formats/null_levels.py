"""Storing nulls as levels of offsets: a value that may be null is a list of no item or of one."""

import numpy as np

from raydata_feed.columns.column import Column, Nested, Nullable, with_nulls
from raydata_feed.columns.mismatch import InvalidValue
from raydata_feed.columns.types import FieldType, Sequence


def as_lists(column: Column) -> tuple[Column, int]:
    """Return the column with a level of lists for its nulls, and the bits that say where.

    Bit 0 is set if rows may be null, bit 1 if their items may, and so on.
    """
    if isinstance(column, Nullable):
        present, bits = as_lists(column.present)
        return Nested("sequence", column.offsets, present), bits | 1
    if isinstance(column, Nested) and column.kind == "sequence":
        items, bits = as_lists(column.items)
        return Nested("sequence", column.offsets, items), bits << 1
    return column, 0


def type_as_lists(kind: FieldType, bits: int) -> FieldType:
    """Return the type of the column that `as_lists` gives with these bits."""
    if bits & 1:
        return Sequence(type_as_lists(kind, bits - 1))
    if not bits:
        return kind
    if bits < 0 or not isinstance(kind, Sequence):
        raise InvalidValue(0, "nulls at a level that its type lacks")
    return Sequence(type_as_lists(kind.item, bits >> 1))


def from_lists(column: Column, bits: int) -> Column:
    """Undo `as_lists`."""
    if not bits:
        return column
    assert isinstance(column, Nested)
    if not bits & 1:
        return Nested("sequence", column.offsets, from_lists(column.items, bits >> 1))
    if (counts := np.diff(column.offsets)).max(initial=0) > 1:
        raise InvalidValue(0, "several values where one or a null belongs")
    return with_nulls(counts > 0, from_lists(column.items, bits - 1))
