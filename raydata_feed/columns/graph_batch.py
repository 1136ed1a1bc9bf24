"""`GraphBatch`, which is the column of a graph field in a batch."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns.advice import schema_error
from raydata_feed.columns.arrays import are_offsets, as_array
from raydata_feed.columns.build import build
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.infer import infer
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.errors import ArgumentError, ArgumentTypeError, ResourceError, SchemaError


class GraphBatch:
    """A `GraphBatch` holds several graphs, joined into one graph with no edges between them.

    Each graph's node ids follow those of the graphs before it. Each argument is kept as the
    attribute of the same name, and `node_graph` has the number of each node's graph. To join
    separate graphs, use `from_graphs`.

    Args:
        edges: The (source, target) pairs of all graphs, of shape (edges, 2), with the joined ids.
        node_offsets: The first node of each graph, followed by the total number of nodes.
        edge_offsets: The first edge of each graph, followed by the total number of edges.
        node_feat: A dict of name to array, each with a row for every node.
        edge_feat: A dict of name to array, each with a row for every edge.

    Raises:
        ArgumentError: If the offsets do not rise from 0, or do not agree with each other or with
            the edges.

    Example:
        >>> graphs = rf.GraphBatch([(0, 1), (2, 4)], node_offsets=[0, 2, 5], edge_offsets=[0, 1, 2])
        >>> graphs.node_graph.tolist()
        [0, 0, 1, 1, 1]
        >>> graphs[1].edges.tolist()
        [[0, 2]]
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
        """Join graphs outside a feed, with the checks that a feed makes.

        Args:
            graphs: One or more `Graph` objects that have the same features.

        Returns:
            A `GraphBatch` of NumPy arrays.

        Raises:
            ArgumentError: If there is no graph, or an item is not a `Graph`.
            SchemaError: If an edge names a missing node, or a feature is missing or does not fit.

        Example:
            >>> pair = rf.Graph(2, [(0, 1)])
            >>> rf.GraphBatch.from_graphs([pair, pair]).edges.tolist()
            [[0, 1], [2, 3]]
        """
        graphs = list(graphs)
        if not graphs or not all(isinstance(graph, Graph) for graph in graphs):
            raise ArgumentTypeError(f"one or more Graphs are needed, not {repr(graphs)[:80]}")
        # Inferring a graph's type costs more than joining it, so similar graphs are inferred once.
        kind = infer(list({_signature(graph): graph for graph in graphs}.values()))
        try:
            column = build(graphs, kind)
        except Mismatch as mismatch:
            row = mismatch.row
            raise schema_error(mismatch, "graph", kind, f"graph {row}", graphs[row]) from None
        joined: GraphBatch = kind.slicer("graph", column, "numpy")(0, len(graphs))
        return joined

    def __len__(self) -> int:
        return len(self.node_offsets) - 1

    def __getitem__(self, row: int) -> Graph:
        """Return one of the graphs, with its own node ids.

        Args:
            row: The number of the graph. A negative one counts from the end.

        Returns:
            A `Graph` of NumPy arrays.

        Raises:
            ArgumentError: If `row` is not a whole number.
            IndexError: If there is no such graph.
        """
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
        """Return the number of graphs."""
        return len(self)

    @property
    def num_nodes(self) -> int:
        """Return the number of nodes in all the graphs."""
        return len(self.node_graph)

    @property
    def num_edges(self) -> int:
        """Return the number of edges in all the graphs."""
        return len(self.edges)

    def in_degree(self) -> Any:
        """Count the edges that end at each node, including self-loops.

        Returns:
            An array or a tensor of shape (nodes,).
        """
        return self._count(self.edges[:, 1])

    def out_degree(self) -> Any:
        """Count the edges that start at each node, including self-loops.

        Returns:
            An array or a tensor of shape (nodes,).
        """
        return self._count(self.edges[:, 0])

    def _count(self, nodes: Any) -> Any:
        if isinstance(nodes, np.ndarray):
            return np.bincount(nodes, minlength=self.num_nodes)
        # Torch's bincount would make the host wait for the device.
        return nodes.new_zeros(self.num_nodes).index_add_(0, nodes, nodes.new_ones(len(nodes)))

    def sorted_by_target(self) -> "GraphBatch":
        """Return the same graphs with their edges sorted by target node.

        Returns:
            A new `GraphBatch`, whose edge features are reordered too. The sort is stable.
        """
        order, graphs = self.edges[:, 1].argsort(stable=True), map_graphs(self, lambda same: same)
        graphs.edges = self.edges[order]
        graphs.edge_feat = {name: values[order] for name, values in self.edge_feat.items()}
        return graphs

    def to(self, device: Any, non_blocking: bool = False) -> "GraphBatch":
        """Return the same graphs as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: Whether the copy may be asynchronous, as in `torch.Tensor.to`.

        Returns:
            A new `GraphBatch`.
        """
        import torch

        return map_graphs(self, lambda a: torch.as_tensor(a).to(device, non_blocking=non_blocking))

    def to_pyg(self, **attributes: Any) -> Any:
        """Convert the graphs to a batch of PyTorch Geometric.

        Args:
            **attributes: Further attributes with a value for each graph, such as `y=batch["y"]`.

        Returns:
            A `torch_geometric.data.Batch`, which has each feature under its name.

        Raises:
            ResourceError: If PyG is not installed.
            SchemaError: If two attributes have one name, or one has not a row for each graph.
        """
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
        # PyG needs these private attributes to split the batch again, as `to_data_list` does.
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
            batch._store._num_nodes = _NodeCounts(graphs.node_offsets)
        return batch


class _NodeCounts:
    """Each graph's number of nodes. They are read from the device only if PyG splits the batch."""

    def __init__(self, node_offsets: Any) -> None:
        self._node_offsets = node_offsets

    def __getitem__(self, row: int) -> int:
        return self._counts[row]

    def __len__(self) -> int:
        return len(self._node_offsets) - 1

    @cached_property
    def _counts(self) -> list[int]:
        counts: list[int] = self._node_offsets.diff().tolist()
        return counts


def map_graphs(graphs: GraphBatch, move: Callable[[Any], Any]) -> GraphBatch:
    """Return a copy of the graphs with `move` applied to each of their arrays."""
    moved = copy.copy(graphs)
    for name in ("edges", "node_offsets", "edge_offsets", "node_graph"):
        setattr(moved, name, move(getattr(graphs, name)))
    moved.node_feat = {name: move(values) for name, values in graphs.node_feat.items()}
    moved.edge_feat = {name: move(values) for name, values in graphs.edge_feat.items()}
    return moved


def _signature(graph: Graph) -> tuple[Any, ...]:
    """Return a key that is equal for graphs which tell the same about their field's type."""
    features = (*graph.node_feat.items(), *graph.edge_feat.items())
    dtypes = [(name, getattr(values, "dtype", None)) for name, values in features]
    return bool(graph.num_nodes), bool(len(graph.edges)), *dtypes


def _offsets(argument: str, given: Any) -> Any:
    offsets = np.asarray(as_array(given))
    if not are_offsets(offsets):
        raise ArgumentError(f"{argument} must be whole numbers that rise from 0, not {offsets}")
    return offsets.astype(np.int64)
