"""`GraphBatch`, the column that users get for a graph field."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import are_offsets, as_array
from raydata_feed.columns.graph import Graph
from raydata_feed.errors import ArgumentError, ArgumentTypeError, ResourceError, SchemaError


class GraphBatch:
    """Graphs joined into one, in which each graph's node ids follow those of the graphs before it.

    `edges` has shape (edges, 2). `node_offsets` and `edge_offsets` say where each graph's nodes and
    edges start, and end with the totals. `node_graph` is the graph of each node.
    """

    __slots__ = ("edge_feat", "edge_offsets", "edges", "node_feat", "node_graph", "node_offsets")

    def __init__(
        self,
        edges: Any,
        node_offsets: Any,
        edge_offsets: Any,
        node_feat: Mapping[str, Any] | None = None,
        edge_feat: Mapping[str, Any] | None = None,
    ) -> None:
        """From NumPy arrays, or what can become them."""
        whole = Graph(0, edges, node_feat, edge_feat)
        self.edges: Any = whole.edges
        self.node_feat, self.edge_feat = whole.node_feat, whole.edge_feat
        self.node_offsets: Any = _offsets("node_offsets", node_offsets)
        self.edge_offsets: Any = _offsets("edge_offsets", edge_offsets)
        if (
            self.edges.shape != (self.edge_offsets[-1], 2)
            or len(self.edge_offsets) != len(self) + 1
        ):
            raise ArgumentError(
                f"edges must have shape (edges, 2), and edge_offsets must part them into the "
                f"{len(self)} graphs of node_offsets; but the shape is {self.edges.shape}, and the "
                f"offsets are {self.edge_offsets}"
            )
        self.node_graph: Any = np.repeat(np.arange(len(self)), np.diff(self.node_offsets))

    @staticmethod
    def from_graphs(graphs: Iterable[Graph]) -> "GraphBatch":
        """Joins graphs outside a feed, with the checks that a feed makes."""
        from raydata_feed.columns.joining import join_graphs

        return join_graphs(list(graphs))

    def __len__(self) -> int:
        return len(self.node_offsets) - 1

    def __getitem__(self, row: int) -> Graph:
        """One graph with its own node ids, as NumPy arrays."""
        if not hasattr(row, "__index__"):
            raise ArgumentTypeError(f"a GraphBatch takes one row number, not {row!r}")
        row = range(len(self))[row]
        nodes = slice(*self.node_offsets[row : row + 2].tolist())
        edges = slice(*self.edge_offsets[row : row + 2].tolist())
        return Graph(
            nodes.stop - nodes.start,
            self.edges[edges] - nodes.start,
            {name: values[nodes] for name, values in self.node_feat.items()},
            {name: values[edges] for name, values in self.edge_feat.items()},
        )

    def __repr__(self) -> str:
        return (
            f"GraphBatch({len(self)} graphs, {self.num_nodes} nodes, {self.num_edges} edges, "
            f"node_feat={list(self.node_feat)}, edge_feat={list(self.edge_feat)})"
        )

    @property
    def num_graphs(self) -> int:
        return len(self)

    @property
    def num_nodes(self) -> int:
        return len(self.node_graph)

    @property
    def num_edges(self) -> int:
        return len(self.edges)

    def in_degree(self) -> Any:
        """How many edges end at each node. Self-loops count."""
        return self._count(self.edges[:, 1])

    def out_degree(self) -> Any:
        """How many edges start at each node."""
        return self._count(self.edges[:, 0])

    def _count(self, nodes: Any) -> Any:
        if isinstance(nodes, np.ndarray):
            return np.bincount(nodes, minlength=self.num_nodes)
        # Not bincount, which waits for the device.
        return nodes.new_zeros(self.num_nodes).index_add_(0, nodes, nodes.new_ones(len(nodes)))

    def sorted_by_target(self) -> "GraphBatch":
        """The same graphs, with the edges and their features in a stable order by target."""
        order, graphs = self.edges[:, 1].argsort(stable=True), map_graphs(self, lambda same: same)
        graphs.edges = self.edges[order]
        graphs.edge_feat = {name: values[order] for name, values in self.edge_feat.items()}
        return graphs

    def to(self, device: Any, non_blocking: bool = False) -> "GraphBatch":
        """The same graphs as torch tensors on `device`."""
        import torch

        return map_graphs(self, lambda a: torch.as_tensor(a).to(device, non_blocking=non_blocking))

    def to_pyg(self, **attributes: Any) -> Any:
        """A PyG `Batch`, with each feature under its name. `attributes` are for each graph."""
        try:
            import torch
            from torch_geometric.data import Batch, Data
        except ImportError:
            raise ResourceError("to_pyg needs PyG; pip install torch_geometric") from None
        graphs = map_graphs(self, torch.as_tensor)
        features = {**graphs.node_feat, **graphs.edge_feat}
        names = [*graphs.node_feat, *graphs.edge_feat, *attributes, "edge_index", "batch", "ptr"]
        if twice := [name for name in names if names.count(name) > 1]:
            raise SchemaError(f"a PyG batch would have two attributes named {twice[0]!r}")
        fields = {
            n: torch.as_tensor(a) if hasattr(a, "dtype") else a for n, a in attributes.items()
        }
        for name, values in fields.items():
            if getattr(values, "ndim", 0) and len(values) != len(self):
                raise SchemaError(f"{name}= has {len(values)} rows, for {len(self)} graphs")
        batch = Batch(_base_cls=Data, edge_index=graphs.edges.T.contiguous(), **features, **fields)
        batch.batch, batch.ptr = graphs.node_graph, graphs.node_offsets
        # PyG takes a batch apart again by these, as in `to_data_list`.
        batch._num_graphs = len(self)
        batch._slice_dict = {
            **dict.fromkeys(graphs.node_feat, graphs.node_offsets),
            **dict.fromkeys([*graphs.edge_feat, "edge_index"], graphs.edge_offsets),
            **dict.fromkeys(fields, torch.arange(len(self) + 1)),
        }
        batch._inc_dict = dict.fromkeys(batch._slice_dict, None)
        batch._inc_dict["edge_index"] = graphs.node_offsets[:-1]
        if "x" not in graphs.node_feat:
            batch.num_nodes = self.num_nodes
            batch._store._num_nodes = graphs.node_offsets.diff().tolist()
        return batch


def map_graphs(graphs: GraphBatch, move: Callable[[Any], Any]) -> GraphBatch:
    """`graphs` with `move` applied to each of its arrays."""
    moved = copy.copy(graphs)
    for name in ("edges", "node_offsets", "edge_offsets", "node_graph"):
        setattr(moved, name, move(getattr(graphs, name)))
    moved.node_feat = {name: move(values) for name, values in graphs.node_feat.items()}
    moved.edge_feat = {name: move(values) for name, values in graphs.edge_feat.items()}
    return moved


def _offsets(argument: str, given: Any) -> Any:
    offsets = np.asarray(as_array(given))
    if not are_offsets(offsets):
        raise ArgumentError(f"{argument} must be whole numbers that rise from 0, not {offsets}")
    return offsets.astype(np.int64)
