"""The weights of a column's rows, which are found without building the rows' values."""

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.column import Column
from raydata_feed.columns.field_type import type_of


def weights_of(column: Column, rows: Array | None = None) -> Array:
    """Return the weight of the given rows, or of all rows, as the column's type defines it."""
    return type_of(column).weights(column, np.arange(len(column)) if rows is None else rows)
