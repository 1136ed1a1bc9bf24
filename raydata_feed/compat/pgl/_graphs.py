"""PGL's `Graph` and `MultiGraph`. Both are also graphs of a feed."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

import raydata_feed as rf
from raydata_feed.errors import OutOfRangeError
from raydata_feed.primitives.arguments import one_of


class Graph(rf.Graph):
    @property
    def num_graph(self) -> int:
        return 1

    @property
    def nodes(self) -> Any:
        return np.arange(self.num_nodes, dtype=np.int64)

    @property
    def graph_lod(self) -> Any:
        """Where the nodes of each graph start, and then their number."""
        return np.array([0, self.num_nodes], np.int32)

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def node_feat_info(self) -> list[tuple[str, list[int | None], Any]]:
        """The name, shape and dtype of each feature. The number of rows is None."""
        return _info(self.node_feat)

    def edge_feat_info(self) -> list[tuple[str, list[int | None], Any]]:
        return _info(self.edge_feat)

    def indegree(self, nodes: Any = None) -> Any:
        return self._degrees(1)[self._chosen(nodes)]

    def outdegree(self, nodes: Any = None) -> Any:
        return self._degrees(0)[self._chosen(nodes)]

    def sorted_edges(self, sort_by: str = "src") -> tuple[Any, Any, Any]:
        """The sources, the targets and the ids of the edges, in a stable order by one end."""
        ids = self._ends(one_of("sort_by", sort_by, ("src", "dst")) == "dst").argsort(stable=True)
        return self._ends(0)[ids], self._ends(1)[ids], ids

    def successor(self, nodes: Any = None, return_eids: bool = False) -> Any:
        """For each node an array of the nodes that its edges lead to; or these, and edge ids."""
        return self._neighbours(0, nodes, return_eids)

    def predecessor(self, nodes: Any = None, return_eids: bool = False) -> Any:
        return self._neighbours(1, nodes, return_eids)

    def _ends(self, end: int) -> Any:
        ends = self.edges[:, int(end)].astype(np.int64, copy=False)
        if (wrong := np.flatnonzero((ends < 0) | (ends >= self.num_nodes))).size:
            raise rf.SchemaError(
                f"the graph has the edge {self.edges[wrong[0]].tolist()}, but {self.num_nodes} "
                "nodes, numbered from 0"
            )
        return ends

    def _degrees(self, end: int) -> Any:
        return np.bincount(self._ends(end), minlength=self.num_nodes)

    def _chosen(self, nodes: Any) -> Any:
        if nodes is None:
            return slice(None)
        ids = np.asarray(nodes, np.int64)
        if ((ids < 0) | (ids >= self.num_nodes)).any():
            raise OutOfRangeError(f"the graph has {self.num_nodes} nodes, numbered from 0")
        return ids

    def _neighbours(self, end: int, nodes: Any, with_ids: bool) -> Any:
        ids, stops = self._ends(end).argsort(stable=True), self._degrees(end).cumsum()
        lists = [
            np.fromiter(np.split(values, stops), object, self.num_nodes)[self._chosen(nodes)]
            for values in (self._ends(1 - end)[ids], ids)
        ]
        return tuple(lists) if with_ids else lists[0]


class MultiGraph(Graph):
    """Graphs joined into one. `batch` is the `rf.GraphBatch` that holds its arrays."""

    def __init__(self, graph_list: Iterable[rf.Graph]) -> None:
        self.batch = joined = rf.GraphBatch.from_graphs(graph_list)
        super().__init__(joined.num_nodes, joined.edges, joined.node_feat, joined.edge_feat)
        joined.node_feat, joined.edge_feat = self.node_feat, self.edge_feat

    def __getitem__(self, index: int) -> Graph:
        graph = self.batch[index]
        return Graph(graph.num_nodes, graph.edges, graph.node_feat, graph.edge_feat)

    @property
    def num_graph(self) -> int:
        return len(self.batch)

    @property
    def graph_lod(self) -> Any:
        return self.batch.node_offsets.astype(np.int32)


def _info(features: dict[str, Any]) -> list[tuple[str, list[int | None], Any]]:
    return [(name, [None, *values.shape[1:]], values.dtype) for name, values in features.items()]
