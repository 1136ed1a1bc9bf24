"""What rows weigh, from their offsets alone."""

import math

import numpy as np

from raydata_feed.columns.column import Column, Compound, Nested
from raydata_feed.columns.types import Array, GraphType


def weights_of(column: Column, rows: Array | None = None) -> Array:
    """Of those rows, or of all: tokens, nodes, ids or bytes; a number; an array's length.

    An array of bools weighs as many as are set.
    """
    rows = np.arange(len(column)) if rows is None else rows
    if isinstance(column, Compound):
        is_graph = isinstance(column.kind, GraphType)
        return weights_of(column.parts["num_nodes" if is_graph else "indices"], rows)
    weights: Array
    if isinstance(column, Nested):
        starts, stops, items = column.offsets[rows], column.offsets[rows + 1], column.items
        while isinstance(items, Nested) and items.kind == "sequence":
            starts, stops, items = items.offsets[starts], items.offsets[stops], items.items
        weights = stops - starts
    elif column.ndim > 1 and column.dtype == bool:
        weights = column[rows].reshape(len(rows), math.prod(column.shape[1:])).sum(axis=1)
    else:
        weights = np.full(len(rows), column.shape[1]) if column.ndim > 1 else column[rows]
    return weights
