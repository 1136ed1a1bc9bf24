"""Finding the nulls of a column, for the code that cannot take them."""

import numpy as np

from raydata_feed.columns.column import Column, Nested, Nullable
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.mismatch import NullValue


def has_nulls(column: Column) -> bool:
    """Return whether any row is null, or any item at any level."""
    while isinstance(column, Nested):
        column = column.items
    return isinstance(column, Nullable)


def first_null(column: Column, *, for_batch: bool = False) -> int | None:
    """Return the first row that is null or holds a null.

    With `for_batch`, a null does not count if a batch can show it as None in a list.
    """
    if isinstance(column, Nested):
        item = first_null(column.items, for_batch=for_batch)
        return None if item is None else int(np.searchsorted(column.offsets, item, "right")) - 1
    if not isinstance(column, Nullable):
        return None
    if for_batch and type_of(column).batches_nulls:
        return None
    inner, first = first_null(column.present, for_batch=for_batch), int(column.valid.argmin())
    # The rows before the first null one have the same numbers among those that are present.
    return first if inner is None else min(inner, first)


def without_nulls(column: Column) -> Column:
    """Return the column, or raise `NullValue` for its first null."""
    if (row := first_null(column)) is not None:
        raise NullValue(row, "a null")
    return column
