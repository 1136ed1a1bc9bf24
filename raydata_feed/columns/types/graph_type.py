"""The graph type: nodes, edges, and dense features of both."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import DENSE_KINDS, Array, as_array, is_pyg
from raydata_feed.columns.build import build_part
from raydata_feed.columns.column import Column, Compound, Nested, offsets_of
from raydata_feed.columns.field_type import CandidateType, FieldType, Schema, Slicer, type_of
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.graph_batch import GraphBatch, map_graphs
from raydata_feed.columns.infer import NoFieldType, unify
from raydata_feed.columns.mismatch import InvalidValue, Mismatch
from raydata_feed.columns.pyg import sample_of
from raydata_feed.columns.types.compound_type import (
    CompoundType,
    array_wrapper,
    numbers_part,
    require_counts,
)
from raydata_feed.columns.types.dense_type import Dense, declared_schema
from raydata_feed.columns.types.sequence_type import Sequence
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentTypeError, SchemaError

_MOST_NODES = 2**31 - 1
_COUNT = Dense(np.dtype(np.int64))
_EDGES = Sequence(Dense(np.dtype(np.int32), (2,)))
_Features = dict[str, Dense]


@dataclass(frozen=True)
class _GraphCandidate(CandidateType):
    """The features of nodes and of edges, which are None until a graph has had nodes or edges."""

    node_feat: _Features | None
    edge_feat: _Features | None

    @property
    def is_open(self) -> bool:
        return self.node_feat is None or self.edge_feat is None

    def resolve(self) -> "GraphType":
        return GraphType.of(self.node_feat or {}, self.edge_feat or {})


@dataclass(frozen=True, repr=False)
class GraphType(CompoundType):
    """The type of a field whose rows are graphs.

    The features are sorted by name, so that types which differ only in their order are equal.
    """

    of_nodes: tuple[tuple[str, Dense], ...] = ()
    of_edges: tuple[tuple[str, Dense], ...] = ()

    tag = "graph"
    can_be_item = False
    value_class = Graph

    @classmethod
    def of(cls, node_feat: Mapping[str, Dense], edge_feat: Mapping[str, Dense]) -> "GraphType":
        return cls(tuple(sorted(node_feat.items())), tuple(sorted(edge_feat.items())))

    def __repr__(self) -> str:
        given = [
            f"{argument}={{{', '.join(f'{json.dumps(n)}: {kind!r}' for n, kind in features)}}}"
            for argument, features in (("node_feat", self.of_nodes), ("edge_feat", self.of_edges))
            if features
        ]
        return f"rf.graph({', '.join(given)})"

    @property
    def node_feat(self) -> _Features:
        return dict(self.of_nodes)

    @property
    def edge_feat(self) -> _Features:
        return dict(self.of_edges)

    @property
    def parts(self) -> Schema:
        """Edges keep their own graph's node ids, so that no gather has to shift them."""
        return {
            "num_nodes": _COUNT,
            "edges": _EDGES,
            **{f"node_{name}": Sequence(kind) for name, kind in self.of_nodes},
            **{f"edge_{name}": Sequence(kind) for name, kind in self.of_edges},
        }

    @classmethod
    def infer(cls, value: Any) -> CandidateType | None:
        if not isinstance(graph := _as_graph(value), Graph):
            return None
        return _GraphCandidate(
            _inferred_features(graph.node_feat, graph.num_nodes),
            _inferred_features(graph.edge_feat, graph.num_edges),
        )

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> CandidateType | None:
        if not isinstance(one, _GraphCandidate) or not isinstance(other, _GraphCandidate):
            return None
        return _GraphCandidate(
            _unified_features(one.node_feat, other.node_feat),
            _unified_features(one.edge_feat, other.edge_feat),
        )

    def as_candidate(self) -> CandidateType:
        return _GraphCandidate(self.node_feat, self.edge_feat)

    @classmethod
    def from_batch(cls, given: Any, what: str) -> Compound | None:
        if not isinstance(given, GraphBatch):
            return None
        graphs = map_graphs(given, as_array)
        offsets = {"node": graphs.node_offsets, "edge": graphs.edge_offsets}
        edges: Any = numbers_part(graphs.edges, offsets["edge"], f"the edges of {what}").items
        if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu":
            raise SchemaError(f"the edges of {what} must be pairs of whole numbers")
        shifts = np.repeat(offsets["node"][:-1], np.diff(offsets["edge"]))
        parts: dict[str, Column] = {}
        for owner, features in (("node", graphs.node_feat), ("edge", graphs.edge_feat)):
            for name, values in features.items():
                feature = f"the {owner} feature {name!r} of {what}"
                parts[f"{owner}_{name}"] = numbers_part(values, offsets[owner], feature)
        kind = cls.of_parts(cls.tag, {name: type_of(part) for name, part in parts.items()})
        parts["num_nodes"] = np.diff(offsets["node"])
        parts["edges"] = Nested(
            "sequence", offsets["edge"], edges.astype(np.int64) - shifts[:, None]
        )
        return Compound(kind, {name: parts[name] for name in kind.parts})

    def build(self, values: list[Any], classes: set[type]) -> Compound:
        graphs = values if classes == {Graph} else list(map(_as_graph, values))
        if not all(isinstance(graph, Graph) for graph in graphs):
            raise Mismatch.of_value(values[0])
        nodes, edges = [graph.num_nodes for graph in graphs], [graph.edges for graph in graphs]
        parts = {"num_nodes": build_part(nodes, _COUNT), "edges": _build_edges(edges)}
        for owner, kinds, features, counts in (
            ("node", self.node_feat, [graph.node_feat for graph in graphs], nodes),
            ("edge", self.edge_feat, [graph.edge_feat for graph in graphs], list(map(len, edges))),
        ):
            for given, count in zip(features, counts, strict=True):
                if count and given.keys() != kinds.keys():
                    raise _other_features(owner, given, kinds)
            for name, kind in kinds.items():
                arrays = [given.get(name, ()) for given in features]
                try:
                    parts[f"{owner}_{name}"] = _build_sequences(arrays, kind)
                except Mismatch as mismatch:
                    raise Mismatch(0, f"{mismatch.found} in the {owner} feature {name!r}") from None
        return self.cast(Compound(self, parts))

    def check(self, parts: dict[str, Any]) -> None:
        nodes, edges = parts["num_nodes"], parts["edges"]
        if (wrong := np.flatnonzero((nodes < 0) | (nodes > _MOST_NODES))).size:
            found = f"a graph of {nodes[wrong[0]]:,} nodes; it may have 0 to {_MOST_NODES:,}"
            raise InvalidValue(int(wrong[0]), found)
        _require_nodes(edges, nodes)
        for owner, counts in (("node", nodes), ("edge", np.diff(edges.offsets))):
            for name, feature in _features_in(parts, owner):
                found = f"{{}} rows of the {owner} feature {{name!r}} for {{}} {owner}s"
                require_counts(feature, counts, found, name=name)

    @property
    def blank(self) -> Graph:
        return Graph(0)

    def to_values(self, column: Any) -> list[Graph]:
        parts, stored = column.parts, column.parts["edges"]
        edges = values_of(Nested("sequence", stored.offsets, stored.items.astype(np.int64)))
        of_nodes, of_edges = (
            {name: values_of(part) for name, part in _features_in(parts, owner)}
            for owner in ("node", "edge")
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

    @classmethod
    def contents(cls, value: Graph) -> list[Any]:
        return [value.edges, value.node_feat, value.edge_feat]

    def slicer(self, name: str, column: Any, framework: str) -> Slicer:
        parts, wrap = column.parts, array_wrapper(framework)
        nodes, edge_offsets = parts["num_nodes"], parts["edges"].offsets
        node_offsets, ends = offsets_of(nodes), parts["edges"].items.reshape(-1)
        ends_of_each, numbers = 2 * np.diff(edge_offsets), np.arange(len(nodes))
        of_nodes, of_edges = (
            [
                (key, type_of(part.items).slicer(name, part.items, framework))
                for key, part in _features_in(parts, owner)
            ]
            for owner in ("node", "edge")
        )

        def slice_graphs(start: int, stop: int) -> GraphBatch:
            first_node, last_node = node_offsets.item(start), node_offsets.item(stop)
            first_edge, last_edge = edge_offsets.item(start), edge_offsets.item(stop)
            shifts = node_offsets[start : stop + 1] - first_node
            edges = shifts[:-1].repeat(ends_of_each[start:stop])
            edges += ends[2 * first_edge : 2 * last_edge]
            graphs = GraphBatch.__new__(GraphBatch)
            graphs.edges, graphs.node_offsets = wrap(edges.reshape(-1, 2)), wrap(shifts)
            graphs.edge_offsets = wrap(edge_offsets[start : stop + 1] - first_edge)
            graphs.node_graph = wrap(numbers[: stop - start].repeat(nodes[start:stop]))
            graphs.node_feat = {key: slicer(first_node, last_node) for key, slicer in of_nodes}
            graphs.edge_feat = {key: slicer(first_edge, last_edge) for key, slicer in of_edges}
            return graphs

        return slice_graphs

    @classmethod
    def of_parts(cls, arrow_name: str, parts: dict[str, FieldType | None]) -> "GraphType":
        of_nodes, of_edges = (
            {
                name: part.item
                for name, part in _features_in(parts, owner)
                if isinstance(part, Sequence) and isinstance(part.item, Dense)
            }
            for owner in ("node", "edge")
        )
        return cls.of(of_nodes, of_edges)

    def to_json(self) -> dict[str, Any]:
        return {
            "type": self.tag,
            "node_feat": {name: kind.to_json() for name, kind in self.of_nodes},
            "edge_feat": {name: kind.to_json() for name, kind in self.of_edges},
        }

    @classmethod
    def from_json(cls, entry: Any, parse: Callable[[Any], FieldType]) -> "GraphType | None":
        match entry:
            case {"node_feat": dict(nodes), "edge_feat": dict(edges)}:
                features = [{name: parse(of) for name, of in f.items()} for f in (nodes, edges)]
                if all(isinstance(kind, Dense) for each in features for kind in each.values()):
                    return graph(*features)
        return None


def graph(
    node_feat: Mapping[str, Any] | None = None, edge_feat: Mapping[str, Any] | None = None
) -> GraphType:
    """Return the field type of a `Graph` with the given features.

    In a batch, such a field is a `GraphBatch`.

    Args:
        node_feat: The type of each node feature by name, as a dtype or an `rf.dense`.
        edge_feat: The type of each edge feature by name, in the same form.

    Returns:
        A field type, for `schema=`.

    Raises:
        ArgumentError: If an argument is not a dict of name to dense type.

    Example:
        >>> rf.graph({"x": rf.dense("float32", 3)})
        rf.graph(node_feat={"x": rf.dense("float32", (3,))})
    """
    return GraphType.of(
        _declared_features("node_feat", node_feat), _declared_features("edge_feat", edge_feat)
    )


def _declared_features(argument: str, given: Any) -> _Features:
    if isinstance(given, Mapping | None):
        kinds = declared_schema(given)
        features = {n: k for n, k in kinds.items() if isinstance(n, str) and isinstance(k, Dense)}
        if len(features) == len(kinds):
            return features
    raise ArgumentTypeError(
        f'{argument} must be a dict of name to dense type, such as {{"x": '
        f'rf.dense("float32", 3)}}, not {given!r}'
    )


def _as_graph(value: Any) -> Any:
    return sample_of(value)["graph"] if is_pyg(value) else value


def _features_in(parts: Mapping[str, Any], owner: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the part of each feature of the `owner`, which is "node" or "edge"."""
    for name, part in parts.items():
        if name.startswith(f"{owner}_"):
            yield name.removeprefix(f"{owner}_"), part


def _inferred_features(features: dict[str, Any], rows: int) -> _Features | None:
    arrays = {name: np.asarray(as_array(values)) for name, values in features.items()}
    if not rows:  # The dtype of np.array([]) says nothing about its items.
        arrays = {n: a for n, a in arrays.items() if a.ndim != 1 or a.dtype != np.float64}
    for name, array in arrays.items():
        if array.dtype.kind not in DENSE_KINDS:
            raise NoFieldType(f"a graph whose feature {name!r} is not an array of numbers")
    kinds = {name: Dense(a.dtype.newbyteorder("="), a.shape[1:]) for name, a in arrays.items()}
    return kinds if rows or kinds else None


def _unified_features(one: _Features | None, other: _Features | None) -> _Features | None:
    """Return the features of either, so that the error later names the graph that lacks one."""
    if one is None or other is None:
        return other if one is None else one
    features = {**other, **one}
    for name in one.keys() & other.keys():
        wider = unify(one[name], other[name]) if one[name].shape == other[name].shape else None
        features[name] = wider if isinstance(wider, Dense) else one[name]
    return features


def _build_edges(edges: list[Any]) -> Nested:
    try:
        return _build_sequences(edges, Dense(np.dtype(np.int64), (2,)))
    except Mismatch as mismatch:
        found = mismatch.found
        if (shape := edges[0].shape)[1:] != (2,):
            found = f"shape {shape}, as of an edge_index that must be transposed"
        found = f"edges with {found}; they are (source, target) pairs of ids"
        raise InvalidValue(0, found) from None


def _build_sequences(arrays: list[Any], item: Dense) -> Nested:
    """Return a column with a sequence for each array. An empty array fits whatever its dtype."""
    arrays = [a if type(a) is np.ndarray else np.asarray(as_array(a)) for a in arrays]
    if not all(array.ndim for array in arrays):
        raise Mismatch(0, "a single value")
    joined: Any = build_part([array for array in arrays if len(array)], Sequence(item))
    return Nested("sequence", offsets_of(list(map(len, arrays))), joined.items)


def _other_features(owner: str, given: Mapping[str, Any], kinds: _Features) -> Mismatch:
    if lacking := [name for name in kinds if name not in given]:
        found = f"no {owner} feature {lacking[0]!r}; all graphs need the same features"
        return InvalidValue(0, found)
    extra = next(name for name in given if name not in kinds)
    return Mismatch(0, f"the {owner} feature {extra!r}")


def _require_nodes(edges: Any, nodes: Array) -> None:
    """Raise `InvalidValue` for the first edge that names a node which its graph does not have."""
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
    raise InvalidValue(edge, found).within(edges.offsets)
