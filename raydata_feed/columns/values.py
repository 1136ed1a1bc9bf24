"""Columns as Python values, one for each row."""

from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.column import Column, Compound, Nested
from raydata_feed.columns.compound import features_of
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.sparse import SparseRow
from raydata_feed.columns.types import Array, SparseType


def values_of(column: Column) -> Any:
    """The rows as a user's function sees them: an indexable of values that share nothing."""
    if isinstance(column, Compound):
        return (
            _sparse_rows(column, column.kind)
            if isinstance(column.kind, SparseType)
            else _graphs(column)
        )
    if not isinstance(column, Nested):
        return column.copy()
    bounds = pairwise(column.offsets.tolist())
    if column.kind == "sequence":
        items = values_of(column.items)
        return [items[start:stop] for start, stop in bounds]
    data = memoryview(column.items)  # type: ignore[arg-type]
    if column.kind == "text":
        return [str(data[start:stop], "utf-8") for start, stop in bounds]
    return [bytes(data[start:stop]) for start, stop in bounds]


def _sparse_rows(column: Compound, kind: SparseType) -> list[SparseRow]:
    parts: Any = column.parts
    items = parts["indices"].items.tolist()
    if kind.value:
        items = list(zip(items, _numbers(parts["values"].items), strict=True))
    bounds = pairwise(parts["indices"].offsets.tolist())
    return [SparseRow(items[start:stop], kind) for start, stop in bounds]


def _numbers(values: Array) -> list[Any]:
    """Python's own, unless those would lose a time's unit or the bits of a NaN."""
    is_narrow = values.dtype.char in "efF"
    keeps_type = values.dtype.kind in "mM" or (is_narrow and np.isnan(values).any())
    return list(values) if keeps_type else values.tolist()


def _graphs(column: Compound) -> list[Graph]:
    parts: Any = column.parts
    edges = values_of(
        Nested("sequence", parts["edges"].offsets, parts["edges"].items.astype(np.int64))
    )
    of_nodes, of_edges = (
        {name: values_of(part) for name, part in features_of(column, what)}
        for what in ("node", "edge")
    )
    return [
        Graph(
            nodes,
            edges[row],
            {name: values[row] for name, values in of_nodes.items()},
            {name: values[row] for name, values in of_edges.items()},
        )
        for row, nodes in enumerate(parts["num_nodes"].tolist())
    ]
