"""`Graph`, which is the value of a graph field in one sample."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.errors import ArgumentTypeError


class Graph:
    """A `Graph` has nodes numbered from 0, directed edges, and features of both.

    The node ids and the lengths of the features are checked when the graph enters a feed, so that
    the error can name its row. Each argument is kept as the attribute of the same name.

    Args:
        num_nodes: The number of nodes.
        edges: The (source, target) pairs, of shape (edges, 2). By default there are none.
        node_feat: A dict of name to array, each with a row for every node.
        edge_feat: A dict of name to array, each with a row for every edge.

    Raises:
        ArgumentError: If `num_nodes` is not a whole number, the features are not a dict by name, or
            the rows of an array differ in length.

    Example:
        >>> rf.Graph(3, [(0, 1), (1, 2)], node_feat={"x": np.ones((3, 8))})
        Graph(3 nodes, 2 edges, node_feat=['x'], edge_feat=[])
    """

    __slots__ = ("edge_feat", "edges", "node_feat", "num_nodes")

    def __init__(
        self,
        num_nodes: int,
        edges: Any = None,
        node_feat: Mapping[str, Any] | None = None,
        edge_feat: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(num_nodes, "__index__"):
            raise ArgumentTypeError(f"num_nodes must be a whole number, not {repr(num_nodes)[:60]}")
        self.num_nodes = operator.index(num_nodes)
        pairs = _array("edges", () if edges is None else edges)
        self.edges: Any = pairs if pairs.size else np.zeros((0, 2), np.int64)
        self.node_feat = _features("node_feat", node_feat)
        self.edge_feat = _features("edge_feat", edge_feat)

    def __repr__(self) -> str:
        return (
            f"Graph({self.num_nodes} nodes, {self.num_edges} edges, "
            f"node_feat={list(self.node_feat)}, edge_feat={list(self.edge_feat)})"
        )

    @property
    def num_edges(self) -> int:
        """Return the number of edges."""
        return len(self.edges)

    def copy(self) -> "Graph":
        """Return a copy of the graph.

        Returns:
            A `Graph` that shares no array with this one.
        """
        graph = Graph(self.num_nodes, self.edges, self.node_feat, self.edge_feat)
        graph.edges = graph.edges.copy()
        for features in (graph.node_feat, graph.edge_feat):
            features.update({name: values.copy() for name, values in features.items()})
        return graph


def _features(argument: str, features: Any) -> dict[str, Any]:
    if features is None:
        return {}
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ArgumentTypeError(
            f'{argument} must be a dict of name to array, such as {{"x": array}}, not '
            f"{repr(features)[:60]}"
        )
    return {name: _array(f"{argument}[{name!r}]", values) for name, values in features.items()}


def _array(argument: str, values: Any) -> Any:
    if type(values) is np.ndarray:
        return values
    try:
        return np.asarray(as_array(values))
    except ValueError:
        raise ArgumentTypeError(f"the rows of {argument} differ in length") from None
