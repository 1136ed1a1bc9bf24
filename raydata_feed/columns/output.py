"""Batches cut from a block, in the form that the consumer asked for.

This runs once for each batch in the training process, so all that can be is decided per block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.arrow import exported
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Column, Compound, Nested, cut, offsets_of, take
from raydata_feed.columns.compound import features_of
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.ragged import unchecked
from raydata_feed.columns.segments import SEGMENTS, mark_cutter, with_marks
from raydata_feed.columns.sparse import unchecked_sparse
from raydata_feed.columns.types import Array, SparseType
from raydata_feed.columns.values import values_of
from raydata_feed.errors import SchemaError

FRAMEWORKS = ("numpy", "torch", "arrow")
_Cut = Callable[[int, int], Any]


class BatchSlice(NamedTuple):
    """A batch's rows in its block, and its attributes."""

    start: int
    stop: int
    epoch: int
    step: int
    global_rows: int
    loss_scale: float
    global_weight: int
    weight_scale: float

    @classmethod
    def alone(cls, start: int, stop: int, epoch: int = 0) -> "BatchSlice":
        """Of rows that are no step of a loader."""
        return cls(start, stop, epoch, 0, stop - start, 1.0, stop - start, 1.0)


def batch_slicer(block: Block, framework: str, kind: type = Batch) -> Callable[[BatchSlice], Any]:
    """A function that makes a `Batch`, or a `BatchInfo`, which shares no memory with the block."""
    columns = dict((with_marks(block) if framework == "arrow" else block).columns)
    segments = columns.pop(SEGMENTS, None)
    cut_marks = None if segments is None else mark_cutter(segments)
    cuts = [(name, _cutter(name, column, framework)) for name, column in columns.items()]
    wrap = _wrapper(framework)
    cut_ids = _cutter("row_ids", block.ids, "torch" if framework == "torch" else "numpy")
    new: Any = kind.__new__

    def cut_batch(batch_slice: BatchSlice) -> Any:
        batch = new(kind)
        (
            start,
            stop,
            batch.epoch,
            batch.step,
            batch.global_rows,
            batch.loss_scale,
            batch.global_weight,
            batch.weight_scale,
        ) = batch_slice
        for name, cut_column in cuts:
            batch[name] = cut_column(start, stop)
        if cut_marks:
            batch["segment_ids"], batch["positions"], batch["loss_mask"] = map(
                wrap, cut_marks(start, stop)
            )
        batch.row_ids = cut_ids(start, stop)
        return batch

    return cut_batch


def _cutter(name: str, column: Column, framework: str) -> _Cut:
    if framework == "arrow":
        return lambda start, stop: exported(name, take(column, np.arange(start, stop)))
    if isinstance(column, Compound):
        if isinstance(column.kind, SparseType):
            return _sparse_cutter(name, column, column.kind.dim, framework)
        return _graph_cutter(name, column, framework)
    if isinstance(column, Nested):
        if column.kind == "sequence":
            return _sequence_cutter(name, column, framework)
        return lambda start, stop: values_of(cut(column, start, stop))
    if framework == "numpy":
        return lambda start, stop: column[start:stop].copy()
    from torch import from_numpy

    array = _for_torch(name, column)
    return lambda start, stop: from_numpy(array[start:stop].copy())


def _for_torch(name: str, array: Array) -> Array:
    if array.dtype.char in "gG":
        raise SchemaError(
            f"field {name!r} is {array.dtype}, which torch lacks; declare a narrower type with "
            "schema="
        )
    # By name, since torch refuses NumPy's second spelling of 64-bit integers.
    return array.view(np.int64 if array.dtype.kind in "mM" else array.dtype.name)


def _sequence_cutter(name: str, column: Column, framework: str) -> _Cut:
    levels = []
    while isinstance(column, Nested) and column.kind == "sequence":
        levels.append(column.offsets)
        column = column.items
    wrap: Any = None
    if framework == "torch":
        from torch import from_numpy as wrap

        if isinstance(column, Compound):
            column = column.each(lambda part: _items_for_torch(name, part))
        elif not isinstance(column, Nested):
            column = _for_torch(name, column)
    cut_values = _cutter(name, column, "numpy")

    def cut_sequences(start: int, stop: int) -> Any:
        offsets = []
        for level in levels:
            part = level[start : stop + 1]
            start, stop = part.item(0), part.item(-1)
            offsets.append(part - start)
        return unchecked(cut_values(start, stop), offsets, wrap)

    return cut_sequences


def _items_for_torch(name: str, part: Any) -> Nested:
    return Nested(part.kind, part.offsets, _for_torch(name, part.items))


def _wrapper(framework: str) -> Callable[[Array], Any]:
    if framework != "torch":
        return lambda array: array
    from torch import from_numpy

    return from_numpy


def _sparse_cutter(name: str, column: Compound, dim: int, framework: str) -> _Cut:
    parts: Any = column.parts
    wrap, offsets = _wrapper(framework), parts["indices"].offsets
    cut_ids, *cut_values = (_cutter(name, part.items, framework) for part in parts.values())

    def cut_rows(start: int, stop: int) -> Any:
        indptr = offsets[start : stop + 1]
        start, stop = indptr.item(0), indptr.item(-1)
        values = cut_values[0](start, stop) if cut_values else None
        return unchecked_sparse(wrap(indptr - start), cut_ids(start, stop), values, dim)

    return cut_rows


def _graph_cutter(name: str, column: Compound, framework: str) -> _Cut:
    parts: Any = column.parts
    wrap, nodes, edge_offsets = _wrapper(framework), parts["num_nodes"], parts["edges"].offsets
    node_offsets, ends = offsets_of(nodes), parts["edges"].items.reshape(-1)
    ends_of_each, numbers = 2 * np.diff(edge_offsets), np.arange(len(nodes))
    of_nodes, of_edges = (
        [(key, _cutter(name, part.items, framework)) for key, part in features_of(column, what)]
        for what in ("node", "edge")
    )

    def cut_graphs(start: int, stop: int) -> GraphBatch:
        first_node, last_node = node_offsets.item(start), node_offsets.item(stop)
        first_edge, last_edge = edge_offsets.item(start), edge_offsets.item(stop)
        shifts = node_offsets[start : stop + 1] - first_node
        edges = shifts[:-1].repeat(ends_of_each[start:stop])
        edges += ends[2 * first_edge : 2 * last_edge]
        graphs = GraphBatch.__new__(GraphBatch)
        graphs.edges, graphs.node_offsets = wrap(edges.reshape(-1, 2)), wrap(shifts)
        graphs.edge_offsets = wrap(edge_offsets[start : stop + 1] - first_edge)
        graphs.node_graph = wrap(numbers[: stop - start].repeat(nodes[start:stop]))
        graphs.node_feat = {key: cut_rows(first_node, last_node) for key, cut_rows in of_nodes}
        graphs.edge_feat = {key: cut_rows(first_edge, last_edge) for key, cut_rows in of_edges}
        return graphs

    return cut_graphs
