"""Sparse and graph columns: their checks, and their ways in from what users hand over."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.column import Column, Compound, Nested, offsets_of
from raydata_feed.columns.graph_batch import GraphBatch, map_graphs
from raydata_feed.columns.misfit import Invalid
from raydata_feed.columns.sparse import Sparse
from raydata_feed.columns.types import (
    DENSE_KINDS,
    MOST_NODES,
    Array,
    Dense,
    GraphType,
    SparseType,
)
from raydata_feed.errors import SchemaError


def check(column: Compound) -> None:
    """Raises `Invalid` for a row that contradicts itself. The parts may have any number types."""
    parts: Any = column.parts
    if isinstance(column.kind, SparseType):
        ids, dim = parts["indices"], column.kind.dim
        if "values" in parts:
            _require_counts(parts["values"], np.diff(ids.offsets), "{} values for {} ids")
        if (wrong := np.flatnonzero((ids.items < 0) | (ids.items >= dim))).size:
            found = f"the id {ids.items[wrong[0]]}, but with dim={dim} ids run from 0 to {dim - 1}"
            raise Invalid(int(wrong[0]), found).within(ids.offsets)
        return
    nodes, edges = parts["num_nodes"], parts["edges"]
    if (wrong := np.flatnonzero((nodes < 0) | (nodes > MOST_NODES))).size:
        found = f"a graph of {nodes[wrong[0]]:,} nodes; it may have 0 to {MOST_NODES:,}"
        raise Invalid(int(wrong[0]), found)
    _require_nodes(edges, nodes)
    for what, counts in (("node", nodes), ("edge", np.diff(edges.offsets))):
        for name, feature in features_of(column, what):
            found = f"{{}} rows of the {what} feature {{name!r}} for {{}} {what}s"
            _require_counts(feature, counts, found, name=name)


def _require_counts(part: Nested, counts: Array, found: str, **names: str) -> None:
    have = np.diff(part.offsets)
    if (wrong := np.flatnonzero(have != counts)).size:
        raise Invalid(int(wrong[0]), found.format(have[wrong[0]], counts[wrong[0]], **names))


def _require_nodes(edges: Any, nodes: Array) -> None:
    ends, rows = edges.items.reshape(-1), np.flatnonzero(np.diff(edges.offsets))
    if not ends.size:
        return
    if ends.min() >= 0 and (np.maximum.reduceat(ends, 2 * edges.offsets[rows]) < nodes[rows]).all():
        return
    limits = np.repeat(nodes, 2 * np.diff(edges.offsets))
    edge = int(((ends >= 0) & (ends < limits)).argmin()) // 2
    found = (
        f"the edge {tuple(edges.items[edge].tolist())}, but its graph has {limits[2 * edge]} "
        "nodes, numbered from 0"
    )
    raise Invalid(edge, found).within(edges.offsets)


def features_of(column: Compound, what: str) -> Iterator[tuple[str, Nested]]:
    """Those of each "node" or "edge"."""
    for name, part in column.parts.items():
        if name.startswith(f"{what}_") and isinstance(part, Nested):
            yield name.removeprefix(f"{what}_"), part


def sparse_column(rows: Sparse, what: str) -> Compound:
    """Unchecked, like `graph_column`: the cast to a field's type checks it."""
    offsets = as_array(rows.indptr).astype(np.int64)
    parts: dict[str, Any] = {"indices": _part(rows.indices, offsets, f"the ids of {what}", True)}
    if rows.values is None:
        return Compound(SparseType(rows.dim), parts)
    parts["values"] = _part(rows.values, offsets, f"the values of {what}", True)
    return Compound(SparseType(rows.dim, Dense(parts["values"].items.dtype)), parts)


def graph_column(graphs: GraphBatch, what: str) -> Compound:
    graphs = map_graphs(graphs, as_array)
    offsets = {"node": graphs.node_offsets, "edge": graphs.edge_offsets}
    edges: Any = _part(graphs.edges, offsets["edge"], f"the edges of {what}").items
    if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu":
        raise SchemaError(f"the edges of {what} must be pairs of whole numbers")
    shifts = np.repeat(offsets["node"][:-1], np.diff(offsets["edge"]))
    features = {
        kind: {
            name: _part(values, offsets[kind], f"the {kind} feature {name!r} of {what}")
            for name, values in given.items()
        }
        for kind, given in (("node", graphs.node_feat), ("edge", graphs.edge_feat))
    }
    own = Nested("sequence", offsets["edge"], edges.astype(np.int64) - shifts[:, None])
    return graphs_of(np.diff(offsets["node"]), own, features["node"], features["edge"])


def graphs_of(
    nodes: Array, edges: Nested, node_feat: Mapping[str, Any], edge_feat: Mapping[str, Any]
) -> Compound:
    """`edges` have each graph's own node ids, and each feature is a sequence for each graph."""
    kind = GraphType.of(
        *(
            {name: Dense(part.items.dtype, part.items.shape[1:]) for name, part in given.items()}
            for given in (node_feat, edge_feat)
        )
    )
    parts: dict[str, Column] = {"num_nodes": nodes, "edges": edges}
    parts |= {f"node_{name}": node_feat[name] for name in kind.node_feat}
    parts |= {f"edge_{name}": edge_feat[name] for name in kind.edge_feat}
    return Compound(kind, parts)


def sequences(items: Array, lengths: Any) -> Nested:
    return Nested("sequence", offsets_of(lengths), items)


def _part(given: Any, offsets: Array, what: str, is_flat: bool = False) -> Nested:
    values = np.asarray(as_array(given))
    fits = values.shape[:1] == (offsets[-1],) and not (is_flat and values.ndim > 1)
    if not fits or values.dtype.kind not in DENSE_KINDS:
        raise SchemaError(
            f"{what} must be {offsets[-1]} {'' if is_flat else 'rows of '}numbers, not "
            f"{values.dtype} of shape {values.shape}"
        )
    return Nested("sequence", offsets, np.ascontiguousarray(values, values.dtype.newbyteorder("=")))
