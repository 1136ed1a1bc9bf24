"""The weights of a column's rows, which are found without building the rows' values."""

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.column import Column, Nullable
from raydata_feed.columns.field_type import type_of


def weights_of(column: Column, rows: Array | None = None) -> Array:
    """Return the weight of the given rows, or of all rows, as their type defines it."""
    rows = np.arange(len(column)) if rows is None else rows
    if not isinstance(column, Nullable):
        return type_of(column).weights(column, rows)
    valid = column.offsets[rows + 1] > (starts := column.offsets[rows])
    present = weights_of(column.present, starts[valid])
    weights = np.zeros(len(rows), present.dtype)
    weights[valid] = present
    return weights
