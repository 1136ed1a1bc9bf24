"""Reading a column as Python values, one for each row."""

from typing import Any

from raydata_feed.columns.column import Column, Nullable
from raydata_feed.columns.field_type import type_of


def values_of(column: Column) -> Any:
    """Return the rows as a user's function sees them, sharing no memory with the column."""
    if isinstance(column, Nullable):
        present = iter(values_of(column.present))
        return [next(present) if is_valid else None for is_valid in column.valid.tolist()]
    return type_of(column).to_values(column)
